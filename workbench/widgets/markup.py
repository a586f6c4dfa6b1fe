"""The widget's HTML comes from templates, which escape all text."""

from __future__ import annotations

from workbench.views.report import render


def html(template: str, /, **context: object) -> str:
    return render(template, "workbench.widgets", **context)


def note(text: str, kind: str = "muted") -> str:
    """One line: `kind` is "muted", "label", "title" or "error"."""
    return html("note.html", text=text, kind=kind)
