"""Which modules to hook, and what to say about them. Nothing here knows a model family."""

from __future__ import annotations

import inspect

from torch import nn

from workbench.formats.registry import quantised_kernel
from workbench.trace.schema import ROOT, Module, block_of, is_within


def hookable(model: nn.Module) -> dict[str, nn.Module]:
    """Every module but the insides of an MoE's experts, whose rows depend on the routing."""
    named = ((uncompiled(name), module) for name, module in model.named_modules())
    return {n: m for n, m in named if "experts" not in n.split(".")[:-1]}


def beside_the_text(model: nn.Module) -> set[str]:
    """Of a model with a vision tower, the modules that are neither in nor around its decoder."""
    if getattr(getattr(model, "config", None), "vision_config", None) is None:
        return set()
    modules, find = hookable(model), getattr(model, "get_decoder", None)
    decoder = find() if find else model
    text = next((name for name, module in modules.items() if module is decoder), ROOT)
    return {name for name in modules if not (is_within(name, text) or is_within(text, name))}


def uncompiled(name: str) -> str:
    """A name without the wrappers that torch.compile puts around single modules."""
    return name.replace("._orig_mod", "")


def is_library_code(module: nn.Module) -> bool:
    """Whether this module's class computes as torch or transformers wrote it."""
    forward = inspect.unwrap(type(module).forward)
    homes = (type(module).__module__, getattr(forward, "__module__", None) or "")
    return all(home.startswith(("torch.nn.", "transformers.")) for home in homes)


def kernel_of(module: nn.Module) -> str | None:
    """What really ran. Read it after a forward pass: some kernels decide at first use."""
    if kernel := quantised_kernel(module):
        return kernel
    config = getattr(module, "config", None)
    if "Attention" in type(module).__name__:
        return getattr(config, "_attn_implementation", None)
    if "Experts" in type(module).__name__:
        return getattr(config, "_experts_implementation", None)
    return None


def describe(model: nn.Module) -> list[Module]:
    modules = hookable(model)
    parents = {name.rpartition(".")[0] for name in modules if name != ROOT}
    described = []
    for name, module in modules.items():
        held = (*module._parameters.values(), *module._buffers.values())
        own = [tensor for tensor in held if tensor is not None]
        stack, layer = block_of(name)
        described.append(
            Module(
                name=name,
                type=type(module).__name__,
                engine_name=name,
                parent=None if name == ROOT else name.rpartition(".")[0],
                stack=stack,
                layer=layer,
                leaf=name not in parents,
                device=str(own[0].device) if own else None,
                kernel=kernel_of(module),
            )
        )
    return described
