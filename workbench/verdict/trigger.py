"""The sentence that says what a fault needs in order to show."""

from __future__ import annotations

from workbench.base.text import listing
from workbench.verdict.evidence import Evidence


def trigger_sentence(evidence: Evidence) -> str | None:
    if evidence.trigger_sentence or not evidence.trigger:
        return evidence.trigger_sentence
    some = "any one of " * (len(evidence.trigger) > 1)
    return f"It goes away without {some}{listing(evidence.trigger)}."
