"""Faults that are planted inside a worker: on real ranks, in gptqmodel and in vLLM.

A file names the one that is switched on, so that one loaded engine serves for many. This module is
imported in the engines' environments, where there is only torch.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.rtn import quantise
from benchmarks.vllm_emulations import EMULATIONS
from workbench.formats.gptq import Packed, Scheme, read_zeros, unpack

SWITCH = "WORKBENCH_PLANTED_FAULT_FILE"
LAYER = 1
Fault = Callable[[Any, ExitStack], None]
_FAULTS: dict[str, Fault] = {}


def switched_on() -> str:
    return Path(os.environ[SWITCH]).read_text()


def labels() -> list[str]:
    """A `+` joins several, such as an emulation and a fault."""
    names = filter(None, switched_on().split("+"))
    return [f"{'emulation' if n in EMULATIONS else 'planted fault'}: {n}" for n in names]


@contextmanager
def planted(model: Any) -> Iterator[None]:
    model.workbench_labels = labels()
    # Only one stage of a pipeline has the layer.
    has_layer = any(f".{LAYER}." in own for own, _ in model.named_modules())
    with ExitStack() as undo:
        for name in filter(None, switched_on().split("+")) if has_layer else ():
            with torch.no_grad():
                (EMULATIONS | _FAULTS)[name](model, undo)
        yield


def _fault(apply: Fault) -> Fault:
    _FAULTS[apply.__name__.replace("_", " ")] = apply
    return apply


def _part(model: Any, *endings: str) -> Any:
    modules = model.named_modules()
    return next(m for name, m in modules if f".{LAYER}." in name and name.endswith(endings))


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def _change_output(module: Any, undo: ExitStack, change: Callable[[Any], Any]) -> None:
    def hook(module: Any, args: Any, y: Any) -> Any:
        return (change(y[0]), *y[1:]) if isinstance(y, tuple) else change(y)

    undo.callback(module.register_forward_hook(hook, prepend=True).remove)


def _overwrite(tensor: Any, undo: ExitStack, value: Any) -> None:
    undo.callback(tensor.data.copy_, tensor.detach().clone())
    tensor.data.copy_(value)


def _set(target: Any, name: str, undo: ExitStack, value: Any) -> None:
    undo.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


@_fault
def missing_all_reduce(model: Any, undo: ExitStack) -> None:
    linear = _part(model, "o_proj", "attention.dense")
    if hasattr(linear, "reduce_results"):  # vLLM's
        return _set(linear, "forward", undo, lambda x: (x @ linear.weight.T, None))
    bias = 0 if linear.bias is None else linear.bias.to_local()
    _set(linear, "forward", undo, lambda x: x @ linear.weight.to_local().T + bias)


@_fault
def doubled_all_reduce(model: Any, undo: ExitStack) -> None:
    def again(y: Any) -> Any:
        torch.distributed.all_reduce(y)
        return y

    _change_output(_part(model, "down_proj", "dense_4h_to_h"), undo, again)


@_fault
def fused_projection_cut_in_the_wrong_place(model: Any, undo: ExitStack) -> None:
    weight = _part(model, "query_key_value").weight
    whole, own = weight.full_tensor(), weight.to_local()
    if _rank() == 1:
        _overwrite(own, undo, whole[len(own) - 8 : 2 * len(own) - 8])


@_fault
def one_shard_is_wrong(model: Any, undo: ExitStack) -> None:
    if _rank() == 1:
        _change_output(_part(model, "gate_up_proj", "gate_proj"), undo, lambda y: 1.5 * y)


@_fault
def scales_split_by_rank(model: Any, undo: ExitStack) -> None:
    """Each rank takes its own run of an act-order weight's scales, and so cannot apply g_idx.
    transformers cannot split a packed layer, so the outcome is written into a dense one.
    """
    weight, scheme = _part(model, "o_proj").weight, Scheme(4, 16, desc_act=True)
    parts = quantise(weight.full_tensor(), scheme)
    codes, zeros = unpack(parts["qweight"], 4), read_zeros(parts["qzeros"], scheme)
    packed = Packed(codes, zeros, parts["scales"], parts["g_idx"].long(), scheme)
    wrong = replace(packed, groups=packed.groups_in_order).weight()
    _overwrite(weight.to_local(), undo, wrong.chunk(torch.distributed.get_world_size(), 1)[_rank()])


@_fault
def wrong_projection(model: Any, undo: ExitStack) -> None:
    _change_output(_part(model, "down_proj"), undo, lambda y: y.roll(1, -1))


@_fault
def wrong_values_in_decode(model: Any, undo: ExitStack) -> None:
    """Only the V part of the fused projection, and only when each request runs one token."""
    if set(model.scheduled.num_scheduled_tokens.values()) != {1}:
        return
    linear = _part(model, "qkv_proj")
    factor = torch.ones(sum(linear.output_partition_sizes))
    factor[-linear.output_partition_sizes[-1] :] = 2
    _change_output(linear, undo, lambda y: y * factor.to(y))


@_fault
def wrong_only_without_hooks(model: Any, undo: ExitStack) -> None:
    """As a fault in a CUDA graph would be."""
    if not model._forward_pre_hooks:
        _change_output(_part(model, "down_proj"), undo, lambda y: -30 * y)


def _wrong_projection_if(model: Any, undo: ExitStack, is_on: bool) -> None:
    if is_on:
        wrong_projection(model, undo)


@_fault
def wrong_in_a_batch(model: Any, undo: ExitStack) -> None:
    _wrong_projection_if(model, undo, len(model.scheduled.num_scheduled_tokens) > 1)


@_fault
def wrong_past_400_tokens(model: Any, undo: ExitStack) -> None:
    _wrong_projection_if(
        model,
        undo,
        model.scheduled.total_num_scheduled_tokens > 400
        and len(model.scheduled.num_scheduled_tokens) == 1,
    )


@_fault
def wrong_in_the_last_blocks(model: Any, undo: ExitStack) -> None:
    """As where an offset into the cache overflows."""
    blocks = (max(new.block_ids[0]) for new in model.scheduled.scheduled_new_reqs)
    _wrong_projection_if(model, undo, any(block > 0.99 * model.blocks for block in blocks))


@_fault
def wrong_after_a_preemption(model: Any, undo: ExitStack) -> None:
    """It stays so."""
    model.was_preempted = vars(model).get("was_preempted") or model.scheduled.preempted_req_ids
    _wrong_projection_if(model, undo, bool(model.was_preempted))


@_fault
def wrong_after_sleep(model: Any, undo: ExitStack) -> None:
    _wrong_projection_if(model, undo, hasattr(model, "has_slept"))


@_fault
def wrong_on_a_cache_hit(model: Any, undo: ExitStack) -> None:
    hits = (new.num_computed_tokens > 0 for new in model.scheduled.scheduled_new_reqs)
    _wrong_projection_if(model, undo, any(hits))


@_fault
def wrong_in_a_resumed_prefill(model: Any, undo: ExitStack) -> None:
    """Any prefill that starts past position 0: after a hit of the prefix cache, or a chunk."""
    older = model.scheduled.scheduled_cached_reqs
    starts = [new.num_computed_tokens for new in model.scheduled.scheduled_new_reqs]
    starts += [n for n, made in zip(older.num_computed_tokens, older.num_output_tokens) if not made]
    _wrong_projection_if(model, undo, any(starts))


@_fault
def slightly_wrong_projection(model: Any, undo: ExitStack) -> None:
    """Too small for the logprobs to show in bfloat16."""
    _change_output(_part(model, "down_proj"), undo, lambda y: 1.03 * y)


@_fault
def zeroed_head(model: Any, undo: ExitStack) -> None:
    """It happens while loading, so benchmarks/vllm_worker.py plants it."""


@_fault
def wrong_on_two_ranks(model: Any, undo: ExitStack) -> None:
    _wrong_projection_if(model, undo, torch.distributed.get_world_size() > 1)


@_fault
def wrong_with_drafts(model: Any, undo: ExitStack) -> None:
    _wrong_projection_if(model, undo, bool(model.scheduled.scheduled_spec_decode_tokens))


@_fault
def one_expert_is_wrong(model: Any, undo: ExitStack) -> None:
    """The last expert but one, on whichever rank holds it: its output channels are shifted."""
    held = _part(model, "routed_experts")
    expert = held.moe_config.num_experts - 2
    local = expert if held.expert_map is None else int(held.expert_map[expert])
    if local >= 0:
        _overwrite(held.w2_weight[local], undo, held.w2_weight[local].roll(1, 0))


@_fault
def router_weights_not_normalised(model: Any, undo: ExitStack) -> None:
    _set(_part(model, ".experts").router, "renormalize", undo, False)


@_fault
def wrong_shared_expert(model: Any, undo: ExitStack) -> None:
    linear = _part(model, "shared_expert.down_proj", "shared_experts.down_proj")
    _change_output(linear, undo, lambda y: 1.5 * y)


@_fault
def wrong_values(model: Any, undo: ExitStack) -> None:
    linear = _part(model, "qkv_proj")
    rows = linear.weight[-linear.output_partition_sizes[-1] :]
    _overwrite(rows, undo, 1.5 * rows)


@_fault
def wrong_attention_scale(model: Any, undo: ExitStack) -> None:
    core = _part(model, ".attn", "mla_attn.mla_attn").impl
    _set(core, "scale", undo, core.scale / 2)


@_fault
def wrong_tower(model: Any, undo: ExitStack) -> None:
    _change_output(_part(model, "fc2"), undo, lambda y: 1.5 * y)


@_fault
def image_dropped(model: Any, undo: ExitStack) -> None:
    embed = model.embed_multimodal
    _set(model, "embed_multimodal", undo, lambda **given: [0 * x for x in embed(**given)])


@_fault
def one_expert_too_few(model: Any, undo: ExitStack) -> None:
    router = _part(model, ".experts").router
    _set(router, "top_k", undo, router.top_k - 1)


@_fault
def wrong_adapter_scale(model: Any, undo: ExitStack) -> None:
    (b,) = _part(model, "down_proj").lora_b_stacked
    _overwrite(b, undo, 2 * b)


@_fault
def adapter_ignored(model: Any, undo: ExitStack) -> None:
    for module in model.modules():
        if hasattr(type(module), "_apply_lora_to_output"):
            _set(module, "_apply_lora_to_output", undo, lambda x, output: output)


@_fault
def adapter_slices_swapped(model: Any, undo: ExitStack) -> None:
    """The queries get the values' first factor, and the values the queries'."""
    linear = _part(model, "qkv_proj")
    _set(linear, "lora_a_stacked", undo, linear.lora_a_stacked[::-1])


def _packed(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "qweight")]


def _rebuilt(module: Any, undo: ExitStack, **tensors: Any) -> None:
    """gptqmodel's kernel keeps tables that it derives from its weights: drop them, both ways."""
    undo.callback(module.clear_weight_cache)
    for name, value in tensors.items():
        _set(module, name, undo, value)
    module.clear_weight_cache()


