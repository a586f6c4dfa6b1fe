"""Planted faults: re-creations, on small models, of mechanisms from public bug reports.

The analysis knows nothing of this file. A planted model carries a label into every result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.parts import (
    Parts,
    change_attention,
    change_input,
    change_output,
    need,
    split_sums,
    weight_of,
)
from workbench.metrics.findings import Pattern

ANY = ("float32", "float16", "bfloat16")
FP32, FP16 = ANY[:1], ANY[1:2]


@dataclass(frozen=True)
class Fault:
    name: str
    apply: Callable[[Parts], None]
    kind: str
    dtypes: tuple[str, ...]
    pattern: Pattern  # how that of a right finding begins

    def plant(self, model: Any, layer: int = 1) -> str:
        """Change `model`, whose attention must be eager. Returns the culprit's name."""
        parts = Parts(model, layer)
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.manual_seed(layer)
            self.apply(parts)
        model.workbench_labels = [f"planted fault: {self.name.replace('_', ' ')}"]
        return parts.culprit


FAULTS: dict[str, Fault] = {}


def fault(kind: str, dtypes: tuple[str, ...] = ANY, pattern: Pattern = ()) -> Any:
    def register(apply: Callable[[Parts], None]) -> None:
        FAULTS[apply.__name__] = Fault(apply.__name__, apply, kind, dtypes, pattern)

    return register


# Wrong weights


@fault("weights")
def scrambled_weight(parts: Parts) -> None:
    weight = weight_of(parts["down"])
    weight.copy_(weight[:, torch.randperm(weight.shape[1])])


@fault("weights", pattern=("factor", 1.125))
def scaled_weight(parts: Parts) -> None:
    linear = parts["up"]
    need(linear.bias is None)
    linear.weight.mul_(1.125)


@fault("weights", pattern=("output_channels", 3, 17, 40))
def three_bad_rows(parts: Parts) -> None:
    weight_of(parts["query"])[[3, 17, 40]] *= -2


@fault("weights", pattern=("input_channels", 5, 21))
def two_bad_columns(parts: Parts) -> None:
    weight_of(parts["up"])[:, [5, 21]] *= -3


@fault("weights")
def head_left_unloaded(parts: Parts) -> None:
    head = parts["head"]
    head.weight = torch.nn.Parameter(0.02 * torch.randn_like(head.weight))


@fault("weights")
def norm_left_unloaded(parts: Parts) -> None:
    parts["norm"].weight.fill_(1)


@fault("weights", pattern=("damaged_weight", "nonfinite"))
def nan_in_a_weight(parts: Parts) -> None:
    weight_of(parts["attention_out"])[2, 3] = torch.nan


@fault("weights")
def transposed_weight(parts: Parts) -> None:
    weight = parts["attention_out"].weight
    need(weight.shape[0] == weight.shape[1])
    weight.copy_(weight.T.clone())


@fault("weights")
def zero_points_off_by_one(parts: Parts) -> None:
    """As a 4-bit loader would leave them, written into dense weights."""
    weight = weight_of(parts["up"])
    weight += weight.abs().amax(1, keepdim=True) / 8


@fault("weights")
def two_experts_swapped(parts: Parts) -> None:
    weight = parts["experts"].down_proj
    weight[[0, 1]] = weight[[1, 0]]


# Wrong arithmetic in a leaf


@fault("arithmetic", pattern=("factor", 2.0))
def doubled_output(parts: Parts) -> None:
    change_output(parts["attention_out"], lambda y: 2 * y)


@fault("arithmetic", pattern=("factor", 1.05))
def five_percent_off(parts: Parts) -> None:
    change_output(parts["down"], lambda y: 1.05 * y)


