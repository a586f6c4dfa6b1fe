"""The cure in a sentence: one that was run, or else what is known to work and what to try."""

from __future__ import annotations

from workbench.base.text import count, listing, module_name
from workbench.metrics.findings import SideName, other_side
from workbench.metrics.question import differing_causes
from workbench.search.trials import Trial
from workbench.verdict.summary import sentences
from workbench.verdict.trigger import quoted
from workbench.views.comparison import Comparison

_MOST_SETTINGS = 3


def remedy(comparison: Comparison) -> str:
    search, triage, verdict = comparison.cure, comparison.triage, comparison.verdict
    helpful = [trial for trial in search.ranked if trial.helps] if search else []
    if helpful:
        return _proved(helpful, comparison.seen.is_audit)
    if triage and triage.working:
        return "Use the nearest working command, below. That was run, and it is right."
    if verdict.status in ("agree", "inconclusive") or comparison.seen.b.is_rollouts:
        return ""
    advice = _advice(comparison)
    if verdict.status == "failed":
        return advice
    if search and search.trials:
        return sentences(f"No cure among the {count(len(search.trials), 'change')} tried.", advice)
    if search and not search.obstacle:
        return sentences(advice, search.overview)
    if comparison.cure_obstacle:
        return sentences(advice, f"No change was run, since {comparison.cure_obstacle}.")
    return sentences(
        advice, "No change has been run yet: `result.find_cure()` tries the likely ones."
    )


def _proved(helpful: list[Trial], is_audit: bool) -> str:
    best = helpful[0]
    change = f"set `{best.typed}`" if best.is_simple else best.change
    side = f" in {best.side.upper()}" if best.side and not is_audit else ""
    outcome = "the fault is gone" if best.cured else "the output is better, and not cured"
    outcome += ", though the text still differs" * best.partial
    has_better = best.partial and any(trial.cured and not trial.partial for trial in helpful)
    further = "A longer cure, below, restores the text too." * has_better
    return sentences(f"{change}{side}.", f"That was run, and {outcome}.", further)


def _advice(comparison: Comparison) -> str:
    verdict, seen = comparison.verdict, comparison.seen
    module = module_name(verdict.module or "")
    if verdict.side not in ("a", "b"):
        return ""
    side: SideName = "a" if verdict.side == "a" else "b"
    if verdict.kind == "inputs":
        return "Make the tokenizer, the chat template and the prompt give the same tokens."
    if verdict.kind == "weights" and verdict.module is not None:
        return f"Restore the weights of {module} from a good copy, or convert them again."
    if comparison.evidence.checkpoint_errors and not _asked_of(comparison, side):
        return "Make config.json and the checkpoint's tensors agree."
    fix = f"Fix the code, kernel or setting that computes {module}." * bool(
        verdict.kind == "arithmetic" and verdict.module
    )
    if seen.is_audit:
        return fix
    right = other_side(side).upper()
    if verdict.status == "failed":
        asked = _asked_of(comparison, side)
        return f"{right} runs without {quoted(asked)}: leave that out." if asked else ""
    names = differing_causes(seen.settings)
    if not 0 < len(names) <= _MOST_SETTINGS:
        return fix
    theirs = {s.name: (s.group, getattr(s, other_side(side))) for s in seen.settings if s.differs}
    ways = [_as_typed(name, *theirs.get(name, ("", None))) for name in names]
    return sentences(fix, f"{right} is right, with {listing(ways)}.")


def _as_typed(name: str, group: str, value: str | None) -> str:
    if value is None:
        return f"no `{name}`" if group else f"its {name}"
    return f"{name} {value}" if group == "environment" else f"`{name}={value}`"


def _asked_of(comparison: Comparison, side: SideName) -> list[str]:
    """The settings that one side was given and the other was not."""
    asked = (s for s in comparison.seen.settings if s.group == "asked" and s.differs)
    names = [s.name for s in asked if getattr(s, side) and s.name != "model"]
    return [] if comparison.seen.is_audit else names
