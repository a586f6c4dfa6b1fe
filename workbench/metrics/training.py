"""Tell training from damage, given how each weight differs between the two sides.

Training moves most elements of several matrices, each by about the same amount. Damage is a change
that training does not make, or one far larger than the others.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Literal

from workbench.base.text import count, number, percent
from workbench.metrics import tolerances as t
from workbench.metrics.changes import Change
from workbench.metrics.findings import SIDES, SideName, other_side
from workbench.metrics.outliers import some_values

DamageKind = Literal["nonfinite", "outliers", "constant", "scaled", "replaced", "channels"]


@dataclass(frozen=True)
class Training:
    """The change of the median trained matrix."""

    distance: float
    step: float
    gain: float


@dataclass(frozen=True)
class Damage:
    kind: DamageKind
    side: SideName | None  # None: the two copies alone do not tell which is the damaged one
    size: float  # the relative error of the weight
    what: str  # completes "Its weight NAME ..."


def is_drift(change: Change) -> bool:
    """Whether a matrix changed as training changes one. A cast does not, and nor do the factors and
    offsets that a convention moves from one weight into another.
    """
    if not change.is_matrix or change.cosine < t.RELATED or evident_damage(change):
        return False
    is_past_rounding = change.distance > t.TWO_ROUNDINGS * change.roundoff
    detail = change.detail
    if detail is None:
        return is_past_rounding and change.rest > t.UNPATTERNED * change.dd
    if detail.breadth < t.TRAINED_CHANNELS or detail.changed < t.TRAINED_ELEMENTS:
        return False
    if detail.flips:
        return detail.by_channel < t.PATTERNED
    return is_past_rounding and change.rest * (1 - detail.by_channel) > t.UNPATTERNED * change.dd


def training_of(changes: Mapping[str, Change]) -> Training | None:
    """None unless several matrices drifted. Tied weights changed alike, and count once."""
    drifted = {(c.distance, c.step, c.gain) for c in changes.values() if is_drift(c)}
    return Training(*map(median, zip(*drifted))) if len(drifted) >= 2 else None


def evident_damage(change: Change) -> Damage | None:
    """Values that are wrong whatever happened to the other weights."""
    if change.detail is None:
        return None
    for side in reversed(SIDES):
        other = other_side(side)
        own, theirs = change.detail.extremes[side], change.detail.extremes[other]
        if own.nonfinite > theirs.nonfinite:
            places = f"{count(own.nonfinite, 'place')}, first {own.first_nonfinite}"
            return Damage("nonfinite", side, math.inf, f"holds inf or NaN in {places}")
        if outliers := change.outliers(side):
            usual = f"{other.upper()}'s largest magnitude is {number(theirs.peak)}"
            size = change.step / math.sqrt((change.aa if side == "b" else change.bb) or 1)
            return Damage("outliers", side, size, f"holds {some_values(outliers)}, where {usual}")
    return None


def damage_of(change: Change, training: Training, is_table: bool = False) -> Damage | None:
    """A table has a row for each token or position. Training may fill such a row anew."""
    distance, detail = change.distance, change.detail
    if found := _constant(change) or evident_damage(change):
        return found
    # An optimiser moves small values as far as large ones, so a small bias can change altogether.
    least_step = t.UNLIKE_TRAINING * training.step
    stands_out = distance > t.UNLIKE_TRAINING * training.distance
    if not change.is_matrix and (change.step <= least_step or not change.aa):
        return None
    about, beside = "about " * (detail is None), f"the median matrix moved by {_size(training)}"
    is_scaled = abs(change.gain / training.gain - 1) > t.RESCALED
    if is_scaled and change.rest < t.UNPATTERNED**2 * change.dd and abs(change.cosine) > t.RELATED:
        what = f"is {about}{number(change.gain)} times as large in B as in A, where {beside}"
        return Damage("scaled", None, distance, what) if detail or stands_out else None
    if detail and change.is_matrix and change.cosine < t.UNRELATED_WEIGHT:
        what = "is unrelated to the other side's, as if it had been initialised anew or shuffled"
        return Damage("replaced", None, distance, what)
    replaced = [c for c in detail.replaced if max(c.steps) > least_step] if detail else []
    if is_table and any(channels.axis == "row" for channels in replaced):
        return None
    if replaced and change.is_matrix:
        most = max(replaced, key=lambda channels: max(channels.steps))
        some = count(sum(step > least_step for step in most.steps), most.axis)
        what = f"has other values altogether in {some}, such as {list(most.first)}, where {beside}"
        return Damage("channels", None, distance, what)
    is_shifted = detail and change.is_matrix and detail.by_channel > t.PATTERNED
    if stands_out and distance > (t.RESCALED if is_shifted else t.REPLACED):
        what = f"differs between the sides by {about}{percent(distance)}, where {beside}"
        return Damage("replaced", None, distance, what)
    return None


def _constant(change: Change) -> Damage | None:
    """A vector that is constant in A alone may be as it was initialised, and trained in B."""
    if change.detail is None:
        return Damage("constant", "b", 1.0, "is all zeros") if change.aa and not change.bb else None
    a, b = (change.detail.extremes[side].constant for side in SIDES)
    if b is not None and a is None and math.prod(change.shape) > 1:
        return Damage("constant", "b", change.distance, f"is {number(b)} in every place")
    if a is not None and b is None and change.is_matrix:
        return Damage("constant", "a", 1.0, f"is {number(a)} in every place")
    return None


def _size(training: Training) -> str:
    return percent(float(f"{training.distance:.2g}"))
