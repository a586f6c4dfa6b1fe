"""The usual reasons for which rollouts disagree with their checkpoint. Each is named only if it
brings their logprobs to within rounding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import torch

from workbench.base.text import count, listing
from workbench.crosschecks.sampled import Sampled, logprobs_in
from workbench.crosschecks.scored import Scored
from workbench.crosschecks.texts import Text, logits_of
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Finding
from workbench.reference.model import Reference

_TOKENS = 96  # whose logits are kept whole
_PERCENTS = range(5, 201, 5)  # of the temperature, before it is refined
_TOP_P = (100, 99, 98, 95, 92, 90, 85, 80, 75, 70, 60, 50)
_TOP_K = (0, 5, 10, 20, 30, 40, 50, 64, 100, 200)


class _Sample:
    """The first tokens of some wrong rollouts, with the reference's logits around them."""

    def __init__(self, reference: Reference, finding: Finding, usual: float) -> None:
        file, self._usual = Sampled(reference.traces["b"]), usual
        exact, chosen, room = logprobs_in(reference.traces["a"]), {}, _TOKENS
        for index in (where.prompt for where in finding.places):
            if room > 0:
                chosen[index] = min(file.lengths[index], room)
                room -= chosen[index]
        ends = {n: len(file.sequences[n].prompt_ids) - 1 + size for n, size in chosen.items()}
        texts = [Text(file.texts[n].ids[: ends[n]], size) for n, size in chosen.items()]
        lazy = reference.model("b", torch.float32, exact=True)
        parts = sorted(logits_of(lazy.model, lazy.device, texts), key=lambda part: part.text)
        self.logits = torch.cat([part.values for part in parts])
        rows = torch.cat([file.starts[n] + torch.arange(size) for n, size in chosen.items()])
        ids = [token for n, size in chosen.items() for token in file.sequences[n].fed_ids[:size]]
        self.ids = torch.tensor(ids, device=lazy.device)[:, None]
        self.own, self.blur, self.exact = file.logprobs[rows], file.blur[rows], exact[rows]
        self._is_scored, self._owners = file.is_scored[rows], file.owners[rows]

    def left(self, expected: torch.Tensor, rows: torch.Tensor | bool = True) -> float:
        """What a variant leaves of the usual token's error, as a multiple of rounding."""
        expected = expected.cpu()
        nats = ((self.own - expected).abs() - self.blur).clamp(min=0)
        errors = (nats / (1 - expected.exp() + t.SURE_TOKEN))[self._is_scored & rows]
        if len(errors) < t.FEW_FEATURES:
            return torch.inf
        return float(errors.nan_to_num(1e9, 1e9).quantile(t.USUAL)) / self._usual

    def shifts(self) -> Iterator[tuple[float, str]]:
        logprobs = self.logits.log_softmax(1)
        for by, word in ((1, "before"), (-1, "after")):
            same = self._owners.roll(by) == self._owners
            same[0 if by > 0 else -1] = False
            words = f"They are shifted by one token: each is that of the token {word}"
            yield self.left(self.exact.roll(by), same), words
            words = (
                f"They are shifted by one token: each was read from the logits of the token {word}"
            )
            yield self.left(logprobs.roll(by, 0).gather(1, self.ids)[:, 0], same), words

    def processed(self) -> tuple[float, float, int, int]:
        """The best fit: what it leaves, the temperature, top-p in percent, and top-k."""
        ordered, own = self.logits.sort(1, descending=True).values, self.logits.gather(1, self.ids)
        own, ordered = own[:, 0] - ordered[:, 0], ordered - ordered[:, :1]

        def fits(percent: int) -> Iterator[tuple[float, float, int, int]]:
            sums = (ordered * (100 / percent)).exp().cumsum(1)
            for p, k in product(_TOP_P, (k for k in _TOP_K if k < sums.shape[1])):
                total = sums[:, k - 1, None]
                last = torch.searchsorted(sums, total * p / 100).clamp(max=sums.shape[1] - 1)
                kept = total if p == 100 else sums.gather(1, last)
                left = self.left(own * (100 / percent) - kept[:, 0].log())
                # A setting that is not needed must not be named, so each has to earn its place.
                settings = (percent != 100) + (p != 100) + (k != 0) + (percent % 5 != 0)
                yield (
                    left * min(percent / 100, 1) * t.EARNS_ITS_PLACE**settings,
                    percent / 100,
                    p,
                    k,
                )

        coarse = round(100 * min(fit for percent in _PERCENTS for fit in fits(percent))[1])
        return min(
            fit for percent in range(max(coarse - 4, 1), coarse + 5) for fit in fits(percent)
        )


def with_cause(reference: Reference, finding: Finding, scored: Scored) -> Finding:
    assert scored.tolerance is not None
    sample = _Sample(reference, finding, scored.tolerance.median)
    if sample.left(sample.exact) <= t.MARGIN:  # these tokens do not show the fault
        return finding
    left, words = min(sample.shifts())
    if left <= t.MARGIN:
        return finding.replace(why=words, causes=("shift",))
    left, temperature, p, k = sample.processed()
    settings = {"temperature": temperature != 1 and temperature, "top_p": p < 100 and p / 100}
    settings = {name: value for name, value in (settings | {"top_k": k}).items() if value}
    if left > t.MARGIN or not settings:
        return finding
    why = (
        f"They were taken after {listing(f'{name} {value:g}' for name, value in settings.items())}"
    )
    why += f", which reproduces a sample of {count(len(sample.own), 'token')}"
    if [*settings] == ["temperature"]:
        why += f'. If that is meant, add "temperature": {temperature:g} to each line'
    return finding.replace(why=why, causes=(*settings,))


def with_earlier_weights(finding: Finding, earlier: Sequence[Finding], name: str) -> list[Finding]:
    """`earlier` are the findings against another checkpoint. The rollouts that are wrong there too
    keep a finding of their own.
    """
    still = {where.prompt for one in earlier for where in one.places}
    stale = tuple(where for where in finding.places if where.prompt not in still)
    others = tuple(where for where in finding.places if where.prompt in still)
    if len(stale) <= len(others):
        why = ". ".join(filter(None, [finding.why, f"Most do not fit {name} either"]))
        return [finding.replace(why=why)]
    why = f"The engine had stale weights: {name} explains {len(stale):,} of the "
    why += count(len(finding.places), "wrong rollout")
    found = [finding.replace(kind="weights", why=why, causes=("stale_weights",), places=stale)]
    what = f"has {count(len(others), 'wrong rollout')} that {name} does not explain either"
    found += [finding.replace(what=what, why=None, causes=(), places=others)] * bool(others)
    return [f.replace(prompt=f.places[0].prompt, position=f.places[0].position) for f in found]
