"""From a replay's results to findings. Nothing here looks for a cause."""

from __future__ import annotations

from collections.abc import Mapping

from workbench.base.text import dtype_name, number, percent
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Finding, Where, at_module, at_row, span_of
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.replay import Replay
from workbench.replay.results import ModuleResult
from workbench.trace.reader import Trace

_MEASURED = {
    "channel": ", once its massive channels are scaled down",
    "added": ", in what it adds to the residual stream",
    "systematic": ", in one direction, token after token",
    "kl": ", in the logits of the likely tokens",
}


def findings_of(
    replay: Replay, errors: Mapping[str, ModuleErrors], results: Mapping[str, ModuleResult]
) -> list[Finding]:
    faulty = [errors[name] for name, result in results.items() if result.state == "faulty"]
    lossy = [own for own in errors.values() if _underflows(own)]
    return [as_sharding(replay, _finding(replay, own)) for own in faulty] + [
        _underflow(replay, own) for own in lossy
    ]


def as_sharding(replay: Replay, finding: Finding) -> Finding:
    """Wrong arithmetic in a module that the ranks share out, or on one rank alone."""
    records = replay.trace.records() if replay.trace.manifest.ranks > 1 else ()
    split = any(r.shard for r in records if finding.module in (r.module, r.parent))
    is_sharding = finding.kind == "arithmetic" and (split or replay.rank is not None)
    return finding.replace(kind="sharding") if is_sharding else finding


def _finding(replay: Replay, errors: ModuleErrors) -> Finding:
    first, row = errors.first_fault()
    record, error = first.record, errors.error(first.measure)
    allowed = percent(errors.allowed(first.measure))
    sizes = (
        f"as much as {percent(error)} off the float32 reference on the same input"
        f"{_MEASURED.get(first.measure, '')}; rounding explains up to {allowed}"
    )
    if not record.is_float:
        what = (
            "gives wrong indices"
            if record.io == "out"
            else f"passes wrong indices to {record.module}"
        )
    elif record.io == "in" and replay.trace.manifest.detail.compiled:
        what = f"is compiled, and {span_of(replay.trace, record)} it is {sizes}"
    elif record.io == "in":
        what = f"hands {record.module.removeprefix(f'{record.owner}.')} a value that is {sizes}"
    else:
        what = f"is {sizes}"
    finding = at_row(replay.trace, replay.side, record, row, "arithmetic", what)
    return finding.replace(error=error, places=_places(replay.trace, errors))


def _places(trace: Trace, errors: ModuleErrors) -> tuple[Where, ...]:
    found: dict[int, Where] = {}
    for measured in errors.measured:
        record, rows = measured.record, trace.rows(measured.record)
        for row in errors.wrong_rows(measured).tolist() if rows else ():
            if rows and not rows.padding[row] and rows.prompt[row] not in found:
                found[rows.prompt[row]] = Where(rows.prompt[row], record.order, rows.position[row])
    return tuple(found.values())


def _underflows(errors: ModuleErrors) -> bool:
    """Whether it is right for its dtype only because that cannot hold its small results."""
    is_forgiven = errors.error() <= errors.floor * t.MARGIN < errors.typical
    return is_forgiven and not errors.faulty and errors.typical > t.COLLAPSE_ERROR


def _underflow(replay: Replay, errors: ModuleErrors) -> Finding:
    what = f"loses {percent(errors.typical)} of the typical token's output"
    smallest = number(replay.measure.tiny)
    why = f"Its values lie far below {smallest}, where {dtype_name(replay.dtype)} runs out"
    finding = at_module(replay.trace, replay.side, errors.module, "underflow", what, why)
    return finding.replace(error=errors.typical)
