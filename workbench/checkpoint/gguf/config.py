"""The transformers config that a GGUF file's metadata stands for.

What the format has no key for gets the value that llama.cpp's loader gives that architecture.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from workbench.checkpoint.architecture import GGUF_ONLY
from workbench.checkpoint.gguf.header import Header

Config = dict[str, Any]
Read = Callable[[str], torch.Tensor]
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # the one size that scales its queries otherwise
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_CONTEXT = 8192


class MetadataError(ValueError):
    """The metadata cannot be right. The message names the key."""


def _number(header: Header, key: str, default: float | None = None, whole: bool = True) -> Any:
    value, name = header.own(key, default), f"{header.architecture}.{key}"
    if value is None:
        raise MetadataError(f"{name} is missing")
    if not isinstance(value, int if whole else (int, float)) or not 0 < value < math.inf:
        raise MetadataError(f"{name} is {str(value)[:40]}, where a positive number belongs")
    return value


def _head_size(header: Header) -> int:
    usual = _number(header, "embedding_length") // _number(header, "attention.head_count")
    return _number(header, "attention.key_length", usual)


def _rope(header: Header, read: Read) -> Config:
    theta = _number(header, "rope.freq_base", 10_000.0, whole=False)
    rope: Config = {"rope_type": "default", "rope_theta": theta}
    kind, factor = (header.own(f"rope.scaling.{key}") for key in ("type", "factor"))
    if "rope_freqs.weight" in header.tensors:
        return rope | _divided(read("rope_freqs.weight").double(), theta, header)
    if "rope_factors_long.weight" in header.tensors:
        for own in ("long", "short"):
            rope[f"{own}_factor"] = _short(read(f"rope_factors_{own}.weight"))
        return rope | {"rope_type": "longrope", **_original_context(header), **_gain(header)}
    if not factor or kind == "none":
        return rope
    factor = _number(header, "rope.scaling.factor", whole=False)
    if kind != "yarn":
        return rope | {"rope_type": "linear", "factor": factor}
    rope |= {"rope_type": "yarn", "factor": factor, **_original_context(header)}
    for ours, theirs in (
        ("beta_fast", "yarn_beta_fast"),
        ("beta_slow", "yarn_beta_slow"),
        ("attention_factor", "yarn_attn_factor"),
        ("mscale_all_dim", "yarn_log_multiplier"),
    ):
        rope |= {ours: value} if (value := header.own(f"rope.scaling.{theirs}")) else {}
    return rope | ({"mscale": 1.0} if "mscale_all_dim" in rope else {})


def _short(values: torch.Tensor) -> list[float]:
    return [float(str(value)) for value in values.float().numpy()]


def _original_context(header: Header) -> Config:
    context = _number(header, "context_length")
    key = "rope.scaling.original_context_length"
    return {"original_max_position_embeddings": _number(header, key, context)}


def _gain(header: Header) -> Config:
    """Nothing where transformers would work out the same."""
    (original,) = _original_context(header).values()
    stretch = max(_number(header, "context_length") / original, 1)
    usual = math.sqrt(1 + math.log(stretch) / math.log(original))
    stored = _number(header, "rope.scaling.attn_factor", 1.0, whole=False)
    return {} if math.isclose(stored, usual, rel_tol=1e-6) else {"attention_factor": stored}


def _divided(divisors: torch.Tensor, theta: float, header: Header) -> Config:
    """A divisor for each frequency is how the converter stores Llama 3's scaling."""
    factor, (low, high) = float(divisors.max()), _LLAMA3.values()
    turns = _LLAMA3_CONTEXT / (2 * math.pi) / theta ** (torch.arange(len(divisors)) / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1).double()
    if torch.allclose(divisors, 1 / (kept + (1 - kept) / factor), rtol=1e-4):
        context = {"original_max_position_embeddings": _LLAMA3_CONTEXT}
        return {"rope_type": "llama3", "factor": factor, **_LLAMA3, **context}
    each = dict.fromkeys(("long_factor", "short_factor"), _short(divisors))
    gain = {"attention_factor": 1.0, "factor": 1.0}
    return {"rope_type": "longrope", **each, **gain, **_original_context(header)}


