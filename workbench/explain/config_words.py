"""Say what a side behaves as if its config were, in the words of the checkpoint's own config.json.

That file is the arbiter. A side that departs from what it states is at fault, even where the
reference's code is in doubt.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from workbench.base.files import read_json
from workbench.checkpoint.skeleton import load_config
from workbench.explain.config_keys import Keys, Unbounded, flattened
from workbench.explain.trials import REMOVED, Key, rounded_alike
from workbench.replay.replay import Replay
from workbench.trace.schema import block_of

_ITS_OWN = "so its own config says, where the reference's says {}"


@dataclass(frozen=True)
class Departure:
    key: str  # with dots for nesting
    value: object  # which the side behaves as if it had; None for unset
    as_if: str  # completes "behaves as if"
    against: str
    is_at_fault: bool | None  # None: the config does not tell


def _shown(*values: object) -> list[str]:
    values = tuple(None if isinstance(x, Unbounded) else x for x in values)
    if all(type(value) in (int, float) for value in values):
        numbers = rounded_alike(values) if float in map(type, values[:1]) else values  # type: ignore[arg-type]
        return [f"{x:.10g}" for x in (*numbers[:1], *values[1:])]
    return ["unset" if x is None or x is REMOVED else json.dumps(x)[:60] for x in values]


def _same_key(key: Key, among: dict[Key, object]) -> Key | None:
    """Releases nest one key in different ways, as they do RoPE's."""
    names = (key[-1], key[-1].removeprefix("rope_"))
    alike = [other for name in names for other in among if other[-1] == name]
    alike = [other for other in alike if len(other) > 1 or other[-1] == key[-1]]
    return max(alike, key=lambda other: len({*other} & {*key}), default=None)


def config_file(replay: Replay) -> tuple[Path | None, dict[str, Any]]:
    """The checkpoint and its config.json. A live model with none has only its own config."""
    reference = replay.reference
    folder, config = reference.folders["a"] or reference.folders["b"], reference.skeleton.config
    return folder, read_json(folder / "config.json") if folder else config.to_dict()  # type: ignore[operator, union-attr]


def stated_departure(replay: Replay, key: str, value: object) -> Departure:
    """Of a key that acts as the config is loaded."""
    ours, theirs = _shown(value, config_file(replay)[1][key])
    if replay.trace.manifest.model.config.get(key) == value:
        return Departure(key, value, f"`{key}` were {ours}", _ITS_OWN.format(theirs), None)
    return Departure(key, value, f"`{key}` were {ours}", f"the config says {theirs}", True)


def departure(replay: Replay, module: str, keys: Keys, key: Key, value: Any) -> Departure:
    config = replay.reference.skeleton.config
    folder, file = config_file(replay)
    stored, used, name = flattened(file), flattened(config)[key], _same_key(key, flattened(file))
    own = flattened(replay.trace.manifest.model.config)
    is_its_own = own.get(_same_key(key, own) or (), used) == value
    text = ".".join(name or key)
    if isinstance(value, list) and isinstance(used, list):
        layer = block_of(module)[1] or 0
        label, (ours, theirs) = f"{text}[{layer}]", _shown(value[layer], used[layer])
    else:
        label, (ours, theirs) = text, _shown(value, used)
    unset = value is REMOVED or isinstance(value, Unbounded)
    found = partial(Departure, text, None if unset else value, f"`{label}` were {ours}")
    if name is None:
        return found(f"the config leaves it open, and {theirs} is usual", None)
    if stored[name] == value and folder and flattened(load_config(folder)).get(key) == used:
        against = f"so the config says, and the installed transformers takes it for {theirs}"
        return found(against, False)
    if is_its_own:
        return found(_ITS_OWN.format(theirs), None)
    # The reference may be the one that reads the wrong key.
    word = key[-1].partition("_")[0]
    rivals = [k for k, x in stored.items() if k[-1] in keys.unread and word in k[-1] and x == value]
    if rivals and value is not None:
        against = f"the config says {theirs}, and has that other value as `{'.'.join(rivals[0])}`"
        return found(against, None)
    return found(f"the config says {theirs}", stored[name] == used or None)
