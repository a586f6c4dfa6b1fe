"""The HTML report and the ticket's Markdown. Markup lives in templates/, and escapes all text."""

from __future__ import annotations

import base64
import json
import math
import re
from functools import cache
from typing import Any

import jinja2

from workbench import __version__
from workbench.analysis.comparison import Comparison
from workbench.base.text import module_name, number, percent, printable
from workbench.views import wording
from workbench.views.figure import as_png, draw
from workbench.views.layers import columns, marked


def _shown(value: Any) -> Any:
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return printable(value)
    if isinstance(value, float):
        return "-" if math.isnan(value) else number(value)
    return "-" if value is None else value


def _as_text(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)


def _ticks(text: str, least: int) -> str:
    """A run of backticks longer than any in the text, so that the text cannot close it."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def fenced(text: str) -> str:
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def code_span(value: Any) -> str:
    """Safe inside a table cell too."""
    text = " ".join(str(_shown(value)).split()).replace("|", "\\|")
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text or ' '}`"


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("workbench.views"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        as_text=_as_text, fenced=fenced, code=code_span, module=module_name, percent=percent
    )
    return environment


def _context(comparison: Comparison) -> dict[str, Any]:
    seen, evidence = comparison.seen, comparison.evidence
    return {
        "version": __version__,
        "headline": wording.headline(comparison),
        "verdict": comparison.verdict,
        "model": seen.a.manifest.model.name or seen.b.manifest.model.name or "a live module",
        "names": {side: wording.side_name(comparison, side) for side in seen.traces},
        "texts": wording.texts(comparison),
        "others": wording.other_findings(comparison),
        "notes": wording.notes(comparison),
        "harm": seen.harm,
        "overflows": evidence.overflows,
        "risks": wording.fp16_risks(comparison),
        "cure": evidence.cure,
        "checks": evidence.checks,
        "settings": seen.settings,
        "failures": {s: t.manifest.outcome for s, t in seen.traces.items() if t.failed},
        "command": comparison.command,
    }


def _image(comparison: Comparison, wide: bool) -> str:
    return base64.b64encode(as_png(draw(comparison, wide), 150)).decode()


def _html(comparison: Comparison, template: str, standalone: bool) -> str:
    layers, rows = columns(comparison), {row["module"]: row for row in comparison.rows()}
    return (
        templates()
        .get_template(template)
        .render(
            _context(comparison),
            figure=_image(comparison, wide=True) if layers else None,
            narrow_figure=_image(comparison, wide=False) if layers and standalone else None,
            layers=[(c, [rows[name] for name in c.names]) for c in layers] if standalone else [],
            marked=marked(comparison, layers),
            faulty={finding.module for finding in comparison.evidence.findings},
        )
    )


def page(comparison: Comparison) -> str:
    return _html(comparison, "page.html", standalone=True)


def fragment(comparison: Comparison) -> str:
    """For a notebook, where `result.table` takes the place of the tables of modules."""
    return _html(comparison, "report.html", standalone=False)


def ticket(comparison: Comparison) -> str:
    return templates().get_template("ticket.md").render(_context(comparison))
