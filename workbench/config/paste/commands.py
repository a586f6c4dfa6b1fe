"""Find the flags and variables in a shell command, without a shell."""

from __future__ import annotations

import re
from dataclasses import dataclass

from workbench.base.privacy import REMOVED
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.vocabulary import stands_alone

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\[\s\S])*\""""
_TOKEN = re.compile(
    r"(?P<gap>[ \t]+|[\\`^][ \t]*(?:\n|\Z)|\\(?=[ \t])|\\(?=--)|\n(?=\s*--?[A-Za-z])|#.*)"
    r"|(?P<redirect>[\d&]?>>?(?:&\d|[ \t]*[^\s;|&]*))"
    r"|(?P<end>[\n;|&])"
    rf"|(?P<word>(?:{REMOVED}|<[\w-]+>|{_QUOTED}|\$\([^)]*\)|`[^`\n]*`|\{{[^\n]*?\}}(?!\S)"
    r"|\\(?!--)\S|[^\s;|&>\\])+)"
)
_PIECE = re.compile(rf"{_QUOTED}|\\.|[^'\"\\]+")
_EXPANSION = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_ASSIGNMENT = re.compile(r"(?:--env=|-e(?=[A-Z]))?([A-Za-z_]\w*)=")
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?==|\Z)")
_IMAGE = re.compile(r"(\S*/)?vllm[\w.-]*/vllm[\w.-]*([:@]\S+)?|(\S*/)?vllm-openai\S*")
_SUBCOMMANDS = ("serve", "run-batch")
_CONTAINERS = ("docker", "podman", "nerdctl")
_HARMLESS = ("python", "python3", "vllm", "env", "export", "-m")


@dataclass(frozen=True)
class _Word:
    text: str
    start: int
    end: int


def _commands(text: str) -> list[list[_Word]]:
    commands: list[list[_Word]] = [[]]
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "end":
            commands.append([])
        elif token.lastgroup == "word":
            commands[-1].append(_Word(token.group(), *token.span()))
    return [words for words in commands if words]


def _after_launcher(words: list[_Word]) -> int | None:
    """The index of the first word that is vLLM's own."""
    found = None
    for index, (before, word) in enumerate(zip(["", *(w.text for w in words)], words)):
        if (
            (before.rpartition("/")[2] == "vllm" and word.text in _SUBCOMMANDS)
            or (before == "-m" and word.text.startswith("vllm."))
            or ("python" in before and re.search(r"vllm/entrypoints/\S*\.py$", word.text))
            or (found == index and word.text in _SUBCOMMANDS)
            or (found is None and _in_container(words) and _IMAGE.fullmatch(word.text))
        ):
            found = index + 1
    return found


def _in_container(words: list[_Word]) -> bool:
    return any(word.text in _CONTAINERS for word in words[:3])


def has_launcher(text: str) -> bool:
    return any(_after_launcher(words) is not None for words in _commands(text))


def _value(typed: str, variables: dict[str, str | None]) -> str | None:
    """A word without its quotes. Only variables that the paste itself sets are expanded."""
    if typed.startswith("{"):  # JSON whose outer quotes were lost
        return typed
    parts = []
    for piece in _PIECE.findall(typed):
        if piece[0] == "'":
            parts.append(piece[1:-1])
        elif piece[0] == "\\":
            parts.append(piece[1])
        else:
            piece = re.sub(r'\\(["\\])', r"\1", piece[1:-1]) if piece[0] == '"' else piece
            piece = _EXPANSION.sub(lambda m: variables.get(m[1] or m[2]) or m[3] or "$", piece)
            if "$" in piece or "`" in piece:
                return None
            parts.append(piece)
    return "".join(parts)


def scan_command(text: str) -> Scan:
    commands, scan = _commands(text), Scan("command", end=len(text))
    flagged = [words for words in commands if any(w.text.startswith("--") for w in words)]
    launched = [words for words in commands if _after_launcher(words) is not None]
    bare = [words for words in commands if _FLAG.match(words[0].text)]
    main = next(iter(launched or bare or flagged), None)
    variables: dict[str, str | None] = {}
    for words in commands:
        if words is main:
            _read_main(words, scan, variables)
        elif words[0].text == "export" or all(_ASSIGNMENT.match(w.text) for w in words):
            _read_variables(words, scan, variables)
        else:
            scan.skipped.append(f"the line that starts with {words[0].text.partition('=')[0]}")
    return scan


def _read_variables(words: list[_Word], scan: Scan, variables: dict[str, str | None]) -> list[str]:
    """Returns the words that set no variable."""
    others = []
    for before, word in zip([None, *words], words):
        quote = int(word.text[0] in "\"'" and word.text[-1] == word.text[0])
        match = _ASSIGNMENT.match(word.text, quote)
        if match is None:
            others.append(word.text)
            continue
        value = _value(word.text[match.end() : len(word.text) - quote], variables)
        variables[match[1]] = value
        introduced = before is not None and before.text in ("-e", "--env")
        span = (before.start if before and introduced else word.start, word.end)
        place = (word.start + match.end(), word.end - quote)
        scan.items.append(Item(match[1], value, span, place, variable=True))
    return others


def _read_main(words: list[_Word], scan: Scan, variables: dict[str, str | None]) -> None:
    first = launcher = _after_launcher(words)
    if first is None:
        first = next(i for i, w in enumerate(words) if w.text.startswith("-") and w.text != "-m")
    others = _read_variables(words[:first], scan, variables)
    scan.start, scan.end, scan.container = words[0].start, words[-1].end, _in_container(words)
    if scan.container:
        scan.start = next((w.end + 1 for w in words if w.text in ("run", "exec")), scan.start)
        scan.skipped.append("the container and its options")
    else:
        wrappers = others if launcher is None else others[:-1]
        scan.skipped += [word for word in wrappers if word not in _HARMLESS]
    rest, named = words[first:], False
    while rest:
        word, rest = rest[0], rest[1:]
        flag = _FLAG.match(word.text)
        if flag is not None:
            rest = _read_flag(word, flag.group(), rest, scan, variables)
        elif launcher is not None and not named and not word.text.startswith("-"):
            span, named = (word.start, word.end), True
            scan.items.append(Item("", _value(word.text, variables), span, span))
        else:
            scan.skipped.append(word.text)


def _read_flag(
    word: _Word, name: str, rest: list[_Word], scan: Scan, variables: dict[str, str | None]
) -> list[_Word]:
    """Returns the words after the flag and its values."""
    if re.fullmatch(r"-O\d", name):
        name = "-O"
    if name != word.text:
        typed = word.text[len(name) :].removeprefix("=")
        values = [_Word(typed, word.end - len(typed), word.end)]
    else:
        count = next((i for i, w in enumerate(rest) if _FLAG.match(w.text)), len(rest))
        if stands_alone(name):
            count = int(count > 0 and rest[0].text.lower() in ("true", "false"))
        elif not name.replace("_", "-").endswith(("-name", "-modules", "-sizes")):
            count = min(count, 1)
        values, rest = rest[:count], rest[count:]
    if values:
        value, place = _value(values[0].text, variables), (values[0].start, values[-1].end)
        scan.items.append(Item(name, value, (word.start, place[1]), place))
    else:
        scan.items.append(Item(name, "true" if stands_alone(name) else "", (word.start, word.end)))
    return rest
