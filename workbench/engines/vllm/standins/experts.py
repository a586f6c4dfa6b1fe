"""The experts of an unquantised MoE, one at a time.

vLLM's compiled CPU kernel has four gated activations and ignores `expert_map`. This one follows
its Triton kernel, which most GPUs run: it rounds after each matmul and after the activation.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

_PLAIN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_CLAMPED = ("swigluoai", "swigluoai_uninterleave", "swiglustep")
_LIMIT, _ALPHA = 7.0, 1.702  # vLLM's kernels have these built in


def _swiglu(
    gate: torch.Tensor, up: torch.Tensor, limit: float, alpha: float, beta: float
) -> torch.Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _activate(x: torch.Tensor, name: str, settings: Any) -> torch.Tensor:
    if name.endswith("_no_mul"):
        return _PLAIN[name.removesuffix("_no_mul")](x)
    if name == "swigluoai":
        return _swiglu(x[:, ::2], x[:, 1::2], _LIMIT, _ALPHA, 1.0)
    gate, up = x.chunk(2, -1)
    if name == "swigluoai_uninterleave":
        return _swiglu(gate, up, settings.clamp_limit, settings.alpha, settings.beta)
    if name == "swiglustep":
        return functional.silu(gate).clamp(max=_LIMIT) * up.clamp(-_LIMIT, _LIMIT)
    if name == "silu" and settings.clamp_limit is not None:
        return _swiglu(gate, up, settings.clamp_limit, 1.0, 0.0)
    return _PLAIN[name](gate) * up


def _linear(
    x: torch.Tensor, weights: torch.Tensor, biases: torch.Tensor | None, expert: int
) -> torch.Tensor:
    bias = None if biases is None else biases[expert].float()
    return functional.linear(x.float(), weights[expert].float(), bias)


class StandInExperts(cpu_moe.CPUUnquantizedExperts):  # type: ignore[misc]
    output_alignment = 1

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value.removesuffix("_no_mul") in (*_PLAIN, *_CLAMPED)

    def process_weights_after_loading(self, layer: Any) -> None:
        """They stay as the loader left them."""

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: Any,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: object,
    ) -> None:
        """`w1` and `w2` hold this rank's experts. `expert_map` is -1 for those of other ranks."""
        settings = ApplyMoEActivationConfig.from_configs(self.moe_config, self.quant_config)
        local = topk_ids if expert_map is None else expert_map[topk_ids.long()]
        dtype, total = hidden_states.dtype, torch.zeros(output.shape, dtype=torch.float32)
        for expert in local[local >= 0].unique().tolist():
            tokens, choices = (local == expert).nonzero(as_tuple=True)
            inner = _linear(hidden_states[tokens], w1, self.w1_bias, expert).to(dtype)
            inner = _activate(inner.float(), activation.value, settings).to(dtype)
            outer = _linear(inner, w2, self.w2_bias, expert)
            if not apply_router_weight_on_input:  # otherwise vLLM has applied it already
                outer *= topk_weights[tokens, choices, None]
            total.index_add_(0, tokens, outer.to(dtype).float())
        output.copy_(total)


def _check_settings(settings: Any, check: Any = FusedMoEConfig.__post_init__) -> None:
    try:
        check(settings)
    except NotImplementedError as error:  # its last check: that only a GPU has ungated experts
        if "is_act_and_mul" not in str(error):
            raise


def install() -> None:
    FusedMoEConfig.__post_init__ = _check_settings
    cpu_moe.CPUUnquantizedExperts = StandInExperts  # it is chosen by this name
