"""Where an investigation runs: in this process, or on a GPU by way of a worker."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch

from workbench.base.errors import UsageError
from workbench.checkpoint.locate import weight_files
from workbench.engines.devices import require_device
from workbench.engines.stepping import input_device
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.float32 import float32_side
from workbench.metrics.findings import Check, SideName
from workbench.metrics.observation import Observation
from workbench.pipeline import Question, investigate
from workbench.reference.model import Reference
from workbench.replay.judge import other_gpus
from workbench.replay.pinning import Place
from workbench.replay.replay import Replay
from workbench.replay.side import unreplayable
from workbench.runner import remote
from workbench.runner.capabilities import capabilities
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.verdict.evidence import Evidence

Value = TypeVar("Value")
_CPU = torch.device("cpu")
_WORTH_A_GPU = 2**30  # bytes of weights. Fewer are judged before a worker has started CUDA.
_CHECK = "Device of the replay"


def named_device(name: str | None) -> torch.device | None:
    try:
        device = None if name is None else torch.device(name)
        require_device(name)
    except RuntimeError as error:
        raise UsageError(f"Cannot replay on {name!r} ({error}). Use cpu or cuda.") from None
    return device


def answer(question: Question, device: torch.device | None) -> Investigation:
    """With no `device`: a live module's GPU, or for a large checkpoint a worker's, or the CPU."""
    live = [input_device(s.module) for s in question.sides.values() if s.module is not None]
    if live or device == _CPU:
        return investigate(question, device or next((d for d in live if d.type == "cuda"), _CPU))
    if device is None and not _wants_a_gpu(question):
        return investigate(question, _CPU)
    chosen = device or torch.device("cuda")
    try:
        case = _rebuilt(question, *remote.call(_there, question, chosen))
        check = Check(_CHECK, True, f"{chosen}, in a worker")
    except remote.WorkerError as error:
        if device is not None:
            raise UsageError(f"Cannot replay on {device} ({error}). Replay on cpu.") from None
        case = investigate(question, _CPU)
        check = Check(_CHECK, True, f"cpu, since on {chosen} it failed: {error}")
    return replace(case, evidence=replace(case.evidence, checks=[*case.evidence.checks, check]))


def placed(
    work: Callable[[Side, Trace, torch.device], Value],
    side: Side,
    trace: Trace,
    device: torch.device | None,
) -> Value:
    """Work on the reference while the side's engine is loaded. A GPU may then have no room."""
    if side.module is not None:
        return work(side, trace, device or input_device(side.module))
    question = Question({"b": side}, {"b": trace}, True, Task([], 0))
    if device != _CPU and (device or _wants_a_gpu(question)):
        with suppress(remote.WorkerError):
            return remote.call(work, side, trace, device or torch.device("cuda"))
    return work(side, trace, _CPU)


def _wants_a_gpu(question: Question) -> bool:
    sides, traces = question.sides.values(), question.traces.values()
    replayed = question.replay and not all(map(unreplayable, traces))
    if any(trace.failed for trace in traces) or not (replayed or question.task):
        return False
    files = [f for side in sides if side.checkpoint for f in weight_files(side.checkpoint.folder)]
    return (
        sum(file.stat().st_size for file in set(files) if file.exists()) >= _WORTH_A_GPU
        and not all(side.config.device == "cpu" for side in sides)
        and sys.platform == "linux"
        and torch.backends.cuda.is_built()
        and bool(capabilities().gpus)
    )


# Of each side's replay: its rank, and the values that are in another convention.
Learned = dict[SideName, tuple[int | None, frozenset[Place]]]


def _there(question: Question, device: torch.device) -> tuple[Observation, Evidence, Learned]:
    """In the worker."""
    require_device(str(device))
    torch.zeros(1, device=device)
    case = investigate(question, device)
    for gpu in [device, *other_gpus(device)] if device.type == "cuda" else ():
        torch.cuda.synchronize(gpu)  # a kernel's error would otherwise pass for a gap
        if torch.cuda.memory_stats(gpu)["num_ooms"]:
            raise RuntimeError("the GPU ran out of memory")
    found = {side: (r.rank, frozenset(r.source.loose)) for side, r in case.replays.items()}
    return case.seen, case.evidence, found


def _rebuilt(
    question: Question, seen: Observation, evidence: Evidence, found: Learned
) -> Investigation:
    """What is asked of a result later, such as a reproducer, runs on the CPU."""
    sides = question.sides
    if question.task is not None:
        sides = {"a": float32_side(sides["b"], seen.b, _CPU)[0], **sides}
    reference, replays = Reference(sides, seen.traces, _CPU) if found else None, {}
    for side, (rank, loose) in found.items():
        assert reference is not None
        replay = Replay(reference, side, seen.traces[side], seen.nonfinite[side], rank)
        replays[side] = replay.loosened(loose)
    return Investigation(seen, sides, _CPU, reference, replays, evidence)
