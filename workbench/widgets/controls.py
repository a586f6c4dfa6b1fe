"""Shorthands for ipywidgets. Their layout is in templates/widget.css.

A `description` is typeset as mathematics, so text from a user or a trace never goes into one.
"""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets
from ipywidgets import Widget


def styled(widget: Widget, *names: str) -> Widget:
    for name in names:
        widget.add_class(f"wb-{name}")
    return widget


def row(*children: object, name: str = "row") -> Widget:
    return styled(ipywidgets.HBox(children), "row", name)


def column(*children: object, name: str = "column") -> Widget:
    return styled(ipywidgets.VBox(children), "column", name)


def pane(name: str = "pane", value: str = "") -> Widget:
    return styled(ipywidgets.HTML(value), "pane", name)


def button(label: str, action: Callable[[], object], **options: object) -> Widget:
    made = ipywidgets.Button(description=label, **options)
    made.on_click(lambda _: action())
    return made


def field(label: str, control: object, name: str = "field") -> Widget:
    return row(styled(ipywidgets.Label(label), "key"), control, name=name)


def watch(control: Widget, action: Callable[[], object]) -> Widget:
    control.observe(lambda _: action(), "value")
    return control


def show(widget: Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def mark(widget: Widget, name: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(f"wb-{name}")
