"""What a model's config says about its shape, under any family's spelling."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from workbench.base.errors import UsageError

GGUF_ONLY = "gguf:"  # before an architecture that no model of transformers is known to stand for
_SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers"),
    "width": ("hidden_size", "n_embd", "d_model", "n_embed"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "mlp": ("intermediate_size", "n_inner", "d_ff", "ffn_dim"),
    "head_size": ("head_dim", "d_kv"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "chosen_experts": ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk"),
    "vocabulary": ("vocab_size",),
    "context": ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx"),
}


def dimension(config: Mapping[str, object], name: str) -> int | None:
    text = config.get("text_config")
    values = ((text if isinstance(text, Mapping) else config).get(key) for key in _SPELLINGS[name])
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def is_shape_key(key: str) -> bool:
    """Whether the shapes of the weights fix this key's value."""
    free = ("chosen_experts", "context")
    return any(key in keys for name, keys in _SPELLINGS.items() if name not in free)


def head_size(config: Mapping[str, object]) -> int | None:
    width, heads = dimension(config, "width"), dimension(config, "heads")
    return dimension(config, "head_size") or (width // heads if width and heads else None)


def image_token(config: Mapping[str, object]) -> int | None:
    """The id that holds the place of an image's features."""
    values = (config.get(key) for key in ("image_token_id", "image_token_index"))
    return next((value for value in values if isinstance(value, int)), None)


def context_length(config: Mapping[str, Any]) -> int | None:
    """The longest sequence that the model declares, with RoPE scaling applied."""
    length = dimension(config, "context")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if length is None or not isinstance(rope.get("factor"), (int, float)):
        return length
    return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))


def outline(config: Mapping[str, object], layers: int | None = None) -> dict[str, object]:
    """What two sides must share for their sites to be comparable."""
    shape: dict[str, object] = {name: dimension(config, name) for name in ("layers", "width")}
    kind = config.get("model_type")
    kind = None if str(kind).startswith(GGUF_ONLY) else kind
    return {"type": kind, **shape, **({"layers": layers} if layers else {})}


def require_same_architecture(a: Mapping[str, object], b: Mapping[str, object]) -> None:
    differing = [key for key in a if None not in (a[key], b[key]) and a[key] != b[key]]
    if differing:
        facts = "; ".join(f"{key} {a[key]} against {b[key]}" for key in differing)
        raise UsageError(
            f"A and B have different architectures ({facts}). "
            "Compare two configurations of one model, with the same layers= on both sides."
        )