@_fault
def g_idx_ignored(model: Any, undo: ExitStack) -> None:
    for module in _packed(model):
        _rebuilt(module, undo, g_idx=module.g_idx.sort().values)


@_fault
def zero_points_off_by_one(model: Any, undo: ExitStack) -> None:
    module = _part(model, "up_proj")
    _rebuilt(module, undo, qzeros=module.qzeros - 0x11111111)


@_fault
def scales_from_the_next_group(model: Any, undo: ExitStack) -> None:
    module = _part(model, "down_proj")
    _rebuilt(module, undo, scales=module.scales.roll(-1, 0))


@_fault
def sums_in_16_bits(model: Any, undo: ExitStack) -> None:
    """In the longest sums, four products at a time are added to a running total in float16."""

    def forward(module: Any, x: Any) -> Any:
        total = 0 if module.bias is None else module.bias
        for part, weight in zip(
            x.float().split(4, -1), module.dequantize_weight().float().split(4)
        ):
            total = total + (part @ weight).half()
        return total

    longest = max(module.in_features for module in _packed(model))
    for module in (module for module in _packed(model) if module.in_features == longest):
        _set(module, "forward", undo, partial(forward, module))


@_fault
def g_idx_sliced_by_output(model: Any, undo: ExitStack) -> None:
    """It happens while loading, so benchmarks/vllm_worker.py plants it."""


