"""Were both sides asked the same question, and what differs between them?"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from workbench.base.text import listing
from workbench.config.engines import GGUF_ENGINE
from workbench.engines.spec import specs
from workbench.formats.kv_cache import KV_DTYPES
from workbench.formats.on_loading import METHOD as ON_LOADING
from workbench.formats.registry import layout_of
from workbench.metrics.dtypes import compute_dtype
from workbench.metrics.findings import Finding, Pattern, SideName, other_side
from workbench.trace.reader import Trace

# Bookkeeping in a model's config, and what the settings already cover.
_NOT_ARITHMETIC = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "architectures")
_SWITCHABLE = ("tp", "dtype", "attention", "kv_cache_dtype", "engine")
_ASKED = ("env.", "arg.", "batch", "cache", "keep_fp32", "compile", "uncompiled", "cuda_graphs")
_A_CHAT = "; the prompt is a chat, so compare the chat templates"
_DIGESTS = {"checkpoint_digest": "checkpoint", "adapter_digest": "lora"}
_VERSIONS = ("torch", *specs(), "gpu")
# What cannot be changed apart counts as one change. These are the starts of names.
_BRINGS_ALONG = {
    "engine": ("attention", "kernel", "compile", "cuda_graphs", "arg.", *_VERSIONS[:-1]),
    "checkpoint": ("kernel", "quantization"),
    "quantization": ("kernel",),
}


@dataclass(frozen=True)
class Setting:
    group: str  # "asked", "in effect", "model" or "environment"
    name: str
    a: str | None
    b: str | None

    @property
    def differs(self) -> bool:
        return self.a != self.b


def _side_by_side(group: str, a: Mapping[str, object], b: Mapping[str, object]) -> list[Setting]:
    def shown(value: object) -> str | None:
        return value if value is None or isinstance(value, str) else json.dumps(value)

    settings = [Setting(group, key, shown(a.get(key)), shown(b.get(key))) for key in {**a, **b}]
    return [setting for setting in settings if (setting.a, setting.b) != (None, None)]


def _flat(config: Mapping[str, object]) -> dict[str, object]:
    """With the fields of a nested config, such as a vision tower's, one by one."""
    flat: dict[str, object] = {}
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            flat |= {f"{key}.{name}": inner for name, inner in value.items()}
        else:
            flat[key] = value
    return flat


def settings(a: Trace, b: Trace) -> list[Setting]:
    """Every setting and version of both sides. Of the model's config, only what differs."""
    one, two = a.manifest, b.manifest
    identity = ("name", "revision", "checkpoint_digest", "tokenizer_digest", "adapter_digest")
    models = [{key: getattr(m.model, key) for key in identity} for m in (one, two)]
    configs = [
        setting
        for setting in _side_by_side("model", _flat(one.model.config), _flat(two.model.config))
        if setting.differs and None not in (setting.a, setting.b)
    ]
    if one.model.generation is not None and two.model.generation is not None:
        steering = _side_by_side("model", one.model.generation, two.model.generation)
        configs += [setting for setting in steering if setting.differs and setting not in configs]
    have_loaded = not (a.failed_to_load or b.failed_to_load)
    return [
        *_side_by_side("asked", one.requested, two.requested),
        *_side_by_side("in effect", one.effective, two.effective) * have_loaded,
        *_side_by_side("model", *models),
        *(setting for setting in configs if setting.name.split(".")[-1] not in _NOT_ARITHMETIC),
        *_side_by_side("environment", one.environment, two.environment),
    ]


def differing_causes(table: list[Setting]) -> list[str]:
    """The names of what differs and could change the arithmetic."""
    names = []
    ran = all(any(getattr(s, side) for s in table if s.group == "in effect") for side in "ab")
    for setting in table if ran else ():
        known = None not in (setting.a, setting.b)
        counts = {
            "asked": setting.name.startswith(_ASKED),
            "in effect": known or setting.name == "autocast",  # it is noted only where it is on
            "model": setting.name == "adapter_digest"
            or (known and setting.name == "checkpoint_digest"),
            "environment": known and setting.name in _VERSIONS,
        }
        if setting.differs and counts[setting.group]:
            names.append(_DIGESTS.get(setting.name, setting.name))
    brought = tuple(other for name in names for other in _BRINGS_ALONG.get(name, ()))
    return [name for name in dict.fromkeys(names) if not name.startswith(brought)]


def quantisation(trace: Trace) -> Mapping[str, object] | None:
    kind = trace.manifest.effective.get("quantization")
    on_loading = {"quant_method": ON_LOADING, "kind": kind} if kind else None
    return on_loading or trace.manifest.model.config.get("quantization_config")


def runs_gguf(trace: Trace) -> bool:
    return trace.manifest.effective.get("engine") == GGUF_ENGINE


def cache_dtype(trace: Trace) -> str:
    return trace.manifest.effective.get("kv_cache_dtype", "auto").lower()


def has_exact_cache(trace: Trace) -> bool:
    return cache_dtype(trace) in ("auto", "float32", compute_dtype(trace))


def declared_kv_dtype(trace: Trace) -> torch.dtype | None:
    """None for an exact cache, and for one that is not modelled."""
    name = KV_DTYPES.get(cache_dtype(trace))
    return getattr(torch, name) if name else None


def is_lossy_by_choice(a: Trace, b: Trace) -> bool:
    """Whether the sides declare different quantisations, of weights or of the cache, or one that
    lets each kernel round its inputs in its own way.
    """
    layouts = [layout_of(quantisation(trace)) for trace in (a, b)]
    declared = [
        [layout.grid(name) for name in a.modules] if layout else quantisation(x) or _in_memory(x)
        for layout, x in zip(layouts, (a, b))
    ]
    rounds_inputs = any(layout and layout.rounds_inputs for layout in layouts)
    return cache_dtype(a) != cache_dtype(b) or declared[0] != declared[1] or rounds_inputs


