"""Find what was chosen in the lines that vLLM logs as it starts. Defaults are left out."""

from __future__ import annotations

import dataclasses
import re
from bisect import bisect_right
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

from workbench.config.paste.calls import arguments, closing_bracket
from workbench.config.paste.harmless import is_default, is_harmless_argument, is_unchosen
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.literals import as_text, from_json, printed

_CHOICES = re.compile(r"non-default\s*args\s*:\s*\{")
_NAMESPACE = re.compile(r"\bNamespace\n?\(")
_ENGINE = re.compile(r"Initializing\s+an?\s+(V\d\s+)?LLM\s+engine\b[^=]*?with\s+config\s*:\s*")
SERVER_ARGS = re.compile(r"\bServerArgs\(|\bserver_args=\{")  # SGLang's line
LOG_PREFIX = re.compile(r"\b(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b[ :\]]|\bpid=\d+\)")
# The engine's line has these as vLLM worked them out. Only these keys show a choice.
_WORKED_OUT = {
    "compilation_config": ("mode", "level", "cudagraph_mode"),
    "kernel_config": ("moe_backend", "linear_backend"),
    "structured_outputs_config": ("backend",),
    "decoding_config": (),
}
_GRAPH_MODES = ("NONE", "PIECEWISE", "FULL")
_ON_SINCE_V1 = ("enable_prefix_caching", "enable_chunked_prefill", "chunked_prefill_enabled")


def unwrapped(text: str) -> str:
    """Join again the log lines that a terminal or a mail broke. No value in them holds a space."""
    for header in (_CHOICES, _NAMESPACE, _ENGINE, SERVER_ARGS):
        if found := header.search(text):
            line, *rest = text[found.end() :].split("\n")
            parts = [line, *takewhile(partial(_may_go_on, header), rest)]
            closed = None if header is _ENGINE else closing_bracket("".join(parts))
            if closed is not None:
                parts = parts[: bisect_right(list(accumulate(map(len, parts))), closed) + 1]
            text = "\n".join([text[: found.end()] + "".join(parts), *rest[len(parts) - 1 :]])
    return text


def _may_go_on(header: re.Pattern[str], line: str) -> bool:
    is_prose = header is _ENGINE and re.search(r"\w \w", line)  # no bracket closes that one
    return bool(line.strip()) and not LOG_PREFIX.search(line) and not is_prose


def scan_log(text: str) -> Scan | None:
    """Of several lines, the one that is closest to what was typed."""
    for header in (_CHOICES, _NAMESPACE, _ENGINE):
        if found := header.search(text):
            break
    else:
        return None
    scan, line = Scan("log"), text[found.end() :].partition("\n")[0]
    closed = closing_bracket(line)
    end = found.end() + (len(line) if closed is None else closed)
    items = [
        Item(name, printed(text[slice(*place)]), span, place)
        for name, span, place in arguments(text[:end], found.end())
        if name
    ]
    if closed is None and header is not _ENGINE:
        items = items[:-1]  # its value may have lost its end
        scan.unread.append("the end of the log line, which is cut off")
    values = {item.name: item.value for item in items}
    for item in items:
        value = item.value
        if item.name == "model" and values.get("model_tag") not in (None, "null"):
            continue  # `vllm serve` leaves it at its default
        if value is not None:
            is_object = text[item.span[1] - 1] == ")" or item.name == "compilation_config"
            value = _chosen(item.name, value, is_object, found, values)
        if (value is not None or item.value is None) and not is_harmless_argument(item.name):
            scan.items.append(dataclasses.replace(item, value=value))
    return scan


def _chosen(
    name: str, value: str, is_object: bool, header: re.Match[str], values: dict[str, str | None]
) -> str | None:
    """None if all of the value is a default."""
    data, resolved = from_json(value), header.re is _ENGINE
    version = (header[1] or "V0").strip() if resolved else None
    if is_object and isinstance(data, dict):
        if resolved and name in _WORKED_OUT:
            compiles = version != "V0" and values.get("enforce_eager") != "true"
            keys = _WORKED_OUT[name] if compiles or name != "compilation_config" else ()
            data = {key: data[key] for key in keys if key in data}
        if data.get("cudagraph_mode") in range(len(_GRAPH_MODES)):
            data["cudagraph_mode"] = _GRAPH_MODES[data["cudagraph_mode"]]
        kept = _chosen_keys(name, data)
        return as_text(kept) if kept else None
    if header.re is _CHOICES:
        return None if value == "null" or is_default(name, value) else value
    if resolved and name in _ON_SINCE_V1:
        return None if value in ("null", as_text(version != "V0")) else value
    return None if is_unchosen(name, value, early="worker_use_ray" in values) else value


def _chosen_keys(path: str, table: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in table.items():
        # A pass is listed only if it was set, and off is then a choice.
        if isinstance(value, dict) and key != "pass_config":
            value = _chosen_keys(f"{path}.{key}", value)
        if not is_harmless_argument(key) and not is_unchosen(f"{path}.{key}", as_text(value)):
            kept[key] = value
    return kept
