"""Sort each pasted setting into one of three: applied, harmless, or a gap."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

from workbench.base.errors import UsageError
from workbench.base.privacy import REMOVED, Scrubber, is_secret
from workbench.base.text import printable
from workbench.config.engines import GGUF_ENGINE
from workbench.config.paste import harmless, llama_cpp, sglang, values
from workbench.config.paste import vocabulary as vllm
from workbench.config.paste.calls import scan_call
from workbench.config.paste.cleaning import clean
from workbench.config.paste.commands import has_launcher, scan_command
from workbench.config.paste.compose import as_command
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.literals import as_text, from_json
from workbench.config.paste.logs import scan_log
from workbench.config.paste.others import refuse_other_engines
from workbench.config.paste.values import NotAppliedError
from workbench.config.paste.variables import loose_variables

GAP = "gap."  # the prefix of a pair that is not applied
UNREAD = "unread"  # the name of the gap for what is not a flag, and may hold some
NO_CONSENT = "a paste is not consent"
_LONGEST_PASTE = 200_000
_LONGEST_NOTE = 80
_LONGEST_VALUE = 200
_FLAG = re.compile(r"(?<!\S)(--[A-Za-z]|-(tp|pp|dp|q)[ =])")
_ROOT_PROMPT = re.compile(r"(?m)^[ \t]*# ")
_OTHER_ENGINES = {GGUF_ENGINE: llama_cpp, sglang.ENGINE: sglang}
_NO_SECRET = re.compile(r"true|false|-?\d{1,6}(\.\d+)?")


@dataclass
class Reading:
    text: str  # cleaned, and without secrets; the items' places refer to it
    scan: Scan
    pairs: dict[str, str] = field(default_factory=dict)
    sources: dict[str, list[Item]] = field(default_factory=dict)  # what set each pair
    ignored: list[str] = field(default_factory=list)

    def typed(self, item: Item) -> str:
        """Its value, or else the text that stands for it."""
        if item.value is None and item.value_span:
            return self.text[slice(*item.value_span)]
        return item.value or ""

    def note(self, name: str, *why: str) -> None:
        self.ignored.append((name or "the model") + "".join(f" ({reason})" for reason in why))

    def set(self, item: Item, pairs: dict[str, str]) -> None:
        for key, value in pairs.items():
            self.pairs[key] = value
            self.sources.setdefault(key, []).append(item)

    def merge(self, item: Item, key: str, table: dict[str, Any]) -> None:
        """A JSON argument may be given a key at a time."""
        self.set(item, {key: as_text(_merged(from_json(self.pairs.get(key, "{}")), table))})


def read_paste(pasted: str) -> Reading | None:
    """None if the text holds no launcher, flag, call or log line."""
    if len(pasted) > _LONGEST_PASTE:
        raise UsageError("The configuration is too long. Paste only the command or the log line.")
    text = clean(as_command(pasted) or pasted)
    if not has_launcher(text) and has_launcher(_ROOT_PROMPT.sub("", text)) and text[0] == "#":
        text = _ROOT_PROMPT.sub("", text)
    scan = _scan(text)
    if scan is None:
        return None
    scan.items += list(loose_variables(text, scan))
    reading = Reading(text, scan, {"image": scan.image} if scan.image else {})
    # Later settings win, as in vLLM. A variable or a model by position yields wherever it stands.
    for item in sorted(scan.items, key=lambda item: bool(item.name) and not item.variable):
        if scan.engine in _OTHER_ENGINES:
            _take(item, _OTHER_ENGINES[scan.engine].pairs_of(item), reading)
        else:
            (_take_variable if item.variable else _take_argument)(item, reading)
    for key, value in reading.pairs.items():
        if key.startswith(GAP):
            reading.pairs[key] = stated(key.removeprefix(GAP), value)
    if scan.unread:
        reading.pairs[GAP + UNREAD] = _digest(" ".join(scan.unread))
    notes = reading.ignored + scan.unread + scan.skipped
    reading.ignored = [
        *dict.fromkeys(printable(" ".join(n.split()))[:_LONGEST_NOTE] for n in notes)
    ]
    return reading


def _scan(text: str) -> Scan | None:
    if has_launcher(text):
        return scan_command(text)
    for engine in _OTHER_ENGINES.values():
        if scan := engine.scan(text):
            return scan
    if log := scan_log(text):
        return log
    refuse_other_engines(text)
    return scan_call(text) or (scan_command(text) if _FLAG.search(text) else None)


def _take(item: Item, pairs: dict[str, str] | None, reading: Reading) -> None:
    if pairs is None:
        name = item.name if item.variable else item.name.lstrip("-").replace("-", "_").lower()
        reading.set(item, {GAP + name: reading.typed(item) or "?"})
    reading.set(item, pairs or {})
    if not pairs:
        reading.note(item.name, *["a secret, removed"] * is_secret(item.name))


def _take_variable(item: Item, reading: Reading) -> None:
    name = item.name
    if is_secret(name) and not vllm.LIBRARY_VARIABLE.fullmatch(name):
        reading.note(name, "a secret, removed")
    elif harmless.is_harmless_variable(name) or _picks_an_unused_hub(name, reading.scan):
        reading.note(name)
    elif item.value and harmless.is_default(name, item.value):
        reading.pairs.pop(f"env.{name}", None)
    else:
        try:
            reading.set(item, values.variable(name, item.value))
        except NotAppliedError as why:
            reading.note(name, *why.args)
            reading.set(item, {GAP + name: reading.typed(item)})


def _picks_an_unused_hub(variable: str, scan: Scan) -> bool:
    """A name may stand for other weights on ModelScope. A folder is the same on any hub."""
    return variable == "VLLM_USE_MODELSCOPE" and any(m[0] in "/.~" for m in _models(scan))


def _models(scan: Scan) -> list[str]:
    return [i.value for i in scan.items if i.value and vllm.canonical(i.name) == "model"]


def _take_argument(item: Item, reading: Reading) -> None:
    name, *keys = vllm.canonical(item.name).split(".")
    value = item.value
    if name.startswith("no_"):
        name, value = name.removeprefix("no_"), values.negated(value)
    if harmless.is_harmless_argument(name):
        reading.note(item.name, *["a secret, removed"] * is_secret(name))
    elif name == "trust_remote_code":  # whether it matters depends on the checkpoint
        if not harmless.is_default(name, value or ""):
            reading.note(item.name, NO_CONSENT)
    elif name == "enable_lora" and harmless.is_default(name, value or ""):
        reading.pairs.pop(f"arg.{name}", None)  # off in every release, and `lora=` may be added
    elif not _says_nothing(item, name, reading.scan):
        try:
            if name in vllm.TABLES:
                _take_table(item, name, _nested(keys, values.known(value)), reading)
            else:
                reading.set(item, values.argument("" if keys else name, value))
        except NotAppliedError as why:
            _withhold(item, name, _nested(keys, value or reading.typed(item)), reading, *why.args)


def _says_nothing(item: Item, name: str, scan: Scan) -> bool:
    if name == "tokenizer":
        return item.value in _models(scan)
    return item.value in ("null", "None") and "." not in item.name


def _withhold(item: Item, name: str, value: object, reading: Reading, *why: str) -> None:
    if harmless.is_default(name, as_text(value)):
        reading.pairs.pop(GAP + name, None)
        return
    reading.note(item.name, *why)
    if name == "model":  # it is named again, or the side is refused for want of one
        return
    if isinstance(value, dict):
        reading.merge(item, GAP + name, value)
    else:
        reading.set(item, {GAP + name: as_text(value)})


def _nested(keys: list[str], value: str) -> Any:
    """`--a.b.c 1` means `--a '{"b": {"c": 1}}'`."""
    data = from_json({"True": "true", "False": "false", "None": "null"}.get(value, value))
    for key in reversed(keys):
        data = {key: data}
    return data


def _merged(earlier: object, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return {**earlier, **{key: _merged(earlier.get(key), value) for key, value in later.items()}}


def _take_table(item: Item, name: str, given: Any, reading: Reading) -> None:
    if name == "compilation_config" and isinstance(given, int):
        given = {"mode": given}
    if name == "limit_mm_per_prompt" and re.fullmatch(r"(\w+=\d{1,9},?)+", str(given)):
        given = {kind: int(most) for kind, most in re.findall(r"(\w+)=(\d+)", given)}
    if not isinstance(given, dict):
        raise NotAppliedError("not a JSON object")
    if name == "speculative_config" and not given.keys() <= vllm.TABLES[name]:
        raise NotAppliedError("it may name a model or code")  # and the rest alone would not load
    for key, value in given.items():
        key = "mode" if (name, key) == ("compilation_config", "level") else key
        own_name = {"attention_config.backend": "attention_backend"}.get(f"{name}.{key}")
        if key not in vllm.TABLES[name]:
            reading.note(f"{name}.{key}")
            reading.merge(item, GAP + name, {key: value})
        elif own_name or name == "kernel_config":
            reading.set(item, values.argument(own_name or key, as_text(value)))
        else:
            reading.merge(item, f"arg.{name}", {key: value})


def stated(name: str, value: str) -> str:
    """A gap's value goes into traces. That of an unknown name may be a credential."""
    known = name in vllm.APPLIED or name in vllm.WITHHELD or vllm.LIBRARY_VARIABLE.fullmatch(name)
    if (known and len(value) <= _LONGEST_VALUE) or value == REMOVED or _NO_SECRET.fullmatch(value):
        return printable(Scrubber().text(value)) or "?"
    return _digest(value)


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
