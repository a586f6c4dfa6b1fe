"""Write one call of the culprit to a folder, with a script that shows its mismatch alone."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, replacing, writable, write_text
from workbench.base.privacy import Scrubber
from workbench.base.text import dtype_name, module_name
from workbench.checkpoint.lazy import LazyModel, is_linear
from workbench.explain import reproducer_script
from workbench.explain.investigation import Investigation
from workbench.formats.inputs import InputRounding
from workbench.formats.interface import AS_STORED
from workbench.metrics import tolerances as t
from workbench.metrics.align import row_count
from workbench.metrics.findings import Finding
from workbench.replay.pinning import Pinning
from workbench.replay.replay import Replay
from workbench.replay.results import ModuleResult
from workbench.trace.schema import PRIMARY, is_within

Tensors = dict[str, torch.Tensor]
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class _Mismatch:
    call: Call
    output: Tensors  # expected, recorded, and which rows are real tokens
    error: float


def _refusal(reason: str) -> UsageError:
    return UsageError(f"Cannot make a reproducer: {reason}. Attach the report instead.")


def write_reproducer(case: Investigation, folder: PathLike) -> Path:
    target = Path(folder).expanduser()
    writable(target / "reproduce.py")
    culprit, replay = _culprit(case)
    name = str(culprit.module)
    lazy = replay.reference.model(
        culprit.side, torch.float32, device=torch.device("cpu"), exact=True
    )
    if any(f"{unknown}.".startswith(f"{name}.") for unknown in lazy.unknown):
        raise _refusal(f"the checkpoint has no weights for {name}")
    module = lazy.model.get_submodule(name)
    identity = _identity(lazy.model, module)
    worst = _worst_call(replay, lazy, culprit)
    allowed = _allowance(replay, case.evidence.measured(culprit.side), name)
    if worst is None or worst.error <= allowed:
        raise _refusal(f"on its own, the output of {name} is within rounding")
    inputs: Tensors = {}
    description = {
        "module": name,
        "dtype": dtype_name(replay.dtype),
        "attention": replay.attention,
        "allowed": allowed,
        "args": [_encoded(value, f"arg{n}", inputs) for n, value in enumerate(worst.call[0])],
        "kwargs": [[key, _encoded(value, key, inputs)] for key, value in worst.call[1].items()],
        "finding": f"{culprit.kind}: {name} {culprit.what}",
        "labels": replay.trace.manifest.labels,
        **identity,
    }
    stock, own = _weights(replay, module, name)
    files = {"input": inputs, "output": worst.output, "weights": stock, "side_weights": own}
    for stem, tensors in files.items():
        path = target / f"{stem}.safetensors"
        if stem == "side_weights" and not tensors:
            path.unlink(missing_ok=True)  # an earlier reproducer's
            continue
        with replacing(path) as file:
            file.write(save({k: v.detach().cpu().contiguous().clone() for k, v in tensors.items()}))
    write_text(target / "case.json", json.dumps(Scrubber().data(description), indent=1) + "\n")
    write_text(target / "reproduce.py", Path(reproducer_script.__file__).read_text("utf-8"))
    return target


def _culprit(case: Investigation) -> tuple[Finding, Replay]:
    if not case.evidence.findings or case.evidence.findings[0].module is None:
        raise _refusal("no module was proved to be at fault")
    culprit = case.evidence.findings[0]
    if culprit.side not in case.replays:
        raise _refusal("it needs a replay, and so the model's weights")
    replay = case.replays[culprit.side]
    module = replay.trace.modules[str(culprit.module)]
    if module.layer is None and not module.leaf:
        raise _refusal(f"the culprit is {module_name(module.name)}, which is more than one layer")
    return culprit, replay


def _identity(model: Any, module: nn.Module) -> dict[str, Any]:
    """What the script builds the module from."""
    if type(module) is nn.Linear:
        return {"model_class": None}
    if not type(model).__module__.startswith("transformers."):
        raise _refusal(f"{type(module).__name__} is not a class that a script can import")
    config = json.loads(model.config.to_json_string(use_diff=False))
    dropped = ("quantization_config", "auto_map", "_name_or_path", "dtype")
    kept = {key: value for key, value in config.items() if key not in dropped}
    return {"model_class": type(model).__name__, "config": kept}


def _allowance(replay: Replay, results: Mapping[str, ModuleResult], name: str) -> float:
    """A parent that runs alone is also charged with the rounding of its children."""
    inside = [result.allowed for inner, result in results.items() if is_within(inner, name)]
    fits = replay.reference.fits(replay.side)
    # The script rounds no inputs. A linear is handed its own already rounded.
    left = (f for n, f in fits.items() if is_within(n, name) and f.reading != AS_STORED)
    handed = _own_rounding(replay, name) and not fits[name].reading.weights
    noise = 0 if handed else t.OTHER_ROUNDING[0] * sum(fit.noise[1] for fit in left)
    return noise + (sum(inside) or t.MARGIN * replay.measure.u)


def _own_rounding(replay: Replay, name: str) -> InputRounding | None:
    fit = replay.reference.fits(replay.side).get(name)
    return (
        fit.reading.inputs
        if fit and is_linear(replay.reference.skeleton.get_submodule(name))
        else None
    )


def _calls(replay: Replay, lazy: LazyModel, name: str, step: int) -> list[Call]:
    """The arguments that the module got in one step: the recorded ones, and its masks."""
    calls: list[Call] = []
    steps: list[int] = []

    def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if steps[-1] == step:
            calls.append((args, dict(kwargs)))

    own = copy.copy(replay)
    own.tick = steps.append
    own.run(lazy, Pinning([name], steps=0))  # any pass that prepares the blocks comes first
    with lazy.model.get_submodule(name).register_forward_hook(note, with_kwargs=True):
        own.run(lazy, Pinning([name], steps=step + 1))
    return calls


def _worst_call(replay: Replay, lazy: LazyModel, culprit: Finding) -> _Mismatch | None:
    from transformers import Cache

    name, trace, found = str(culprit.module), replay.trace, []
    decoding = trace.manifest.steps[culprit.step].streams["decoder"].phase[0] == "decode"

    def uncached(value: object) -> Any:
        if isinstance(value, Cache) and decoding:
            raise _refusal(f"{name} goes wrong only in decoding, where it needs the KV cache")
        return None if isinstance(value, Cache) else value

    for number, (args, kwargs) in enumerate(_calls(replay, lazy, name, culprit.step)):
        records = trace.find((culprit.step, name, number, "out", PRIMARY))
        record = next((r for r in records if r.rank == (culprit.rank or 0)), None)
        if record is None or record.axes != tuple(range(len(record.axes))):
            continue
        if rounding := _own_rounding(replay, name):
            args = (rounding(args[0]),)
        call = (tuple(map(uncached, args)), {key: uncached(v) for key, v in kwargs.items()})
        with torch.no_grad():
            output = lazy.model.get_submodule(name)(*call[0], **call[1])
        expected, recorded = output if torch.is_tensor(output) else output[0], trace.whole(record)
        tokens = trace.rows(record)
        rows = ~torch.tensor(tokens.padding if tokens else [False] * row_count(record))
        if expected.numel() == recorded.numel() and bool(rows.any()):
            tensors = {"expected": expected, "recorded": recorded, "rows": rows}
            found.append(
                _Mismatch(call, tensors, reproducer_script.error(recorded, expected, rows))
            )
    return max(found, key=lambda mismatch: mismatch.error, default=None)


def _encoded(value: object, name: str, tensors: Tensors) -> Any:
    """An argument as JSON. Its tensors go into `tensors`."""
    if torch.is_tensor(value):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, (list, tuple)):
        return [_encoded(item, f"{name}.{n}", tensors) for n, item in enumerate(value)]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise _refusal(f"the culprit takes a {type(value).__name__}, which cannot be saved")


def _weights(replay: Replay, module: nn.Module, prefix: str) -> tuple[Tensors, Tensors]:
    """The reference's weights, and those of the side's own that are not a cast of them."""
    stock: Tensors = dict(module.named_buffers(remove_duplicate=False))
    own: Tensors = {}
    for name, _ in module.named_parameters(remove_duplicate=False):
        stock[name] = replay.reference.weights[replay.side].read(f"{prefix}.{name}")
        source = replay.reference.sources.own(replay.side, f"{prefix}.{name}")
        theirs = stock[name] if source is None else source.read(f"{prefix}.{name}")
        if not torch.equal(theirs, stock[name].to(theirs)):
            own[name] = theirs
        if update := replay.reference.updates(replay.side).get(f"{prefix}.{name}"):  # merged in
            is_straight = isinstance(module.get_submodule(name.rpartition(".")[0]), nn.Linear)
            added = update.weight() if is_straight else update.weight().T
            for tensors in (tensors for tensors in (stock, own) if name in tensors):
                tensors[name] = tensors[name].cpu().float() + added
    return stock, own
