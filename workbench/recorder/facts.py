"""What a trace says about a model that somebody else loaded, found with torch alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from workbench.base.text import dtype_name
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.locate import (
    Checkpoint,
    at_hand,
)
from workbench.config.engines import ENGINES
from workbench.formats.kv_cache import own_cache_dtype
from workbench.formats.registry import is_quantised
from workbench.recorder.generation import generation_of
from workbench.recorder.modules import uncompiled
from workbench.recorder.tokenizers import Tokenizer, tokenizer_digest
from workbench.trace.schema import Model, Module, Sketch, without_adapters
from workbench.trace.sketch import sketch

if TYPE_CHECKING:  # it needs safetensors
    from workbench.checkpoint.adapter import Adapter


def describe_model(
    name: str | None,
    checkpoint: Checkpoint | None,
    config: dict[str, Any],
    tokenizer: Tokenizer | None,
) -> Model:
    return Model(
        name=name or None,
        type=config.get("model_type"),
        revision=checkpoint.revision if checkpoint else None,
        config=config,
        checkpoint_digest=checkpoint.digest() if checkpoint else None,
        tokenizer_digest=tokenizer_digest(tokenizer),
    )


def with_adapter(facts: Model, adapter: Adapter | None) -> Model:
    if adapter is None:
        return facts
    return replace(
        facts,
        adapter=adapter.name,
        adapter_revision=adapter.revision,
        adapter_digest=adapter.digest(),
    )


def loaded_from(model: nn.Module, name: str | None = None) -> Checkpoint | None:
    """A live model's checkpoint, at the commit that it was loaded from."""
    config = getattr(model, "config", None)
    name = name or getattr(model, "name_or_path", None) or getattr(config, "_name_or_path", None)
    return at_hand(name, getattr(config, "_commit_hash", None))


def model_facts(model: nn.Module, name: str | None, tokenizer: Tokenizer | None) -> Model:
    config = model_config(model)
    name = name or config.get("_name_or_path")
    facts = describe_model(name, loaded_from(model, name), config, tokenizer)
    return replace(facts, live=True, generation=generation_of(model))


def vocabulary(model: nn.Module) -> int:
    """1 where nothing tells."""
    tables = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    return dimension(model_config(model), "vocabulary") or next(iter(tables), 1)


def process_group() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    group = torch.distributed
    joined = group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if joined else (0, 1)


def effective_settings(
    model: nn.Module, modules: list[Module], autocast: str | None
) -> dict[str, str]:
    devices = sorted({m.device for m in modules if m.device})
    package = type(model).__module__.partition(".")[0]
    settings = {
        "engine": package if package in ENGINES else "torch",
        "dtype": dtype_name(main_dtype(model)),
        "attention": getattr(getattr(model, "config", None), "_attn_implementation", None),
        "kernel": ", ".join(sorted({type(m).__name__ for m in model.modules() if is_quantised(m)})),
        "device": ", ".join(devices),
        "tp": process_group()[1],
        "kv_cache_dtype": own_cache_dtype(model),
        "tf32": "on" if any("cuda" in device for device in devices) and tf32_is_on() else None,
        "autocast": autocast,
    }
    return {key: str(value) for key, value in settings.items() if value}


def sketch_model(model: nn.Module) -> dict[str, Sketch]:
    """Sketch every float weight. Packed modules are left out: each kernel has its own layout."""
    sketches, done = {}, {}
    for prefix, module in model.named_modules():
        if is_quantised(module) or hasattr(module._parameters, "reads_on_demand"):
            continue
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is None or tensor.is_meta or not tensor.is_floating_point():
                continue
            if id(tensor) not in done and tensor.numel():
                whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
                done[id(tensor)] = sketch(whole, buffer=name in module._buffers)
            if id(tensor) in done:
                sketches[uncompiled(f"{prefix}.{name}").lstrip(".")] = done[id(tensor)]
    return sketches


def model_config(model: nn.Module) -> dict[str, Any]:
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "to_dict"):
        return dict(config.to_dict())
    return {"model_type": type(model).__name__}


def main_dtype(model: nn.Module) -> torch.dtype:
    modules = dict(model.named_modules())
    own = (modules[name] for name in without_adapters(modules))
    dense = (p for m in own if not is_quantised(m) for p in m.parameters(False))
    counts = Counter(weight.dtype for weight in dense if weight.is_floating_point())
    return counts.most_common(1)[0][0] if counts else torch.float32


def tf32_is_on() -> bool:
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # reading the older switch raises once this one is set
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)
