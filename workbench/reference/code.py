"""Whose model code the reference runs, and under which config."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from workbench.base.errors import one_line
from workbench.base.files import read_json
from workbench.base.text import strict_json
from workbench.checkpoint.skeleton import empty_copy, empty_model, load_config, unknown_type
from workbench.engines.spec import spec_of
from workbench.metrics.findings import SideName, other_side
from workbench.reference.errors import NoReferenceError, UnknownModelError
from workbench.reference.own_modules import graft, own_modules
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as ModelConfig

Sides = Mapping[SideName, Side]
Traces = Mapping[SideName, Trace]
Folders = Mapping[SideName, Path | None]


@dataclass(frozen=True)
class ModelCode:
    build: Callable[[str], nn.Module]  # the one model with no weights, for an attention back end
    lender: SideName | None = None  # the live side whose own code the reference runs
    lent: Sequence[str] = ()  # and the modules for which it does
    # The checkpoint's config, and the same with A's overrides. A live module brings its own.
    configs: tuple[ModelConfig, ModelConfig] | None = None


def code_for(sides: Sides, traces: Traces, folders: Folders) -> ModelCode:
    """That of the first side which has a module or a checkpoint, under A's overrides."""
    from transformers import PreTrainedModel

    first, lacking = traces[next(iter(sides))], None
    for name, side in sides.items():
        module, folder = None if side.is_reference else side.module, folders[name]
        if module is not None and not isinstance(module, PreTrainedModel):
            return _all_of(module, name)
        trust = module is None and _runs_its_own_code(name, sides, folders)
        if module is None and folder and not trust and (kind := unknown_type(folder)):
            lacking = lacking or _lacking(kind, folder)
            continue
        stored = module.config if module is not None else folder and _config(folder, trust)
        if stored is not None:
            config, root = _as_recorded(stored, first), first.modules.get(ROOT)
            build = partial(
                empty_model,
                config,
                model_class=None if module is None else type(module),
                root=root.type if root else None,
                trust_remote_code=trust,
                pooler="pooler" in first.modules,
            )
            stock = ModelCode(cache(build), configs=(stored, config) if module is None else None)
            return _with_own_modules(stock, sides, traces, folders)
    raise lacking or _no_checkpoint(traces)


def _all_of(module: nn.Module, side: SideName) -> ModelCode:
    return ModelCode(cache(lambda attention: empty_copy(module)), side, [ROOT])


def _runs_its_own_code(name: SideName, sides: Sides, folders: Folders) -> bool:
    """Whether to build the reference from a checkpoint's own code. That needs a side on which the
    user typed their trust in this very folder. transformers' code is preferred where it has some,
    unless the side ran the checkpoint's.
    """
    config, folder = sides[name].config, folders[name]
    if folder is None:
        return False
    if config.trusts_code and spec_of(config).transformers_modules:
        return True
    trusted = {folders[other] for other, side in sides.items() if side.config.trusts_code}
    return folder in trusted and bool(unknown_type(folder)) and _has_model_code(folder)


def _with_own_modules(
    stock: ModelCode, sides: Sides, traces: Traces, folders: Folders
) -> ModelCode:
    """Only in a comparison. In an audit, the stock model is what the side is held against."""
    lender = next((name for name, side in sides.items() if side.module is not None), None)
    a, b = sides.values()
    if lender is None or a is b or a.is_reference:
        return stock
    live, other = sides[lender].module, other_side(lender)
    theirs = traces[other].modules
    has_weights = sides[other].module is not None or folders[other] is not None
    assert live is not None

    def is_stock_elsewhere(name: str, module: nn.Module) -> bool:
        is_stock = name not in theirs or theirs[name].type == type(module).__name__
        return is_stock and (has_weights or not list(module.parameters()))

    lent = own_modules(stock.build("eager"), live, is_stock_elsewhere)
    build = cache(lambda attention: graft(stock.build(attention), live, lent))
    return replace(stock, build=build, lender=lender, lent=lent)


def _no_checkpoint(traces: Traces) -> NoReferenceError:
    names = {str(trace.manifest.model.name) for trace in traces.values()} - {"None"}
    if not names:
        return NoReferenceError(
            "the traces come from a model with no checkpoint",
            "Pass one side as a live module, or save the model and name it with model=.",
        )
    return NoReferenceError(
        f"the weights of {' and '.join(sorted(names))} are not on this machine, or have "
        "changed; name the model to replay on them"
    )


def _has_model_code(folder: Path) -> bool:
    classes = read_json(folder / "config.json").get("auto_map") or ()
    return any(name.startswith("AutoModelFor") for name in classes)


def _lacking(kind: str, folder: Path) -> UnknownModelError:
    why = f"transformers {version('transformers')} has no model of the type {kind!r}"
    if _has_model_code(folder):
        step = "If you trust it, add arg.trust_remote_code=true to a side that runs this model."
        return UnknownModelError(f"{why}, and the checkpoint's own code was not run", step)
    return UnknownModelError(why, "Try a newer transformers.")


def _config(folder: Path, trust: bool) -> ModelConfig:
    try:
        return load_config(folder, trust)
    except Exception as error:  # each library that checks it has exceptions of its own
        why = f"transformers {version('transformers')} rejects its config ({one_line(error, 240)})"
        raise UnknownModelError(why, "Fix that key in a copy of config.json.") from None


def _as_recorded(config: Any, trace: Trace) -> Any:
    """The config with the overrides that A ran under, such as `layers=` or a RoPE setting.

    A trace is not trusted, so only plain fields that the config already has are taken from it.
    """
    stored = config.to_dict()
    changes = _changes(stored, trace.manifest.model.config)
    return type(config).from_dict({**stored, **changes}) if changes else config


def as_in_a_trace(config: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(strict_json(config), default=str)))


def _changes(stored: dict[str, Any], recorded: dict[str, Any]) -> dict[str, Any]:
    plain = as_in_a_trace(stored)
    changes = {
        key: value
        for key, value in recorded.items()
        if key in stored and plain[key] != value and not key.startswith("_")
        if key not in ("auto_map", "model_type", "quantization_config", "id2label", "label2id")
        if "implementation" not in key and "dtype" not in key and "version" not in key
    }
    for key, value in changes.items():  # a nested config, such as the language model's
        if isinstance(own := stored[key], dict) and "model_type" in own:
            changes[key] = own | _changes(own, value if isinstance(value, dict) else {})
        elif isinstance(own, dict) and isinstance(value, dict) and "rope_theta" in own:
            theta = value.get("rope_theta") or own["rope_theta"]  # `rope_scaling=` names none
            changes[key] = value | {"rope_theta": theta}
    return changes
