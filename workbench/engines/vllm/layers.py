"""vLLM's answers to `common.layers.Layers`, which documents each. They depend on its version."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from workbench.engines.common.counterparts import Counterpart
from workbench.engines.common.layers import Linear, Record
from workbench.engines.common.lineage import Lineage
from workbench.engines.vllm import internals, moe, quantisation
from workbench.engines.vllm.internals import is_a
from workbench.engines.vllm.lora import base_layer
from workbench.trace.schema import Module


class VllmLayers(Lineage):
    role = staticmethod(internals.role)
    summed_over_ranks = staticmethod(internals.summed_over_ranks)
    is_dense = staticmethod(quantisation.is_dense)
    shows_routes = staticmethod(moe.shows_routes)
    dense_experts = staticmethod(moe.dense_experts)

    def __init__(self, model: nn.Module) -> None:
        self.model, self.place = model, internals.place()

    def linear(self, module: Any) -> Linear:
        ranks = getattr(module, "tp_size", 1) if is_a(type(module), "ColumnParallelLinear") else 1
        return Linear.of(module, ranks)

    def annotated(self, module: nn.Module, facts: Module) -> Module:
        # A kernel that reads a quantised cache may round its queries and its weights too.
        return replace(
            facts,
            kernel=quantisation.kernel_of(module),
            replayable=not quantisation.rounds_its_cache(module),
            expert_ranks=moe.expert_ranks(module),
        )

    def head_is_plain(self) -> bool:
        processors = (m for m in self.model.modules() if is_a(type(m), "LogitsProcessor"))
        return all(getattr(p, "soft_cap", None) is None and p.scale == 1 for p in processors)

    def has_batch_axis(self) -> bool:
        """vLLM's transformers backend runs transformers' own code, in its shapes."""
        return ".models.transformers" in type(self.model).__module__

    def cache_readers(self) -> set[nn.Module]:
        cores = (module for module in self.model.modules() if hasattr(module, "attn_backend"))
        children = (base_layer(child) for core in cores for child in core.children())
        return {child for child in children if self.role(child) == "linear"}

    def keeps_residual_aside(self, block: nn.Module) -> bool:
        return False

    def leaves_sum_unreduced(self, module: nn.Module) -> bool:
        if self.role(module) == "linear":
            return getattr(module, "tp_size", 1) > 1 and not getattr(module, "reduce_results", True)
        config = getattr(module._modules.get("experts"), "moe_config", None)
        return bool(getattr(config, "skip_final_all_reduce", False))

    def let_hooks_fire(self, module: nn.Module, undo: ExitStack) -> None:
        """Where vLLM could compile a module, its `__call__` passes the hooks by."""
        call, forward = type(module).__call__, module.forward
        if call is nn.Module.__call__ or not hasattr(module, "do_not_compile"):
            return

        def inside_hooks(*args: Any, **kwargs: Any) -> Any:
            with patch.object(module, "forward", forward):
                return call(module, *args, **kwargs)

        def through_hooks(called: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if called is not module:
                return call(called, *args, **kwargs)
            with patch.object(module, "forward", wraps(forward)(inside_hooks)):
                return nn.Module.__call__(module, *args, **kwargs)

        undo.enter_context(patch.object(type(module), "__call__", through_hooks))

    def bias(self, linear: Any) -> torch.Tensor | None:
        is_added = getattr(linear, "tp_rank", 0) == 0 or self.linear(linear).input_shards == 1
        return linear.bias if is_added else None

    def tap_experts(
        self,
        experts: nn.Module,
        name: str,
        counterparts: Mapping[str, Counterpart],
        record: Record,
        is_on: Callable[[], bool],
    ) -> ExitStack:
        return moe.MoeTap(experts, name, counterparts, record, is_on).attach()
