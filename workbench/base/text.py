"""Put numbers, names and untrusted text into words."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

# Control characters drive terminals, the bidirectional ones reorder what a reader sees, and a
# lone surrogate cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out every character that would act instead of show. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda m: m.group().encode("unicode_escape").decode(), text)


def number(value: float) -> str:
    """83,561 or 0.0213 or 4.1e-07."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{number(100 * share)}%"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def module_name(name: str) -> str:
    """The root module's name is empty, which reads badly in a sentence."""
    return name or "the model's own forward"


def listing(items: Iterable[object], most: int = 6) -> str:
    """'a, b and c', cut short after `most` items."""
    words: Sequence[str] = [str(item) for item in items]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def strict_json(value: object) -> Any:
    """Spell inf and NaN as strings, since JSON has no numbers for them."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [strict_json(item) for item in value]
    return value


def dtype_name(dtype: object) -> str:
    """`torch.float16` is `float16`."""
    return str(dtype).removeprefix("torch.")