def _ends_with(module: Any, undo: ExitStack, end: Callable[[], None]) -> None:
    _change_output(module, undo, lambda y: end() if y.shape[-2] == 1 else y)


@_fault
def killed_in_decode(model: Any, undo: ExitStack) -> None:
    _ends_with(_part(model, "down_proj"), undo, lambda: os.kill(os.getpid(), signal.SIGKILL))


@_fault
def segfault_in_decode(model: Any, undo: ExitStack) -> None:
    _ends_with(_part(model, "down_proj"), undo, lambda: os.kill(os.getpid(), signal.SIGSEGV))


@_fault
def hangs_in_decode(model: Any, undo: ExitStack) -> None:
    def hang() -> None:
        Path(os.environ[SWITCH]).write_text(f"hanging {os.getpid()}")
        signal.pause()

    _ends_with(_part(model, "down_proj"), undo, hang)


@_fault
def no_soft_cap(model: Any, undo: ExitStack) -> None:
    _set(_part(model, "self_attn.attn").impl, "logits_soft_cap", undo, 0)


@_fault
def block_scales_rolled(model: Any, undo: ExitStack) -> None:
    scales = _part(model, "o_proj").weight_scale_inv
    _overwrite(scales, undo, 1.3 * scales.roll(1, 0))


@_fault
def expert_scales_high(model: Any, undo: ExitStack) -> None:
    held = _part(model, "routed_experts").named_parameters()
    scales = next(tensor for name, tensor in held if name.startswith("w2_") and "scale" in name)
    _overwrite(scales, undo, 1.3 * scales)


@_fault
def wrong_when_compiled(model: Any, undo: ExitStack) -> None:
    """It must be there when the model is compiled, so it is planted as the worker loads."""
    activation = _part(model, "mlp.act_fn")
    sound = activation.forward
    _set(
        activation, "forward", undo, lambda *x: sound(*x) * (1 + torch.compiler.is_compiling() / 2)
    )
