"""`lm_eval --model vllm`: vLLM's arguments are the pairs in `--model_args`."""

from __future__ import annotations

import dataclasses
import re

from workbench.config.paste.calls import arguments
from workbench.config.paste.harmless import is_harmless_to_harness
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.literals import as_text, from_json, literal
from workbench.config.paste.others import refuse

_BACKENDS = {
    "sglang": "SGLang",
    "trtllm": "TensorRT-LLM",
    "gguf": "llama.cpp",
    "hf": "transformers",
}
# Case matters: `-c` names a cache of answers, and `-C` a file of settings.
_SHORT = {
    **dict.fromkeys("mM", "model"),
    **dict.fromkeys("lL", "limit"),
    **dict.fromkeys("eE", "samples"),
    "a": "model_args",
    "b": "batch_size",
    "C": "config",
    "c": "use_cache",
    "f": "num_fewshot",
    "o": "output_path",
    "s": "log_samples",
    "t": "tasks",
    "v": "verbosity",
    "w": "write_out",
    "x": "predict_only",
}
_MOST_SEQUENCES = "max_num_seqs"


def _name(flag: str) -> str:
    name = flag.lstrip("-")
    return _SHORT.get(name, name.lower().replace("-", "_"))


def takes_several(flag: str) -> bool:
    """Words that mean the same as one word with commas."""
    return _name(flag) in ("model_args", "tasks", "gen_kwargs")


def unpack(scan: Scan) -> None:
    """Replace lm_eval's own flags by the settings that they hold."""
    flags, scan.items = scan.items, []
    backend = next((str(i.value) for i in flags if _name(i.name) == "model"), "hf")
    if backend not in ("vllm", "vllm-vlm"):
        refuse(f"lm_eval on {_BACKENDS.get(backend.partition('-')[0], backend[:40])}")
    for item in flags:
        name = "" if item.variable else _name(item.name)
        if name == "model_args" and item.value:
            scan.model_args = item.value_span
            _read_pairs(item, scan)
        elif is_harmless_to_harness(name):
            scan.skipped.append(item.name)
        elif name != "model":
            is_short = item.name.lstrip("-") in _SHORT and not item.variable
            scan.items.append(dataclasses.replace(item, name=f"--{name}") if is_short else item)
    _limit_the_batch(scan)


def _limit_the_batch(scan: Scan) -> None:
    """lm_eval sends `batch_size` requests at a time, and passes `max_batch_size` to vLLM as
    `max_num_seqs` unless that is given. The smallest of them limits what shares a batch.
    """
    has_own = any(_name(item.name) == _MOST_SEQUENCES for item in scan.items)
    limits = []
    for item in list(scan.items):
        name, value = _name(item.name), str(item.value)
        if item.variable or name not in ("batch_size", "max_batch_size", _MOST_SEQUENCES):
            continue
        if value.startswith("auto") or (name == "max_batch_size" and has_own):
            scan.items.remove(item)
            scan.skipped.append(item.name)
        elif re.fullmatch(r"[0-9]{1,9}", value):
            scan.items.remove(item)
            limits.append(dataclasses.replace(item, name=_MOST_SEQUENCES))
    scan.items += sorted(limits, key=lambda item: -int(str(item.value)))  # the last one wins


def _read_pairs(item: Item, scan: Scan) -> None:
    text = str(item.value)
    table = from_json(text)
    if isinstance(table, dict):
        pairs = [(name, as_text(value)) for name, value in table.items()]
    else:
        pairs = [(name, text[slice(*place)]) for name, _, place in arguments(text)]
    for name, typed in pairs:
        if not name.isidentifier():
            scan.unread.append(f"the argument {name or typed}")
        else:
            value = literal(typed) if typed[:1] in ("'", '"', "{") else None
            scan.items.append(dataclasses.replace(item, name=name, value=value or typed))
