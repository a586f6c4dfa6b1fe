"""Find the parts of any of the benchmark's models, and change how they compute."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface

_ROLES = {
    "block": r"",
    "attention": r"(\.layer\.0)?\.(self_attn|attn|attention|SelfAttention)",
    "query": r".*\.(q_proj|q|c_attn|qkv_proj|query_key_value)",
    "fused": r".*\.(c_attn|qkv_proj|query_key_value)",
    "attention_out": r".*(attn|attention|SelfAttention)\.(o_proj|out_proj|c_proj|dense|o)",
    "up": r".*\.(up_proj|gate_up_proj|c_fc|dense_h_to_4h|fc1|wi|wi_1)",
    "down": r".*\.(down_proj|mlp\.c_proj|dense_4h_to_h|fc2|wo)",
    "activation": r"(?!.*experts).*\.(act_fn|act|activation_fn)",
    "norm": r".*\.(input_layernorm|ln_1|self_attn_layer_norm|layer_norm)",
    "router": r".*mlp\.gate",
    "experts": r".*\.experts",
}
_OUTSIDE = {"head": r"lm_head", "rope": r".*rotary_emb", "positions": r".*\.wpe", "root": r""}


class NotApplicableError(Exception):
    """This model lacks the part that the fault is planted in."""


def need(condition: object) -> None:
    if not condition:
        raise NotApplicableError


class Parts:
    """The modules of one layer, by role. The one looked up last is taken to be the culprit."""

    def __init__(self, model: Any, layer: int) -> None:
        self.model, self.culprit = model, ""
        names = [name for name, _ in model.named_modules()]
        blocks = [n for n in names if re.fullmatch(r"[^\d]*\.\d+", n) and "encoder" not in n]
        self.block = blocks[layer % len(blocks)]

    def __getitem__(self, role: str) -> Any:
        pattern = _OUTSIDE[role] if role in _OUTSIDE else re.escape(self.block) + _ROLES[role]
        for name, module in self.model.named_modules():
            if re.fullmatch(pattern, name):
                self.culprit = name
                return module
        raise NotApplicableError


def change_output(module: Any, change: Callable[[Any], Any]) -> None:
    def hook(module: Any, args: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)


def change_input(module: Any, change: Callable[[Any], Any]) -> None:
    inner = module.forward
    module.forward = lambda x, *rest, **options: inner(change(x), *rest, **options)


def change_attention(module: Any, core: Callable[..., Any]) -> None:
    """Replace one module's attention core by `core(sound, q, k, v, mask, **options)`."""
    eager = sys.modules[type(module).__module__].eager_attention_forward

    def forward(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        def sound(*tensors: Any, **changed: Any) -> Any:
            return eager(module, *tensors, **changed)[0]

        return core(sound, q, k, v, mask, **options), None

    AttentionInterface.register("planted", forward)
    module.config = copy.copy(module.config)
    module.config._attn_implementation_internal = "planted"


def weight_of(linear: Any) -> Any:
    """`[out, in]`, as a view that can be written to."""
    return linear.weight.data.T if type(linear).__name__ == "Conv1D" else linear.weight.data


def split_sums(linear: Any, width: int, dtype: Any) -> None:
    """Sum the product in slices of `width` inputs, last first, with a running total in `dtype`."""

    def forward(x: Any) -> Any:
        slices = zip(x.float().split(width, -1), weight_of(linear).float().split(width, -1))
        total: Any = 0
        for part, weight in reversed(list(slices)):
            total = (total + part @ weight.T).to(dtype)
        return (total if linear.bias is None else total + linear.bias).to(x.dtype)

    linear.forward = forward
