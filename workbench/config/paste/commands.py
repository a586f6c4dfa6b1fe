"""Find the flags and variables in a shell command that starts an engine."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from workbench.base.errors import UsageError
from workbench.config.paste import harness, shell
from workbench.config.paste import vocabulary as vllm
from workbench.config.paste.containers import VLLM_IMAGE, after_image, is_container, read_container
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.literals import as_text, from_json
from workbench.config.paste.logs import LOG_PREFIX
from workbench.config.paste.shell import ASSIGNMENT, FLAG, Word, unquoted

_HARNESS = re.compile(r"(\S*/)?lm[-_]eval")
_SUBCOMMANDS = ("serve", "run-batch")
_PLAIN_WRAPPERS = ("python", "python3", "vllm", "env", "export", "-m")
# What may follow a server's command, and is not the rest of it.
_PROGRAM = re.compile(
    r"(\S*/)?(curl|wget|python[\d.]*|uv|pip|vllm|lm[-_]eval|docker|hf|bash|sh|sudo|export|unset|cd"
    r"|echo|sleep|wait|kill|tail|watch|nvidia-smi|done|fi|EOF)|\./\S+|[A-Z_][A-Z\d_]*=.*|\S+:|[})]"
)


@dataclass(frozen=True)
class Dialect:
    """How one engine's commands are written."""

    after_launcher: Callable[[list[Word]], int | None]  # the index of the first word of its own
    canonical: Callable[[str], str]
    stands_alone: Callable[[str], bool]
    needs_value: Callable[[str], bool]  # of a flag that is known
    takes_several: Callable[[str], bool]
    takes_model_by_position: bool = True


def _after_server(words: list[Word]) -> int | None:
    """The index of the first word that is vLLM's own."""
    found = None
    for index, (before, word) in enumerate(zip(["", *(w.text for w in words)], words)):
        if (
            (before.rpartition("/")[2] == "vllm" and word.text in _SUBCOMMANDS)
            or (before == "-m" and word.text.startswith("vllm."))
            or ("python" in before and re.search(r"vllm/entrypoints/\S*\.py$", word.text))
            or (found == index and word.text in _SUBCOMMANDS)
            or (found is None and is_container(words) and _is_vllm_image(words, index))
        ):
            found = index + 1
    return found


def _is_vllm_image(words: list[Word], index: int) -> bool:
    """The value of an option, such as a mounted folder, may look like one."""
    name = words[index].text.strip("\"'")
    return bool(VLLM_IMAGE.fullmatch(name)) and index + 1 >= after_image(words)


def _after_harness(words: list[Word]) -> int | None:
    """The same, for lm_eval."""
    for index, (word, following) in enumerate(zip(words, words[1:])):
        if _HARNESS.fullmatch(word.text) and re.match(r"run$|-", following.text):
            return index + 1 + (following.text == "run")
    return None


_VLLM = Dialect(
    _after_server,
    vllm.canonical,
    vllm.stands_alone,
    lambda flag: vllm.is_exact(vllm.canonical(flag)) and not vllm.stands_alone(flag),
    vllm.takes_several,
)


def _launching(commands: list[list[Word]], dialect: Dialect = _VLLM) -> list[list[Word]]:
    """Beside a server, lm_eval is only its client."""
    evaluations = [words for words in commands if _after_harness(words)]
    return [
        w for w in commands if dialect.after_launcher(w) and w not in evaluations
    ] or evaluations


def has_launcher(text: str) -> bool:
    return bool(_launching(shell.commands(text)))


def scan_command(text: str, dialect: Dialect = _VLLM) -> Scan:
    commands, scan = shell.commands(text), Scan("command", end=len(text))
    launched = _launching(commands, dialect)
    flagged = [words for words in commands if any(w.text.startswith("--") for w in words)]
    bare = [words for words in commands if FLAG.match(words[0].text)]
    main = next(iter(launched or bare or flagged), None)
    if main is not None:
        _join_wrapped(main, commands, text, dialect)
    variables: dict[str, str | None] = {}
    unexported: list[int] = []
    for words in commands:
        first = words[0].text
        if words is main:
            _read_main(words, scan, variables, dialect)
        elif words in launched:
            scan.unread.append(f"a second command: {' '.join(word.text for word in words)}")
        elif first == "export" or all(ASSIGNMENT.match(w.text) for w in words):
            _read_variables(words, scan, variables)
            unexported += [word.start for word in words if first != "export"]
        elif first == "unset" and main is not None and words[0].start < main[0].start:
            _unset([word.text for word in words[1:]], scan)
        elif first in ("source", ".") and not re.search(r"activate$|conda\.sh$", words[-1].text):
            scan.unread.append(f"the file {words[-1].text}")
        else:
            scan.skipped.append(f"the line that starts with {first.partition('=')[0]}")
    own = [item for item in scan.items if _is_the_scripts_own(item, text, unexported)]
    scan.skipped += [item.name for item in own]
    scan.items = [item for item in scan.items if item not in own]
    return scan


