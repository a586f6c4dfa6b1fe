"""The method from end to end: observe two traces, replay each side, and look inside the culprit."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from workbench.analysis import jumps, repeats
from workbench.analysis import tolerances as t
from workbench.analysis.evidence import Added, Check, Evidence
from workbench.analysis.findings import Finding, SideName, ranked
from workbench.analysis.observation import Observation
from workbench.analysis.question import (
    different_inputs,
    differing_causes,
    is_lossy_by_choice,
    separating_run,
    unreproduced,
)
from workbench.analysis.replicas import replica_splits
from workbench.analysis.weights import differing_weights, unsound_weights
from workbench.base.errors import UsageError, one_line
from workbench.base.privacy import Scrubber
from workbench.base.text import count, listing, module_name
from workbench.config.pairs import join_pairs
from workbench.diagnosis import inside
from workbench.diagnosis.band import healthy_band
from workbench.diagnosis.causes import replay_findings
from workbench.diagnosis.explain import Explanation
from workbench.diagnosis.quantisation import costly_quantisation, quantisation_cost
from workbench.diagnosis.reference import NoReferenceError, Reference
from workbench.diagnosis.replay import Replay
from workbench.diagnosis.rounding import lost_precision
from workbench.diagnosis.weights import wrong_weights
from workbench.runner.sides import Side

_LEAST_JUDGED = 0.9  # of a side's sites, for its replay to clear it
_WIDEST_ROUNDING = 64  # in u of the narrower dtype: a larger error is not down to that dtype


class Investigation:
    def __init__(
        self,
        seen: Observation,
        sides: dict[SideName, Side],
        replay: bool = True,
        device: torch.device | None = None,
    ) -> None:
        self.seen, self.sides, self._wants_replay = seen, sides, replay
        self.device = device or torch.device("cpu")
        self.evidence = Evidence()
        self.reference: Reference | None = None
        self.replays: dict[SideName, Replay] = {}
        self._splits: dict[SideName, list[Finding]] = {}

    def run(self, brief: bool = False) -> Evidence:
        """A `brief` one finds the same faults, and leaves out what only explains or draws them."""
        seen, evidence = self.seen, self.evidence
        self._same_question()
        if seen.a.failed or seen.b.failed:
            evidence.checks.append(Check("Pinned replay", False, "a side failed"))
            return evidence
        found = different_inputs(seen.a, seen.b)
        for side, trace in seen.traces.items():
            found += seen.births[side].findings + unsound_weights(trace, side)
            self._splits[side] = replica_splits(trace, side)
        found += self._replay()
        if not evidence.replayed:
            for side, splits in self._splits.items():
                found += [s for s in splits if repeats.is_past_rounding(seen.traces[side], s)]
            if not self.replays:
                found += differing_weights(seen.a, seen.b)
                found += [] if found else jumps.certain_jump(seen)
            evidence.suspect = jumps.first_suspect(seen)
        evidence.findings = ranked(self._with_repeats(found))
        if evidence.replayed and seen.harmful and not evidence.findings:
            evidence.findings = self._harm_without_a_fault()
        elif not brief:
            self._look_inside()
        self._advise_closer_look()
        if evidence.findings:
            evidence.checks.append(Check("Intervention", False, "no cure has been sought"))
        if not brief and seen.coarser in self.replays:
            with self._step("Healthy band"):
                evidence.band = healthy_band(self.replays[seen.coarser])
        return evidence

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """A step that cannot run on this model costs its own evidence, and nothing else."""
        try:
            yield
        except UsageError:
            raise
        except NoReferenceError as error:
            self.evidence.checks.append(Check(name, False, str(error)))
        except Exception as error:
            self.evidence.checks.append(Check(name, False, Scrubber().text(one_line(error))))

    def _harm_without_a_fault(self) -> list[Finding]:
        seen, evidence = self.seen, self.evidence
        if evidence.cost and self.reference:
            return costly_quantisation(self.reference, evidence.cost)
        if is_lossy_by_choice(seen.a, seen.b) and evidence.suspect is None:
            evidence.suspect = jumps.first_suspect(seen)
            evidence.notes.append("No module is wrong. Try the run without its quantised KV cache.")
            return []
        return lost_precision(seen, seen.coarser, evidence.added)

    def _advise_closer_look(self) -> None:
        """A fingerprint shows where to look. A full capture of those few layers shows the rest."""
        seen, evidence = self.seen, self.evidence
        reduced = [t for t in seen.traces.values() if t.manifest.detail.level == "fingerprint"]
        lead = next(iter(evidence.findings), evidence.suspect)
        if not reduced or lead is None or lead.module is None:
            return
        # A fault can take a layer to stand out. What lies outside the layers is always kept.
        layer = lead.layer or 0
        evidence.closer_look = f"{max(layer - 1, 0)}-{layer}"
        for side, trace in seen.traces.items():
            pairs = dict(trace.manifest.requested)
            model = pairs.pop("model", "MODEL")
            follow = "FINGERPRINT" if seen.b.temporary else Scrubber().text(str(seen.b.path))
            words = ["workbench", "capture", model, "--config", join_pairs(pairs) or "dtype=auto"]
            words += ["--follow", follow, "--only-layers", evidence.closer_look]
            words += ["--level", "full", "--out", f"{side}.zip"]
            if seen.b.temporary:
                words[words.index("--follow") : words.index("--follow") + 2] = []
            evidence.notes.append(f"For a replay, capture {side.upper()} with: {shlex.join(words)}")
        same = " on the same prompts, B with --follow a.zip" if seen.b.temporary else ""
        evidence.notes.append(f"Run both{same}, then: workbench compare --a a.zip --b b.zip")

    def _same_question(self) -> None:
        seen, checks, notes = self.seen, self.evidence.checks, self.evidence.notes
        causes = differing_causes(seen.settings)
        differing = f"they differ in {listing(causes)}" if causes else "no setting differs"
        checks.append(Check("Same question", True, f"token ids and settings compared; {differing}"))
        if len(causes) > 1:
            notes.append(
                f"The sides differ in more than one setting ({listing(causes)}). "
                f"{separating_run(seen.settings, causes)}"
            )
        for side, trace in seen.traces.items():
            changed = [f"{k}: {v}" for k, v in trace.manifest.detail.overrides.items()]
            notes += [f"Capture overrode in {side.upper()}: {'; '.join(changed)}."] * bool(changed)
            doubt = unreproduced(trace, side)
            self.evidence.doubt = self.evidence.doubt or doubt
            notes += [doubt] if doubt else []
        tokens, parted = count(len(seen.alignment.tokens), "token"), seen.alignment.parted
        checks.append(Check("Same tokens", bool(seen.alignment.tokens), f"{tokens} compared"))
        if parted and not (seen.a.failed or seen.b.failed):
            where = listing(f"prompt {p} from position {at}" for p, at in sorted(parted.items()))
            notes.append(
                f"The sides were fed different tokens ({where}), so they are compared up to the "
                "first differing token. Capture one with --follow to compare them all."
            )
        measured = "from the logits" if seen.harm else "the sides have no logits in common"
        checks.append(Check("Harm", seen.harm is not None, measured))
        matched = f"{len(seen.matched)} of {count(len(seen.sites), 'site')} matched"
        checks.append(Check("Divergence", bool(seen.matched), matched))

    def _replay(self) -> list[Finding]:
        details = [trace.manifest.detail for trace in self.seen.traces.values()]
        whole = [d.level == "full" and "tokens" not in d.filters for d in details]
        if not self._wants_replay or not any(whole):
            reason = (
                "it needs every token's values" if self._wants_replay else "it was switched off"
            )
            self.evidence.checks.append(Check("Pinned replay", False, reason))
            return []
        with self._step("Pinned replay"):
            reference = Reference(self.sides, self.seen.traces, self.device)
            reference.require_readable()
            self.reference = reference
        found: list[Finding] = []
        cleared = []
        for side in self.seen.traces if self.reference else ():
            if self.sides[side].is_reference:
                cleared.append(side)
                continue
            with self._step(f"Pinned replay of {side.upper()}"):
                if any(
                    len(s.streams["decoder"].shape) != 2
                    for s in self.seen.traces[side].manifest.steps
                ):
                    raise NoReferenceError("its engine runs sequences as one flat list of tokens")
                if not whole["ab".index(side)]:
                    raise NoReferenceError("it needs every token's values")
                found += self._judge(side)
                judged, sites = len(self.evidence.added[side]), len(self.seen.traces[side].sites)
                detail = f"{judged} of {count(sites, 'site')} judged on their own inputs"
                self.evidence.checks.append(Check(f"Pinned replay of {side.upper()}", True, detail))
                cleared += [side] if judged >= _LEAST_JUDGED * sites else []
        self.evidence.replayed = len(cleared) == 2 and not any(d.filters for d in details)
        if self.reference and is_lossy_by_choice(self.seen.a, self.seen.b):
            with self._step("Cost of quantising"):
                self.evidence.cost = quantisation_cost(self.reference)
        return found

    def _judge(self, side: SideName) -> list[Finding]:
        assert self.reference is not None
        trace, births = self.seen.traces[side], self.seen.births[side]
        # Once copies differ, each rank has had its own inputs, and needs a replay of its own.
        ranks: list[int | None] = [*range(trace.manifest.ranks)] if self._splits[side] else [None]
        found: list[Finding] = []
        added: dict[str, Added] = {}
        for rank in ranks:
            replay = Replay(self.reference, side, births, rank)
            for name, judgement in replay.judge().items():
                ours = judgement.added()
                added[name] = max(added.get(name, ours), ours, key=lambda a: a.excess)
            found += replay_findings(replay)
            self.replays.setdefault(side, replay)
        self.evidence.added[side] = added
        faulty = {finding.module for finding in found + births.findings}
        wrong = wrong_weights(self.reference, side, faulty)
        if side == "a" and "a" not in self.reference.live and "a" not in self.reference.files:
            # A was judged on B's weights. Where the two differ, A is still the reference.
            disputed = {finding.module for finding in wrong}
            theirs = [finding.replace(side="b") for finding in wrong]
            return [finding for finding in found if finding.module not in disputed] + theirs
        return found + wrong

    def _with_repeats(self, found: list[Finding]) -> list[Finding]:
        runs = {side: trace.manifest.detail.repeats for side, trace in self.seen.traces.items()}
        if max(runs.values()) == 1:
            self.evidence.checks.append(Check("Repeatability", False, "each side ran once"))
        for side in (side for side, number in runs.items() if number > 1):
            trace = self.seen.traces[side]
            noise = repeats.first_unrepeatable(trace, side)
            detail = f"{runs[side]} runs are identical"
            if noise is not None:
                self.evidence.unrepeatable.append(noise)
                detail = f"{module_name(noise.module or '')} {noise.what}"
                here = [f for f in found if (f.side, f.module) == (side, noise.module)]
                large = any((noise.error or 0) > (f.error or 0) / t.MARGIN for f in here)
                if large or repeats.is_past_rounding(trace, noise):
                    noise = noise.replace(birth=any(f.birth for f in here))
                    why = "That is noise within one side, not a difference between the two"
                    found = [f for f in found if f not in here] + [noise.replace(why=why)]
                else:
                    self.evidence.notes.append(f"In {side.upper()}, {detail}, within rounding.")
            self.evidence.checks.append(Check(f"Repeatability of {side.upper()}", True, detail))
        return found

    def _look_inside(self) -> None:
        findings = self.evidence.findings
        if not findings or findings[0].module is None:
            return
        culprit = findings[0]
        if culprit.kind not in ("arithmetic", "overflow", "underflow"):
            return
        with self._step("Inside the culprit"):
            cause = self._operations_cause(culprit, str(culprit.module))
            if cause is not None:
                findings[0] = culprit = culprit.replace(kind=cause.kind, why=cause.sentence)
        other: SideName = "a" if culprit.side == "b" else "b"
        if culprit.kind != "overflow" or culprit.side not in self.replays:
            return
        with self._step("Reverse replay"):
            clean = other if not self.seen.births[other].findings else culprit.side
            replay, ranges = self.replays[culprit.side], self.seen.ranges[clean]
            overflows = inside.overflow_survey(replay, self.seen.traces[clean], ranges.past_fp16)
            self.evidence.overflows = overflows
            more = inside.other_overflows(overflows, replay.trace, culprit.module)
            if culprit.why:
                findings[0] = culprit.replace(why=culprit.why + more)
            detail = f"{count(len(overflows), 'module')} overflow on {clean.upper()}'s values"
            self.evidence.checks.append(Check("Reverse replay", True, detail))

    def _operations_cause(self, culprit: Finding, module: str) -> Explanation | None:
        side, replay = self.sides[culprit.side], self.replays.get(culprit.side)
        trace = self.seen.traces[culprit.side]
        live = side.module is not None
        if not live and replay is None:
            raise NoReferenceError("it needs the weights, or the side as a live module")
        sound = inside.sound_operations(replay, module) if replay else []
        actual = inside.run_and_watch(side, culprit.side, trace, module) if live else sound
        how = "followed in the side itself" if live else "redone by a sound module on its inputs"
        self.evidence.checks.append(Check("Inside the culprit", True, f"its operations were {how}"))
        cause = inside.out_of_range(actual, module)
        if cause is not None or not live or culprit.birth or culprit.why or replay is None:
            return cause
        op = inside.narrow_operation(actual, sound, module, t.compute_dtype(trace))
        if op is None:
            return None
        small = (culprit.error or 0) <= min(_WIDEST_ROUNDING * t.unit_roundoff(op.dtype), 0.5)
        sentence = f"Its {inside.operation_name(op)} at {op.source} runs in {op.dtype}"
        return Explanation("precision", sentence) if small or module in replay.with_tables else None
