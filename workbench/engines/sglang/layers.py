"""SGLang's answers to `common.layers.Layers`, which documents each. Run on 1.0.1."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, wraps
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator, get_tp_group
from torch import nn

from workbench.engines.common.counterparts import Counterpart
from workbench.engines.common.layers import Experts, Linear, Place, Record, Role
from workbench.engines.common.lineage import Lineage
from workbench.engines.sglang import moe
from workbench.trace.schema import Module

_CLASSES: dict[str, Role] = {
    "LinearBase": "linear",
    "ParallelLMHead": "head",
    "VocabParallelEmbedding": "embedding",
    "Embedding": "embedding",
    "FusedMoE": "experts",
    "PPMissingLayer": "absent",
}
# Most models have this list only inside their loader.
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


@cache
def _names(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__]


def is_a(module: object, name: str) -> bool:
    kind: type = type(module)
    return name in _names(kind)


def role(module: nn.Module) -> Role | None:
    kind: type = type(module)
    return next((_CLASSES[name] for name in _names(kind) if name in _CLASSES), None)


def kernel_of(module: nn.Module) -> str | None:
    """Of quantised weights. None for a module that is left dense."""
    method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
    is_dense = method is None or "Unquantized" in type(method).__name__
    return None if is_dense or role(module) is None else type(method).__name__


class SglangLayers(Lineage):
    role = staticmethod(role)
    shows_routes = staticmethod(moe.shows_routes)

    def __init__(self, model: nn.Module, attention: str, rounds_cache: bool) -> None:
        self.model, self._attention, self._rounds_cache = model, attention, rounds_cache
        self._group = get_tp_group()
        self.place = Place(self._group.rank_in_group, self._group.world_size, 0, 1, 0)
        self._all_reduce, self._is_reduced = GroupCoordinator.all_reduce, True

    def watch_sums(self, undo: ExitStack) -> None:
        """Whether a module sums over the ranks, or leaves that to the next norm, is decided anew
        in each pass. So note whether an all-reduce has come since the last partial sum began.
        """

        def begin(*_: object) -> None:
            self._is_reduced = False

        @wraps(self._all_reduce)
        def all_reduce(*args: Any, **kwargs: Any) -> Any:
            self._is_reduced = True
            return self._all_reduce(*args, **kwargs)

        undo.enter_context(patch.object(GroupCoordinator, "all_reduce", all_reduce))
        for module in filter(self._gives_a_term, self.model.modules()):
            undo.enter_context(module.register_forward_pre_hook(begin))

    def _gives_a_term(self, module: Any) -> bool:
        if role(module) == "experts":
            return bool(module.moe_tp_size * module.moe_ep_size > 1)
        return role(module) == "linear" and self.linear(module).input_shards > 1

    def leaves_sum_unreduced(self, module: nn.Module) -> bool:
        own = module._modules.get("experts") or module
        return self._gives_a_term(own) and not self._is_reduced

    def summed_over_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        return self._all_reduce(self._group, partial.clone(memory_format=torch.contiguous_format))

    def linear(self, module: Any) -> Linear:
        widths = getattr(module, "output_partition_sizes", [module.output_size])
        is_split = is_a(module, "ColumnParallelLinear")
        return Linear.of(module, module.output_size // sum(widths) if is_split else 1)

    def bias(self, linear: Any) -> torch.Tensor | None:
        is_added = self.place.rank == 0 or self.linear(linear).input_shards == 1
        return linear.bias if is_added else None

    def fused_parts(self) -> dict[str, list[str]]:
        own = {name: parts for name, parts in super().fused_parts().items() if len(parts) > 1}
        return own | _FUSED

    def annotated(self, module: nn.Module, facts: Module) -> Module:
        attends = any(is_a(child, "RadixAttention") for child in module.children())
        kernel = kernel_of(module) if role(module) != "experts" else None
        return replace(
            facts,
            kernel=self._attention if attends else kernel,
            replayable=not (attends and self._rounds_cache),
        )

    def head_is_plain(self) -> bool:
        processors = (m for m in self.model.modules() if is_a(m, "LogitsProcessor"))
        return not any(p.final_logit_softcapping or p.logit_scale for p in processors)

    def has_batch_axis(self) -> bool:
        return type(self.model).__module__.endswith(".transformers")

    def cache_readers(self) -> set[nn.Module]:
        return {m for name, m in self.model.named_modules() if name.endswith(".kv_b_proj")}

    def keeps_residual_aside(self, block: nn.Module) -> bool:
        return hasattr(block, "ffn_boundary") or hasattr(block, "attn_boundary")

    def let_hooks_fire(self, module: nn.Module, undo: ExitStack) -> None:
        """They do, once no graph is replayed."""

    def tap_experts(
        self,
        experts: nn.Module,
        name: str,
        counterparts: Mapping[str, Counterpart],
        record: Record,
        is_on: Callable[[], bool],
    ) -> ExitStack:
        def completed(output: torch.Tensor) -> torch.Tensor:
            is_term = self.leaves_sum_unreduced(experts)
            return self.summed_over_ranks(output) if is_term else output

        return moe.tap(self.model, experts, name, counterparts, record, is_on, completed)

    def is_dense(self, module: nn.Module) -> bool:
        return kernel_of(module) is None and not getattr(module, "use_intel_amx_backend", False)

    def dense_experts(self, experts: nn.Module) -> Experts | None:
        return moe.dense_experts(experts) if self.is_dense(experts) else None
