"""When two configurations differ in several settings, find the one that matters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from workbench.base.privacy import Scrubber
from workbench.base.text import listing, printable
from workbench.config.settings import Config
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.verdict.summary import Verdict

_BROKEN = ("collapse", "diverge", "failed")
# These mean something only to their own engine, so they change along with it.
_ENGINE_BOUND = ("kernel", "attention", "python", "transformers", "lora", "arg.", "gap.")


@dataclass(frozen=True)
class Run:
    change: str
    verdict: Verdict


@dataclass(frozen=True, repr=False)
class Bisection:
    settings: tuple[str, ...]  # those that the fault needs; empty if none was found
    summary: str
    runs: tuple[Run, ...]

    def __repr__(self) -> str:
        lines = [f"{run.verdict.status:13}{run.change}" for run in self.runs]
        labels = dict.fromkeys(label for run in self.runs for label in run.verdict.labels)
        lines += [f"Label: {label}" for label in labels]
        return printable(Scrubber().text("\n".join([*lines, "", self.summary])))


def _groups(good: dict[str, str], bad: dict[str, str]) -> dict[str, list[str]]:
    keys = [key for key in {**good, **bad} if good.get(key) != bad.get(key)]
    bound = [key for key in keys if key.startswith(_ENGINE_BOUND)] if "engine" in keys else []
    return {key: [key, *(bound if key == "engine" else [])] for key in keys if key not in bound}


def _mixed(
    base: dict[str, str], other: dict[str, str], keys: list[str]
) -> Iterator[tuple[str, str]]:
    for key in {**base, **other}:
        value = (other if key in keys else base).get(key)
        if value is not None:
            yield key, value


def separate(
    sides: Sequence[Side],
    traces: tuple[Trace, Trace],
    first: Verdict,
    judge: Callable[[Trace, Side], Verdict],
) -> Bisection:
    """`first` is the verdict on the two sides. `judge` holds a changed side against a trace."""
    runs = [Run("A against B", first)]
    if first.status not in _BROKEN or first.side == "both":
        why = "Both sides are at fault" if first.side == "both" else "No fault was found"
        return Bisection((), f"{why}, so there is nothing to separate.", tuple(runs))
    swapped = first.side == "a"
    working, broken = sides[::-1] if swapped else sides
    reference = traces[swapped]
    good, bad = working.config.pairs(), broken.config.pairs()
    groups = _groups(good, bad)
    needed: list[str] = []
    untested: list[str] = []
    waiting = list(groups)
    while waiting:
        name = waiting.pop(0)
        trial = dict(_mixed(bad, good, groups[name]))
        if trial == good:
            needed.append(name)
            continue
        side = dataclasses.replace(broken, config=Config.from_pairs(list(trial.items())))
        verdict = judge(reference, side)
        runs.append(Run(f"with {name}={good.get(name, 'its default')}", verdict))
        if verdict.status in _BROKEN and verdict.kind == first.kind:
            # What was taken back just now may be what left an earlier run unclear.
            bad, waiting, untested = trial, [*waiting, *untested], []
        else:
            (needed if verdict.status == "agree" else untested).append(name)
    named = listing(f"{name}={bad.get(name, 'its default')}" for name in needed)
    summary = f"The setting that matters is {named}."
    if len(needed) != 1:
        summary = (
            f"The fault needs {named} together." if needed else "No setting was proved to matter."
        )
    if untested:
        summary += f" Changing {listing(untested)} gave no clear answer."
    return Bisection(tuple(needed), summary, tuple(runs))
