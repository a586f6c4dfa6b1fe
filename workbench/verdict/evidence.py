"""A status with all that it rests on, as plain data that the views can show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from workbench.base.text import count
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Check, Finding, SideName, at_module, ranked
from workbench.metrics.jumps import first_suspect
from workbench.metrics.observation import Observation
from workbench.metrics.question import is_lossy_by_choice
from workbench.replay.band import Spread
from workbench.replay.logprobs import Scored
from workbench.replay.pair import Replayed
from workbench.replay.states import CLEAN, FAULTY, Added, State, unjudged
from workbench.trace.schema import Operation
from workbench.verdict.coverage import checks_of, closer_look, notes_of
from workbench.verdict.gaps import States, find_gaps
from workbench.verdict.rules import Gap, Status, decide
from workbench.verdict.tested import Tested, reach_of

_DOUBTED = unjudged(
    "they differ from a reference that may itself be wrong",
    "Judge the traces again under another, unpatched release of the model's code.",
)


@dataclass(frozen=True)
class Evidence:
    status: Status
    findings: Sequence[Finding]
    gaps: Sequence[Gap]
    states: States
    complete: bool  # every site of both sides was judged
    added: Mapping[SideName, Mapping[str, Added]]
    band: Mapping[str, Spread]  # a sound model's divergence, at each block
    unrepeatable: Sequence[Finding]
    suspect: Finding | None  # where to look, when nothing is proved
    closer_look: str | None  # after fingerprints: the layers to capture in full
    checks: Sequence[Check]
    notes: Sequence[str]
    tested: Tested
    scored: Mapping[SideName, Scored] = field(default_factory=dict)  # sides with only logprobs
    trigger: tuple[str, ...] = ()
    trigger_sentence: str | None = None  # what a triage's runs show, in words
    # What explaining adds.
    overflows: Sequence[Operation] = ()  # the worst in each module
    operations: Sequence[Operation] = ()  # of the culprit
    operations_rerun: bool = False  # those are the side's own, and not a sound module's
    cost: Mapping[str, float] = field(default_factory=dict)  # of quantising, per module


def weigh(seen: Observation, replayed: Replayed) -> Evidence:
    failed, findings = seen.a.failed or seen.b.failed, ranked(replayed.findings)
    states = {side: site_states(seen, replayed, side, findings) for side in seen.traces}
    gaps, complete = find_gaps(seen, replayed, states), replayed.is_complete(seen)
    harmful = seen.harmful and not (complete and not findings and _is_down_to_ties(seen, gaps))
    if replayed.scored and seen.harm and not findings:  # a phase is then as little as one token
        harmful &= seen.harm.kl > t.COLLAPSE_KL
    suspect = None if failed or complete else _unproved(seen, replayed) or first_suspect(seen)
    layers, advice = closer_look(seen, next(iter(findings), suspect))
    return Evidence(
        status=decide(failed, findings, harmful, gaps),
        findings=findings,
        gaps=gaps,
        states=states,
        complete=complete,
        added={side: _added(replayed, side, findings) for side in replayed.judged},
        band=replayed.band,
        unrepeatable=[leap for leaps in replayed.leaps.values() for leap in leaps],
        suspect=suspect,
        closer_look=layers,
        checks=checks_of(seen, replayed),
        notes=notes_of(seen, replayed) + advice,
        tested=reach_of(seen),
        scored=replayed.scored,
        trigger=next((s.trigger for s in replayed.scored.values() if s.findings), ()),
    )


def with_checkpoint_errors(evidence: Evidence, errors: Sequence[str]) -> Evidence:
    """`errors` are what `check` found. The prompts may not have reached them."""
    gaps = list(evidence.gaps)
    if errors:
        why = f"it has {count(len(errors), 'error')}, such as this: {errors[0].rstrip('.')}"
        gaps.insert(0, Gap("the checkpoint", why, "Run `workbench check` for all of them."))
    was = evidence.status
    return replace(
        evidence,
        status=decide(was == "failed", evidence.findings, was == "collapse", gaps),
        gaps=gaps,
        checks=[Check("The checkpoint", True, count(len(errors), "error")), *evidence.checks],
    )


def _unproved(seen: Observation, replayed: Replayed) -> Finding | None:
    """The first module that differs from the reference, though that is no proof of a fault."""
    for side, judged in reversed(replayed.judged.items()):
        trace = seen.traces[side]
        differing = (n for n in trace.sites if n in judged.added and judged.added[n].excess > 1)
        for name in (n for n in differing if replayed.state(side, n).name == "unjudged"):
            return at_module(trace, side, name, "arithmetic", "differs from the reference")
    return None


def _added(replayed: Replayed, side: SideName, findings: Sequence[Finding]) -> dict[str, Added]:
    """Rows with an inf or NaN are not measured. A module that had only those has no figure, and
    one that made them has added without bound.
    """
    origins = {f.module for f in findings if f.side == side and f.birth}
    return {
        name: replace(added, error=math.inf) if name in origins else added
        for name, added in replayed.judged[side].added.items()
        if name in origins or added.error or replayed.state(side, name).name != "unjudged"
    }


def site_states(
    seen: Observation, replayed: Replayed, side: SideName, findings: Sequence[Finding]
) -> dict[str, State]:
    """A site is faulty where a finding stands, whichever step made it."""
    found = {f.module: _DOUBTED if f.doubted else FAULTY for f in findings if f.side == side}
    states = {site.module.name: replayed.state(side, site.module.name) for site in seen.sites}
    # The replay's own word can have been moved to the other side, or to an earlier module.
    return {
        name: found.get(name, CLEAN if state == FAULTY else state) for name, state in states.items()
    }


def _is_down_to_ties(seen: Observation, gaps: Sequence[Gap]) -> bool:
    """Whether only tokens that went to other experts take a short phase past the bound. Every
    router was proved right on its own input, so rounding alone sent them there.
    """
    harm = seen.harm
    if harm is None or harm.nonfinite or not harm.has_kl or is_lossy_by_choice(seen.a, seen.b):
        return False
    return max(harm.kl, harm.kl_same_routes) <= t.COLLAPSE_KL and not any(g.matters for g in gaps)
