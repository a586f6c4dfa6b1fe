"""The usual explanations for a wrong output. Each is named only if it reproduces the output."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.base.text import count, listing, number
from workbench.metrics import tolerances as t
from workbench.metrics.dtypes import is_fine, limits, unit_roundoff
from workbench.metrics.findings import Pattern
from workbench.metrics.heads import Heads
from workbench.replay.errors import token_errors

_MOST_BAD_INPUTS = 8
_WIDEST_MATCHING = 16384
_FORMATS = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16")


@dataclass(frozen=True)
class Explanation:
    kind: str
    sentence: str
    pattern: Pattern
    rank: int | None = None  # where it tells which rank is at fault
    causes: tuple[str, ...] = ()  # the config's keys, or the names of slips
    is_at_fault: bool | None = None  # where the config tells whether the side or the reference is


@dataclass(frozen=True)
class Case:
    """The faulty rows of one site, `[tokens, features]` in float64."""

    actual: torch.Tensor
    expected: torch.Tensor
    tolerance: float
    dtype: str
    places: list[tuple[int, int]]  # the prompt and position of each row
    elsewhere: dict[tuple[int, int], torch.Tensor]  # what was expected at every place
    inputs: torch.Tensor | None = None  # of a linear
    bias: torch.Tensor | None = None
    head_size: int | None = None
    heads: Heads | None = None  # of the whole tensor
    first_channel: int = 0  # of a shard, within the whole

    @property
    def gap(self) -> torch.Tensor:
        return self.actual - self.expected

    def left_over(self, predicted: torch.Tensor) -> float:
        """The share of the error that a prediction leaves unexplained."""
        return float((self.actual - predicted).norm() / self.gap.norm())

    def fits(self, predicted: torch.Tensor) -> bool:
        errors, _ = token_errors(self.actual, predicted, float(limits(self.dtype).tiny))
        usable = bool(predicted.isfinite().all())
        close = float(errors.max()) <= self.tolerance
        return usable and close and self.left_over(predicted) <= t.LEFT_OVER


def _zeros(case: Case) -> Explanation | None:
    lost = (case.actual == 0) & (case.expected != 0)
    if not bool(lost.any()) or not case.fits(case.expected.masked_fill(lost, 0)):
        return None
    largest = float(case.expected[lost].abs().max())
    if bool(lost.all()) or not bool(case.actual.any()):
        small = largest < limits("float16").tiny
        return Explanation(
            "underflow" if small else "arithmetic", "Its output is all zeros", ("zeros",)
        )
    survivors = case.expected[case.actual != 0].abs()
    if float((survivors < largest / 2).double().mean()) < (1 - t.NEARLY_ALL):
        return Explanation(
            "underflow", f"Values under {number(largest)} are flushed to zero", ("flushed", largest)
        )
    return None


def _clipped(case: Case) -> Explanation | None:
    limit = float(case.actual.abs().max())
    reaches = float(case.expected.abs().max()) > limit * (1 + case.tolerance)
    if limit and reaches and case.fits(case.expected.clamp(-limit, limit)):
        true = number(float(case.expected.abs().max()))
        return Explanation(
            "overflow",
            f"Values are clipped at {number(limit)}, and reach {true}",
            ("clipped", limit),
        )
    return None


def _factor(case: Case) -> Explanation | None:
    factor = float((case.actual * case.expected).sum() / case.expected.square().sum())
    if case.fits(factor * case.expected):
        return Explanation(
            "arithmetic", f"It gives the right values times {factor:.4g}", ("factor", factor)
        )
    return None


def _bias(case: Case) -> Explanation | None:
    if case.bias is None or not bool(case.bias.any()):
        return None
    extra = round(float(case.gap.mean(0) @ case.bias / case.bias.square().sum()))
    if extra < -1 or not case.fits(case.expected + extra * case.bias):
        return None
    sentence = "Its bias is missing" if extra == -1 else f"Its bias is added {extra + 1} times"
    return Explanation("arithmetic", sentence, ("bias", extra + 1))


def _shifted(case: Case) -> Explanation | None:
    (prompt, position), first = case.places[0], case.actual[0]
    near = sorted(
        (float((row - first).norm()), there - position)
        for (its, there), row in case.elsewhere.items()
        if its == prompt and there != position
    )
    for _, offset in near[:4]:
        sources = [case.elsewhere.get((p, at + offset)) for p, at in case.places]
        known = sum(source is not None for source in sources)
        predicted = [row if s is None else s for row, s in zip(case.actual, sources)]
        if known >= max(2, len(sources) // 2) and case.fits(torch.stack(predicted)):
            return Explanation(
                "arithmetic",
                f"Its position is offset by {offset:+d}: each token gets the values meant for "
                f"position p{offset:+d}",
                ("position", offset),
            )
    return None


def _permuted(case: Case) -> Explanation | None:
    rows, width = case.actual.shape
    if rows < t.FEWEST_ROWS or width > _WIDEST_MATCHING:
        return None
    scale = case.expected.norm(dim=1, keepdim=True).clamp(min=1e-30)  # each token counts alike
    ours, theirs = ((x / scale).T for x in (case.actual, case.expected))
    source = torch.cat([torch.cdist(part, theirs).argmin(1) for part in ours.split(1024)])
    own = torch.arange(width)
    source = torch.where(
        (ours - theirs).norm(dim=1) <= 2 * (ours - theirs[source]).norm(dim=1), own, source
    )
    moved = case.actual[:, source != own]
    # A channel that is stuck resembles any that hardly varies.
    if not case.fits(case.expected[:, source]) or bool((moved == moved[0]).all()):
        return None
    repeated = len(source.unique()) < t.NEARLY_ALL * width
    how, verb = ("copied", "copied from one another") if repeated else ("permuted", "permuted")
    size, number_moved = case.head_size, moved.shape[1]
    if size and width % size == 0 and width > size:
        heads = (source.view(-1, size) // size).mode(1).values
        if case.fits(case.expected.view(rows, -1, size)[:, heads].flatten(1)):
            order = heads.tolist()
            return Explanation(
                "arithmetic",
                f"Its heads are {verb}: {listing(order, 12)}",
                (f"{how}_heads", *order),
            )
    return Explanation(
        "arithmetic",
        f"{number_moved} of its channels are {verb}",
        (f"{how}_channels", number_moved),
    )


def _bad_heads(case: Case) -> Explanation | None:
    """Whole heads, as opposed to a few channels that happen to lie in one."""
    heads, width = case.heads, case.actual.shape[1]
    if heads is None or width % heads.size or case.first_channel % heads.size:
        return None
    scale = case.expected.norm(dim=1, keepdim=True).clamp(min=1e-30)
    wrong = _wrong_channels(case, scale).view(-1, heads.size)
    energy = (case.gap / scale).square().sum(0).view(-1, heads.size).sum(1)
    bad = (2 * wrong.sum(1) >= heads.size) & (energy > t.STANDS_CLEAR * energy.min())
    predicted = torch.where(bad.repeat_interleave(heads.size), case.actual, case.expected)
    if not bool(bad.any()) or not case.fits(predicted):
        return None
    blocks = set((bad.nonzero()[:, 0] + case.first_channel // heads.size).tolist())
    named = [head for head, own in enumerate(heads.blocks) if blocks.intersection(own)]
    if not named or 2 * len(named) > len(heads.blocks):
        return None
    verb = "is" if len(named) == 1 else "are"
    subject = f"{heads.unit}{'s' * (len(named) > 1)} {listing(named, 12)}"
    return Explanation(
        "arithmetic", f"Only {subject} {verb} wrong, of {len(heads.blocks)}", ("heads", *named)
    )


def _wrong_channels(case: Case, scale: torch.Tensor) -> torch.Tensor:
    """A massive channel's rounding stands out too, but is small beside the channel itself."""
    return (case.gap / scale).norm(dim=0) > case.tolerance * (case.expected / scale).norm(dim=0)


