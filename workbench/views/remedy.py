"""The cure in a sentence: one that was run, or else what is known to work and what to try."""

from __future__ import annotations

from workbench.base.text import count, listing, module_name
from workbench.metrics.findings import SideName, other_side
from workbench.metrics.question import differing_causes
from workbench.search.trials import Trial
from workbench.verdict.summary import sentences
from workbench.views.comparison import Comparison

_MOST_SETTINGS = 3


def remedy(comparison: Comparison) -> str:
    search, triage, verdict = comparison.cure, comparison.triage, comparison.verdict
    helpful = [trial for trial in search.ranked if trial.helps] if search else []
    if helpful:
        rest = "The other side has a fault too." * (verdict.side == "both")
        return sentences(_proved(helpful, comparison.seen.is_audit), rest)
    if triage and triage.working:
        return "Use the nearest working command, below. That was run, and it is right."
    if verdict.status in ("agree", "inconclusive") or comparison.seen.b.is_rollouts:
        return ""
    if verdict.status == "failed":
        return _after_a_failure(comparison)
    advice = _advice(comparison)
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
    outcome += ", though the two outputs still differ" * best.partial
    has_better = best.partial and any(trial.cured and not trial.partial for trial in helpful)
    further = "A longer change, below, makes them agree." * has_better
    return sentences(f"{change}{side}.", f"That was run, and {outcome}.", further)


def _advice(comparison: Comparison) -> str:
    verdict, seen = comparison.verdict, comparison.seen
    module = module_name(verdict.module or "")
    if verdict.side not in ("a", "b"):
        return ""
    side: SideName = "a" if verdict.side == "a" else "b"
    if verdict.kind == "inputs":
        return "Give both the same inputs: tokenizer, chat template, prompt and adapter."
    if verdict.kind == "weights" and verdict.module is not None:
        right = "the checkpoint's" if seen.is_audit else "the other side's"
        return f"Make the weights of {module} {right}: load, merge or convert them again."
    is_code = verdict.kind == "arithmetic" and verdict.module and not verdict.trigger
    fix = f"Fix the code, kernel or setting that computes {module}." if is_code else ""
    names = differing_causes(seen.settings)
    if seen.is_audit or not 0 < len(names) <= _MOST_SETTINGS:
        return fix
    theirs = {s.name: (s.group, getattr(s, other_side(side))) for s in seen.settings if s.differs}
    asked = (s for s in seen.settings if s.group == "asked" and getattr(s, other_side(side)))
    theirs |= {s.name: (s.group, getattr(s, other_side(side))) for s in asked}  # as one types it
    ways = [_as_typed(name, *theirs.get(name, ("", None))) for name in names]
    other = other_side(side).upper()
    return sentences(fix, f"Side {other}, with {listing(ways)}, shows no such fault.")


def _after_a_failure(comparison: Comparison) -> str:
    seen = comparison.seen
    if comparison.evidence.checkpoint_errors:
        return "Fix the error that `workbench check` finds."
    asked = [s for s in seen.settings if s.group == "asked" and s.differs]
    ran = [side for side, trace in seen.traces.items() if not trace.failed]
    if seen.is_audit or not (ran and asked):
        return (
            "" if comparison.triage else "`workbench triage` looks for a setting that is to blame."
        )
    ways = [_as_typed(setting.name, setting.group, getattr(setting, ran[0])) for setting in asked]
    return f"Side {ran[0].upper()} runs, with {listing(ways)}. Take that over."


def _as_typed(name: str, group: str, value: str | None) -> str:
    if value is None:
        return f"no `{name}`" if group else f"its {name}"
    return f"{name} {value}" if group == "environment" else f"`{name}={value}`"