@fault("arithmetic")
def half_of_the_sum_missing(parts: Parts) -> None:
    change_input(parts["down"], lambda x: x * (torch.arange(x.shape[-1]) < x.shape[-1] // 2))


@fault("arithmetic", pattern=("bias", 0))
def bias_dropped(parts: Parts) -> None:
    linear = parts["query"]
    need(linear.bias is not None)
    change_output(linear, lambda y: y - linear.bias)


@fault("arithmetic", pattern=("bias", 2))
def bias_added_twice(parts: Parts) -> None:
    linear = parts["up"]
    need(linear.bias is not None)
    change_output(linear, lambda y: y + linear.bias)


@fault("arithmetic", pattern=("permuted_channels",))
def channels_swapped_in_pairs(parts: Parts) -> None:
    change_output(parts["up"], lambda y: y.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))


@fault("arithmetic", pattern=("permuted_channels",))
def fused_projection_cut_wrongly(parts: Parts) -> None:
    change_output(parts["fused"], lambda y: y.roll(8, -1))


@fault("arithmetic")
def wrong_activation(parts: Parts) -> None:
    activation = parts["activation"]
    activation.forward = lambda x: torch.nn.functional.leaky_relu(x, 0.2)


@fault("arithmetic", pattern=("token_factor",))
def wrong_epsilon(parts: Parts) -> None:
    norm = parts["norm"]
    need(getattr(norm, "bias", None) is None)

    def hook(module: Any, args: Any, y: Any) -> Any:
        variance = args[0].float().square().mean(-1, keepdim=True)
        return (y * (variance / (variance + variance.median())).sqrt()).to(y.dtype)

    norm.register_forward_hook(hook)


@fault("arithmetic", pattern=("factor", 0.5))
def wrong_in_decode_only(parts: Parts) -> None:
    change_output(parts["query"], lambda y: y / 2 if y.shape[1] == 1 else y)


@fault("arithmetic")
def wrong_from_sixteen_rows_up(parts: Parts) -> None:
    need(not parts.model.config.is_encoder_decoder)
    change_output(parts["query"], lambda y: y.abs() if y.shape[1] >= 16 else y)


@fault("arithmetic", pattern=("position", 1))
def learned_positions_offset(parts: Parts) -> None:
    change_input(parts["positions"], lambda positions: positions + 1)


def _change_rope_positions(parts: Parts, change: Callable[[Any], Any]) -> None:
    rope = parts["rope"]
    inner = rope.forward
    rope.forward = lambda x, position_ids: inner(x, change(position_ids))


@fault("arithmetic", pattern=("position", 2))
def rope_positions_offset(parts: Parts) -> None:
    _change_rope_positions(parts, lambda positions: positions + 2)


@fault("arithmetic")
def rope_stale_past_a_length(parts: Parts) -> None:
    _change_rope_positions(parts, lambda positions: positions.clamp(max=15))


@fault("arithmetic")
def rope_in_the_other_style(parts: Parts) -> None:
    def interleave(module: Any, args: Any, tables: Any) -> Any:
        return tuple(t[..., : t.shape[-1] // 2].repeat_interleave(2, -1) for t in tables)

    parts["rope"].register_forward_hook(interleave)


@fault("arithmetic")
def routed_to_the_next_expert(parts: Parts) -> None:
    def shift(module: Any, args: Any, output: Any) -> Any:
        return (*output[:2], (output[2] + 1) % output[0].shape[-1])

    parts["router"].register_forward_hook(shift)


# Wrong arithmetic in a parent


def _attention(parts: Parts, change: Callable[..., Any]) -> None:
    """`change` turns (q, k, v, mask) into what the sound core gets."""
    change_attention(parts["attention"], lambda sound, *x, **rest: sound(*change(*x), **rest))


@fault("arithmetic")
def attention_scale_wrong(parts: Parts) -> None:
    _attention(parts, lambda q, k, v, mask: (4 * q, k, v, mask))


@fault("arithmetic", pattern=("permuted_heads",))
def heads_permuted(parts: Parts) -> None:
    change_attention(parts["attention"], lambda sound, *x, **rest: sound(*x, **rest).roll(1, 2))


@fault("arithmetic")
def kv_heads_wrongly_replicated(parts: Parts) -> None:
    need(not getattr(parts.model.config, "multi_query", False))
    _attention(parts, lambda q, k, v, m: (q, k[:, :1].expand_as(k), v[:, :1].expand_as(v), m))


@fault("arithmetic")
def mask_dropped(parts: Parts) -> None:
    need(not parts.model.config.is_encoder_decoder)
    _attention(parts, lambda q, k, v, mask: (q, k, v, None))


@fault("arithmetic")
def attention_soft_cap_dropped(parts: Parts) -> None:
    need(getattr(parts.model.config, "attn_logit_softcapping", None))
    change_attention(
        parts["attention"], lambda sound, *x, **rest: sound(*x, **{**rest, "softcap": None})
    )


@fault("arithmetic")
def logit_soft_cap_dropped(parts: Parts) -> None:
    need(getattr(parts.model.config, "final_logit_softcapping", None))
    parts["root"].config.final_logit_softcapping = None


@fault("arithmetic")
def cache_read_one_slot_late(parts: Parts) -> None:
    _attention(parts, lambda q, k, v, mask: (q, k, v.roll(int(q.shape[2] == 1), 2), mask))


@fault("arithmetic")
def fp8_cache_without_its_scale(parts: Parts) -> None:
    def stored(x: Any) -> Any:
        return (x / 4).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)

    _attention(parts, lambda q, k, v, mask: (q, stored(k), stored(v), mask))


@fault("arithmetic")
def residual_added_twice(parts: Parts) -> None:
    def hook(module: Any, args: Any, y: Any) -> Any:
        return (y[0] + args[0], *y[1:]) if isinstance(y, tuple) else y + args[0]

    parts["block"].register_forward_hook(hook)


@fault("arithmetic", ("float32", "bfloat16"), pattern=("padded_row",))
def nan_from_left_padding(parts: Parts) -> None:
    """A row that may attend to nothing gets 0/0, and the next layer spreads it."""
    need(not parts.model.config.is_encoder_decoder)
    need(not parts.block.endswith(f".{parts.model.config.num_hidden_layers - 1}"))
    _attention(parts, lambda q, k, v, mask: (q, k, v, torch.where(mask < 0, -torch.inf, mask)))


@fault("arithmetic", ("float32", "bfloat16"))
def nan_from_an_unused_cache_slot(parts: Parts) -> None:
    def core(sound: Any, q: Any, *tensors: Any, **rest: Any) -> Any:
        return sound(q, *tensors, **rest) + (0 * torch.nan if q.shape[2] == 1 else 0)

    change_attention(parts["attention"], core)


# Range and precision


@fault("overflow", FP16, pattern=("overflow", "float16"))
def overflow_inside_a_kernel(parts: Parts) -> None:
    linear = parts["up"]
    change_output(linear, lambda y: y * 512 * 512 / 512 / 512)


@fault("overflow", FP16, pattern=("overflow", "float16"))
def overflow_in_attention_scores(parts: Parts) -> None:
    def core(sound: Any, q: Any, k: Any, *tensors: Any, **rest: Any) -> Any:
        q, k = (x * (2048 / x.abs().max()) for x in (q, k))
        return sound(q, k, *tensors, **rest)

    change_attention(parts["attention"], core)


@fault("overflow", FP16, pattern=("overflow", "float16"))
def variance_overflows_in_a_norm(parts: Parts) -> None:
    """No inf leaves the module: the norm divides by it, and gives zeros."""

    def forward(x: Any) -> Any:
        large = x * (2048 / x.abs().max())
        return large * torch.rsqrt(large.square().mean(-1, keepdim=True))

    parts["norm"].forward = forward


@fault("overflow", pattern=("clipped",))
def output_saturates(parts: Parts) -> None:
    limit: list[float] = []

    def saturate(y: Any) -> Any:
        limit.append(float(y.abs().max()) / 4)
        return y.clamp(-limit[0], limit[0])

    change_output(parts["up"], saturate)


@fault("underflow", pattern=("flushed",))
def small_values_vanish(parts: Parts) -> None:
    limit: list[float] = []

    def flush(y: Any) -> Any:
        limit.append(float(y.abs().median()))
        return y * (y.abs() > limit[0])

    change_output(parts["up"], flush)


@fault("precision", FP32, pattern=("dtype", "bfloat16"))
def one_linear_in_bfloat16(parts: Parts) -> None:
    linear = parts["down"]
    weight, bias = weight_of(linear).bfloat16(), linear.bias
    linear.forward = lambda x: torch.nn.functional.linear(
        x.bfloat16(), weight.contiguous(), None if bias is None else bias.bfloat16()
    ).float()


@fault("precision", pattern=("dtype", "float8_e5m2"))
def output_through_fp8(parts: Parts) -> None:
    change_output(parts["up"], lambda y: y.to(torch.float8_e5m2).to(y.dtype))


@fault("precision", FP32, pattern=("slip", "rope_precision"))
def rope_table_in_bfloat16(parts: Parts) -> None:
    table = parts["rope"].inv_freq
    table.copy_(table.bfloat16())


@fault("precision", ANY[:2], pattern=("dtype", "bfloat16"))
def rope_angles_in_bfloat16(parts: Parts) -> None:
    rope = parts["rope"]

    def forward(x: Any, position_ids: Any) -> Any:
        angles = (position_ids[..., None].bfloat16() * rope.inv_freq.bfloat16()).repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    rope.forward = forward


@fault("precision", ANY[1:], pattern=("narrow_sum",))
def running_sum_in_16_bits(parts: Parts) -> None:
    linear = parts["down"]
    need(weight_of(linear).shape[1] >= 1024 and linear.weight.element_size() == 2)
    split_sums(linear, 2, linear.weight.dtype)


@fault("nondeterminism")
def racing_writes(parts: Parts) -> None:
    generator = torch.Generator().manual_seed(0)
    change_output(parts["down"], lambda y: y * (torch.rand(y.shape, generator=generator) > 0.2))
