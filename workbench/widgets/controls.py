"""Shorthands for ipywidgets. Their layout is in templates/widget.css.

A `description` is typeset as mathematics, so text from a user or a trace never goes into one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets


def styled(widget: Any, *names: str) -> Any:
    for name in names:
        widget.add_class(f"wb-{name}")
    return widget


def row(*children: object, name: str = "row") -> Any:
    return styled(ipywidgets.HBox(children), "row", name)


def column(*children: object, name: str = "column") -> Any:
    return styled(ipywidgets.VBox(children), "column", name)


def pane(name: str = "pane", value: str = "") -> Any:
    return styled(ipywidgets.HTML(value), "pane", name)


def button(label: str, action: Callable[[], object], **options: Any) -> Any:
    made = ipywidgets.Button(description=label, **options)
    made.on_click(lambda _: action())
    return made


def field(label: str, control: object, name: str = "field") -> Any:
    return row(styled(ipywidgets.Label(label), "key"), control, name=name)


def watch(control: Any, action: Callable[[], object]) -> Any:
    control.observe(lambda _: action(), "value")
    return control


def show(widget: Any, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def mark(widget: Any, name: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(f"wb-{name}")
