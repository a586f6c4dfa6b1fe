"""Planted faults that the usual prompts do not show, each with the trigger that it needs."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.parts import change_output
from benchmarks.planting import with_fault
from benchmarks.tiny import tiny_model

ROPE, EMBEDDING = "model.rotary_emb", "model.embed_tokens"
ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"
DOWN, NORM = f"{MLP}.down_proj", "model.layers.1.input_layernorm"
_SIZES = {"num_hidden_layers": 2, "vocab_size": 4096, "max_position_embeddings": 2304}
_RARE = 3210  # a token that none of the usual prompts has
_SPARSE = {"num_experts": 256, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_IN_VLLM = {"hidden_size": 128, "head_dim": 32, "vocab_size": 256, "max_position_embeddings": 640}


class Pass:
    """What a fault may depend on: the model's current forward pass, and those before it."""

    def __init__(self, model: Any) -> None:
        self.ids = self.positions = torch.zeros(1, 1)
        self.decoded = self.passes = self.longest = 0
        model.register_forward_pre_hook(self._begin, with_kwargs=True)

    def _begin(self, model: Any, args: Any, kwargs: Any) -> None:
        self.ids, self.positions = kwargs["input_ids"], kwargs["position_ids"]
        is_decode = self.ids.shape[1] == 1 and bool(self.positions.any())
        self.decoded, self.passes = (self.decoded + 1) * is_decode, self.passes + 1
        self.longest = max(self.longest, int(self.positions.max()))


Plant = Callable[[Any, Pass, str], None]  # given the culprit's name


@dataclass(frozen=True)
class Hidden:
    trigger: str
    module: str
    plant: Plant | str  # a name is that of a fault in vLLM's worker
    family: str = "llama"
    dtype: str = "bfloat16"
    config: dict[str, Any] = field(default_factory=dict)

    def side(self, folder: Path, healthy: bool = False) -> Any:
        from transformers import AutoModelForCausalLM

        if isinstance(self.plant, str):
            tiny_model("llama", **_SIZES | _IN_VLLM).save_pretrained(folder)
            (switch := folder / "fault").write_text("" if healthy else self.plant)
            return with_fault(
                f"model={folder},engine=vllm,arg.enable_sleep_mode=true,dtype=bf16", switch
            )
        model = tiny_model(self.family, **_SIZES | self.config)
        if self.plant is _overflows and not healthy:
            _make_one_token_loud(model)
        model.save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype)
        if not healthy:
            model.workbench_labels = ["planted fault"]
            self.plant(model, Pass(model), self.module)
        return model


def scaled(factor: float, where: Callable[[Pass], Any]) -> Plant:
    """`where` gives a flag for the whole pass, or one for each token."""

    def plant(model: Any, now: Pass, name: str) -> None:
        def change(y: torch.Tensor) -> torch.Tensor:
            return torch.where(torch.as_tensor(where(now))[..., None], y * factor, y)

        change_output(model.get_submodule(name), change)

    return plant


def _given(change: Callable[[torch.Tensor], torch.Tensor]) -> Plant:
    """The module changes the integers that it is given, such as positions."""

    def plant(model: Any, now: Pass, name: str) -> None:
        module = model.get_submodule(name)
        own = module.forward

        def one(x: Any) -> Any:
            return x if x.is_floating_point() else change(x)

        module.forward = lambda *args, **kwargs: own(*map(one, (*args, *kwargs.values())))

    return plant


def _window(size: int, model: Any, now: Pass, name: str) -> None:
    """In prefill, its mask has this window, whichever it was handed."""
    module = model.get_submodule(name)
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        behind = now.positions[:, None, :, None] - now.positions[:, None, None, :]
        is_plain = len(behind) == 1 and not now.decoded
        mask = {"attention_mask": (behind >= 0) & (behind < size)} if is_plain else {}
        return own(*args, **kwargs | mask)

    module.forward = forward


def _make_one_token_loud(model: Any) -> None:
    """Only it uses one channel, which the MLP squares past float16's range."""
    table, layers = model.model.embed_tokens.weight.data, model.model.layers
    table[:, 7], table[_RARE, 7] = 0, 30
    for layer in layers:
        layer.self_attn.o_proj.weight.data[7] = layer.mlp.down_proj.weight.data[7] = 0
    layers[1].mlp.gate_proj.weight.data[:4, 7] = layers[1].mlp.up_proj.weight.data[:4, 7] = 60


def _overflows(model: Any, now: Pass, name: str) -> None:
    """The checkpoint's own weights do it."""


