"""A comparison as terminal text and as JSON."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from workbench import __version__
from workbench.base.privacy import Scrubber
from workbench.base.text import capitalised, count, printable, strict_json
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.findings import SIDES, Code, failures_of
from workbench.metrics.ranges import Ranges
from workbench.trace.reader import Trace
from workbench.views import wording
from workbench.views.comparison import Comparison, Row
from workbench.views.contents import Contents
from workbench.views.redaction import NOTICE, as_data

_MOST_LINES = 5


def labelled(account: Iterable[tuple[str, str]]) -> str:
    wrapper = textwrap.TextWrapper(100, "", " " * 7, break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(f"{label + ':':7}{text}") for label, text in account)


def terminal_text(comparison: Comparison) -> str:
    verdict, evidence = comparison.verdict, comparison.evidence
    lines = [
        wording.headline(verdict, comparison.seen.is_audit),
        "",
        labelled(wording.account(comparison)),
        "",
    ]
    names = {side: comparison.seen.name(side) for side in SIDES}
    lines += [f"Label: {label}" for label in verdict.labels]
    lines += ["", str(comparison.triage), ""] if str(comparison.triage or "") else []
    others = wording.other_findings(comparison)
    lines += [f"Also: {text}" for text in others[:_MOST_LINES]]
    if len(others) > _MOST_LINES:
        lines.append(f"Also: {len(others) - _MOST_LINES} more, listed in the report.")
    figures = wording.quality_figures(comparison.seen.harm, names) if comparison.seen.harm else {}
    lines += [f"Perplexity: {figures['Perplexity']}."] if "Perplexity" in figures else []
    texts = wording.telling_texts(comparison) if comparison.seen.b.generates else []
    for text in texts[:_MOST_LINES]:
        under = f" ({text.under})" * bool(text.under)
        lines += ["", f"Prompt {text.index}{under}: {textwrap.shorten(repr(text.prompt), 200)}"]
        lines += [f"  {capitalised(names[side])}: {getattr(text, side)!r}" for side in SIDES]
    if len(texts) > _MOST_LINES:
        lines += ["", f"The report has {count(len(texts) - _MOST_LINES, 'more prompt')}."]
    lines += ["", str(comparison.cure)] if comparison.cure else []
    extras = [f"Not covered: {gap}" for gap in evidence.gaps if str(gap) not in verdict.summary]
    extras += [f"Note: {note}" for note in wording.notes(comparison)]
    unrun = (c for c in evidence.checks if not c.ran and c.code is not Code.CURE)
    extras += [f"Not run: {c.name} ({c.detail})" for c in unrun if verdict.status != "failed"]
    lines += ["", *extras] if extras else []
    return printable(re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).rstrip())


def capture_text(trace: Trace) -> str:
    steps = count(len(trace.manifest.steps), "step")
    lines = [f"Wrote {trace.path}: {count(len(trace.sites), 'module')} over {steps}."]
    if trace.is_logprobs:
        answers = count(len(trace.manifest.steps), "answer")
        lines = [f"Wrote {trace.path}: the logprobs of {answers}."]
    lines += [f"Label: {label}" for label in trace.manifest.labels]
    if trace.failed:
        lines.append(f"failed ({trace.manifest.outcome.stage}): {trace.manifest.outcome.error}")
    risks = Ranges(trace).past_fp16
    if risks or (trace.sites and not trace.is_logprobs and compute_dtype(trace) != "float16"):
        lines.append(wording.fp16_warning(risks))
    return printable("\n".join(lines))


def as_json(comparison: Comparison) -> str:
    seen, evidence = comparison.seen, comparison.evidence
    facts = {
        "workbench": __version__,
        "verdict": asdict(comparison.verdict),
        "tested": asdict(evidence.tested),
        "findings": [asdict(finding.replace(places=())) for finding in evidence.findings],
        "failures": [asdict(failure) for failure in failures_of(evidence.findings)],
        "mismatch": evidence.scored["b"].figures if "b" in evidence.scored else {},
        "gaps": [asdict(gap) for gap in evidence.gaps],
        "harm": asdict(seen.harm) if seen.harm else None,
        "overflows": [asdict(op) for op in evidence.overflows],
        "fp16_overflows": wording.fp16_risks(comparison),
        "unrepeatable": [asdict(finding) for finding in evidence.unrepeatable],
        "checks": [asdict(check) for check in evidence.checks],
        "notes": wording.notes(comparison),
        "settings": [asdict(setting) for setting in seen.settings],
        "logprobs": {
            side: [
                {"prompt": index, "conditions": met, "errors": own, "allowed": scored.allowed}
                for index, (met, own) in enumerate(zip(scored.conditions, scored.errors))
            ]
            for side, scored in evidence.scored.items()
        },
        "outcomes": {side: asdict(t.manifest.outcome) for side, t in seen.traces.items()},
        "names": comparison.names(),
        "unmatched": [site.module.name for site in seen.sites if site.divergence is None],
    }
    document = {
        **facts,
        "triage": asdict(comparison.triage) if comparison.triage else None,
        "cure": asdict(comparison.cure) if comparison.cure else None,
        "texts": [asdict(text) for text in wording.texts(comparison)],
        "command": str(comparison.repeat),
        "sites": _sites(comparison.rows()),
    }
    return _dumped(document)


def redacted_json(shown: Contents) -> str:
    """It has the keys of `as_json`, but `logprobs` has an entry for each set of conditions."""
    keys = """verdict tested findings gaps harm overflows fp16_overflows unrepeatable checks notes
        settings logprobs outcomes names triage cure texts failures mismatch"""
    document = {
        "workbench": __version__,
        "redacted": NOTICE,
        **{key: as_data(getattr(shown, key)) for key in keys.split()},
        "unmatched": [row["module"] for row in _sites(shown.rows) if row["error"] is None],
        "command": str(shown.repeat),
        "sites": _sites(shown.rows),
    }
    return _dumped(document)


def _sites(rows: Sequence[Row]) -> list[Row]:
    return [{key: None if value != value else value for key, value in row.items()} for row in rows]


def _dumped(document: object) -> str:
    return json.dumps(Scrubber().data(strict_json(document)), indent=1, allow_nan=False) + "\n"
