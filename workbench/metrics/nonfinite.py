"""Find where inf and NaN originate, as opposed to where they merely arrive.

A value originates in a module if nothing that the module received, from its caller or from its
children, was non-finite. Attention carries a bad value to later tokens and steps, so a module that
has received one stays excused for that prompt.
"""

from __future__ import annotations

from dataclasses import dataclass

from workbench.base.text import number
from workbench.metrics.dtypes import limits
from workbench.metrics.findings import Finding, SideName, at_row, span_of
from workbench.metrics.ranges import Ranges
from workbench.trace.schema import ROOT, Record, enclosing

_ANY_PROMPT = -1


@dataclass(frozen=True)
class NonFinite:
    findings: list[Finding]
    tainted: dict[tuple[str | None, int], int]  # module and prompt, to the order from which it is

    def excuses(self, record: Record, prompt: int) -> bool:
        """Whether this tensor's error, for this prompt, descends from a non-finite value."""
        keys = ((record.owner, prompt), (record.owner, _ANY_PROMPT))
        return any(self.tainted.get(key, record.order + 1) <= record.order for key in keys)


def _counterparts(record: Record, theirs: Ranges) -> list[Record]:
    """A side that ran in one pass has all its tokens in the first step."""
    return theirs.trace.find(record.key) or theirs.trace.find((0, *record.key[1:]))


def is_mask(record: Record, ours: Ranges, theirs: Ranges) -> bool:
    """A -inf that both sides hold, and that one of them cannot owe to float16, is deliberate."""
    counterparts = _counterparts(record, theirs)
    extents = [ours.of(record), *map(theirs.of, counterparts[:1])]
    return (
        bool(counterparts)
        and all(0 < extent.minus_inf == extent.nonfinite for extent in extents)
        and {record.ran_in, counterparts[0].ran_in} != {"float16"}
    )


def find_nonfinite(ours: Ranges, theirs: Ranges, side: SideName) -> NonFinite:
    trace = ours.trace
    tainted: dict[tuple[str | None, int], int] = {}
    from_padding: dict[tuple[str | None, int], Finding] = {}
    first_in_padding: dict[int, Finding] = {}
    findings = []
    records = [record for record in trace.manifest.tensors if record.run == 0]
    records = [r for r in records if ours.of(r).has_nonfinite]
    for record in sorted(records, key=lambda r: (r.order, r.rank)):
        extent, rows = ours.of(record), trace.rows(record)
        if is_mask(record, ours, theirs):
            continue
        receiver = record.parent if record.io == "out" else record.module
        for row in extent.bad_padding:
            prompt = rows.prompt[row] if rows else _ANY_PROMPT
            if prompt not in first_in_padding:
                why = "It starts in a padded row, and spreads to real tokens from there"
                origin = _origin(ours, theirs, side, record, row)
                first_in_padding[prompt] = origin.replace(why=why, pattern=("padded_row",))
            if record.io == "out":
                from_padding.setdefault((receiver, prompt), first_in_padding[prompt])
        for row in extent.bad_rows:
            prompt = rows.prompt[row] if rows else _ANY_PROMPT
            prompts = [prompt] if rows else range(len(trace.manifest.sequences))
            # In compiled code it can arrive unseen, by the residual stream.
            is_carried = record.owner in trace.spans and (ROOT, prompt) in tainted
            if not is_carried and all(
                (record.owner, p) not in tainted for p in (*prompts, _ANY_PROMPT)
            ):
                earlier = from_padding.get((record.owner, prompt))
                findings.append(earlier or _origin(ours, theirs, side, record, row))
            # A caller that was not recorded hands the value on unseen.
            outer = (
                enclosing(receiver, trace.sites)
                if receiver and receiver not in trace.sites
                else None
            )
            for module in (record.owner, receiver, receiver if outer is None else outer):
                tainted.setdefault((module, prompt), record.order)
    if min(trace.manifest.detail.filters.get("tokens", [0])) > 0:
        # An attention may have had it from an earlier token, which was not recorded.
        findings = [f for f in findings if trace.modules[str(f.module)].leaf]
    return NonFinite(findings, tainted)


def _origin(ours: Ranges, theirs: Ranges, side: SideName, record: Record, row: int) -> Finding:
    extent, limit = ours.of(record), limits(record.ran_in).max
    # Only float16 is narrow enough for a healthy model to overflow on the way to a NaN.
    overflow = record.ran_in == "float16" or extent.inf > 0
    what = f"is the first to give {'inf' if extent.inf else 'NaN'}, from finite inputs"
    if record.io == "in" and record.owner in ours.trace.spans:
        what += f", in compiled code that runs {span_of(ours.trace, record)}"
    finding = at_row(ours.trace, side, record, row, "overflow" if overflow else "arithmetic", what)
    true = max((theirs.of(other).max_abs for other in _counterparts(record, theirs)), default=0.0)
    if true > limit:
        why = f"The other side reaches {number(true)} there, past {record.ran_in}'s {number(limit)}"
        finding = finding.replace(why=why, pattern=("overflow", record.ran_in))
    return finding.replace(birth=True)
