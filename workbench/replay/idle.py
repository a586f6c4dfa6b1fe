"""Leave out the attention scores of blocks in which nothing is judged.

Such a block's output is replaced by the recorded one, so no judged value depends on them. On a long
prompt they are nearly all of its cost. Its keys and values still go into the cache.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from workbench.trace.reader import Trace
from workbench.trace.schema import block_of

_BACKEND = "workbench_idle"


def _zeros(
    module: nn.Module, query: torch.Tensor, key: object, value: torch.Tensor, *_: object, **__: Any
) -> tuple[torch.Tensor, None]:
    batch, heads, tokens = query.shape[:3]
    return query.new_zeros(batch, tokens, heads, value.shape[-1]), None


class _IdleConfig:
    """For one module alone: the model's own config also decides its masks."""

    _attn_implementation = _BACKEND

    def __init__(self, config: object) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


@contextmanager
def idle_attention(model: nn.Module, trace: Trace, judged: Collection[str]) -> Iterator[None]:
    """This does nothing to a model that does not declare that it takes any attention backend."""
    with ExitStack() as undo:
        if getattr(model, "_supports_attention_backend", False):
            from transformers import AttentionInterface

            AttentionInterface.register(_BACKEND, _zeros)
            busy = {block_of(name) for name in judged}
            module: Any
            for name, module in model.named_modules():
                stack, layer = block_of(name)
                idle = (stack, layer) not in busy and f"{stack}.{layer}" in trace.sites
                if idle and hasattr(module, "is_causal") and hasattr(module, "config"):
                    undo.callback(setattr, module, "config", module.config)
                    module.config = _IdleConfig(module.config)
        yield
