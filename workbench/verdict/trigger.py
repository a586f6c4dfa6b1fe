"""What a fault needs in order to show, and the sentence that says so."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from workbench.base.text import listing
from workbench.config.conditions import Conditions
from workbench.verdict.evidence import Evidence

RIGHT_ALONE = "Each prompt alone is right."


def failing_sets(outcomes: Mapping[Conditions, bool]) -> tuple[Conditions, ...]:
    """The smallest sets of serving conditions under which a side was wrong. Each is enough.

    `outcomes` says whether the side was right under each set that ran. Unless it was right on
    prompts that ran alone, no condition has been shown to matter, and the answer is the empty set.
    """
    if not outcomes.get(()):
        return ((),)
    wrong = sorted((names for names, is_right in outcomes.items() if not is_right), key=len)
    return tuple(names for names in wrong if not any({*other} < {*names} for other in wrong))


def quoted(terms: Iterable[str]) -> str:
    return listing([f"`{term}`" for term in terms])


def trigger_words(ways: Sequence[Sequence[str]]) -> str:
    """Each of the `ways` is enough to bring the fault about, and needs all of its terms."""
    each = [quoted(way) + " together" * (len(way) > 1) for way in ways]
    if len(each) == 1:
        return f"Trigger: {each[0]}."
    joint = ", or " if any(len(way) > 1 for way in ways) else " or "
    return f"Trigger: {joint.join(each)}; {'either' if len(each) == 2 else 'any one'} is enough."


def trigger_sentence(evidence: Evidence) -> str | None:
    """A triage brings its own sentence. Without one, all that is known is how a side's logprobs
    fared under each set of conditions: nothing was run with a condition switched off.
    """
    if evidence.trigger_sentence or not evidence.trigger:
        return evidence.trigger_sentence
    found = (failing_sets(s.outcomes) for s in evidence.scored.values() if s.findings)
    return f"{trigger_words(next(found, [evidence.trigger]))} {RIGHT_ALONE}"
