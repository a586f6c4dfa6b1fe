"""vLLM's answers to `common.layers.Layers`, which documents each. They depend on its version."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from workbench.engines.common.counterparts import Counterpart
from workbench.engines.common.layers import Linear, Record
from workbench.engines.vllm import internals, moe, quantisation
from workbench.engines.vllm.internals import is_a
from workbench.engines.vllm.lora import base_layer
from workbench.trace.schema import Module


@cache
def _takes_residual(kind: Any) -> bool:
    forward = getattr(kind, "forward_native", kind.forward)
    return (
        is_a(kind, "RMSNorm", "GemmaRMSNorm") or "residual" in inspect.signature(forward).parameters
    )


class VllmLayers:
    role = staticmethod(internals.role)
    summed_over_ranks = staticmethod(internals.summed_over_ranks)
    is_dense = staticmethod(quantisation.is_dense)
    shows_routes = staticmethod(moe.shows_routes)
    dense_experts = staticmethod(moe.dense_experts)

    def __init__(self, model: nn.Module) -> None:
        self.model, self.place = model, internals.place()

    def linear(self, module: Any) -> Linear:
        ranks = getattr(module, "tp_size", 1) if is_a(type(module), "ColumnParallelLinear") else 1
        widths = getattr(module, "output_partition_sizes", [module.output_size])
        copies, inputs = getattr(module, "num_kv_head_replicas", 1), module.input_size
        parts = [(width, ranks // (copies if n else 1)) for n, width in enumerate(widths)]
        if getattr(module, "gather_output", False):
            parts = [(width * ranks, 1) for width in widths]
        shards = inputs // getattr(module, "input_size_per_partition", inputs)
        return Linear(tuple(parts), inputs, int(shards))

    def fused_parts(self) -> dict[str, list[str]]:
        lists = (getattr(m, "packed_modules_mapping", None) or {} for m in self.model.modules())
        return {name: list(parts) for own in lists for name, parts in own.items()}

    def destination(self, key: str) -> tuple[nn.Module, int]:
        module = self.model
        while True:  # each module on the way may rename the rest of the key
            if mapper := getattr(module, "hf_to_vllm_mapper", None):
                key = mapper._map_name(key) or key
            head, _, rest = key.partition(".")
            child = module._modules.get(head)
            if child is None or self.role(module) == "experts":
                return module, key.count(".") + 1
            module, key = child, rest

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

    def adds_residual(self, norm: nn.Module) -> bool:
        kind: type = type(norm)
        return _takes_residual(kind)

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

    def vocabulary_rows(self, module: nn.Module) -> range | None:
        held = getattr(module, "shard_indices", None)
        return held and range(held.org_vocab_start_index, held.org_vocab_end_index)
