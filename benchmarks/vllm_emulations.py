"""What vLLM does only on a GPU, emulated in a worker on a CPU. None of it is a fault.

Each uses vLLM's own Python where that runs here. They are switched on as the faults are.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

_FEW_ROWS = 32  # under this many, vLLM hands block FP8 to FlashInfer, whose scales are any float
_BLOCKS = {
    "weight": "weight_scale_inv",
    "w13_weight": "w13_weight_scale_inv",
    "w2_weight": "w2_weight_scale_inv",
}


def deepgemm(model: Any, undo: ExitStack) -> None:
    """Its loader rounds weights again, and its scales for inputs are powers of two."""
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    from workbench.engines.vllm.quantisation import _kernel

    for module in model.modules():
        for names in _BLOCKS.items():
            if all(name in module._parameters for name in names):
                held = [module._parameters[name].data for name in names]
                for tensor in held:
                    undo.callback(tensor.copy_, tensor.clone())
                fp8_utils.requant_weight_ue8m0_inplace(*held)
        if rounder := getattr(_kernel(module), "quant_fp8", None):
            undo.callback(setattr, rounder, "use_ue8m0", rounder.use_ue8m0)
            undo.enter_context(rounder.register_forward_pre_hook(_by_rows))


def _by_rows(rounder: Any, args: Any) -> None:
    rounder.use_ue8m0 = len(args[0]) >= _FEW_ROWS


def fused_all_reduce(model: Any, undo: ExitStack) -> None:
    """As DeepSeek-V3.2 on CUDA: each half of a block leaves its sum to a kernel that also adds the
    residual and normalises, and that is not the norm's own call.
    """
    inner = model.model
    for layer in inner.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
            undo.enter_context(patch.object(linear, "reduce_results", False))
        undo.enter_context(patch.object(layer, "forward", partial(_fused_block, layer)))
    undo.enter_context(patch.object(inner.norm, "forward", partial(_fused_norm, inner.norm)))


def _fused_norm(norm: Any, term: torch.Tensor, residual: torch.Tensor) -> Any:
    from vllm.distributed import tensor_model_parallel_all_reduce

    return norm.forward_native(tensor_model_parallel_all_reduce(term.clone()), residual)


def _fused_block(layer: Any, positions: Any, hidden: Any, residual: Any, **more: Any) -> Any:
    if residual is None:
        hidden, residual = layer.input_layernorm(hidden), hidden
    else:
        hidden, residual = _fused_norm(layer.input_layernorm, hidden, residual)
    hidden = layer.self_attn.forward(positions=positions, hidden_states=hidden)  # with no hooks
    hidden, residual = _fused_norm(layer.post_attention_layernorm, hidden, residual)
    return layer.mlp(hidden), residual


EMULATIONS: dict[str, Callable[[Any, ExitStack], None]] = {
    "deepgemm": deepgemm,
    "fused all-reduce": fused_all_reduce,
    "monolithic experts": lambda model, undo: None,  # the worker hides their routes from capture
}
