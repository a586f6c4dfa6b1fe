"""The HTML report and the ticket's Markdown. Markup lives in templates/, and escapes all text."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import re
from functools import cache

import jinja2
from jinja2.runtime import Context
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from workbench import __version__
from workbench.base.privacy import Scrubber
from workbench.base.text import count, module_name, number, percent, printable
from workbench.views import wording
from workbench.views.comparison import Comparison
from workbench.views.contents import Contents, contents
from workbench.views.explorer import Explorer, explorer_styles, script
from workbench.views.layers import not_comparable
from workbench.views.plain import labelled
from workbench.views.redaction import NOTICE


def _shown(value: object) -> object:
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return printable(value)
    if isinstance(value, float):
        return "-" if math.isnan(value) else number(value)
    return "-" if value is None else value


@jinja2.pass_context
def _scrubbed(context: Context, value: object) -> object:
    """Every value of every template passes through here."""
    shown = _shown(value)
    return context["scrubber"].text(shown) if type(shown) is str else shown


@jinja2.pass_context
def _clipped(context: Context, text: str, most: int) -> str:
    """A ticket holds 65,536 characters. Scrubbed first, since half a secret is not recognised."""
    text = context["scrubber"].text(text)
    if len(text) <= most:
        return text
    gap = f"[{count(len(text) - most, 'character')} left out]"
    return f"{text[: most // 2]}\n{gap}\n{text[-most // 2 :]}"


def _as_text(prompt: object) -> str:
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)


def _ticks(text: str, least: int) -> str:
    """A run of backticks longer than any in the text, so that the text cannot close it."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def fenced(text: str, language: str = "text") -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def code_span(value: object) -> str:
    """Safe inside a table cell too."""
    text = " ".join(str(_shown(value)).split()).replace("|", "\\|")
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text or ' '}`"


@cache
def _templates(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(p) for p in (package, "workbench.views")]),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        finalize=_scrubbed,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        as_text=_as_text, fenced=fenced, code=code_span, module=module_name, percent=percent
    )
    environment.filters.update(labelled=labelled)
    environment.filters.update(clip=_clipped, count_of=count, conditions=wording.conditions_name)
    return environment


def render(template: str, package: str = "workbench.views", /, **context: object) -> str:
    """A template of `package` may include those of the views."""
    return _templates(package).get_template(template).render(context, scrubber=Scrubber())


def _context(shown: Contents) -> dict[str, object]:
    return {
        **vars(shown),
        "version": __version__,
        "notice": NOTICE if shown.redacted else None,
        "cost": sorted(shown.cost.items(), key=lambda item: -item[1]),
        "failing": shown.failures,
        "harm": wording.quality_figures(shown.harm, shown.called) if shown.harm else {},
        "failures": {s: one for s, one in shown.outcomes.items() if one.status == "failed"},
        "command": str(shown.repeat),
    }


def _base64(data: bytes) -> Markup:
    return Markup(base64.b64encode(data).decode())


def _figure(comparison: Comparison) -> Markup | None:
    if not_comparable(comparison):
        return None
    from workbench.views.drawing import as_png
    from workbench.views.figure import draw

    return _base64(as_png(draw(comparison, headline=False), 130))


def _page(
    shown: Contents, figure: Markup | None, data: Markup | None, prompt_file: Markup | None
) -> str:
    """Its policy lets no script run but our own, whatever a prompt or a trace holds."""
    code = script("report.js")
    return render(
        "page.html",
        **_context(shown),
        figure=figure,
        data=data,
        prompt_file=prompt_file,
        code=Markup(code),
        code_digest=_base64(hashlib.sha256(code.encode()).digest()),
        styles=Markup(explorer_styles()),
        row_of={row["module"]: row for row in shown.rows},
        faulty={finding.module for finding in shown.findings},
        in_page=True,
    )


def page(comparison: Comparison) -> str:
    is_bare = not_comparable(comparison) or comparison.seen.b.is_rollouts
    explorer = None if is_bare else Explorer(comparison)
    prompts = Scrubber().data([text.prompt for text in wording.texts(comparison)])
    if comparison.seen.has_logprobs:
        prompts = list({repr(prompt): prompt for prompt in prompts}.values())
    return _page(
        contents(comparison),
        _figure(comparison),
        htmlsafe_json_dumps(explorer.whole(), separators=(",", ":")) if explorer else None,
        _base64(json.dumps(prompts).encode()) if comparison.repeat.note and prompts else None,
    )


def page_by_module(shown: Contents) -> str:
    """The report without the explorer and the panels by token, as a redacted one is."""
    from workbench.views.drawing import as_png
    from workbench.views.figure import draw_layers

    png = as_png(draw_layers(shown.profile, shown.verdict.labels), 130) if shown.profile else None
    return _page(shown, _base64(png) if png else None, None, None)


def fragment(comparison: Comparison) -> str:
    """For a notebook, where it has to show with no script, as on GitHub."""
    context = _context(contents(comparison))
    return render("report.html", **context, figure=_figure(comparison), in_page=False)


def overview(comparison: Comparison) -> str:
    """The verdict and the texts, for a page that has the style sheet already."""
    return render("overview.html", **_context(contents(comparison)), in_page=True)


def _by_owner(a: object, b: object) -> dict[str, str]:
    """Each side's JSON, given once if the two are the same."""
    owned = {"both sides": a} if a == b else {"A": a, "B": b}
    scrubbed = Scrubber().data({owner: value for owner, value in owned.items() if value})
    return {owner: json.dumps(value, indent=1) for owner, value in scrubbed.items()}


def ticket(shown: Contents) -> str:
    return render(
        "ticket.md",
        **_context(shown),
        script=shown.repeat.python,
        config_of=_by_owner(*shown.configs),
        quantisation_of=_by_owner(*shown.quantisation),
    )
