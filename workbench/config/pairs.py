"""The `key=value,key=value` syntax, without regard to what the keys mean."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from workbench.base.errors import UsageError

_KEY = r"[A-Za-z_][\w.-]*"
_NEXT_PAIR = re.compile(rf"\s*,\s*(?={_KEY}\s*=)")
_KEY_AND_EQUALS = re.compile(rf"\s*({_KEY})\s*=\s*")


def split_pairs(text: str) -> list[tuple[str, str]]:
    """A comma splits only before the next `name=`. A value may be a double-quoted JSON string."""
    pairs, rest = [], text.strip()
    while rest:
        head = _KEY_AND_EQUALS.match(rest)
        if head is None:
            raise UsageError(f"Cannot read {rest[:60]!r}. Write pairs such as dtype=fp16,tp=2.")
        value, rest = _take_value(rest[head.end() :])
        pairs.append((head.group(1), value))
    return pairs


def _take_value(text: str) -> tuple[str, str]:
    if text.startswith('"'):
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except ValueError:
            raise UsageError(f"The quote in {text[:60]!r} is not closed. Close it.") from None
        return value, text[end:].lstrip().removeprefix(",")
    value, *rest = _NEXT_PAIR.split(text, maxsplit=1)
    return (value, rest[0]) if rest else (value.removesuffix(","), "")


def join_pairs(pairs: Mapping[str, str]) -> str:
    return ",".join(f"{key}={_quoted(value)}" for key, value in pairs.items())


def _quoted(value: str) -> str:
    plain = (
        value == value.strip()
        and value.isprintable()
        and not value.startswith('"')
        and not value.endswith(",")
        and not _NEXT_PAIR.search(value)
    )
    return value if plain else json.dumps(value)


def decoded(text: str) -> Any:
    """A value as an engine takes it: a number, a boolean, JSON, or else the text itself."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