def _shared(header: Header, read: Read) -> Config:
    layers, heads = _number(header, "block_count"), _number(header, "attention.head_count")
    kv_heads = _number(header, "attention.head_count_kv", heads)
    if layers > len(header.tensors):
        raise MetadataError(f"{header.architecture}.block_count is {layers}, past its tensors")
    if heads % kv_heads:
        raise MetadataError(f"its {heads} heads cannot share {kv_heads} heads of keys and values")
    if "token_embd.weight" not in header.tensors:
        raise MetadataError("token_embd.weight is missing")
    config = {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": _number(header, "embedding_length"),
        "intermediate_size": _number(header, "feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": _number(header, "context_length"),
        "rms_norm_eps": _number(header, "attention.layer_norm_rms_epsilon", whole=False),
        "rope_parameters": _rope(header, read),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    return config | ({"head_dim": _head_size(header)} if header.own("attention.key_length") else {})


def _experts(header: Header) -> Config:
    each, used = _number(header, "expert_count"), _number(header, "expert_used_count")
    if used > each:
        raise MetadataError(f"each token is to use {used} of {each} experts")
    return {"num_local_experts": each, "num_experts_per_tok": used}


def _biased(header: Header, key: str, tensor: str) -> Config:
    return {key: f"blk.0.{tensor}.bias" in header.tensors}


def _llama(header: Header, config: Config) -> Config:
    if header.own("expert_count"):
        return {"model_type": "mixtral", **_experts(header)}
    biases = _biased(header, "attention_bias", "attn_q") | _biased(header, "mlp_bias", "ffn_up")
    return {"model_type": "llama", **biases}


def _mistral3(header: Header, config: Config) -> Config:
    beta = {"llama_4_scaling_beta": header.own("attention.temperature_scale", 0.0)}
    rope = config["rope_parameters"] | _original_context(header) | beta
    return {"model_type": "ministral3", "rope_parameters": rope, "head_dim": _head_size(header)}


def _qwen3(header: Header, config: Config) -> Config:
    return {"model_type": "qwen3", "head_dim": _head_size(header)}


def _qwen3_moe(header: Header, config: Config) -> Config:
    size = {"moe_intermediate_size": _number(header, "expert_feed_forward_length")}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **size, **_experts(header)}


def _gemma(header: Header, config: Config) -> Config:
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS[header.architecture]
    size, share = _head_size(header), config["hidden_size"] // config["num_attention_heads"]
    return {"head_dim": size, "query_pre_attn_scalar": share if is_27b else size}


def _windows(header: Header, config: Config, period: int, default: int | None = None) -> Config:
    """Every `period`-th layer sees the whole context."""
    layers = range(config["num_hidden_layers"])
    window = header.own("attention.sliding_window", default)
    pattern = header.own("attention.sliding_window_pattern", period) if window else 1
    slides = pattern if isinstance(pattern, list) else [(n + 1) % pattern for n in layers]
    kinds = ["sliding_attention" if own else "full_attention" for own in slides]
    return {"layer_types": kinds, **({"sliding_window": window} if window else {})}


def _gemma2(header: Header, config: Config) -> Config:
    return {
        "model_type": "gemma2",
        "attn_logit_softcapping": header.own("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": header.own("final_logit_softcapping", 30.0),
        **_gemma(header, config),
        **_windows(header, config, 2, 4096),
    }


def _gemma3(header: Header, config: Config) -> Config:
    theta = _number(header, "rope.freq_base_swa", 10_000.0, whole=False)
    rope = {"full_attention": config["rope_parameters"]}
    rope["sliding_attention"] = {"rope_type": "default", "rope_theta": theta}
    return {
        "model_type": "gemma3_text",
        "final_logit_softcapping": header.own("final_logit_softcapping") or None,
        "rope_parameters": rope,
        **_gemma(header, config),
        **_windows(header, config, 6),
    }


def _phi3(header: Header, config: Config) -> Config:
    size = _head_size(header)
    share = {"partial_rotary_factor": _number(header, "rope.dimension_count", size) / size}
    return {
        "model_type": "phi3",
        "rope_parameters": config["rope_parameters"] | share,
        "sliding_window": header.own("attention.sliding_window") or None,
        **_original_context(header),
    }


def _gpt_oss(header: Header, config: Config) -> Config:
    rope = config["rope_parameters"]
    return {
        "model_type": "gpt_oss",
        "head_dim": _head_size(header),
        "intermediate_size": _number(header, "expert_feed_forward_length"),
        # ggml's YaRN always rounds the ends of its ramp to whole dimensions.
        "rope_parameters": rope | ({"truncate": True} if rope["rope_type"] == "yarn" else {}),
        **_experts(header),
        **_windows(header, config, 2),
    }


ARCHITECTURES: dict[str, Callable[[Header, Config], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda header, config: {"model_type": "qwen2"},
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
}


def unread_config(header: Header) -> Config:
    """All that can be said of a file whose model is not known."""
    embedding, context = header.tensors.get("token_embd.weight"), header.own("context_length")
    return {
        "model_type": GGUF_ONLY + header.architecture,
        "vocab_size": embedding.shape[0] if embedding else None,
        "max_position_embeddings": context if isinstance(context, int) else None,
    }


def config_of(header: Header, read: Read) -> Config:
    """`read` gives a tensor by its name in the file."""
    if header.architecture not in ARCHITECTURES:
        return unread_config(header)
    try:
        config = _shared(header, read)
        return config | ARCHITECTURES[header.architecture](header, config)
    except (TypeError, KeyError, ArithmeticError) as error:
        raise MetadataError(f"a key or a tensor has a value of the wrong kind ({error})") from None
