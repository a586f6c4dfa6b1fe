"""Undo what terminals, web pages and word processors do to a command, and strip its secrets."""

from __future__ import annotations

import re

from workbench.base.privacy import REMOVED, Scrubber, is_secret
from workbench.config.paste.logs import unwrapped
from workbench.config.paste.vocabulary import is_cut_name

_TYPOGRAPHY = str.maketrans(
    {
        **dict.fromkeys("\u201c\u201d\u201e", '"'),
        **dict.fromkeys("\u2018\u2019", "'"),
        **dict.fromkeys("\u00a0\u202f\u3000", " "),
        **dict.fromkeys("\u2010\u2011\u2212", "-"),
        **dict.fromkeys("\u200b\ufeff\0"),
        "\uff0c": ",",
    }
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LONG_DASH = re.compile(r"(?<!\S)-?[\u2013\u2014]-?(?=[A-Za-z])")
_FENCE = re.compile(r"(?m)^[ \t]*```\w*[ \t]*$|```")
_PROMPT = re.compile(
    r"(?m)^[ \t]*(?:\([\w.-]+\) )*"
    r"(?:(?:\[[^\]\n]*@[^\]\n]*\]|[\w.-]+@[\w.-]+(?:[: ][^\s$#%]*)? ?|bash-[\d.]+)[$#%] ?"
    r"|PS [^>\n]*> |In \[\d+\]: |(?:>>>|\.\.\.:?|[$%>\u276f]) |!(?=\w))"
)
_BREAK = re.compile(r"(?<![\w-])([\w-]+)( ?\n ?)([\w-]+)")
# The words by which a command or a log line is recognised.
_LANDMARK = re.compile(
    r"vllm|serve|lm.eval|Namespace|non-default|args|Initializing|an|V\d|LLM|engine|with|config"
)
_NAME = re.compile(r"(?<![\w-])(-*)([A-Za-z][\w.-]*)")
_VALUE = r""""[^"\n]*"|'[^'\n]*'|(?:[^\s\\]|\\\S)+"""
_GAP = r"(?:[ \t]|\\[ \t]*\n)+"
# A flag may take several keys. A later word with a slash is more likely the model.
_AFTER_FLAG = re.compile(
    rf"""(?:=|["'],\s*|{_GAP}(?!--)|[ \t]*\n[ \t]*(?!-))"""
    rf"""((?:{_VALUE})(?:{_GAP}(?![-|&;>#]|\S*/)(?:{_VALUE}))*)"""
)
_AFTER_NAME = re.compile(
    r"""["']?\]?(?:=|[ \t]+=[ \t]*|:[ \t]*)"""
    r"""(\[[^\]\n]*\]|[ \t]*"[^"\n]*"|[ \t]*'[^'\n]*'|"""
    r"""["']?(?:Bearer |Basic )?[^\s,;)"']*[^\s,;)}"'])"""
)
_NO_SECRET = re.compile(r"None|True|False|0")


def plain(text: str) -> str:
    """The text in plain characters and without code fences, with its indentation intact."""
    text = _COLOUR.sub("", re.sub(r"\r\n?", "\n", text)).translate(_TYPOGRAPHY)
    return _FENCE.sub("", _LONG_DASH.sub("--", text))


def clean(text: str) -> str:
    text = plain(text).strip()
    if text.startswith("`") and text.endswith("`"):
        text = text.strip("`")
    return _without_secrets(unwrapped(_BREAK.sub(_mended, _PROMPT.sub("", text)))).strip()


def _mended(found: re.Match[str]) -> str:
    """A terminal wraps lines in the middle of a word."""
    left, space, right = found.groups()
    if (left, right) == ("vllm", "serve"):
        return "vllm serve"
    is_cut = space == "\n" and (_LANDMARK.fullmatch(left + right) or is_cut_name(left, right))
    return left + right if is_cut else found.group()


def _without_secrets(text: str) -> str:
    parts, done = [], 0
    for name in _NAME.finditer(text):
        if name.start() >= done and is_secret(name.group(2)):
            value = (_AFTER_FLAG if name.group(1) else _AFTER_NAME).match(text, name.end())
            if value and not _NO_SECRET.fullmatch(value.group(1)):
                parts += [text[done : value.start(1)], REMOVED]
                done = value.end(1)
    return Scrubber().secrets("".join([*parts, text[done:]]))
