"""Settings and special token ids that disagree between a checkpoint's JSON files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from workbench.base.errors import UsageError
from workbench.base.files import read_json
from workbench.check.inventory import Inventory
from workbench.check.report import CheckFinding
from workbench.checkpoint.architecture import dimension
from workbench.formats.gptq import SETTINGS_FILES

_MODEL_FILES = ("config.json", "generation_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_SETTINGS = (  # each under its spellings
    *((name,) for name in ("bits", "group_size", "sym", "desc_act", "dynamic")),
    ("quant_method", "method"),
    ("checkpoint_format", "format"),
)
_Files = dict[str, dict[str, Any]]


def check_settings(inventory: Inventory) -> Iterator[CheckFinding]:
    files: _Files = {}
    for name in (*_MODEL_FILES, *_TOKENIZER_FILES, "tokenizer.json", *SETTINGS_FILES):
        if (inventory.folder / name).is_file():
            try:
                files[name] = read_json(inventory.folder / name)
            except UsageError:
                yield CheckFinding("error", None, f"{name} is not valid JSON. Download it again.")
    yield from _quantisation(files)
    for role in ("bos", "eos", "pad"):
        yield from _token(files, role, dimension(inventory.config, "vocabulary"))


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _quantisation(files: _Files) -> Iterator[CheckFinding]:
    sources = {name: files[name] for name in SETTINGS_FILES if name in files}
    inside = _table(files["config.json"].get("quantization_config"))
    if sources and not inside:
        message = (
            f"{min(sources)} declares a quantisation, and config.json has no quantization_config. "
            "transformers reads only the latter."
        )
        yield CheckFinding("warning", None, message)
    for (one, a), (two, b) in combinations({"config.json": inside, **sources}.items(), 2):
        for names in _SETTINGS:
            x, y = (next((s[n] for n in names if s.get(n) is not None), None) for s in (a, b))
            texts = [json.dumps(value, sort_keys=True).lower() for value in (x, y)]
            if None not in (x, y) and texts[0] != texts[1]:
                message = (
                    f"{names[0]} is {texts[0]} in {one} and {texts[1]} in {two}. "
                    "Engines differ in which they read, so make them agree."
                )
                yield CheckFinding("error", None, message)


def _vocabulary(files: _Files) -> dict[str, Any]:
    tokenizer = files.get("tokenizer.json", {})
    added = _table(files.get("tokenizer_config.json", {}).get("added_tokens_decoder"))
    return {
        **_table(_table(tokenizer.get("model")).get("vocab")),
        **{str(_table(t).get("content")): int(n) for n, t in added.items() if n.isdecimal()},
        **{
            str(_table(t).get("content")): _table(t).get("id")
            for t in tokenizer.get("added_tokens") or ()
        },
    }


def _token(files: _Files, role: str, size: int | None) -> Iterator[CheckFinding]:
    """These are warnings: many checkpoints that work well have them."""
    key, vocabulary = f"{role}_token_id", _vocabulary(files)
    stated = {name: files.get(name, {}).get(key) for name in _MODEL_FILES}
    for name in _TOKENIZER_FILES:
        token = files.get(name, {}).get(f"{role}_token")
        stated[name] = vocabulary.get(str(_table(token).get("content", token))) if token else None
    lists = {name: v if isinstance(v, list) else [v] for name, v in stated.items()}
    ids = {name: found for name, v in lists.items() if (found := {i for i in v if type(i) is int})}
    # A model may stop at several tokens, and generation_config.json then lists them all.
    listed = ids.get("generation_config.json", set())
    if any(not a & b and not (a & listed and b & listed) for a, b in combinations(ids.values(), 2)):
        places = ", ".join(f"{stated[name]} in {name}" for name in ids)
        yield CheckFinding("warning", None, f"The {role.upper()} ids ({key}) disagree: {places}.")
    for name, values in ids.items():
        if size and not all(0 <= value < size for value in values):
            message = f"{key} is {stated[name]} in {name}, outside the vocabulary of {size}."
            yield CheckFinding("warning", None, message)
