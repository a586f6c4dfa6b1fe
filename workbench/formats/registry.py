"""Every file of this folder that defines `PARTS` is a weight format."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import cast

from torch import nn

from workbench import formats
from workbench.formats.interface import Format, Layout


@cache
def all_formats() -> tuple[Format, ...]:
    files = pkgutil.iter_modules(formats.__path__)
    modules = [import_module(f"{formats.__name__}.{file.name}") for file in files]
    return tuple(cast(Format, module) for module in modules if hasattr(module, "PARTS"))


def is_quantised(module: nn.Module) -> bool:
    return any(known.holds(module) for known in all_formats())


def layout_of(settings: Mapping[str, object] | None) -> Layout | None:
    """None for dense weights, and for a format that has no file here."""
    return next(filter(None, (known.scheme_of(settings) for known in all_formats())), None)


def stored_format(folder: Path) -> tuple[Format, Layout] | None:
    for known in all_formats():
        if layout := known.scheme_of(known.stored_settings(folder)):
            return known, layout
    return None
