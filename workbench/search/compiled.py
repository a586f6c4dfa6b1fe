"""Follow up a side that was recorded compiled. If it is wrong: does that need the compiler, and
which module of the span is it? If it is right: does a span hide a small fault?
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from workbench.config.selection import Filters
from workbench.config.settings import OFF
from workbench.engines.spec import spec_of
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.metrics.findings import SIDES, Check, Code, Finding, SideName
from workbench.replay.results import ModuleResult, Reason
from workbench.runner.pair import record
from workbench.runner.sides import Side
from workbench.search.changes import hookable, removal
from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT, in_any_layer, is_block, is_within

# Judges a case again, with another run of one side.
Rejudge = Callable[[Investigation, SideName, Side, Trace], Investigation]
COMPILE = "compile"  # the trigger
_NOT_ITS_CODE = ("inputs", "weights")


def followed_up(case: Investigation, rejudge: Rejudge) -> Investigation:
    for name in reversed(SIDES):
        side, trace = case.sides[name], case.seen.traces[name]
        if side.trace is None and hides_modules(case, name):
            title, task = f"{name.upper()}, every module", replace(_again(trace), eagerly=True)
            eager = rejudge(case, name, side, record(side, title, task))
            case = with_every_module(case, eager, name)
    findings = case.evidence.findings
    return _with_its_trigger(case, findings[0], rejudge) if findings else case


def hides_modules(case: Investigation, side: SideName) -> bool:
    """A span is judged against the whole residual stream, so one small term of it can be wrong."""
    evidence = case.evidence
    is_settled = evidence.status == "failed" or any(
        finding.side == side or finding.kind == "inputs" for finding in evidence.findings
    )
    return not is_settled and case.seen.traces[side].manifest.detail.compiled


def with_every_module(case: Investigation, eager: Investigation, side: SideName) -> Investigation:
    """`eager` is of the same loaded model, with its Python under hooks. What it finds counts for
    the compiled side only if the two give the same logits.
    """
    evidence, name = eager.evidence, f"Every module of {side.upper()}"
    is_other = any(gap.code is Code.OTHER_WITHOUT_HOOKS for gap in evidence.gaps)
    is_wrong = any(finding.side == side for finding in evidence.findings)
    if evidence.status == "failed":
        why = f"an eager capture failed ({eager.seen.traces[side].manifest.outcome.error})"
        check = Check(name, False, why)
    elif is_other:
        check = Check(name, False, "uncompiled, it gives other logits, so that is another run")
    elif is_wrong:
        return eager
    else:
        check = Check(name, True, "captured again uncompiled, and none is wrong")
    checks = [*case.evidence.checks, check]
    return replace(case, evidence=replace(case.evidence, checks=checks))


def _with_its_trigger(case: Investigation, first: Finding, rejudge: Rejudge) -> Investigation:
    """The side is run once more, uncompiled. If that is as wrong, its finer trace is the answer."""
    if first.module is None or first.kind in _NOT_ITS_CODE:
        return case
    side, trace = case.sides[first.side], case.seen.traces[first.side]
    if side.trace is not None or not trace.manifest.detail.compiled:
        return case
    plain = replace(side, config=hookable(side.config.changed(removal(side.config, [COMPILE]))))
    with plain.session(f"{first.side.upper()} uncompiled") as session:
        eager = rejudge(case, first.side, plain, session.run(_again(trace)))
    if _is_right(eager, first.side):
        case = _narrowed(case, first, eager.seen.traces[first.side], rejudge)
        sentence = f"Trigger: `{COMPILE}`. With `{COMPILE}={OFF}` every module is right."
        trigger = (*dict.fromkeys([*case.evidence.trigger, COMPILE]),)
        known = case.evidence.trigger_sentence
        evidence = replace(case.evidence, trigger=trigger, trigger_sentence=known or sentence)
        return replace(case, evidence=evidence)
    is_alike = eager.evidence.status == case.evidence.status
    if is_alike and any(finding.side == first.side for finding in eager.evidence.findings):
        note = f"Uncompiled, {case.seen.name(first.side)} is as wrong, so that run is shown."
        return replace(eager, evidence=replace(eager.evidence, notes=[note, *eager.evidence.notes]))
    return case


def _again(trace: Trace, uncompiled: list[str] | None = None) -> Task:
    detail = trace.manifest.detail
    met = {name: None for sequence in trace.manifest.sequences for name in sequence.conditions}
    return replace(
        Task.following(trace.manifest),
        level=detail.level,
        filters=cast(Filters, detail.filters),
        uncompiled=uncompiled or [],
        conditions=[[*met]] if met else None,
    )


def _is_right(case: Investigation, side: SideName) -> bool:
    evidence = case.evidence
    is_accused = any(finding.side == side for finding in evidence.findings)
    is_judged = evidence.complete or evidence.status == "agree"
    return evidence.status != "failed" and is_judged and not is_accused


def in_every_layer(trace: Trace, module: str) -> list[str]:
    return [name for name in trace.modules if in_any_layer(name) == in_any_layer(module)]


def _in_span(compiled: Trace, eager: Trace, finding: Finding) -> list[str]:
    """The modules that end within a finding's span, the smallest first."""
    end = next(r for r in compiled.records() if (r.step, r.order) == (finding.step, finding.order))
    start = compiled.output_before(end)
    order = [r for r in eager.records() if r.step == end.step]
    places = [record.place for record in order]
    if end.place not in places or (start and start.place not in places):
        return []
    between = order[places.index(start.place) + 1 if start else 0 : places.index(end.place)]
    names = dict.fromkeys(r.module for r in between if r.io == "out" and r.module != ROOT)
    sizes = {name: sum(is_within(other, name) for other in eager.modules) for name in names}
    return sorted((name for name in names if name not in compiled.sites), key=sizes.__getitem__)


def _narrowed(case: Investigation, first: Finding, eager: Trace, rejudge: Rejudge) -> Investigation:
    """A span that runs through several modules is laid on the one that, left uncompiled in every
    layer, makes the side right. One within a single module needs no such search.
    """
    side, trace = case.sides[first.side], case.seen.traces[first.side]
    if first.phase is None or not spec_of(side.config).transformers_modules:
        return case
    if not (first.module == ROOT or is_block(str(first.module))):
        return case
    with side.session(f"{first.side.upper()} partly uncompiled") as session:
        for name in _in_span(trace, eager, first):
            run = session.run(_again(trace, in_every_layer(trace, name)))
            if run.failed:  # as under fullgraph=True
                break
            if _is_right(rejudge(case, first.side, side, run), first.side):
                return _laid_on(case, first, name)
    return case


def _laid_on(case: Investigation, first: Finding, name: str) -> Investigation:
    why = "It is the smallest module that makes the side right when it is left uncompiled"
    layer = case.seen.traces[first.side].modules[name].layer
    named = first.replace(module=name, layer=layer, why=". ".join(filter(None, [why, first.why])))
    results = {side: dict(own) for side, own in case.evidence.results.items()}
    own = results[first.side]
    own[name], own[str(first.module)] = (
        own[str(first.module)],
        ModuleResult(Reason.AFTER_A_COMPILED_FAULT),
    )
    findings = [named, *case.evidence.findings[1:]]
    return replace(case, evidence=replace(case.evidence, findings=findings, results=results))
