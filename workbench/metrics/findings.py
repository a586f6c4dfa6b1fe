"""A `Finding` is one fault at one place. The verdict is the first of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT, Record, enclosing

SideName = Literal["a", "b"]
SIDES: tuple[SideName, SideName] = ("a", "b")


def other_side(side: SideName) -> SideName:
    return "a" if side == "b" else "b"


class Code(str, Enum):
    """What a finding, check or gap is about, so that no program has to read its words."""

    NO_ROUNDING = "no_rounding"  # the quantised weights are no rounding of the original
    STORED_WEIGHT = "stored_weight"  # it differs between the two checkpoints
    FORMAT_TOO_COARSE = "format_too_coarse"  # every kernel is right, and the format costs too much
    CURE = "cure"  # the search for a cure
    OTHER_WITHOUT_HOOKS = "other_without_hooks"  # the captured run is not the one that the user has
    GENERATION = "generation"  # settings that only the model's own `generate` applies
    UNTESTED_SETTING = "untested_setting"  # it did not act in the run that was judged
    CONFIG_KEY = "config_key"  # it differs from the other side's, or from the checkpoint's
    CHECKPOINT = "checkpoint"  # it has errors, or tensors that were not read
    ENGINE = "engine"  # it said what it could not do, or show
    NO_REFERENCE = "no_reference"
    UNRECORDED = "unrecorded"  # a part of the model, or some tokens
    COMPILED_SPAN = "compiled_span"
    ONLY_LOGPROBS = "only_logprobs"
    UNSEEN_IDS = "unseen_ids"  # of a server
    INTEGERS = "integers"  # a few differ, as they may at a tie
    UNEXPLAINED = "unexplained"  # more than rounding, and nothing is proved wrong
    UNSTEADY = "unsteady"  # it differs between runs, and nothing is proved wrong
    UNFINISHED = "unfinished"  # a check or a search


# The name of an explanation, and then what it fitted: `("factor", 2.0)`, or `("heads", 2, 5)`.
# docs/read-a-verdict.md lists them.
Pattern = tuple[object, ...]


class Where(NamedTuple):
    """Where a fault first shows in one prompt."""

    prompt: int
    order: int  # of the record
    position: int | None


@dataclass(frozen=True)
class Finding:
    side: SideName
    module: str | None
    kind: str
    what: str  # completes "<module> ...", as in "is 28% off"
    why: str | None = None  # an explanation that was tested and fits
    layer: int | None = None
    prompt: int | None = None
    position: int | None = None
    phase: str | None = None
    rank: int | None = None
    step: int = 0
    order: int = 0
    birth: bool = False  # an inf or NaN originates here
    error: float | None = None  # relative, on the module's own input
    doubted: bool = False  # the sides differ here, and the reference may be the wrong one
    damage: float | None = None  # the relative error of a weight that is proved to be damaged
    # The modules that differ from the reference only because of this, each with its side.
    explains: tuple[tuple[SideName, str], ...] = ()
    code: Code | None = None
    causes: tuple[str, ...] = ()  # the config's keys, or the slips, that reproduce it
    pattern: Pattern = ()  # `why`, for a program
    places: tuple[Where, ...] = ()  # in each prompt that shows it, if that is known

    @property
    def place(self) -> Where | None:
        return None if self.prompt is None else Where(self.prompt, self.order, self.position)

    @property
    def is_other_weights(self) -> bool:
        """The side has other weights as a whole, as a fine-tune does. No module is at fault."""
        return self.kind == "weights" and self.module is None

    def replace(self, **changes: object) -> Finding:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


def at_row(
    trace: Trace, side: SideName, record: Record, row: int | None, kind: str, what: str
) -> Finding:
    """A finding against the module that produced `record`, first seen in one of its token rows."""
    module = record.module if record.owner is None else record.owner
    finding = Finding(
        side,
        module,
        kind,
        what,
        layer=trace.modules[module].layer,
        rank=record.rank if trace.manifest.ranks > 1 else None,
        step=record.step,
        order=record.order,
    )
    rows = trace.rows(record)
    if rows is None or row is None:
        fed = trace.manifest.steps[record.step].streams["decoder"]
        alone = record.on_patches and len(set(fed.prompt)) == 1
        return finding.replace(prompt=fed.prompt[0] if alone else None, phase=fed.phase[0])
    position = None if rows.padding[row] else rows.position[row]
    return finding.replace(prompt=rows.prompt[row], position=position, phase=rows.phase[row])


def at_module(
    trace: Trace, side: SideName, module: str, kind: str, what: str, why: str | None = None
) -> Finding:
    """A finding that belongs to no token."""
    seen = module if module in trace.judged else enclosing(module, trace.judged) or ROOT
    first, layer = trace.judged[seen][0], trace.modules[module].layer
    return Finding(side, module, kind, what, why, layer, step=first.step, order=first.order)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Different inputs first, then damaged weights from the worst down, then origins of inf or NaN,
    then the earliest. That a side has other weights as a whole comes last. One for each module: it
    keeps the place of the first, and takes wrong weights as the cause if any says so.
    """
    findings = list(findings)
    explained = {place for finding in findings for place in finding.explains}
    standing = (f for f in findings if f.birth or (f.side, f.module) not in explained)
    merged: dict[tuple[str, str | None], Finding] = {}
    for finding in sorted(standing, key=_precedence):
        first = merged.setdefault((finding.side, finding.module), finding)
        if first.phase is None and finding.phase is not None:
            first, finding = finding, first
        # A weight can be wrong because it was split wrongly, unless it is wrong as it is stored.
        if finding.code is Code.STORED_WEIGHT and first.kind == "sharding":
            first = first.replace(kind="arithmetic", rank=None)
        if finding.kind == "weights" and first.kind not in ("weights", "sharding", "quantization"):
            how = f"; {first.why[0].lower()}{first.why[1:]}" if first.why else ""
            how = how if first.kind != "precision" else ""
            pattern = (first.pattern if how else ()) or finding.pattern
            first = first.replace(kind="weights", why=f"{finding.why}{how}", pattern=pattern)
        both = (*first.places, first.place, *finding.places, finding.place)
        earliest = sorted(filter(None, both), key=lambda where: -where.order)
        places = tuple(sorted({where.prompt: where for where in earliest}.values()))
        damage = first.damage or finding.damage
        merged[first.side, first.module] = first.replace(damage=damage, places=places)
    return list(merged.values())


