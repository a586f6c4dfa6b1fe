"""Find the keywords of an `LLM(...)` call, or of the log line that lists the engine's config.

Neither need be valid Python, so the text is cut into values first and each is parsed alone.
"""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Iterator

from workbench.config.paste.items import Item, Scan, Span

CALL = re.compile(r"(?m)^[^#\n]*?(?:LLM|EngineArgs)[ \t]*\((?!v\d)")
LOG = re.compile(r"Initializing\s+an?\s+(?:V\d\s+)?LLM\s+engine\b[^=]*?with\s+config:\s*")

# A quote that closes in the middle of a word was never meant to pair with the one that opened.
_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')(?![\w/])"""
_PIECE = re.compile(rf"{_STRING}|#.*|\s+|.")
_KEYWORD = re.compile(r"([A-Za-z_][\w-]*)[ \t]*(?:=(?!=)|:(?=[ \t]))\s*")
_BETWEEN = re.compile(r"(?:[\s,;\\]|#.*)*")
_CONSTANT = re.compile(rf"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*({_STRING}|[\d.]+|True|False)[ \t]*(?:#|$)")
_ENVIRON = re.compile(r"""os\.environ\[["'](\w+)["']\][ \t]*=[ \t]*([^\s;]+)""")
_BARE_VALUES = re.compile(
    r"(?i)(torch\.)?(b?float\d*|half|auto|bf16|fp\d+\w*|true|false|none|(gptq|awq)\w*|marlin"
    r"|exllama\w*)|[\w.-]*(/[\w.-]+)+/?"
)


def _value_end(text: str, start: int, log: bool) -> int:
    depth, end = 0, start
    for piece in _PIECE.finditer(text, start):
        token = piece.group()
        if depth == 0 and (token in ",;)" or token[0] == "#"):
            break
        if token.isspace():
            if depth == 0 and ("\n" in token or _KEYWORD.match(text, piece.end())):
                break
            if log and "\n" in token:  # cut off inside a bracket
                break
            continue
        depth = max(depth + (token in "([{") - (token in ")]}"), 0)
        end = piece.end()
    return end


def _arguments(text: str, at: int, log: bool) -> Iterator[tuple[str, Span, Span]]:
    """Each argument's keyword, its place and its value's place."""
    first = True
    while True:
        between = _BETWEEN.match(text, at)
        start = between.end() if between else at
        keyword = _KEYWORD.match(text, start)
        on_new_line = "\n" in text[at:start] and (log or "," not in text[at:start])
        if text[start : start + 1] in ("", ")") or (on_new_line and not keyword and not first):
            return
        value_start = keyword.end() if keyword else start
        at, first = max(_value_end(text, value_start, log), start + 1), False
        yield (keyword[1] if keyword else ""), (start, at), (value_start, at)


def _literal(typed: str) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about backslashes in a Windows path
            value = ast.literal_eval(typed)
        return value if isinstance(value, str) else json.dumps(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _call_value(typed: str, constants: dict[str, str]) -> str | None:
    value = _literal(constants.get(typed, typed))
    if value is not None:
        return value
    if re.fullmatch(r"""["'][^"'(]+["']?|[\w./-]+["']""", typed):  # a quote lost or mismatched
        return typed.strip("\"'")
    return typed if _BARE_VALUES.fullmatch(typed) or typed.startswith("{") else None


def scan_call(text: str, at: int) -> Scan:
    scan = Scan("call", start=text.rfind("\n", 0, at) + 1, end=at)
    constants = dict(_CONSTANT.findall(text, 0, scan.start))
    for match in _ENVIRON.finditer(text, 0, at):
        value = _literal(match[2])
        scan.items.append(Item(match[1], value, match.span(), match.span(2), variable=True))
    for index, (name, span, place) in enumerate(_arguments(text, at, log=False)):
        typed, scan.end = text[slice(*place)], span[1]
        if name or (index == 0 and not typed.startswith("*")):
            scan.items.append(Item(name, _call_value(typed, constants), span, place))
        else:
            scan.skipped.append(f"the argument {typed}")
    return scan


def scan_log(text: str, at: int) -> Scan:
    scan = Scan("log")
    for name, span, place in _arguments(text, at, log=True):
        typed = text[slice(*place)]
        if name:
            plain = _literal(typed) if typed.startswith(("'", '"')) else typed
            value = re.sub(r"^(torch|LoadFormat)\.(\w+)$", lambda m: m[2].lower(), plain or "None")
            scan.items.append(Item(name, value, span, place))
    return scan
