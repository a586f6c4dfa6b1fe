"""What crosses between a serving engine's driver and its ranks.

It travels as JSON, which every executor can deliver, and gets its types back on arrival. vLLM and
SGLang both depend on msgspec.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import get_type_hints

import msgspec

from workbench.config.selection import Filters
from workbench.engines.common.batches import Request
from workbench.engines.common.counterparts import Counterpart
from workbench.trace.schema import Module


@dataclass(frozen=True)
class Names:
    """The transformers model's modules, which a rank matches its own with."""

    counterparts: dict[str, Counterpart]  # empty if transformers cannot build this model
    prefix: str  # of the base model


@dataclass(frozen=True)
class Hooks:
    folder: str  # of the spools
    level: str
    filters: Filters
    eagerly: bool


@dataclass(frozen=True)
class Loaded:
    """What one rank holds and, once it is hooked, what that has changed."""

    modules: list[Module]
    effective: dict[str, str]
    labels: list[str]
    overrides: dict[str, str] = field(default_factory=dict)
    mixes_rows: bool = False  # a kernel rounds its inputs by one scale for the whole batch
    compiled: bool = False


@dataclass(frozen=True)
class Finished:
    last_step: int
    requests: list[Request]


def call_with_json(method: Callable[..., object], arguments: Mapping[str, object]) -> object:
    """On a rank: each argument becomes what the method's annotation says."""
    types = get_type_hints(method)
    return method(**{name: msgspec.convert(x, types[name]) for name, x in arguments.items()})
