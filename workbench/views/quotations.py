"""Find what a setting, a sentence or an error message quotes of a user's own text.

`redaction.py` lists the fields that may go in a redacted file. Some of those hold free text, which
passes through here.
"""

from __future__ import annotations

import ast
import json
import re
import shlex
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby

from workbench.base.errors import UsageError
from workbench.base.privacy import REMOVED
from workbench.config.pairs import decoded, join_pairs, split_pairs
from workbench.config.paste import GAP, as_pasted, vocabulary
from workbench.config.paste.reading import UNREAD
from workbench.config.settings import Config

_SHORTEST_QUOTATION = 24  # characters. Shorter runs of a prompt occur in our sentences by chance.
_SHORTEST_NAME = 3  # a pasted variable named A is not the A of our sentences
_NUMBER_OR_SWITCH = re.compile(r"true|false|-?\d{1,6}(\.\d+)?")
_EXCEPTION = r"_*[A-Z]\w*[a-z]\w*"
_WORKER_ENDED = r"The worker (?:was killed|crashed|exited)[^:]*"
_KIND = re.compile(rf"{_WORKER_ENDED}|(?:\w+\.)*{_EXCEPTION}(?=: |$)")
# A sentence may open with any word and a colon. A clause of ours starts in lower case.
_IN_SENTENCE = rf"\b\w*(?:Error|Exception): |(?:(?<=\()|(?<=: )){_EXCEPTION}: |{_WORKER_ENDED}"
_ERROR_IN_SENTENCE = re.compile(rf"(?:{_IN_SENTENCE}|(?<=failed: )).*", re.DOTALL)
_ERROR_IN_CLAUSE = re.compile(rf"^{_EXCEPTION}: .*|{_ERROR_IN_SENTENCE.pattern}", re.DOTALL)


def error_kind(message: str) -> str:
    """An exception's message may quote any part of its input, so only its type is given."""
    kind = _KIND.match(message)
    return f"{kind.group() if kind else 'An error'} (message redacted)"


def without_errors(text: str, clause: bool = False) -> str:
    """A sentence or a clause, which ends at the type of the first error that it quotes."""
    pattern = _ERROR_IN_CLAUSE if clause else _ERROR_IN_SENTENCE
    return pattern.sub(lambda match: error_kind(match.group()), text, count=1)


def strings_in(value: object) -> Iterator[str]:
    """Those of a JSON-like value, without its keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(item)


def is_word(text: str) -> bool:
    """Whether this is a name, a number or a path, and so no prose."""
    return text.isascii() and not any(map(str.isspace, text))


def _has_no_prose(value: str) -> bool:
    return all(map(is_word, strings_in(decoded(value))))


def names_only_modules(code: str, modules: Container[str]) -> bool:
    """Whether this is Python with no comment, whose only constants are the names of modules."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):
        return False
    constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
    return "#" not in code and all(value in modules for value in constants)


def _is_known(name: str) -> bool:
    names = (*vocabulary.APPLIED, *vocabulary.WITHHELD, UNREAD)
    return name in names or bool(vocabulary.LIBRARY_VARIABLE.fullmatch(name))


class Quotations:
    """Knows the settings of all sides, and the `texts` that no sentence may repeat."""

    def __init__(self, sides: Iterable[Mapping[str, str]], texts: Iterable[str]) -> None:
        pairs = [pair for side in sides for pair in side.items()]
        pasted = dict.fromkeys(key.removeprefix(GAP) for key, _ in pairs if key.startswith(GAP))
        unknown = [name for name in pasted if name and not _is_known(name)]
        self._aliases = {name: f"unknown_{n}" for n, name in enumerate(unknown, 1)}
        withheld = [(key, value) for key, value in pairs if self.value(key, value) != value]
        values = [value for _, value in withheld if not is_word(value) or value[:1] == "#"]
        self._withheld = [
            spelled
            for value in values
            for spelled in (shlex.quote(value), json.dumps(value), value)
        ]
        self._keys = [key for key, _ in withheld]
        self._runs = {run for text in (*texts, *values) for run in _runs(text)}

    def key(self, key: str) -> str:
        """A name in a paste that was not understood is raw text, and gets a number instead."""
        name = key.removeprefix(GAP)
        return GAP + self._aliases.get(name, name) if key.startswith(GAP) else key

    def value(self, key: str, value: str) -> str:
        """An argument such as a chat template may hold prose, and a gap may hold anything."""
        if key.startswith(GAP):
            return value if _NUMBER_OR_SWITCH.fullmatch(value) else REMOVED
        is_free = key.startswith(("arg.", "env."))
        return REMOVED if is_free and not _has_no_prose(value) else value

    def pairs(self, pairs: Mapping[str, str]) -> dict[str, str]:
        return {self.key(key): self.value(key, value) for key, value in pairs.items()}

    def command(self, text: str) -> str:
        """One that was written from settings, as pairs or for a shell. It may have settings that
        neither side has, since a triage takes them away.
        """
        with suppress(UsageError):
            return join_pairs(self.pairs(Config.from_pairs(split_pairs(text)).pairs()))
        try:
            words = shlex.split(text, comments=True)
        except ValueError:
            return REMOVED
        return shlex.join(word if _has_no_prose(word) else REMOVED for word in words)

    def removed(self, text: str) -> str:
        """`text` without a withheld setting, an unknown pasted name, or a run of the texts."""
        for key in self._keys:  # in a command, where quoting hides the end of the value
            text = re.sub(rf"(?s){re.escape(key)}=(?!{REMOVED}).*", f"{key}={REMOVED}", text)
        for spelled in self._withheld:
            text = text.replace(spelled, REMOVED)
        for name, alias in self._aliases.items():
            for spelled in (GAP + name, as_pasted(name)):
                if len(spelled) >= _SHORTEST_NAME:
                    text = re.sub(rf"(?<![\w-]){re.escape(spelled)}(?![\w-])", GAP + alias, text)
        quoted = {
            at
            for start, run in enumerate(_runs(text))
            if run in self._runs
            for at in range(start, start + len(run))
        }
        parts = groupby(range(len(text)), quoted.__contains__)
        return "".join(REMOVED if hit else "".join(text[n] for n in span) for hit, span in parts)


def _runs(text: str) -> Iterator[str]:
    """Each stretch of the length of the shortest quotation. Line breaks count as spaces."""
    text, size = re.sub(r"\s", " ", text), _SHORTEST_QUOTATION
    return (text[start : start + size] for start in range(len(text) - size + 1))
