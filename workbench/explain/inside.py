"""Look inside a module: which operation leaves the range, or runs in too few bits."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from workbench.base.errors import UsageError
from workbench.base.text import listing, number
from workbench.checkpoint.experts import is_experts
from workbench.checkpoint.lazy import LazyModel
from workbench.engines.task import Task
from workbench.explain.patterns import Explanation
from workbench.metrics.dtypes import limits, unit_roundoff
from workbench.metrics.findings import SideName
from workbench.metrics.observation import Observation
from workbench.replay.pinning import Focus, Pinning
from workbench.replay.replay import Replay
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT, Operation, is_within

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul")
_DIVISIONS = ("div", "rsqrt", "reciprocal", "log")


def run_and_watch(side: Side, name: SideName, trace: Trace, module: str) -> list[Operation]:
    """The operations of the side itself, run once more on the same tokens."""
    task = replace(Task.following(trace.manifest), level="logits", watch=[module])
    with side.session(name.upper()) as session:
        again = session.run(task)
    if again.failed and not again.manifest.operations:
        error = str(again.manifest.outcome.error).rstrip(".")
        raise UsageError(f"{name.upper()} did not run again ({error}). Capture it anew.")
    return list(again.manifest.operations)


def reference_operations(
    replay: Replay, module: str, last: int | None = None, focus: Focus | None = None
) -> list[Operation]:
    """Those of the reference in the side's dtype, on the recorded inputs up to the `last` step."""
    inner = [name for name in replay.trace.modules if is_within(name, module)]
    steps = None if last is None else last + 1
    asked = Pinning(inner, watch=[module], focus=focus, steps=steps, keeps_nonfinite=True)
    with replay.showing("looking inside"):
        return replay.run(replay.model(replay.dtype, replay.attention), asked).watcher.operations


def overflow_survey(replay: Replay, seen: Observation, clean: SideName) -> list[Operation]:
    """The reference in this side's dtype, fed the values of the side that is finite.

    In the broken run the first NaN hides every later overflow. Here none hides another.
    """
    fed = Replay(replay.reference, replay.side, seen.traces[clean], seen.nonfinite[clean])
    lazy = replay.model(replay.dtype, replay.attention)
    return survey(fed.with_cache(None), lazy, seen.ranges[clean].past_fp16)[0]


def survey(
    replay: Replay, lazy: LazyModel, large: Collection[str]
) -> tuple[list[Operation], set[str]]:
    """A model's overflows on a trace's values, and the modules that ran. Of the linears, only those
    in `large` can overflow, so only they are computed.
    """
    modules = replay.trace.modules.items()
    judged = [name for name, m in modules if not m.leaf or is_experts(name) or name in large]
    with replay.showing("looking for overflows"):
        pins = replay.run(lazy, Pinning(judged, watch=[ROOT]))
    return worst_overflows(pins.watcher.operations), pins.called


def worst_overflows(operations: Iterable[Operation]) -> list[Operation]:
    """The largest overflow of each module, in order of first appearance."""
    worst: dict[str, Operation] = {}
    for op in operations:
        if op.born and (op.true_max_abs or 0) > limits(op.dtype).max:
            known = worst.setdefault(op.module, op)
            worst[op.module] = max(known, op, key=lambda o: o.true_max_abs or 0)
    return list(worst.values())


def operation_name(op: Operation) -> str:
    """Attention's first product is the one that readers know by name."""
    code = op.code.lower().partition("=")[2] or op.code.lower()
    if op.name in _PRODUCTS and "query" in code and "key" in code:
        return "q.k product (matmul of query and key)"
    return "matmul" if op.name in _PRODUCTS else op.name.strip("_")


def first_origin(operations: list[Operation], module: str | None) -> Operation | None:
    """The first of the module's own operations to make inf or NaN out of finite values."""
    return next((op for op in operations if op.born and op.module == module), None)


def out_of_range(operations: list[Operation], module: str) -> Explanation | None:
    op = first_origin(operations, module)
    if op is None:
        return None
    limit, subject = limits(op.dtype).max, f"Its {operation_name(op)} at {op.source}"
    if (op.true_max_abs or 0) > limit:
        sizes = f"{number(op.true_max_abs or 0)}, past {op.dtype}'s {number(limit)}"
        return Explanation("overflow", f"{subject} reaches {sizes}", ("overflow", op.dtype))
    if op.name.strip("_") in _DIVISIONS and op.dtype == "float16":
        return Explanation(
            "underflow",
            f"{subject} meets a value that float16 flushed to zero",
            ("flushed_divisor",),
        )
    return None


def other_overflows(overflows: list[Operation], trace: Trace, culprit: str | None) -> str:
    """'; layers 6 and 9 overflow too, up to 879,447', or nothing."""
    others = [op for op in overflows if op.module != culprit and op.module in trace.modules]
    if not others:
        return ""
    peak = number(max(op.true_max_abs or 0 for op in others))
    modules = [trace.modules[op.module] for op in others]
    layers = sorted({m.layer for m in modules if m.layer is not None})
    where = [f"layer{'s' * (len(layers) > 1)} {listing(layers, 16)}"] if layers else []
    where += [m.name or "the root" for m in modules if m.layer is None]
    return f"; there is overflow in {listing(where)} too, up to {peak}"


def narrow_operation(
    actual: list[Operation], expected: list[Operation], module: str, dtype: str
) -> Operation | None:
    """An operation of the module that runs in fewer bits than the reference's of that name."""
    usual: dict[str, float] = {}
    for op in (op for op in expected if op.module == module):
        usual[op.name] = max(usual.get(op.name, 0.0), unit_roundoff(op.dtype))
    for op in (op for op in actual if op.module == module):
        allowed = usual.get(op.name, unit_roundoff(dtype))
        if op.name == "_to_copy":
            allowed = unit_roundoff(dtype)
        if unit_roundoff(op.dtype) > allowed:
            return op
    return None
