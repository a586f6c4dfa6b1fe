"""`record`: leave a trace of whatever a block of code does with a model."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, writable
from workbench.recorder.environment import describe_environment
from workbench.recorder.facts import effective_settings, model_facts, process_group, sketch_model
from workbench.recorder.failure import from_exception
from workbench.recorder.modules import describe
from workbench.recorder.tap import Head, Tap
from workbench.recorder.tokenizers import Tokenizer
from workbench.trace.archive import seal
from workbench.trace.schema import Detail, Outcome
from workbench.trace.spool import Spool

_RECORD_ALL = "Record a greedy generate, from an empty cache."


@contextmanager
def record(
    model: nn.Module,
    out: PathLike = "trace.zip",
    *,
    name: PathLike | None = None,
    tokenizer: Tokenizer | None = None,
    head: Head | None = None,
) -> Iterator[Path]:
    """Record each call of `model` inside the block. The trace is written even if that raises.

    `name` is the checkpoint's folder or hub name, where the model does not know it. `tokenizer`
    adds the generated text. `head` gives logits for a model that returns hidden states.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"record takes a torch module, not a {type(model).__name__}.")
    model = model._modules.get("_orig_mod") or model
    path, (rank, ranks) = writable(out), process_group()
    path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path
    facts = model_facts(model, None if name is None else os.fspath(name), tokenizer)
    with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
        spool, outcome = Spool(Path(folder)), Outcome()
        tap = Tap(model, spool, head)
        try:
            with torch.no_grad():  # a rank's shard of a weight says nothing about the whole
                spool.note(model=facts, weights=sketch_model(tap.root) if ranks == 1 else {})
            with ExitStack() as hooks:
                tap.attach(hooks)
                yield path
        except BaseException as error:
            step = tap.steps - 1 if tap.steps else None
            outcome = from_exception(error, True, tap.recorder.running, step)
            raise
        finally:
            try:
                spool.note(**_summary(model, tap, tokenizer))
            finally:
                spool.close()
            if tap.steps or outcome.status == "failed":
                seal(Path(folder), path, {}, outcome)
    if not tap.steps:
        why = f"there were only {' and '.join(tap.skipped)}" if tap.skipped else "it was not called"
        raise UsageError(
            f"Nothing was recorded: {why}. Call model(input_ids, ...) or model.generate(...) "
            "inside the block, in this process and without CUDA graphs."
        )
    for gap in _gaps(tap):
        warnings.warn(f"The trace is partial: {gap}.", stacklevel=3)


def _gaps(tap: Tap) -> list[str]:
    gaps = [f"it leaves out {what} ({count})" for what, count in tap.skipped.items()]
    if tap.calls.ledger.strays:
        gaps.append("it leaves out tokens whose prompt was cached or began earlier")
    return gaps


def _summary(model: nn.Module, tap: Tap, tokenizer: Tokenizer | None) -> dict[str, object]:
    modules, sequences = describe(tap.root), tap.calls.ledger.sequences(tokenizer)
    effective = effective_settings(model, modules, tap.recorder.autocast)
    partial = [f"partial: {gap}" for gap in _gaps(tap)]
    return {
        "modules": modules,
        "sequences": sequences,
        "detail": Detail(
            new_tokens=max((len(s.fed_ids) for s in sequences), default=0),
            left_out=tuple((gap, _RECORD_ALL) for gap in _gaps(tap)),
        ),
        "effective": effective,
        "environment": describe_environment("cuda" in effective.get("device", "")),
        "labels": [*getattr(model, "workbench_labels", ()), *sorted(tap.labels), *partial],
    }