def _rare_expert(factor: float, model: Any, now: Pass, name: str) -> None:
    """One that gets about a token in a thousand."""
    experts, counts = model.get_submodule(name), torch.zeros(_SPARSE["num_experts"])
    ids = torch.arange(_SIZES["vocab_size"]).view(-1, 128)

    def count(module: Any, args: Any) -> None:
        counts.add_(args[1].flatten().bincount(minlength=len(counts)))

    with experts.register_forward_pre_hook(count), torch.no_grad():
        model(input_ids=ids, position_ids=ids % 128)
    rare, own = int((counts - 4).abs().argmin()), experts.forward
    experts.forward = lambda x, chosen, w: own(x, chosen, w.where(chosen != rare, w * factor))


_length, _generated = partial(Hidden, "context_length"), partial(Hidden, "generated_length")
_token, _uptime = partial(Hidden, "token"), partial(Hidden, "uptime")
_NAN, _EXPERTS = torch.nan, f"{MLP}.experts"
HIDDEN = {
    "positions-clamped": _length(ROPE, _given(lambda p: p.clamp(max=1000))),
    "positions-wrap": _length(ROPE, _given(lambda p: p % 1024), "qwen2"),
    "positions-in-fp16": _length(ROPE, _given(lambda p: p.half().long()), dtype="float16"),
    "window-ignored": _length(
        ATTENTION, partial(_window, 10**6), "mistral", config={"sliding_window": 384}
    ),
    "old-keys-dropped": _length(ATTENTION, partial(_window, 1500)),
    "kernel-for-many-rows": _length(DOWN, scaled(1.2, lambda now: now.ids.shape[1] >= 512)),
    "kernel-for-whole-tiles": _length(DOWN, scaled(2, lambda now: now.ids.shape[1] % 256 == 0)),
    "decode-at-length": _length(
        f"{ATTENTION}.v_proj", scaled(4, lambda now: (now.positions > 600) & (now.decoded > 0))
    ),
    "nan-at-length": _length(f"{ATTENTION}.o_proj", scaled(_NAN, lambda now: now.positions > 1800)),
    "grid-too-small": _length(NORM, scaled(0, lambda now: now.positions >= 1024), "qwen3"),
    "head-at-length": _length("lm_head", scaled(1.5, lambda now: now.positions >= 900)),
    "slight-at-length": _length(DOWN, scaled(1.04, lambda now: now.positions >= 1200)),
    "after-100-steps": _generated(DOWN, scaled(2, lambda now: now.decoded > 100)),
    "nan-after-400-steps": _generated(DOWN, scaled(_NAN, lambda now: now.decoded > 400), "qwen2"),
    "the-256th-step": _generated(f"{ATTENTION}.o_proj", scaled(0, lambda now: now.decoded == 256)),
    "slight-after-200-steps": _generated(DOWN, scaled(1.06, lambda now: now.decoded > 200)),
    "keys-after-64-steps": _generated(
        f"{ATTENTION}.k_proj", scaled(-1, lambda now: now.decoded > 64), dtype="float16"
    ),
    "one-token-overflows": _token(MLP, _overflows, dtype="float16"),
    "last-rows-unloaded": _token(EMBEDDING, scaled(0, lambda now: now.ids >= 4090)),
    "one-token-is-nan": _token(EMBEDDING, scaled(_NAN, lambda now: now.ids == _RARE), "qwen3"),
    "one-token-for-another": _token(EMBEDDING, _given(lambda ids: ids + (ids == _RARE))),
    "rare-expert-scaled": _token(_EXPERTS, partial(_rare_expert, 2), "qwen3_moe", config=_SPARSE),
    "rare-expert-nan": _token(_EXPERTS, partial(_rare_expert, _NAN), "qwen3_moe", config=_SPARSE),
    "large-batch": Hidden("batching", DOWN, scaled(2, lambda now: len(now.ids) >= 12)),
    "after-300-passes": _uptime(DOWN, scaled(2, lambda now: now.passes > 300)),
    "after-a-long-context": _uptime(NORM, scaled(1.5, lambda now: now.longest > 2000)),
    "vllm-at-length": _length(DOWN, "wrong past 400 tokens"),
    "vllm-last-blocks": _uptime(DOWN, "wrong in the last blocks"),
    "vllm-preempted": Hidden("preemption", DOWN, "wrong after a preemption"),
    "vllm-woken": Hidden("sleep", DOWN, "wrong after sleep"),
}
HELD_OUT = sorted(HIDDEN, key=lambda name: zlib.crc32(name.encode()))[::3]
