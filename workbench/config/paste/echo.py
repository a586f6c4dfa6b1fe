"""Say a paste back to its user: what was understood, and their own command with changes made."""

from __future__ import annotations

import json
import re
import shlex
from typing import TYPE_CHECKING

from workbench.base.privacy import REMOVED, is_secret
from workbench.base.text import printable
from workbench.config.engines import PASTED
from workbench.config.pairs import decoded, join_pairs
from workbench.config.paste import vocabulary as vllm
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.literals import as_text, from_json
from workbench.config.paste.reading import GAP, UNREAD, Reading, read_paste

if TYPE_CHECKING:
    from workbench.config.settings import Config

_NAMES = {ours: theirs for theirs, ours in vllm.FIELDS.items()}
_Edit = tuple[int, int, str]


def _safe_pairs(config: Config) -> dict[str, str]:
    return {key: REMOVED if is_secret(key) else value for key, value in config.pairs().items()}


def understood(config: Config) -> str:
    """What a configuration says and, for a pasted one, what was left out of it."""
    applied = config.replace(unapplied={})
    lines = [f"Understood: {join_pairs(_safe_pairs(applied)) or applied}"]
    if config.ignored:
        lines += [f"Ignored: {'; '.join(config.ignored)}"]
    if config.unapplied:
        lines += [
            f"Not applied, and so no `agree`: {'; '.join(map(as_pasted, config.unapplied))}",
            "To apply one of those, type the side as pairs, with arg.NAME=VALUE or env.NAME=VALUE.",
        ]
    return printable("\n".join(lines))


def as_pasted(name: str) -> str:
    """A key of `Config.unapplied`, as the flag or the variable that it stands for."""
    if name == UNREAD:
        return "an unread part of the paste"
    return name if name != name.lower() else f"--{name.replace('_', '-')}"


def is_offline(config: Config) -> bool:
    """Whether it was pasted from a program that calls `LLM()`, and not from a server."""
    scan = reading.scan if config.pasted and (reading := read_paste(config.pasted)) else None
    return scan is not None and (scan.form == "call" or scan.model_args is not None)


def rewrite(config: Config) -> str | None:
    """The pasted command, changed to say what `config` says now. None unless it is vLLM's."""
    reading = read_paste(config.pasted) if config.pasted else None
    if reading is not None and reading.scan.engine != PASTED:
        return None
    if reading is not None and reading.scan.form == "log":
        reading = read_paste(_serve_command(reading))
    if reading is None:
        return None
    before = type(config).from_pairs([("engine", PASTED), *reading.pairs.items()]).pairs()
    after = {"engine": config.engine, **_safe_pairs(config)}
    changes = {
        key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)
    }
    edits: list[_Edit] = []
    packed: dict[str, str | None] = {}
    unsayable: dict[str, str] = {}
    for key, value in changes.items():
        if key.startswith(GAP) or key == "image":
            continue  # whatever is not applied stays as it was pasted
        if key not in _NAMES and not key.startswith(("arg.", "env.")):
            unsayable |= {} if value is None else {key: value}
        elif reading.scan.model_args and not key.startswith("env."):
            packed[key] = value
        else:
            edits += _change(reading, key, value)
    text = _edited(reading.text, edits + (_repacked(reading, packed) if packed else []))
    return f"{text}\n# vLLM has no setting for {join_pairs(unsayable)}" if unsayable else text


def _serve_command(log: Reading) -> str:
    """Under the names that were logged, which that release of vLLM accepts."""
    variables, flags = [], []
    for item in dict.fromkeys(item for items in log.sources.values() for item in items):
        name, value = vllm.canonical(item.name), log.typed(item)
        if item.variable:
            variables.append(f"{item.name}={shlex.quote(value)}")
        elif name != "model":
            several = from_json(value) if vllm.takes_several(name) else None
            words = map(as_text, several if isinstance(several, list) else [value])
            flag = as_pasted(name if "." not in name else item.name)
            switch = {"true": flag, "false": f"--no-{flag[2:]}"}.get(value)
            flags.append(switch or f"{flag} {shlex.join(words)}")
    model = [shlex.quote(log.pairs["model"])] if "model" in log.pairs else []
    return " ".join([*variables, "vllm serve", *model, *flags])


def _repacked(reading: Reading, changes: dict[str, str | None]) -> list[_Edit]:
    """lm_eval's `--model_args`, written anew."""
    place = reading.scan.model_args
    assert place is not None
    stale = [item for key in changes for item in reading.sources.get(key, [])]
    pairs = {i.name: str(i.value) for i in reading.scan.items if i.value_span == place}
    names = {key: "pretrained" if key == "model" else _vllm_name(key) for key in changes}
    for item in stale:
        if item.name not in names.values():
            pairs.pop(item.name, None)
    for key, value in changes.items():
        if value is None:
            pairs.pop(names[key], None)
        else:
            pairs[names[key]] = value.upper() if key == "attention" else value
    text = ",".join(f"{name}={value}" for name, value in pairs.items())
    if any(value.startswith("{") for value in pairs.values()):
        text = json.dumps({name: decoded(value) for name, value in pairs.items()})
    variables = [_removal(reading, item) for item in stale if item.variable]
    return [(*place, shlex.quote(text)), *variables]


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
    # A table that holds other settings too stays, and the addition overrides it.
    others = [i for name, sources in reading.sources.items() if name != key for i in sources]
    edits = [_removal(reading, item) for item in dict.fromkeys(items) if item not in others]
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
