"""What a search for a cure tried, and what came of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from workbench.base.text import count, listing, number, percent, printable
from workbench.config.pairs import join_pairs
from workbench.engines.sizing import size_words
from workbench.metrics.harm import Harm
from workbench.metrics.tolerances import COLLAPSE_KL, MOST

_LONGEST_SIMPLE = 60  # characters


@dataclass(frozen=True)
class Drop:
    """The mean KL of some prompts, with all modules quantised and with a few left dense."""

    before: float
    after: float
    prompts: int
    emulated: bool

    def leaves(self, share: float) -> bool:
        return self.after <= share * self.before and self.after < self.before

    def __str__(self) -> str:
        return f"from {number(self.before)} to {number(self.after)}{' (emulated)' * self.emulated}"


@dataclass(frozen=True)
class Fused:
    """What an engine needs dense as well, since it runs these as one with modules of the set."""

    engine: str
    modules: tuple[str, ...]
    extra_bytes: int


@dataclass(frozen=True)
class KeptDense:
    modules: tuple[str, ...]
    extra_bytes: int  # in 16 bits, over what they take now
    quantised_bytes: int  # what all quantised modules take now
    dynamic: tuple[str, ...]  # the keys of gptqmodel's setting
    ignore: tuple[str, ...]  # llm-compressor's list
    fused: tuple[Fused, ...] = ()
    own: Drop | None = None  # on the user's prompts
    unseen: Drop | None = None  # on those that the search did not see
    built_in: bool = False  # those are ours, and not some of the user's
    why_emulated: str | None = None  # why the side's own engine did not run the set
    larger: tuple[tuple[int, float], ...] = ()  # sizes of sets, with their emulated unseen KL

    def leaves(self, share: float) -> bool:
        drops = [self.own, *filter(None, [self.unseen])]
        return all(drop is not None and drop.leaves(share) for drop in drops)

    def sentences(self) -> list[str]:
        how = "Run in the side's own engine"
        if self.why_emulated:
            how = f"An emulation on the float32 reference, since {self.why_emulated}"
        lines = [f"{how}: KL goes {self.own} on your prompts."]
        if self.unseen is None:
            lines += [
                "No prompt was held out, so this may not hold for others: give two prompts or "
                "more, or a tokenizer."
            ]
        else:
            which = count(self.unseen.prompts, "built-in prompt")
            which = which if self.built_in else f"the {self.unseen.prompts} of them"
            lines += [f"On {which} that the search did not see, it goes {self.unseen}."]
        if self.larger:
            sets = listing(f"{number(kl)} with {size} modules" for size, kl in self.larger)
            lines += [f"Larger sets give {sets} there (emulated); most_dense= allows one."]
        if self.own and self.own.after > COLLAPSE_KL:
            lines += [f"That still leaves your prompts past the bound of {COLLAPSE_KL}."]
        lines += [
            f"It costs {_bytes(self.extra_bytes)}, which is "
            f"{percent(self.extra_bytes / self.quantised_bytes)} on top of the quantised weights."
        ]
        return lines + [
            f"{fused.engine} fuses some of these with {listing(fused.modules, 24)}: for it, list "
            f"those too, at {_bytes(fused.extra_bytes)} more. That set was not run."
            for fused in self.fused
        ]


def _bytes(size: int) -> str:
    return size_words(size) if size >= 2**20 else count(size, "byte")


@dataclass(frozen=True)
class Trial:
    """One attempt at a cure. It was run."""

    change: str
    cured: bool
    harm: Harm | None
    texts: tuple[str | None, ...] = ()
    recipe: str | None = None  # a command or a few lines of Python
    error: str | None = None
    side: str | None = None  # the one that was changed
    settings: Mapping[str, str] = field(default_factory=dict)  # pairs that make the change
    kept: KeptDense | None = None  # for a quantisation

    @property
    def partial(self) -> bool:
        """The fault is gone, and the output is still not the other side's."""
        restored = self.harm and self.harm.same_text and not self.harm.top1 < MOST
        return self.cured and not restored

    @property
    def helps(self) -> bool:
        """A set of dense modules may be worth having, and still fall short of a cure."""
        return self.cured or bool(self.kept and self.kept.leaves(MOST))

    @property
    def outcome(self) -> str:
        if self.helps and not self.cured:
            return "improvement"
        return "partial cure" if self.partial else "cure" if self.cured else "no cure"

    @property
    def is_simple(self) -> bool:
        """Whether a reader takes in the setting at a glance."""
        return bool(self.settings) and len(self.typed) <= _LONGEST_SIMPLE

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, int]:
        """Of those that remove the fault, the simplest to make comes first."""
        return not self.cured, not self.helps, not self.is_simple, self.partial, len(self.typed)

    @property
    def typed(self) -> str:
        """The change as one types it in a side, where it can be typed."""
        return join_pairs(self.settings) or self.change

    @property
    def title(self) -> str:
        return self.typed if self.is_simple else self.change


def _harm_words(harm: Harm | None) -> str:
    if harm is None or harm.nonfinite:
        return "non-finite logits"
    if harm.error is not None:
        return f"an output that is {percent(harm.error)} off"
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
    def ranked(self) -> list[Trial]:
        return sorted(self.trials, key=lambda trial: trial.rank)

    @property
    def keep_dense(self) -> list[str]:
        """For a quantisation: the modules to leave unquantised. Empty if no set helped."""
        return [name for t in self.trials if t.kept and t.helps for name in t.kept.modules]

    @property
    def overview(self) -> str:
        if self.obstacle:
            return f"No cure was sought: {self.obstacle}."
        if not (self.trials or self.untried):
            return "No setting is known that could cure this, so none was tried."
        kinds = Counter(trial.outcome for trial in self.trials if trial.helps)
        found = listing(count(n, kind) for kind, n in sorted(kinds.items())) or "no cure"
        found += ", but no cure," if kinds and not self.cures else ""
        left = f" Not tried, for lack of budget: {listing(self.untried)}." if self.untried else ""
        return f"Found {found} in {count(self.loads, 'model load')}.{left}"

    def effect(self, trial: Trial) -> str:
        if trial.error:
            return f"It did not run: {trial.error}"
        if trial.kept:
            return " ".join(trial.kept.sentences())
        text = "the same as" if trial.harm and trial.harm.same_text else "not the same as"
        return (
            f"Before: {_harm_words(self.before)}. After: {_harm_words(trial.harm)}; "
            f"the text is {text} the other side's."
        )

    def __repr__(self) -> str:
        lines = [self.overview]
        for trial in self.ranked:
            lines += [f"{trial.outcome.capitalize()}: {trial.title}"]
            told = trial.kept.sentences() if trial.kept and not trial.error else None
            lines += [f"  {line}" for line in told or [self.effect(trial)]]
            if trial.helps and trial.recipe:
                lines += [f"    {line}" for line in trial.recipe.splitlines()]
        return printable("\n".join(lines))