def _bad_outputs(case: Case) -> Explanation | None:
    width = case.actual.shape[1]
    scale = case.expected.norm(dim=1, keepdim=True).clamp(min=1e-30)
    energy, order = (case.gap / scale).square().sum(0).sort(descending=True)
    most = max(1, int(t.FEW_CHANNELS * width))
    if width < t.FEW_FEATURES or energy[:most].sum() < t.MOST * energy.sum():
        return None
    # The bad ones stand well clear of the rounding in the rest.
    bad = order[:most][energy[:most] > t.STANDS_CLEAR * energy[most:].mean()]
    bad = bad[_wrong_channels(case, scale)[bad]]
    predicted = case.expected.index_copy(1, bad, case.actual[:, bad])
    if not len(bad) or not case.fits(predicted):
        return None
    channels = sorted(bad.tolist())
    some = f"{len(bad)} of its {width} output channels"
    return Explanation(
        "arithmetic", f"Only {some} are wrong: {listing(channels)}", ("output_channels", *channels)
    )


def _bad_inputs(case: Case) -> Explanation | None:
    """Greedy regression of the error on single input channels of a linear."""
    if case.inputs is None:
        return None
    scale = case.expected.norm(dim=1, keepdim=True).clamp(min=1e-30)
    inputs, gap = case.inputs / scale, case.gap / scale
    rest, free = gap, inputs
    chosen: list[int] = []
    for _ in range(min(_MOST_BAD_INPUTS, len(gap) // t.FEWEST_ROWS)):
        unit = free / free.norm(dim=0).clamp(min=1e-30)
        gain = ((rest @ rest.T @ unit) * unit).sum(0)
        gain[chosen] = -1
        chosen.append(int(gain.argmax()))
        direction = unit[:, chosen[-1], None]
        rest, free = (x - direction @ (direction.T @ x) for x in (rest, free))
        if rest.norm() < t.REGRESSED * gap.norm() and case.fits(case.actual - rest * scale):
            chosen.sort()
            columns = count(len(chosen), "input channel")
            return Explanation(
                "arithmetic",
                f"The error comes from {columns}: {listing(chosen)}",
                ("input_channels", *chosen),
            )
    return None


def _token_factor(case: Case) -> Explanation | None:
    factors = (case.actual * case.expected).sum(1) / case.expected.square().sum(1)
    if case.actual.shape[1] < t.FEW_FEATURES or not case.fits(factors[:, None] * case.expected):
        return None
    span = f"{float(factors.min()):.4g} to {float(factors.max()):.4g}"
    return Explanation(
        "arithmetic", f"Each token is right but for a factor of its own, {span}", ("token_factor",)
    )


def _offset(case: Case) -> Explanation | None:
    if len(case.actual) >= t.FEWEST_ROWS and case.fits(case.expected + case.gap.median(0).values):
        return Explanation(
            "arithmetic",
            "Every token is off by the same vector, like a wrong bias",
            ("same_vector",),
        )
    return None


def _coarser_format(case: Case) -> Explanation | None:
    for name in _FORMATS:
        dtype, u = getattr(torch, name), unit_roundoff(name)
        stored = torch.equal(case.actual.to(dtype).double(), case.actual)
        small = case.gap.norm() <= t.MARGIN * t.MANY_ROUNDINGS * u * case.expected.norm()
        if u > unit_roundoff(case.dtype) and stored and small:
            return Explanation(
                "precision", f"Its values have passed through {name}", ("dtype", name)
            )
    own_bits = -round(math.log2(unit_roundoff(case.dtype)))
    mantissa = torch.frexp(case.actual).mantissa
    for bits in range(1, own_bits - 1):
        if not bool((mantissa * 2**bits).frac().any()):
            small = case.gap.norm() <= 2 ** (1 - bits) * case.expected.norm()
            sentence = f"Its values keep only {bits} of {own_bits} significant bits"
            return Explanation("precision", sentence, ("bits", bits)) if small else None
    return None


# The fewer free values an explanation has, the earlier it is tried.
_EXPLANATIONS: tuple[Callable[[Case], Explanation | None], ...] = (
    _bias,
    _zeros,
    _clipped,
    _factor,
    _shifted,
    _permuted,
    _coarser_format,
    _bad_heads,
    _bad_outputs,
    _token_factor,
    _offset,
    _bad_inputs,
)


def explain(case: Case) -> Explanation | None:
    return next(filter(None, (test(case) for test in _EXPLANATIONS)), None)


def summing_noise(case: Case) -> Explanation | None:
    """Whether a linear's error is unbiased noise, no larger than a sum kept in 16 bits gives."""
    if case.inputs is None:
        return None
    u = unit_roundoff(case.dtype)
    if is_fine(u):
        return None
    errors = case.gap.norm(dim=1) / case.expected.norm(dim=1)
    along = torch.cosine_similarity(case.gap, case.expected, dim=1)
    if (
        errors.median() <= u * math.sqrt(case.inputs.shape[1]) / 2
        and along.median().abs() < t.UNBIASED
    ):
        return Explanation(
            "precision",
            f"The error is noise, of the size that a sum kept in {case.dtype} gives",
            ("narrow_sum",),
        )
    return None
