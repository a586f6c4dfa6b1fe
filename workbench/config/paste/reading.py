"""Decide what each pasted setting means, and whether a paste is allowed to set it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from workbench.base.errors import UsageError
from workbench.base.privacy import REMOVED, is_secret
from workbench.base.text import printable
from workbench.config.paste import vocabulary as vllm
from workbench.config.paste.calls import CALL, LOG, scan_call, scan_log
from workbench.config.paste.cleaning import clean
from workbench.config.paste.commands import has_launcher, scan_command
from workbench.config.paste.items import Item, Scan

_LONGEST_PASTE = 200_000
_LONGEST_NOTE = 80
_FLAG = re.compile(r"(?<!\S)(--[A-Za-z]|-(tp|q)[ =])")
_ROOT_PROMPT = re.compile(r"(?m)^[ \t]*# ")
_TRUTH = {"true": "true", "1": "true", "false": "false", "0": "false"}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class _IgnoredError(Exception):
    """A setting is left out. The argument, if any, says why."""


@dataclass
class Reading:
    text: str  # cleaned, and without secrets; the items' places refer to it
    scan: Scan
    pairs: dict[str, str] = field(default_factory=dict)
    sources: dict[str, list[Item]] = field(default_factory=dict)  # what set each pair
    ignored: list[str] = field(default_factory=list)


def read_paste(pasted: str) -> Reading | None:
    """None if the text holds no launcher, flag, call or log line."""
    if len(pasted) > _LONGEST_PASTE:
        raise UsageError("The configuration is too long. Paste only the command or the log line.")
    text = clean(pasted)
    if not has_launcher(text) and has_launcher(_ROOT_PROMPT.sub("", text)) and text[0] == "#":
        text = _ROOT_PROMPT.sub("", text)
    scan = _scan(text)
    if scan is None:
        return None
    reading = Reading(text, scan)
    # Later settings win, as in vLLM. A variable or an older spelling yields wherever it stands.
    for item in sorted(scan.items, key=_precedence):
        _take(item, reading)
    notes = [printable(" ".join(n.split()))[:_LONGEST_NOTE] for n in reading.ignored + scan.skipped]
    reading.ignored = list(dict.fromkeys(notes))
    return reading


def _precedence(item: Item) -> bool:
    return bool(item.name) and not item.variable and vllm.canonical(item.name) != "quantization"


def _scan(text: str) -> Scan | None:
    if has_launcher(text):
        return scan_command(text)
    if log := LOG.search(text):
        return scan_log(text, log.end())
    if call := CALL.search(text):
        return scan_call(text, call.end())
    return scan_command(text) if _FLAG.search(text) else None


def _take(item: Item, reading: Reading) -> None:
    logged = reading.scan.form == "log"
    if logged and _says_nothing(item, reading):
        return
    try:
        if is_secret(item.name):
            raise _IgnoredError("a secret, removed")
        pairs = _variable(item) if item.variable else _argument(item, reading, logged)
    except _IgnoredError as why:
        reading.ignored.append((item.name or "the model") + (f" ({why})" if why.args else ""))
        return
    for key, value in pairs.items():
        reading.pairs[key] = value
        reading.sources.setdefault(key, []).append(item)


def _says_nothing(item: Item, reading: Reading) -> bool:
    value, name = str(item.value).lower(), vllm.canonical(item.name)
    if name in ("tokenizer", "served_model_name"):
        return any(i.name == "model" and i.value == item.value for i in reading.scan.items)
    unset = value in ("none", "{}", "") or (value == "false" and name not in vllm.SWITCHES)
    return unset or value == vllm.LOGGED_DEFAULTS.get(name)


def _known(item: Item) -> str:
    if item.value is None or REMOVED in item.value:
        raise _IgnoredError("its value is not in the paste")
    if re.fullmatch(r"<.*>|\.\.\.", item.value):
        raise _IgnoredError("a placeholder")
    if not item.value.strip():
        raise _IgnoredError("no value")
    return item.value


def _name_like(value: str, pattern: str = r"\w[\w.-]*") -> str:
    if not re.fullmatch(pattern, value):
        raise _IgnoredError("not a plain value")
    return value


def _variable(item: Item) -> dict[str, str]:
    if item.name == vllm.ATTENTION_VARIABLE:
        return {"attention": _name_like(_known(item), r"\w+")}
    if item.name not in vllm.VARIABLES:
        raise _IgnoredError
    return {f"env.{item.name}": _name_like(_known(item), r"[\w:,.^]+")}


def _argument(item: Item, reading: Reading, logged: bool) -> dict[str, str]:
    name, _, key = vllm.canonical(item.name).partition(".")
    if name == "trust_remote_code":
        raise _IgnoredError("a paste is not consent")
    if name.removeprefix("no_") in vllm.SWITCHES:
        return _switch(name, _known(item))
    if name in vllm.TABLES and not logged:
        return _table(name, key, _known(item), reading)
    if key or not any(
        name in names for names in (vllm.FIELDS, vllm.NUMBERS, vllm.WORDS, vllm.CHOICES)
    ):
        raise _IgnoredError
    value = _known(item)
    if value.lower() in ("none", "null"):
        return {}
    if name in vllm.FIELDS:
        return _field(vllm.FIELDS[name], value)
    if name == "quantization" and value.lower() in vllm.KERNEL_OF_QUANTIZATION:
        return {"kernel": vllm.KERNEL_OF_QUANTIZATION[value.lower()]}
    if name in vllm.NUMBERS:
        return {f"arg.{name}": _number(value)}
    if name in vllm.CHOICES and value not in vllm.CHOICES[name]:
        raise _IgnoredError(f"{value} is not taken from a paste")
    _name_like(value, r"\w[\w./-]*")
    return {f"arg.{name}": json.dumps(value) if _decoded(value) != value else value}


def _field(key: str, value: str) -> dict[str, str]:
    if key == "model":
        return {key: value}
    if key in ("kernel", "attention", "device") and value.lower() == "auto":
        return {}
    if key == "device" and not re.fullmatch(r"cpu|cuda(:\d+)?", value):
        raise _IgnoredError(f"{value} is not supported")
    return {key: _name_like(value, r"\w+") if key in ("kernel", "attention") else value}


def _switch(name: str, value: str) -> dict[str, str]:
    if value.lower() in ("none", "null"):
        return {}
    if value.lower() not in _TRUTH:
        raise _IgnoredError("neither true nor false")
    on = (_TRUTH[value.lower()] == "true") != name.startswith("no_")
    return {f"arg.{name.removeprefix('no_')}": json.dumps(on)}


def _number(value: str) -> str:
    match = re.fullmatch(r"(-?(?:\d{1,18}\.?\d{0,18}|\.\d{1,18}))([kmgKMG]?)", value)
    if match is None:
        raise _IgnoredError("not a number")
    if match[2]:
        return str(int(float(match[1]) * _UNITS[match[2]]))
    return str(float(value) if "." in value else int(value))


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _table(name: str, key: str, value: str, reading: Reading) -> dict[str, str]:
    """A JSON argument, or one key of it, merged with what the paste has set of it so far."""
    given = {key: _decoded(value)} if key else _decoded(value)
    if given is None:
        return {}
    if name == "compilation_config" and isinstance(given, int):
        given = {"mode": given}
    if not isinstance(given, dict):
        raise _IgnoredError("not a JSON object")
    reading.ignored += [f"{name}.{k}" for k in given if k not in vllm.TABLES[name]]
    kept = {k: v for k, v in given.items() if k in vllm.TABLES[name]}
    pairs = _field("attention", str(kept.pop("backend"))) if "backend" in kept else {}
    if kept:
        earlier = json.loads(reading.pairs.get(f"arg.{name}", "{}"))
        pairs[f"arg.{name}"] = json.dumps({**earlier, **kept}, separators=(",", ":"))
    return pairs