@dataclass(frozen=True)
class Failure:
    """The first fault of one prompt. A fault that belongs to no prompt has None."""

    prompt: int | None
    position: int | None
    module: str | None
    kind: str
    side: SideName


def failures_of(findings: Sequence[Finding]) -> list[Failure]:
    """`findings` are ranked, and each prompt gets the first of them that shows in it."""
    found: dict[int, Failure] = {}
    for f in findings:
        for prompt, _, position in filter(None, f.places or [f.place]):
            found.setdefault(prompt, Failure(prompt, position, f.module, f.kind, f.side))
    unplaced = [Failure(None, None, f.module, f.kind, f.side) for f in findings[:1]]
    return [found[prompt] for prompt in sorted(found)] or unplaced


def _precedence(f: Finding) -> tuple[float, ...]:
    cause = (f.kind != "inputs", f.is_other_weights, -(f.damage or 0), not f.birth)
    return (*cause, f.step, f.order, f.phase is None)


@dataclass(frozen=True)
class Check:
    """One step of the method, and what came of it."""

    name: str
    ran: bool
    detail: str
    code: Code | None = None


def span_of(trace: Trace, end: Record) -> str:
    """The compiled code that made an input, for a sentence."""
    earlier = trace.output_before(end)
    start = f"the output of {earlier.module}" if earlier else "the tokens"
    return f"from {start} to the input of {end.module}"
