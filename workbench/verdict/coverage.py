"""Say what the two traces allowed to be compared, and what a reader should run next."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator

from workbench.base.privacy import Scrubber
from workbench.base.text import count, listing, module_name, percent
from workbench.config.pairs import join_pairs
from workbench.crosschecks.blame import may_share_code, rests_on_model_code
from workbench.crosschecks.run import Checked
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Check, Finding
from workbench.metrics.observation import Observation
from workbench.metrics.question import differing_causes, runs_gguf, separating_run
from workbench.replay.pair import Replayed
from workbench.replay.side import ONLY_LOGPROBS
from workbench.trace.schema import LOGPROBS, ROOT
from workbench.verdict.tested import Tested

_CONVENTION = "A convention, and no fault"


def checks_of(checked: Checked, tested: Tested) -> list[Check]:
    replayed, seen = checked.replayed, checked.replayed.seen
    causes = differing_causes(seen.settings)
    differing = f"they differ in {listing(causes)}" if causes else "no setting differs"
    asked = [s.name for s in seen.settings if s.group == "asked" and s.differs]
    if asked and not causes:  # a side that did not load has no settings in effect
        differing = f"what was asked for differs in {listing(asked)}"
    tokens = count(len(seen.alignment.tokens), "token")
    has_ids = all(trace.manifest.sequences for trace in seen.traces.values())
    compared = "token ids and settings" if has_ids else "settings"
    measured = "from the logits" if seen.harm else "the sides have no logits in common"
    measured = "from the model's own output" if seen.harm and not seen.b.generates else measured
    matched = f"{len(seen.matched)} of {count(len(seen.sites), 'module')} compared"
    checks = [
        Check("Same question", True, f"{compared} compared; {differing}"),
        Check("Same tokens", bool(seen.alignment.tokens), f"{tokens} compared"),
        Check("Output quality", seen.harm is not None, measured),
        *[Check("Divergence", bool(seen.matched), matched)] * (not seen.has_logprobs),
        *_replays(replayed),
        *checked.unfinished,
    ]
    for side, trace in seen.traces.items():
        errors = [
            s.unhooked_error for s in trace.manifest.sequences if s.unhooked_error is not None
        ]
        if errors:
            how = f"within {percent(max(errors))} of" if max(errors) else "identical to"
            detail = f"its logits are {how} the captured run's"
            checks.append(Check(f"{side.upper()} without hooks", True, detail))
    for side, scored in checked.scored.items():
        outcomes = (
            f"{' + '.join(conditions) or 'alone'}: {'right' if is_sound else 'WRONG'}"
            for conditions, is_sound in scored.outcomes.items()
        )
        checks.append(Check(f"Logprobs of {side.upper()}", True, "; ".join(outcomes)))
    if seen.has_logprobs and (seen.a.failed or seen.b.failed):
        return [check for check in checks if check.ran]
    used, total = tested.experts
    if total:
        rest = "; longer or other prompts reach more" if used < total else ""
        checks.append(Check("Experts", True, f"{used} of B's {total} were sent a token{rest}"))
    for side in replayed.judged if replayed.reference else ():
        assert replayed.reference is not None
        ways = Counter(str(fit.reading) for fit in replayed.reference.fits(side).values())
        if ways:
            detail = "; ".join(f"{count(n, 'module')} with {way}" for way, n in ways.most_common())
            checks.append(Check(f"Quantised kernels of {side.upper()}", True, detail))
    for side, drift in checked.drifts.items():
        detail = (
            f"its logits are {percent(drift.own.median)} off, and the reference's in its dtype "
            f"{percent(drift.expected.median)}"
        )
        checks.append(Check(f"End-to-end check of {side.upper()}", True, detail))
    runs = {side: seen.traces[side].manifest.detail.repeats for side in checked.leaps}
    if runs and max(runs.values()) == 1 and not seen.has_logprobs:
        checks.append(Check("Repeatability", False, "each side ran once"))
    for side in (side for side, number in runs.items() if number > 1):
        noise = [_noise(leap) for leap in checked.leaps[side]]
        detail = noise[-1] if noise else f"{runs[side]} runs are identical"
        checks.append(Check(f"Repeatability of {side.upper()}", True, detail))
    return checks


def _replays(replayed: Replayed) -> Iterator[Check]:
    if replayed.reference is None and replayed.obstacles["b"] is not ONLY_LOGPROBS:
        yield Check("Replay", False, replayed.obstacles["b"].why)
    for side, trace in replayed.seen.traces.items() if replayed.reference else ():
        name, obstacle = f"Replay of {side.upper()}", replayed.obstacles.get(side)
        if obstacle and obstacle is not ONLY_LOGPROBS:
            yield Check(name, False, obstacle.why)
        elif side in replayed.judged:
            judged = len(trace.judged) - len(replayed.unjudged(side))
            total = count(len(trace.judged), "module")
            spans = f", {len(trace.spans)} of them as compiled spans" * bool(trace.spans)
            yield Check(name, True, f"{judged} of {total} judged on their own inputs{spans}")


def _noise(leap: Finding) -> str:
    return f"{module_name(leap.module or '')} {leap.what}"


def how_to_separate(seen: Observation) -> str | None:
    """Where several settings differ, the run that would tell which one matters."""
    causes = differing_causes(seen.settings)
    is_converted = runs_gguf(seen.a) != runs_gguf(seen.b)  # neither runs the other's file
    if len(causes) < 2 or seen.has_logprobs or is_converted or seen.is_audit:
        return None
    can_run = all(x.temporary and not x.manifest.model.live for x in seen.traces.values())
    step = separating_run(seen.settings, causes, can_run)
    return f"The sides differ in more than one setting ({listing(causes)}). {step}"


def notes_of(checked: Checked) -> list[str]:
    seen = checked.replayed.seen
    notes, parted = [], seen.alignment.parted
    if seen.estimated:
        notes.append(
            "From fingerprints, divergences are estimates, good to about a quarter. KL and the "
            "counts of inf and NaN are lower bounds. Capture with --level full for exact figures."
        )
    for side, trace in seen.traces.items():
        if changed := [f"{k}: {v}" for k, v in trace.manifest.detail.overrides.items()]:
            notes.append(f"To record {seen.name(side)}, this was changed: {'; '.join(changed)}.")
    if seen.has_logprobs:  # a server's repeats have no counterpart in a saved trace
        shared = min(len(trace.manifest.sequences) for trace in seen.traces.values())
        parted = {prompt: at for prompt, at in parted.items() if prompt < shared}
    if parted and not (seen.a.failed or seen.b.failed):
        where = listing(f"prompt {p} from position {at}" for p, at in sorted(parted.items()))
        step = "Capture one with --follow to compare them all." * (not seen.has_logprobs)
        notes.append(
            f"The sides were fed different tokens ({where}), so they are compared up to the "
            f"first differing token. {step}".rstrip()
        )
    for side, leaps in checked.leaps.items():
        if leaps and not any(
            (f.side, f.module) == (side, leaps[0].module) for f in checked.findings
        ):
            notes.append(f"In {seen.name(side)}, {_noise(leaps[0])}, within rounding.")
    errors = [f.error for f in checked.findings if f.error and not f.birth]
    logits = seen.divergences.get(ROOT)
    cancel = len(errors) > 1 and logits and min(errors) > t.CANCELS * logits.median
    if cancel and not seen.harmful:
        notes.append(
            "Most of these differences are gone by the logits. Some may be a convention, with a "
            "smaller fault among them: look for the one that is unlike the rest."
        )
    return notes + _conventions(checked) + _reference(checked)


def _conventions(checked: Checked) -> list[str]:
    notes, name = [], checked.replayed.seen.name
    for side, (judged, *_) in checked.replayed.judged.items():
        if judged.conventions:
            modules = listing((module_name(m) for c in judged.conventions for m in c.modules), 4)
            spans = listing((module_name(c.span) for c in judged.conventions), 3)
            notes.append(
                f"{_CONVENTION}: {name(side)} differs from the reference at {modules}, "
                f"and that cancels within {spans}."
            )
        is_shifted = any(errors.shifted for errors in judged.errors.values())
        if is_shifted and not any(f.side == side for f in checked.findings):
            notes.append(
                f"{_CONVENTION}: {name(side)}'s logits differ from the reference's by "
                "a constant for each token, which changes no probability."
            )
    return notes


def _reference(checked: Checked) -> list[str]:
    reference, notes = checked.replayed.reference, []
    if reference is None:
        return []
    if reference.code.lender and {*reference.code.lent} - {ROOT}:
        notes.append(
            f"For {listing(reference.code.lent, 3)}, the reference is "
            f"{reference.code.lender.upper()}'s own "
            "module, since the stock model has another there."
        )
    notes += [
        f"{side.upper()}'s weights differ from the other side's by a factor for each channel, as "
        "AWQ and SmoothQuant leave them. They were compared with those factors fitted."
        for side, factors in reference.factors.items()
        if factors and not any(finding.side == side for finding in checked.findings)
    ]
    accused = [f for f in checked.findings if f.side == "b" and not f.doubted]
    if (
        may_share_code(reference, "a")
        and not checked.replayed.seen.is_audit
        and not may_share_code(reference, "b")
        and any(rests_on_model_code(reference, f) for f in accused)
    ):
        notes.append("The replay runs the same model code as A, so it takes A to be right.")
    return notes


def closer_look(seen: Observation, lead: Finding | None) -> tuple[str | None, list[str]]:
    """A fingerprint shows where to look. A full capture of those few layers shows the rest.

    Gives the layers, and the notes that say how to capture them.
    """
    manifests = {side: trace.manifest for side, trace in seen.traces.items()}
    is_brief = any(m.detail.level not in ("full", LOGPROBS) for m in manifests.values())
    if not is_brief or not lead or lead.module is None:
        return None, []
    # A fault can take a layer to stand out. What lies outside the layers is always kept.
    layer = lead.layer or 0
    layers = f"{max(layer - 1, 0)}-{layer}"
    saved = [trace for trace in seen.traces.values() if not trace.temporary]
    if not saved or seen.has_logprobs or any(m.model.live for m in manifests.values()):
        return layers, [
            f"For a replay, run this again with --level full --only-layers {layers} "
            f"(in Python: level='full', only_layers='{layers}')."
        ]
    notes = []
    for side, manifest in manifests.items():
        pairs = dict(manifest.requested)
        words = ["workbench", "capture", pairs.pop("model", "MODEL")]
        words += ["--config", join_pairs(pairs) or "dtype=auto"]
        words += ["--follow", Scrubber().text(str(saved[0].path)), "--level", "full"]
        words += ["--only-layers", layers, "--out", f"layers-{side}.zip"]
        notes.append(f"For a replay, on {side.upper()}'s machine: {shlex.join(words)}")
    return layers, [*notes, "Then: workbench compare --a layers-a.zip --b layers-b.zip"]
