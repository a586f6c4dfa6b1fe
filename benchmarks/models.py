"""The models and prompts that the benchmarks and the tests share."""

from __future__ import annotations

import copy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

import workbench as wb
from benchmarks.tiny import VOCABULARY, tiny_model
from workbench.checkpoint.skeleton import auto_class, quiet_transformers

TRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "pythia": "EleutherAI/pythia-160m",
    "gpt2": "openai-community/gpt2",
    "flan-t5": "google/flan-t5-small",
}
TINY: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "mixtral": {},
    "qwen3": {},
    "qwen2_moe": {},
    "gpt_bigcode": {"num_key_value_heads": None},
    "phi3": {},
    "opt": {"word_embed_proj_dim": 64},
    "t5": {"decoder_start_token_id": 0},
}
PROMPT_FILE = Path(__file__).parents[1] / "data" / "prompts.txt"


@cache
def base(name: str) -> Any:
    """The float32 model. Shared: take a `variant` before changing anything."""
    if name in TINY:
        return tiny_model(name, **TINY[name])
    with quiet_transformers():
        config = AutoConfig.from_pretrained(TRAINED[name])
        return auto_class(config).from_pretrained(TRAINED[name], dtype=torch.float32)


def variant(name: str, dtype: str = "float32", attention: str | None = None) -> Any:
    """A copy as transformers would load it: buffers, and weights that it keeps wide, not cast."""
    model = copy.deepcopy(base(name))
    wide = (model._keep_in_fp32_modules or ()) if dtype == "float16" else ()
    for key, weight in model.named_parameters():
        if not any(f".{part}." in key for part in wide):
            weight.data = weight.data.to(getattr(torch, dtype))
    for module in model.modules():
        if type(module).__name__ == "Conv1D":  # the same values, where 16-bit CPU matmul is fast
            module.weight.data = module.weight.data.T.contiguous().T
    if attention:
        for module in model.modules():  # an encoder and a decoder each have a config of their own
            if hasattr(module, "config"):
                module.config._attn_implementation = attention
    return model


def prompts(name: str, seed: int = 0) -> list[Any]:
    """A long prompt and a short one, so that the batch is padded."""
    generator = torch.Generator().manual_seed(seed)
    if name in TINY:
        return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in (28, 9)]
    texts = sorted(wb.read_prompts(PROMPT_FILE), key=len)
    half = len(texts) // 2
    long, short = (int(n) for n in torch.randint(half, (2,), generator=generator))
    return [texts[half + long], texts[short]]
