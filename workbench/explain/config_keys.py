"""Which keys of the config a module reads, and the other values that each might be taken for."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from typing import Any
from unittest.mock import patch

from torch import nn

from workbench.checkpoint.architecture import dimension, is_shape_key
from workbench.checkpoint.skeleton import quiet_transformers
from workbench.explain.trials import REMOVED, Change, Key, Trials
from workbench.recorder.modules import hookable
from workbench.trace.schema import block_of, is_within
from workbench.verdict.configs import has_no_effect

_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2", "linear")
_MOST_PAIRED = 5
_FRAMES = 8  # between a module's method and a helper that reads the config for it


class Unbounded(int):
    """A count of positions that no prompt reaches. It stands for a key that cannot be unset."""


@dataclass(frozen=True)
class Keys:
    read: Mapping[Key, object]  # by the module, or for it, with their values
    unread: frozenset[str]  # by any module


def flattened(config: object, around: Key = ()) -> dict[Key, object]:
    found: dict[Key, object] = {}
    for name, value in getattr(config, "__dict__", config).items():  # type: ignore[attr-defined]
        is_nested = isinstance(value, dict) or hasattr(value, "model_type")
        if isinstance(name, str) and not name.startswith("_"):
            key = (*around, name)
            found |= flattened(value, key) if is_nested else {key: value}
    return found


@contextmanager
def _noting_reads(reads: set[tuple[type, str, str]]) -> Iterator[None]:
    """Each is the class of the module that was being built or run, the config's type, and a key."""
    from transformers import PreTrainedConfig

    own = PreTrainedConfig.__getattribute__

    def read(config: PreTrainedConfig, name: str) -> object:
        frame = sys._getframe(1)
        for _ in range(_FRAMES if name in own(config, "__dict__") else 0):
            reader = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
            if isinstance(reader, nn.Module):
                reads.add((type(reader), type(config).__name__, name))
            if isinstance(reader, nn.Module) or frame.f_back is None:
                break
            frame = frame.f_back
        return own(config, name)

    with patch.object(PreTrainedConfig, "__getattribute__", read):
        yield


def keys_of(trials: Trials) -> Keys:
    """The module's own, and those of its parts and tables that the side did not record. The modules
    around it count too: they choose its class, hand it numbers, and make its mask.
    """
    built, ran = set[tuple[type, str, str]](), set[tuple[type, str, str]]()
    with _noting_reads(built):
        skeleton = trials.skeleton({})
    with _noting_reads(ran):
        trials.sampled(Change(), skeleton)
    name, modules = trials.module, hookable(skeleton)
    unpinned = (modules[n] for n in modules if _acts_within(n, trials, modules[n]))
    own = {part for module in (modules[name], *unpinned) for part in _with_experts(module)}
    around = {type(module) for outer, module in modules.items() if is_within(name, outer)}
    numbers = [x for module in own for x in vars(module).values() if type(x) in (int, float)]
    takes_masks = bool(modules[name]._modules)

    def matters(key: Key, value: object) -> bool:
        config = skeleton.config
        while len(key) > 1 and hasattr(vars(config)[key[0]], "model_type"):
            config, key = vars(config)[key[0]], key[1:]
        asked = (type(config).__name__, key[0])
        builders, runners = ({r[0] for r in reads if r[1:] == asked} for reads in (built, ran))
        is_handed = value in numbers or isinstance(value, (str, list, bool))
        is_for_it = (builders & around and is_handed) or (runners & around and takes_masks)
        return bool((builders | runners) & set(map(type, own)) or is_for_it)

    every = flattened(skeleton.config)
    irrelevant = {key for key in every if has_no_effect(key[-1]) or is_shape_key(key[-1])}
    names = {read[2] for read in built | ran}
    return Keys(
        {
            key: value
            for key, value in every.items()
            if key not in irrelevant and matters(key, value)
        },
        frozenset(key[-1] for key in every.keys() - irrelevant if names.isdisjoint(key)),
    )


def _with_experts(module: nn.Module) -> list[nn.Module]:
    visible = set(hookable(module).values())
    return [module, *(part for part in module.modules() if part not in visible)]


def _acts_within(name: str, trials: Trials, module: nn.Module) -> bool:
    is_shared = block_of(name)[1] is None and bool(module._buffers)
    return name not in trials.replay.trace.judged and (is_shared or is_within(name, trials.module))


@cache
def _defaults(kind: Callable[[], object]) -> dict[Key, object]:
    with suppress(Exception), quiet_transformers():  # a config made of others may have none
        return flattened(kind())
    return {}


def other_values(config: object, key: Key, layer: int | None, counts: list[int]) -> list[object]:
    """Unset, at its default, and at a neighbour's value. Any integer may be one of `counts`."""
    from transformers.activations import ACT2CLS

    every, name = flattened(config), key[-1]
    value = every[key]
    holder = config
    for part in key[:-1]:
        holder = getattr(holder, "__dict__", holder)[part]  # type: ignore[index]
    values = [
        REMOVED if isinstance(holder, dict) else None,
        _defaults(type(config)).get(key, value),  # type: ignore[arg-type]
    ]
    if isinstance(value, bool):
        values = [not value]
    elif isinstance(value, str):
        values = values[1:] + list(_ACTIVATIONS) * (value in ACT2CLS)
        values += ["default", "linear"] * (name == "rope_type")
    elif isinstance(value, list):
        values += _of_other_layers(value, layer)
    elif isinstance(value, (int, float)):
        word = name.rpartition("_")[2]
        siblings = (x for k, x in every.items() if k[-1].endswith(word) and not is_shape_key(k[-1]))
        if isinstance(value, int):
            values = [values[0], *counts, *values[1:], value + 1, value - 1]
        values += [x for x in siblings if type(x) in (int, float)]
    return [x for n, x in enumerate(values) if x != value and x not in values[:n]]


def _of_other_layers(values: list[object], layer: int | None) -> list[object]:
    """Each layer with its neighbour's value, then all layers with each one value."""
    if layer is None or layer >= len(values):
        return []
    kinds = [value for n, value in enumerate(values) if value not in values[:n]][:4]
    shifted = [values[1:] + values[:1], values[-1:] + values[:-1]]
    each = [*shifted, *([kind] * len(values) for kind in kinds)]
    return [one for one in each if one[layer] != values[layer]]


def through_loading(
    config: Any, file: dict[str, Any], keys: Keys
) -> Iterator[tuple[dict[str, object], dict[Key, object]]]:
    """Some keys act only as the config is loaded, as a count of layers does on their types. Gives
    other values for one or two such keys, with the keys that the model then reads otherwise.
    """

    def loaded(edits: dict[str, object]) -> dict[Key, object]:
        with suppress(Exception), quiet_transformers():  # most such configs are refused
            return flattened(type(config).from_dict(copy.deepcopy(file) | edits))
        return {}

    def others(value: object) -> list[object]:
        return [not value] if isinstance(value, bool) else [0, dimension(file, "layers")]

    names = [name for name in file if name in keys.unread and isinstance(file[name], int)]
    usual, seen = loaded({}), []
    for some in [*combinations(names, 1), *combinations(names[:_MOST_PAIRED], 2)]:
        for edits in (dict(zip(some, x)) for x in product(*(others(file[n]) for n in some))):
            changed = {k: x for k, x in loaded(edits).items() if usual.get(k, x) != x}
            changed = {key: x for key, x in changed.items() if key[0] not in edits}
            if changed.keys() & keys.read.keys() and changed not in seen:
                seen.append(changed)
                yield edits, changed