def _unset(names: list[str], scan: Scan) -> None:
    """Those that were set on an earlier line."""
    start = scan.start or math.inf
    gone = [i for i in scan.items if i.variable and i.name in names and i.span[0] < start]
    scan.items = [item for item in scan.items if item not in gone]
    scan.unset += names


def _is_the_scripts_own(item: Item, text: str, unexported: list[int]) -> bool:
    if not item.variable or vllm.LIBRARY_VARIABLE.fullmatch(item.name):
        return False
    return item.span[0] in unexported or shell.is_expanded(item.name, text)


def _join_wrapped(
    main: list[Word], commands: list[list[Word]], text: str, dialect: Dialect
) -> None:
    """A line that ends between a flag and its value goes on. Any other break may cut a word."""
    at = commands.index(main) + 1
    while at < len(commands) and re.fullmatch(" *\n *", text[main[-1].end : commands[at][0].start]):
        words, last = commands[at], main[-1].text
        if _PROGRAM.fullmatch(words[0].text) or LOG_PREFIX.search(
            text, words[0].start, words[-1].end
        ):
            return
        if last in _SUBCOMMANDS or (FLAG.fullmatch(last) and dialect.needs_value(last)):
            main += commands.pop(at)
        elif len(words) == 1 or any(FLAG.match(word.text) for word in words):
            line = text.count("\n", 0, words[0].start) + 1
            raise UsageError(
                f"Line {line} of the paste may be the rest of a command that was wrapped. "
                "Join it to the line above, or leave it out."
            )
        else:
            return


def _read_variables(words: list[Word], scan: Scan, variables: dict[str, str | None]) -> list[str]:
    """Returns the words that set no variable."""
    others = []
    for before, word in zip([None, *words], words):
        quote = int(word.text[0] in "\"'" and word.text[-1] == word.text[0])
        match = ASSIGNMENT.match(word.text, quote)
        if match is None:
            others.append(word.text)
            continue
        value = unquoted(word.text[match.end() : len(word.text) - quote], variables)
        variables[match[1]] = value
        introduced = before is not None and before.text in ("-e", "--env")
        span = (before.start if before and introduced else word.start, word.end)
        place = (word.start + match.end(), word.end - quote)
        scan.items.append(Item(match[1], value, span, place, variable=True))
    return others


def _read_main(
    words: list[Word], scan: Scan, variables: dict[str, str | None], dialect: Dialect
) -> None:
    evaluation, scan.container = _after_harness(words), is_container(words)
    first = launcher = evaluation or dialect.after_launcher(words)
    if first is None:
        start = after_image(words) if scan.container else 0
        flags = (i for i, w in enumerate(words) if i >= start and re.match("-(?!m$)", w.text))
        first = next(flags, len(words))
    others = _read_variables(words[:first], scan, variables)
    scan.start, scan.end = words[0].start, words[-1].end
    if scan.container:
        scan.start = next((w.end + 1 for w in words if w.text in ("run", "exec")), scan.start)
    else:
        wrappers = others if launcher is None else others[:-1]
        _unset([name for flag, name in zip(others, others[1:]) if flag in ("-u", "--unset")], scan)
        scan.skipped += [word for word in wrappers if word not in _PLAIN_WRAPPERS]
    rest, named = words[first:], bool(evaluation) or not dialect.takes_model_by_position
    while rest:
        word, rest = rest[0], rest[1:]
        flag = FLAG.match(word.text)
        if flag is not None:
            rest = _read_flag(word, flag.group(), rest, scan, variables, dialect)
            named = named or dialect.canonical(flag.group()) == "model"
        elif launcher is not None and not named and not word.text.startswith("-"):
            span, named = (word.start, word.end), True
            scan.items.append(Item("", unquoted(word.text, variables), span, span))
        else:
            scan.unread.append(word.text)
    if evaluation:
        harness.unpack(scan)
    if scan.container:
        read_container(words[:first], scan, variables)


def _read_flag(
    word: Word,
    name: str,
    rest: list[Word],
    scan: Scan,
    variables: shell.Variables,
    dialect: Dialect,
) -> list[Word]:
    """Returns the words after the flag and its values."""
    if re.fullmatch(r"-O\d", name):
        name = "-O"
    several = dialect.takes_several(name) or harness.takes_several(name)
    if name != word.text:
        typed = word.text[len(name) :].removeprefix("=")
        values = [Word(typed, word.end - len(typed), word.end)]
    else:
        count = next((i for i, w in enumerate(rest) if FLAG.match(w.text)), len(rest))
        if dialect.stands_alone(name):
            count = int(count > 0 and rest[0].text.lower() in ("true", "false"))
        elif not several:
            count = min(count, 1)
        values, rest = rest[:count], rest[count:]
    if not values:
        bare = "" if dialect.needs_value(name) else "true"
        scan.items.append(Item(name, bare, (word.start, word.end)))
        return rest
    texts = [unquoted(value.text, variables) for value in values]
    known, place = [text for text in texts if text is not None], (values[0].start, values[-1].end)
    if known != texts:
        value = None
    elif dialect.takes_several(name):
        value = as_text([from_json(text) for text in known])
    else:
        value = ",".join(known)
    scan.items.append(Item(name, value, (word.start, place[1]), place))
    return rest
