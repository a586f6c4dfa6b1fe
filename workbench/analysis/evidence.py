"""What the diagnosis adds to an observation, as plain data that the views can show."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.analysis.findings import Finding, SideName
from workbench.analysis.harm import Harm
from workbench.base.text import count, listing, number, percent, printable
from workbench.trace.schema import Operation


@dataclass(frozen=True)
class Added:
    """The error of one module's own work, on exactly the input that it had."""

    error: float  # the worst token's, relative
    allowed: float  # what rounding may add here
    typical: float  # the median token's, with no allowance for numbers too small to store
    local_kl: float | None = None  # for a module that gives logits

    @property
    def excess(self) -> float:
        """Above 1, the module is at fault."""
        return self.error / self.allowed


@dataclass(frozen=True)
class Check:
    """One step of the method, and what came of it."""

    name: str
    ran: bool
    detail: str


@dataclass(frozen=True)
class Trial:
    """One attempt at a cure. It was run."""

    change: str
    cured: bool
    harm: Harm | None
    texts: tuple[str | None, ...] = ()
    recipe: str | None = None  # a command or a few lines of Python
    error: str | None = None


def _harm_words(harm: Harm | None) -> str:
    if harm is None or harm.nonfinite:
        return "non-finite logits"
    return f"KL {number(harm.kl)} with {percent(harm.top1)} of top tokens agreeing"


@dataclass(frozen=True, repr=False)
class CureSearch:
    before: Harm | None
    trials: tuple[Trial, ...]
    loads: int
    untried: tuple[str, ...] = ()  # for lack of budget
    obstacle: str | None = None  # why there could be no search

    @property
    def cures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.cured]

    @property
    def overview(self) -> str:
        if self.obstacle:
            return f"No cure was sought: {self.obstacle}."
        found = count(len(self.cures), "cure") if self.cures else "no cure"
        left = f" Not tried, for lack of budget: {listing(self.untried)}." if self.untried else ""
        return f"Found {found} in {count(self.loads, 'model load')}.{left}"

    def effect(self, trial: Trial) -> str:
        if trial.error:
            return f"It did not run: {trial.error}"
        text = "the same as" if trial.harm and trial.harm.same_text else "not the same as"
        return (
            f"Before: {_harm_words(self.before)}. After: {_harm_words(trial.harm)}; "
            f"the text is {text} the other side's."
        )

    def __repr__(self) -> str:
        lines = [self.overview]
        for trial in self.trials:
            lines += [f"{'Cure' if trial.cured else 'No cure'}: {trial.change}"]
            lines += [f"  {self.effect(trial)}"]
            if trial.cured and trial.recipe:
                lines += [f"    {line}" for line in trial.recipe.splitlines()]
        return printable("\n".join(lines))


@dataclass
class Evidence:
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    added: dict[SideName, dict[str, Added]] = field(default_factory=dict)
    replayed: bool = False  # every site of both sides was judged
    # A sound model's divergence, per site. Only the figure needs it, so it is measured on demand.
    band: Callable[[], dict[str, float]] = dict
    overflows: list[Operation] = field(default_factory=list)  # the worst in each module
    unrepeatable: list[Finding] = field(default_factory=list)
    cost: dict[str, float] = field(default_factory=dict)  # of quantising, per module
    suspect: Finding | None = None  # where to look, when nothing is proved
    closer_look: str | None = None  # after fingerprints: the layers to capture in full
    doubt: str | None = None  # why the lack of a finding would prove nothing
    cure: CureSearch | None = None
