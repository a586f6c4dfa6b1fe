"""From a probe that goes wrong to the shortest one that does, and to what the fault needs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

from workbench.base.text import count
from workbench.config.conditions import BATCHING
from workbench.search.inputs.corpus import Corpus, Ids
from workbench.search.inputs.screen import Hit, Probe

CONTEXT_LENGTH, GENERATED_LENGTH, TOKEN = "context_length", "generated_length", "token"
_LONGEST_TAIL = 64  # tokens: a fault that needs more of what came before keeps its whole text
_DECODED = 3  # new tokens, so that two come from the cache


@dataclass(frozen=True)
class Shrunk:
    hit: Hit
    trigger: str | None = None  # None: the shrinking did not get that far

    def sentence(self) -> str:
        probe = self.hit.probe
        needs = {
            CONTEXT_LENGTH: f"a context past {count(probe.context - 1, 'token')}",
            GENERATED_LENGTH: f"more than {count(probe.new_tokens - 1, 'generated token')}",
            TOKEN: f"other text of {count(len(probe.prompts[0]), 'token')} is right",
            BATCHING: f"{count(len(probe.prompts), 'prompt')} at once",
        }
        return f"Trigger: `{self.trigger}` ({needs[self.trigger]})." if self.trigger else ""


class Shrinking:
    """`best` is always an input that was seen to fail, so that it can be stopped at any time."""

    def __init__(self, hit: Hit, ask: Callable[[Probe], Hit | None], corpus: Corpus) -> None:
        self.best, self._ask, self._corpus = Shrunk(hit), ask, corpus

    @property
    def _probe(self) -> Probe:
        return self.best.hit.probe

    def _fails(self, *prompts: Ids, new_tokens: int | None = None) -> bool:
        """Each is smaller than the best so far, so one that fails takes its place."""
        new_tokens = new_tokens or self._probe.new_tokens
        hit = self._ask(replace(self._probe, prompts=prompts, new_tokens=new_tokens))
        self.best = replace(self.best, hit=hit or self.best.hit)
        return hit is not None

    def run(self) -> None:
        trigger = self._trigger()
        self.best = replace(self.best, trigger=trigger)

    def _trigger(self) -> str:
        if not self._alone():
            return BATCHING
        if not self._as_a_prompt():
            return GENERATED_LENGTH
        (ids,) = self._probe.prompts
        if len(ids) > 1 and self._fails(ids[:-1]):
            bisect_left(range(len(ids) - 1), True, 1, key=lambda n: self._fails(ids[:n]))
        (ids,) = self._probe.prompts
        tails = (2**n for n in range(_LONGEST_TAIL.bit_length()) if 2**n < len(ids))
        if size := next((n for n in tails if self._fails(ids[-n:])), None):
            bisect_left(range(size), True, size // 2 + 1, key=lambda n: self._fails(ids[-n:]))
        # A fault near its bound may miss the logprobs of another text, which so proves nothing.
        is_long = len(self._probe.prompts[0]) > _LONGEST_TAIL
        return CONTEXT_LENGTH if is_long else self._length_or_token()

    def _length_or_token(self) -> str:
        other = self._corpus.text(len(self._probe.prompts[0]), seed=1)
        is_any_text = self._ask(replace(self._probe, prompts=(other,)))
        return CONTEXT_LENGTH if is_any_text else TOKEN

    def _alone(self) -> bool:
        """Otherwise as few of the other prompts are kept as it needs."""
        hit = self.best.hit
        others = [*hit.probe.prompts]
        own = others.pop(hit.prompt)
        if not others or self._fails(own):
            return True
        if hit.trace.failed or hit.fed is None:  # nothing says which prompt it was
            every = hit.probe.prompts
            while len(every) > 1:
                halves = every[: len(every) // 2], every[len(every) // 2 :]
                if (every := next((half for half in halves if self._fails(*half)), ())) == ():
                    return False
            return True
        bisect_left(range(len(others)), True, 1, key=lambda n: self._fails(own, *others[:n]))
        return False

    def _as_a_prompt(self) -> bool:
        """Whether it fails with next to nothing generated. Else the generation is cut short."""
        hit = self.best.hit
        (own,), most = hit.probe.prompts, hit.probe.new_tokens
        fed = hit.fed or own
        for new in (1, _DECODED):
            if len(fed) >= new and self._fails(fed[: len(fed) - new + 1], new_tokens=new):
                return True
        if len(fed) < len(own):  # an early token is wrong, but only in a longer pass
            self._fails(own, new_tokens=1)
            return True
        if hit.fed is None:
            bisect_left(range(most), True, 1, key=lambda n: self._fails(own, new_tokens=n))
        elif (needed := len(fed) - len(own) + 1) < most:
            self._fails(own, new_tokens=needed)
        return False

    def sharpen(self) -> bool:
        """Audit the best input. False if every module is right. The modules show where the fault
        begins, which may be earlier than the logprobs do.
        """
        if not self._probe.by_modules:
            hit = self._ask(replace(self._probe, scored=0, by_modules=True))
            if hit is None:
                return False
            self.best = replace(self.best, hit=hit)
        fed, probe = self.best.hit.fed, self._probe
        if fed and len(probe.prompts) == 1 and (spare := probe.context - len(fed)) > 0:
            (own,) = probe.prompts
            if self.best.trigger == GENERATED_LENGTH:
                self._fails(own, new_tokens=max(probe.new_tokens - spare, 1))
            elif spare < len(own):
                self._fails(own[:-spare])
        if self.best.trigger in (CONTEXT_LENGTH, TOKEN):
            self.best = replace(self.best, trigger=self._length_or_token())
        return True
