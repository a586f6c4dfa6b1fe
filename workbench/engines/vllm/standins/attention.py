"""The paged KV cache of vLLM's CPU backend, and attention over it.

`attention=triton_attn` runs vLLM's own kernel in their place, which takes far longer.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from workbench.engines.vllm.standins.fp8 import saturated
from workbench.engines.vllm.standins.platform import pretend

_FP8 = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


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
    isa: str,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
) -> None:
    """The caches are `[blocks, heads, block size, head size]`. In fp8 they hold `value / scale`."""
    used, size = slot_mapping >= 0, key_cache.shape[2]
    block, offset = slot_mapping[used] // size, slot_mapping[used] % size
    for cache, new, scale in ((key_cache, key, k_scale), (value_cache, value, v_scale)):
        new = new[: len(used)][used]
        if kv_cache_dtype in _FP8:
            new = saturated(new, scale, _FP8[kv_cache_dtype]).view(cache.dtype)
        cache[block, :, offset] = new.to(cache.dtype)


def _read_cache(
    cache: torch.Tensor, blocks: torch.Tensor, scale: float, kv_cache_dtype: str
) -> torch.Tensor:
    """`[heads, slots, head size]`, in float32."""
    stored = cache[blocks].transpose(0, 1).flatten(1, 2)
    if kv_cache_dtype in _FP8:
        return stored.view(_FP8[kv_cache_dtype]).float() * scale
    return stored.float()


def _attend(**call: Any) -> None:
    if call["dynamic_causal"] is not None:
        raise NotImplementedError("In the stand-ins, all requests are causal or none is.")
    slopes, sinks = call["alibi_slopes"], call["s_aux"]  # each `[heads]`
    bounds, window, cap = call["query_start_loc"].tolist(), call["sliding_window"], call["softcap"]
    size = call["key_cache"].shape[2]
    for request, length in enumerate(call["seq_lens"].tolist()):
        rows = slice(bounds[request], bounds[request + 1])
        query = call["query"][rows].float()  # [new tokens, heads, head size]
        blocks = call["block_table"][request, : -(-length // size)].long()
        keys, values = (
            _read_cache(call[cache], blocks, call[scale], call["kv_cache_dtype"])[:, :length]
            for cache, scale in (("key_cache", "k_scale"), ("value_cache", "v_scale"))
        )
        grouped = query.unflatten(1, (len(keys), -1))
        scores = torch.einsum("tkgd,ksd->kgts", grouped, keys) * call["scale"]
        if cap:
            scores = cap * torch.tanh(scores / cap)
        age = torch.arange(length - len(query), length)[:, None] - torch.arange(length)
        age = age if call["causal"] else age.abs()
        hidden = (age < 0) | (age >= (window if window > 0 else length))
        if slopes is not None:
            scores = scores - slopes.view(len(keys), -1, 1, 1) * age
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:  # one more score, with no value
            sink = sinks.float().view(len(keys), -1, 1, 1).expand(-1, -1, len(query), 1)
            scores = torch.cat([scores, sink], -1)
        weights = scores.softmax(-1)[..., :length]
        call["output"][rows] = torch.einsum("kgts,ksd->tkgd", weights, values).flatten(1, 2)


def _attend_to_latents(
    out: torch.Tensor,
    query: torch.Tensor,
    cache: torch.Tensor,
    scale: float,
    table: torch.Tensor,
    lengths: torch.Tensor,
) -> None:
    """One step of MLA. `cache` is `[blocks, block size, latent + rotary]`: each row is the key of
    every head, and its latent part is the value.
    """
    for request, length in enumerate(lengths.tolist()):
        blocks = table[request, : -(-length // cache.shape[1])].long()
        keys = cache[blocks].flatten(0, 1)[:length].float()
        weights = (query[request].float() @ keys.T * scale).softmax(-1)
        out[request] = weights @ keys[:, : out.shape[-1]]


def _normalise_and_rotate(
    qkv: torch.Tensor,
    queries: int,
    keys: int,
    values: int,
    size: int,
    epsilon: float,
    q_gain: torch.Tensor,
    k_gain: torch.Tensor,
    table: torch.Tensor | None,
    in_halves: bool,
    positions: torch.Tensor | None,
    *unused: object,
) -> None:
    """In place, on the heads of q and k. Each row of `table` has the cosines, then the sines."""
    heads = qkv.view(len(qkv), -1, size)[:, : queries + keys]
    gains = torch.cat([q_gain.expand(queries, -1), k_gain.expand(keys, -1)])
    x = torch.rms_norm(heads.float(), [size], None, epsilon) * gains
    if table is not None and positions is not None:
        cos, sin = table[positions, None].float().chunk(2, -1)
        turned = x[..., : table.shape[1]]
        one, two = turned.chunk(2, -1) if in_halves else (turned[..., ::2], turned[..., 1::2])
        one[:], two[:] = one * cos - two * sin, two * cos + one * sin
    heads.copy_(x)


OPERATIONS = {
    "fused_qk_norm_rope": _normalise_and_rotate,
    "compute_slot_mapping_kernel_impl": _map_slots,
    "mla_decode_kvcache": _attend_to_latents,
}


def _backend(own: Any, selected: Any, *settings: Any, **more: Any) -> Any:
    is_triton = selected is not None and selected.name == "TRITON_ATTN"
    return selected.get_path() if is_triton else own(selected, *settings, **more)


def _built_dense(own: Any) -> Any:
    return lambda attention, *args, **kwargs: own(
        attention, *args, **kwargs | {"use_sparse": False}
    )


def _select_all(indexer: Any, *unused: object) -> torch.Tensor:
    """Sparse attention is dense while the context is no longer than what its indexer selects."""
    from vllm.forward_context import get_forward_context

    batches = get_forward_context().attn_metadata
    if batches and batches[indexer.k_cache.prefix].max_seq_len > indexer.topk_tokens:
        raise NotImplementedError(
            f"Without a GPU, sparse attention runs only up to {indexer.topk_tokens} tokens."
        )
    return indexer.topk_indices_buffer


def install() -> None:
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import cpu_attn, triton_attn
    from vllm.v1.attention.backends.mla import cpu_mla, indexer
    from vllm.v1.attention.ops import triton_reshape_and_cache_flash

    cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda *args, **kwargs: torch.empty(0)
    cpu_attn.ops.cpu_attn_reshape_and_cache = _write_cache
    cpu_attn.ops.cpu_attention_with_kv_cache = _attend
    # The compiled kernel needs AVX-512 for an fp8 cache, and these need no instruction set.
    cpu_attn._get_attn_isa = lambda *args, **kwargs: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = staticmethod(
        lambda name: name in (None, "auto", "bfloat16", "float16", *_FP8)
    )
    for backend in (cpu_attn.CPUAttentionBackend, cpu_mla.CPUMLABackend, cpu_mla.MLACommonBackend):
        backend.get_supported_head_sizes = staticmethod(list)  # an empty list allows any

    MLAAttention.__init__ = _built_dense(MLAAttention.__init__)
    SparseAttnIndexer.forward_cpu = _select_all
    cpu_mla.CPUMLAImpl.record_logical_topk_ready = lambda attention: None
    sizes = cpu_mla.CPUMLABackend.get_supported_kernel_block_sizes
    indexer.DeepseekV32IndexerBackend.get_supported_kernel_block_sizes = staticmethod(sizes)
    current_platform.get_attn_backend_cls = partial(_backend, current_platform.get_attn_backend_cls)
    # They ask whether the card has bfloat16 and FP8, as the interpreter does.
    pretend([triton_attn, triton_reshape_and_cache_flash], has_device_capability=True)
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
