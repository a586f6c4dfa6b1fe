"""Tiny models with random weights, for checks that must run offline. Their text means nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from workbench.checkpoint.skeleton import auto_class, quiet_transformers

VOCABULARY = 256
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "ffn_dim": 128,
    "d_ff": 128,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_decoder_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "d_kv": 16,
    "max_position_embeddings": 1024,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tiny_model(family: str, seed: int = 0, **overrides: Any) -> Any:
    """A float32 model of a transformers `model_type`, a few layers deep and 64 wide."""
    from transformers import CONFIG_MAPPING

    with quiet_transformers(), torch.random.fork_rng([]):
        torch.manual_seed(seed)
        kind = CONFIG_MAPPING[family]
        known = kind().to_dict()
        small = {kind.attribute_map.get(key, key): value for key, value in _SMALL.items()}
        options = {key: value for key, value in small.items() if key in known}
        renamed = {kind.attribute_map.get(key, key): value for key, value in overrides.items()}
        wanted = {**options, **_TOKENS, **renamed}
        config = kind(**{key: value for key, value in wanted.items() if value is not None})
        model = auto_class(config).from_config(config, dtype=torch.float32).eval()
        _enliven(model)
    return model


def byte_tokenizer() -> Any:
    """One token for each byte, which suits the tiny models' vocabulary of 256."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def _enliven(model: nn.Module) -> None:
    """Fresh models have zero biases, unit norms and flat attention, all of which hide faults."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.add_(0.1 * torch.randn_like(weight))
            elif "embed" not in name:
                weight.normal_(0, 0.9 * max(min(weight.shape[-2:]), 64) ** -0.5)
