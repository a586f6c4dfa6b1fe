"""What a trace says about a model that somebody else loaded, found with torch alone."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.base.text import dtype_name
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.locate import checkpoint_digest, folder_at_hand, hub_revision
from workbench.engines.tokens import tokenizer_digest
from workbench.engines.torch_model import _tf32_is_on, main_dtype, model_config
from workbench.trace.schema import Model, Module


def _folder(name: str | None) -> Path | None:
    if name and (Path(name) / "config.json").is_file():
        return Path(name)
    try:
        return folder_at_hand(name)
    except ImportError:  # no huggingface_hub, and so no cache of its making
        return None


def model_facts(model: nn.Module, name: str | None, tokenizer: Any) -> Model:
    config = model_config(model)
    name = name or config.get("_name_or_path") or None
    folder = _folder(name)
    return Model(
        name=name,
        type=config.get("model_type"),
        revision=hub_revision(folder) if folder else None,
        config=config,
        checkpoint_digest=checkpoint_digest(folder) if folder else None,
        tokenizer_digest=tokenizer_digest(tokenizer),
        live=True,
    )


def vocabulary(model: nn.Module) -> int:
    """1 where nothing tells."""
    tables = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    return dimension(model_config(model), "vocabulary") or next(iter(tables), 1)


def process_group() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    group = torch.distributed
    joined = group.is_available() and group.is_initialized()
    return (group.get_rank(), group.get_world_size()) if joined else (0, 1)


def effective_settings(model: nn.Module, modules: list[Module]) -> dict[str, str]:
    devices = sorted({m.device for m in modules if m.device})
    package = type(model).__module__.partition(".")[0]
    settings = {
        "engine": package if package in ("transformers", "vllm") else "torch",
        "dtype": dtype_name(main_dtype(model)),
        "attention": getattr(getattr(model, "config", None), "_attn_implementation", None),
        "kernel": ", ".join(
            sorted({type(m).__name__ for m in model.modules() if hasattr(m, "qweight")})
        ),
        "device": ", ".join(devices),
        "tp": process_group()[1],
        "tf32": "on" if any("cuda" in device for device in devices) and _tf32_is_on() else None,
    }
    return {key: str(value) for key, value in settings.items() if value}
