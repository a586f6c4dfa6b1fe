"""Where the speed benchmark's time goes: `python -m benchmarks.costs`. In bare passes.

A profiler would slow the hooks' Python more than the kernels, so a few functions are timed instead.
"""

from __future__ import annotations

import statistics
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.models import base
from benchmarks.speed import Work, bare, capture_works, comparison_works, seconds, token_ids
from workbench import api
from workbench.engines import torch_model
from workbench.engines.stepping import Stepper
from workbench.recorder import sink
from workbench.recorder.hooks import Recorder
from workbench.replay.pinning import PinnedRun
from workbench.replay.reference import Reference
from workbench.runner import session
from workbench.runner.progress import listener
from workbench.trace.chunks import ChunkFile

_ROUNDS = 5
_PARTS: dict[str, list[tuple[Any, str]]] = {
    "The model's own passes": [(Stepper, "__call__")],
    "Norm, bounds and projections": [(sink, "fingerprint")],
    "Best logits": [(sink, "top_logits")],
    "Checksum and write": [(ChunkFile, "append")],
    "The hooks' Python": [(Recorder, "_enter"), (Recorder, "_leave")],
    "Sketches of the weights": [(torch_model, "sketch_model")],
    "Writing and checking the manifest": [(session, "seal"), (session, "Trace")],
    "Divergence, ranges and harm": [(api, "observe")],
    "Building the reference": [(Reference, "__init__"), (Reference, "model")],
    "Pinning and measuring": [(PinnedRun, "_pin")],
}


def _own_seconds(work: Work) -> Counter[str]:
    """Each part's time, less that of the parts that it calls."""
    spent: Any = Counter()
    running = ["The rest"]

    def timed(part: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(part)
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                elapsed = time.perf_counter() - start
                spent[running.pop()] += elapsed
                spent[running[-1]] -= elapsed

        return call

    with ExitStack() as patches:
        for part, places in _PARTS.items():
            for owner, name in places:
                wrapped = timed(part, getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, wrapped))
        total = seconds(work)
    spent["The rest"] += total
    return spent


def main() -> None:
    listener.set(lambda *progress: None)
    model, ids = base("smollm2"), token_ids(512)
    runs = {name: (partial(bare, model, ids), w) for name, w in capture_works(model, ids).items()}
    columns = []
    for baseline, work in [*runs.values(), comparison_works("float32", ids)]:
        seconds(work)
        columns.append([(seconds(baseline), _own_seconds(work)) for _ in range(_ROUNDS)])
    print(f"| Part | {' | '.join(runs)} | Comparison, float32 |")
    for part in (*_PARTS, "The rest"):
        shares = (statistics.median(s[part] / unit for unit, s in column) for column in columns)
        print(f"| {part} | {' | '.join(f'{share:.2f}' if share else '' for share in shares)} |")


if __name__ == "__main__":
    main()
