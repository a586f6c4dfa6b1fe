"""Torch stand-ins for the compiled CPU operations that vLLM 0.33's CUDA wheel lacks.

With them vLLM's own loader, models, scheduler and collectives run on a machine with no GPU. They
say nothing about its CUDA kernels, and every result made with them carries `LABEL`.
"""

from __future__ import annotations

from typing import Any

import torch

from workbench.formats.gptq import unpack

LABEL = "stand-ins: vLLM ran on a CPU, with torch code for its attention and 4-bit matmul kernels"
_NEVER_CALLED = ("gelu_new", "gelu_fast", "gelu_quick", "gelu_and_mul", "gelu_tanh_and_mul")


def _map_slots(
    starts: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    slots: torch.Tensor,
    size: int,
) -> None:
    request = torch.repeat_interleave(starts.diff().long())
    at = positions[: len(request)]
    slots[: len(request)] = table[request, at // size].long() * size + at % size


def _write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *unused: object,
    kv_cache_dtype: str = "auto",
    **also_unused: Any,
) -> None:
    """The caches are `[blocks, heads, block size, head size]`."""
    if kv_cache_dtype != "auto":
        raise NotImplementedError("The stand-ins have no quantised KV cache. It needs a GPU.")
    used, size = slot_mapping >= 0, key_cache.shape[2]
    block, offset = slot_mapping[used] // size, slot_mapping[used] % size
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[block, :, offset] = new[: len(used)][used]


def _attend(**call: Any) -> None:
    if not call["causal"] or call["alibi_slopes"] is not None or call["s_aux"] is not None:
        raise NotImplementedError(
            "The stand-ins have only causal attention, with no bias or sinks."
        )
    bounds, window, cap = call["query_start_loc"].tolist(), call["sliding_window"], call["softcap"]
    size = call["key_cache"].shape[2]
    for request, length in enumerate(call["seq_lens"].tolist()):
        rows = slice(bounds[request], bounds[request + 1])
        query = call["query"][rows].float()  # [new tokens, heads, head size]
        blocks = call["block_table"][request, : -(-length // size)].long()
        keys, values = (
            call[name][blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for name in ("key_cache", "value_cache")
        )
        grouped = query.unflatten(1, (len(keys), -1))
        scores = torch.einsum("tkgd,ksd->kgts", grouped, keys) * call["scale"]
        if cap:
            scores = cap * torch.tanh(scores / cap)
        age = torch.arange(length - len(query), length)[:, None] - torch.arange(length)
        hidden = (age < 0) | (age >= (window if window > 0 else length))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        call["output"][rows] = torch.einsum("kgts,ksd->tkgd", weights, values).flatten(1, 2)


def _matmul_4bit(**call: Any) -> torch.Tensor:
    """The weight arrives in blocks of 16 outputs, each `[inputs, 2 words]`."""
    x, scales, zeros = call["input"], call["scales"], call["zeros"]
    if call["pack_factor"] != 8 or (zeros is not None and zeros.numel()):
        raise NotImplementedError("The stand-ins take only symmetric 4-bit weights.")
    inputs = x.shape[-1]
    words = call["q_weight"].view(-1, inputs, 2).transpose(1, 2).flatten(0, 1)
    steps = (unpack(words, 4) - 8).unflatten(1, (len(scales), -1))  # [outputs, groups, group size]
    weight = (steps * scales.float().T[..., None]).flatten(1).to(x.dtype)
    return torch.nn.functional.linear(x, weight, call["bias"])


def install() -> None:
    from vllm import _custom_ops as wrappers

    compiled = {
        "init_cpu_memory_env": lambda nodes: None,
        "compute_slot_mapping_kernel_impl": _map_slots,
        "greedy_argmax": lambda logits: logits.argmax(-1).flatten(),
        **dict.fromkeys(_NEVER_CALLED),
    }
    for name, function in compiled.items():
        setattr(torch.ops._C, name, function)
    wrappers.cpu_attn_get_scheduler_metadata = lambda *args, **kwargs: torch.empty(0)
    wrappers.cpu_attn_reshape_and_cache = _write_cache
    wrappers.cpu_attention_with_kv_cache = _attend
    wrappers.cpu_gemm_wna16 = _matmul_4bit
