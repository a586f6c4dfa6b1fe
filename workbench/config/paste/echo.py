"""Say a paste back to its user: what was understood, and their own command with changes made."""

from __future__ import annotations

import json
import re
import shlex
from typing import TYPE_CHECKING

from workbench.base.privacy import REMOVED, is_secret
from workbench.base.text import printable
from workbench.config.pairs import decoded, join_pairs
from workbench.config.paste import vocabulary as vllm
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.reading import Reading, read_paste

if TYPE_CHECKING:
    from workbench.config.settings import Config

_NAMES = {ours: theirs for theirs, ours in vllm.FIELDS.items()}
_Edit = tuple[int, int, str]


def _safe_pairs(config: Config) -> dict[str, str]:
    return {key: REMOVED if is_secret(key) else value for key, value in config.pairs().items()}


def understood(config: Config) -> str:
    """What a configuration says and, for a pasted one, what was left out of it."""
    lines = [f"Understood: {join_pairs(_safe_pairs(config)) or config}"]
    if config.ignored:
        lines += [
            f"Ignored: {'; '.join(config.ignored)}",
            "To apply one of those, type the side as pairs, with arg.NAME=VALUE or env.NAME=VALUE.",
        ]
    return printable("\n".join(lines))


def rewrite(config: Config) -> str | None:
    """The pasted command, changed to say what `config` says now. None if it was not pasted."""
    reading = read_paste(config.pasted) if config.pasted else None
    if reading is not None and reading.scan.form == "log":
        reading = read_paste(_serve_command(reading))
    if reading is None:
        return None
    before = type(config).from_pairs([("engine", "vllm"), *reading.pairs.items()]).pairs()
    after = {"engine": config.engine, **_safe_pairs(config)}
    edits: list[_Edit] = []
    unsayable = {}
    for key in {**before, **after}:
        if before.get(key) == after.get(key):
            continue
        if key in _NAMES or key.startswith(("arg.", "env.")):
            edits += _change(reading, key, after.get(key))
        else:
            unsayable[key] = after[key]
    text = _edited(reading.text, edits)
    return f"{text}\n# vLLM has no setting for {join_pairs(unsayable)}" if unsayable else text


def _serve_command(log: Reading) -> str:
    words = ["vllm serve", *([shlex.quote(log.pairs["model"])] if "model" in log.pairs else [])]
    for key, value in log.pairs.items():
        source = log.sources[key][-1]
        if source.name == "quantization":  # as logged, which that version of vLLM accepts
            key, value = "arg.quantization", str(source.value)
        if key != "model" and (key, value) not in (("tp", "1"), ("kv_cache_dtype", "auto")):
            words.append(_flag(key, value))
    return " ".join(words)


def _edited(text: str, edits: list[_Edit]) -> str:
    parts, done = [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        parts += [text[done:start], new]
        done = max(done, end)
    return "".join([*parts, text[done:]]).strip()


def _change(reading: Reading, key: str, value: str | None) -> list[_Edit]:
    scan, items = reading.scan, reading.sources.get(key, [])
    # A setting whose value the paste did not hold is overwritten too.
    items = items or [i for i in scan.items if vllm.canonical(i.name) == _vllm_name(key)]
    if value is not None and len(items) == 1 and _holds_only(items[0], key):
        (item,) = items
        if item.value_span is not None and _vllm_name(key) not in vllm.SWITCHES:
            return [(*item.value_span, _spelled(key, value, scan, item.variable))]
        if scan.form == "command":
            return [(*item.span, _flag(key, value))]
        return [(*item.span, f"{_vllm_name(key)}={_spelled(key, value, scan)}")]
    edits = [_removal(reading, item) for item in items]
    return edits if value is None else [*edits, _addition(reading, key, value)]


def _vllm_name(key: str) -> str:
    return _NAMES.get(key) or key.removeprefix("arg.")


def _holds_only(item: Item, key: str) -> bool:
    """Whether this item's value is the pair's value, and not another spelling or a part of it."""
    return item.variable or vllm.canonical(item.name).removeprefix("no_") == _vllm_name(key)


def _removal(reading: Reading, item: Item) -> _Edit:
    text, (start, end) = reading.text, item.span
    if reading.scan.form == "command":
        before = re.sub(r"(^|\n)export$", r"\1", text[:start].rstrip(" \t\n\\"))
        return (len(before), end, "")
    if item.variable:
        return (start, end, "")
    before = text[:start].rstrip()
    if before.endswith(","):
        return (len(before) - 1, end, "")
    return (start, len(text) - len(text[end:].lstrip(", \n")), "")


def _addition(reading: Reading, key: str, value: str) -> _Edit:
    scan = reading.scan
    if key.startswith("env."):
        name, spelled = key[4:], _spelled(key, value, scan, variable=True)
        if scan.form == "call":
            indent = re.split(r"\S", reading.text[scan.start :], maxsplit=1)[0]
            return (scan.start, scan.start, f'{indent}os.environ["{name}"] = {spelled}\n')
        return (scan.start, scan.start, f"{'-e ' * scan.container}{name}={spelled} ")
    if scan.form == "command":
        return (scan.end, scan.end, f" {_flag(key, value)}")
    comma = "" if reading.text[: scan.end].endswith("(") else ", "
    edit = f"{_vllm_name(key)}={_spelled(key, value, scan)}"
    return (scan.end, scan.end, f"{comma}{edit}" if comma else f"{edit}, ")


def _flag(key: str, value: str) -> str:
    name, meaning = _vllm_name(key).replace("_", "-"), decoded(value)
    if key.startswith("arg.") and isinstance(meaning, bool):
        return f"--{name}" if meaning else f"--no-{name}"
    return f"--{name} {_spelled(key, value, Scan('command'))}"


def _spelled(key: str, value: str, scan: Scan, variable: bool = False) -> str:
    meaning = decoded(value) if key == "tp" or key.startswith("arg.") else value
    if key == "attention":
        meaning = value.upper()
    if scan.form == "command":
        return shlex.quote(meaning if isinstance(meaning, str) else value)
    return json.dumps(meaning) if variable or isinstance(meaning, str) else repr(meaning)