def _in_memory(trace: Trace) -> str | None:
    """A live module can be quantised with no word of it in its config."""
    return trace.manifest.effective.get("kernel")


def lost_text(trace: Trace, side: SideName) -> list[Finding]:
    for index, sequence in enumerate(trace.manifest.sequences):
        if sequence.text_lost:
            what = f"loses part of prompt {index} before it reaches the model"
            return [Finding(side, None, "inputs", what, sequence.text_lost, None, index)]
    return []


def different_inputs(a: Trace, b: Trace) -> list[Finding]:
    """B is at fault, unless only A is a server: the other side has the checkpoint's tokenizer."""
    ours, theirs = b.manifest.sequences, a.manifest.sequences
    is_served = ["endpoint" in trace.manifest.requested for trace in (a, b)]
    side: SideName = "a" if is_served == [True, False] else "b"
    other = other_side(side).upper()
    for index, (x, y) in enumerate(zip(theirs, ours)):
        sizes = [len(s.own_ids) if s.own_count is None else s.own_count for s in (x, y)]
        if x.own_ids == y.own_ids and all(sizes) and sizes[0] != sizes[1]:
            what = f"has another number of tokens than {other} for prompt {index}"
            why = f"A has {sizes[0]} and B has {sizes[1]}"
            why += "" if isinstance(x.prompt, str) else _A_CHAT
            return [Finding(side, None, "inputs", what, why, None, index)]
        if x.own_ids != y.own_ids:
            shared = zip((*x.own_ids, None), (*y.own_ids, None))
            position = next(n for n, (p, q) in enumerate(shared) if p != q)
            what = f"has other token ids than {other} for prompt {index}, from position {position}"
            why, pattern = _how_ids_differ(x.own_ids, y.own_ids, position)
            if x.prompt != y.prompt and isinstance(x.prompt, str):
                why = "The two were given different prompts"
            elif isinstance(x.prompt, list) and isinstance(x.prompt[0], dict):
                why += _A_CHAT
            finding = Finding(side, None, "inputs", what, why, None, index, position, "prefill")
            return [finding.replace(pattern=pattern)]
    if ours and theirs and len(ours) != len(theirs) and not any(is_served):
        return [Finding("b", None, "inputs", f"has {len(ours)} prompts and A has {len(theirs)}")]
    return []


def may_be_a_merge(a: Trace, b: Trace, has_module: bool) -> bool:
    """Whether one side names an adapter, and the other has its own weights, which may hold it.

    With `has_module`, a side is a live module, whose weights need not be its checkpoint's.
    """
    models = sorted((a.manifest.model, b.manifest.model), key=lambda m: not m.adapter_digest)
    is_other = has_module or models[0].checkpoint_digest != models[1].checkpoint_digest
    return bool(models[0].adapter_digest) and not models[1].adapter_digest and is_other


def different_adapters(a: Trace, b: Trace, has_module: bool) -> list[Finding]:
    """A request names its adapter, so that is a part of the question."""
    theirs, ours = a.manifest.model, b.manifest.model
    if theirs.adapter_digest == ours.adapter_digest or may_be_a_merge(a, b, has_module):
        return []
    in_a, in_b = (
        f"the LoRA adapter {m.adapter} (digest {m.adapter_digest})"
        if m.adapter_digest
        else "no adapter"
        for m in (theirs, ours)
    )
    what = f"runs with {in_b} and A with {in_a}, so they are different models"
    why = "Give both the same lora=, or audit the side that has one"
    return [Finding("b", None, "inputs", what, why)]


def _how_ids_differ(a: tuple[int, ...], b: tuple[int, ...], position: int) -> tuple[str, Pattern]:
    for name, longer, shorter in (("B", b, a), ("A", a, b)):
        if longer[1:] == shorter:
            starts = f"{name} starts with token {longer[0]}"
            if longer[0] == shorter[0]:
                return f"{starts} twice (a doubled BOS)", ("doubled_bos",)
            return f"{starts} and the other does not", ()
    window = slice(position, position + 4)
    return f"A has {list(a[window])} there and B has {list(b[window])}", ()


def separating_run(table: list[Setting], causes: list[str], can_run: bool) -> str:
    """A third run that tells one of several differences from the rest."""
    in_a = {s.name: s.a for s in table if s.group == "in effect"}
    in_a |= {s.name: s.a for s in table if s.group == "asked" and s.a}
    bound = ["engine"] if "checkpoint" in causes else []  # A's may not load B's checkpoint
    free = (name for name in causes if name in _SWITCHABLE and name not in bound)
    name = next((name for name in free if in_a.get(name)), None)
    if name is None:
        return "These runs do not show which of them matters."
    rest = listing(cause for cause in causes if cause != name)
    if "gpu" not in causes:
        bisect = ", or let workbench bisect do it" * can_run
        return f"To separate them, run B with {name}={in_a[name]}{bisect}."
    return (
        f"To separate them, capture on B's machine with {name}={in_a[name]} and --follow: if the "
        f"fault stays, it lies with {rest}."
    )


def has_own_model_code(trace: Trace) -> bool:
    """Whether its engine computes with other modules than transformers'."""
    spec = specs().get(trace.manifest.effective.get("engine", ""))
    return trace.is_translated or (spec is not None and not spec.transformers_modules)
