"""Say what the two traces allowed to be compared, and what a reader should run next."""

from __future__ import annotations

import shlex

from workbench.base.privacy import Scrubber
from workbench.base.text import count, listing
from workbench.config.pairs import join_pairs
from workbench.metrics.observation import Observation
from workbench.metrics.question import differing_causes, separating_run, unreproduced
from workbench.verdict.evidence import Check, Evidence


def note_coverage(seen: Observation, evidence: Evidence) -> None:
    checks, notes = evidence.checks, evidence.notes
    causes = differing_causes(seen.settings)
    differing = f"they differ in {listing(causes)}" if causes else "no setting differs"
    checks.append(Check("Same question", True, f"token ids and settings compared; {differing}"))
    if len(causes) > 1:
        notes.append(
            f"The sides differ in more than one setting ({listing(causes)}). "
            f"{separating_run(seen.settings, causes)}"
        )
    for side, trace in seen.traces.items():
        if changed := [f"{k}: {v}" for k, v in trace.manifest.detail.overrides.items()]:
            notes.append(f"Capture overrode in {side.upper()}: {'; '.join(changed)}.")
        if doubt := unreproduced(trace, side):
            evidence.doubt = evidence.doubt or doubt
            notes.append(doubt)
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


def advise_closer_look(seen: Observation, evidence: Evidence) -> None:
    """A fingerprint shows where to look. A full capture of those few layers shows the rest."""
    manifests = {side: trace.manifest for side, trace in seen.traces.items()}
    lead = next(iter(evidence.findings), evidence.suspect)
    if all(m.detail.level == "full" for m in manifests.values()) or not lead or lead.module is None:
        return
    # A fault can take a layer to stand out. What lies outside the layers is always kept.
    layer = lead.layer or 0
    layers = evidence.closer_look = f"{max(layer - 1, 0)}-{layer}"
    saved = [trace for trace in seen.traces.values() if not trace.temporary]
    if not saved or any(m.model.live for m in manifests.values()):
        evidence.notes.append(
            f"For a replay, run this again with --level full --only-layers {layers} "
            f"(in Python: level='full', only_layers='{layers}')."
        )
        return
    for side, manifest in manifests.items():
        pairs = dict(manifest.requested)
        words = ["workbench", "capture", pairs.pop("model", "MODEL")]
        words += ["--config", join_pairs(pairs) or "dtype=auto"]
        words += ["--follow", Scrubber().text(str(saved[0].path)), "--level", "full"]
        words += ["--only-layers", layers, "--out", f"layers-{side}.zip"]
        evidence.notes.append(f"For a replay, on {side.upper()}'s machine: {shlex.join(words)}")
    evidence.notes.append("Then: workbench compare --a layers-a.zip --b layers-b.zip")
