"""The answers of `Layers` that vLLM and SGLang share, whose layers have one origin."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from workbench.engines.common.layers import Role


@cache
def _takes_residual(kind: Any) -> bool:
    forward = getattr(kind, "forward_native", kind.forward)
    is_known = any(base.__name__ in ("RMSNorm", "GemmaRMSNorm") for base in kind.__mro__)
    is_torch = kind.__module__.startswith("torch.") or issubclass(kind, nn.RMSNorm)
    return (is_known and not is_torch) or "residual" in inspect.signature(forward).parameters


class Lineage:
    model: nn.Module
    role: Callable[[nn.Module], Role | None]

    def fused_parts(self) -> dict[str, list[str]]:
        lists = (getattr(m, "packed_modules_mapping", None) or {} for m in self.model.modules())
        return {name: list(parts) for own in lists for name, parts in own.items()}

    def destination(self, key: str) -> tuple[nn.Module, int]:
        module = self.model
        while True:  # each module on the way may rename the rest of the key
            for name in ("hf_to_vllm_mapper", "hf_to_sglang_mapper"):
                if mapper := getattr(module, name, None):
                    key = mapper._map_name(key) or key
            head, _, rest = key.partition(".")
            child = module._modules.get(head)
            if child is None or self.role(module) == "experts":
                return module, key.count(".") + 1
            module, key = child, rest

    def adds_residual(self, norm: nn.Module) -> bool:
        kind: type = type(norm)
        return _takes_residual(kind)

    def vocabulary_rows(self, module: nn.Module) -> range | None:
        held = getattr(module, "shard_indices", None)
        return held and range(held.org_vocab_start_index, held.org_vocab_end_index)
