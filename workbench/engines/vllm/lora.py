"""A side's LoRA adapter in vLLM's words, and the wrappers that vLLM puts around its layers for it.

The wrappers are there whenever LoRA is enabled, with an adapter or without.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

from workbench.base.errors import UsageError
from workbench.checkpoint.adapted import updates_for
from workbench.checkpoint.adapter import Adapter, adapter_at_hand, find_adapter
from workbench.checkpoint.locate import hub_options
from workbench.config.settings import Config
from workbench.engines.vllm.internals import Settings

NAME = "adapter"  # by which a request asks for it
# The arguments that act only on a request that names an adapter.
ARGUMENTS = (
    *("enable_lora", "max_lora_rank", "max_loras", "lora_dtype", "max_cpu_loras"),
    *("fully_sharded_loras", "lora_target_modules", "lora_modules"),
)
_RANKS = (16, 32, 64, 128, 256, 320, 512)  # that `max_lora_rank` takes, from its default up


def adapter_of(config: Config, skeleton: Any) -> Adapter | None:
    """One that does not fit the transformers model is refused: vLLM would skip what it cannot
    place, and say nothing.
    """
    if config.lora is None:
        return None
    if config.engine_arguments().get("enable_lora") is False:
        raise UsageError("lora= needs LoRA, and arg.enable_lora=false switches it off. Keep one.")
    token = hub_options(config)["token"]
    adapter = adapter_at_hand(config.lora) or find_adapter(config.lora, token)
    if skeleton is not None:
        updates_for(adapter, skeleton, shortened=config.layers is not None)
    return adapter


def arguments(adapter: Adapter | None) -> dict[str, Any]:
    """What an adapter needs, unless the side says otherwise."""
    if adapter is None or adapter.largest_rank <= _RANKS[0]:
        return {"enable_lora": True} if adapter else {}
    fitting = next((rank for rank in _RANKS if rank >= adapter.largest_rank), _RANKS[-1])
    return {"enable_lora": True, "max_lora_rank": fitting}


def request() -> Any:
    """What each request names; None if the engine was started with no adapter."""
    from vllm.lora.request import LoRARequest

    folder = Settings.received().lora
    return LoRARequest(NAME, 1, folder) if folder else None


def _is_wrapper(module: nn.Module | None) -> bool:
    return any(kind.__name__ == "BaseLayerWithLoRA" for kind in type(module).__mro__)


def base_layer(module: nn.Module) -> nn.Module:
    return module.get_submodule("base_layer") if _is_wrapper(module) else module


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[dict[nn.Module, nn.Module]]:
    """For now, the model is as its loader left it. Gives the wrapper of each layer that has one."""
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and _is_wrapper(child)
    ]
    try:
        for parent, name, wrapper in places:
            parent._modules[name] = base_layer(wrapper)
        yield {base_layer(wrapper): wrapper for _, _, wrapper in places}
    finally:
        for parent, name, wrapper in places:
            parent._modules[name] = wrapper


def head_kernels(model: nn.Module) -> list[Any]:
    """What adds an adapter's part to the logits."""
    wrappers: Any = filter(_is_wrapper, model.modules())
    return [one.punica_wrapper for one in wrappers if "LogitsProcessor" in type(one).__name__]


@contextmanager
def on_any_rows(kernels: list[Any]) -> Iterator[None]:
    """`head_kernels` are set up for the sampled rows alone. They have nothing to add, since an
    adapter on the head is refused.
    """
    with ExitStack() as undo:
        for kernel in kernels:
            undo.enter_context(patch.object(kernel, "add_lora_logits", lambda y, *_, **__: y))
        yield
