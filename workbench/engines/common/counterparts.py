"""Describe the transformers model, in whose names and shapes a serving engine is recorded.

Each of its modules is the counterpart of at most one of the engine's. The description is made from
a skeleton with no weights, and is sent to the engine's ranks as JSON.
"""

from __future__ import annotations

import dataclasses
import inspect
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.checkpoint.weights import CheckpointWeights
from workbench.engines.common.layers import Layers
from workbench.engines.common.names import parent_name
from workbench.recorder.modules import describe
from workbench.recorder.slots import tensors_of
from workbench.trace.schema import ROOT, Module, block_of, is_within

Kind = Literal[
    "linear", "embedding", "head", "norm", "function", "router", "experts", "parent", "other"
]
_CASTS = (torch.Tensor.float, torch.Tensor.to, torch.Tensor.type_as)
_MULTIPLY = ("mul", "mul_", "__mul__", "__rmul__", "__imul__")


@dataclass(frozen=True)
class Counterpart:
    """A module of the transformers model."""

    module: Module
    kind: Kind
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of its own tensors
    transposed: bool = False  # its weights are `[..., inputs, outputs]`
    key: str | None = None  # of its first tensor, in the checkpoint
    part: int = 0  # its weight's place in that tensor, if others are stored with it
    # Where a router returns, and where experts are handed, `logits`, `choices` and `weights`.
    slots: dict[str, str] = field(default_factory=dict)
    interleaved: bool = False  # experts whose gate and up channels alternate
    scales_weights: bool = True  # experts whose routing factor, if any, comes in their weights
    sees_images: bool = False  # its rows are patches, not tokens

    @property
    def is_parent(self) -> bool:
        return self.kind == "parent" or (self.kind == "router" and not self.module.leaf)

    @property
    def size(self) -> tuple[int, ...]:
        """A linear's outputs and inputs."""
        return tuple(self.shapes.get("weight", ()))[:: -1 if self.transposed else 1]


def _kind(name: str, module: nn.Module, leaf: bool) -> Kind:
    if name.endswith(".experts"):
        return "experts"
    if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
        return "linear"
    if type(module) is nn.Embedding:
        return "embedding"
    if not leaf:
        return "parent"
    if "Norm" in type(module).__name__:
        return "norm"
    stateless = not [*module.parameters(), *module.buffers()]
    return "function" if stateless and not isinstance(module, nn.Dropout) else "other"


def counterparts_of(skeleton: Any) -> dict[str, Counterpart]:
    """Every module of a transformers model on the meta device, by name."""
    counterparts, head, language = {}, skeleton.get_output_embeddings(), _language_model(skeleton)
    for facts in describe(skeleton):
        name, module = facts.name, skeleton.get_submodule(facts.name)
        held = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        outside = not (is_within(name, language) or is_within(language, name) or module is head)
        counterparts[name] = Counterpart(
            facts,
            "head" if module is head else _kind(name, module, facts.leaf),
            {n: list(t.shape) for n, t in held if n not in module._non_persistent_buffers_set},
            type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False),
            interleaved=not getattr(module, "is_concatenated", True),
            sees_images=outside,
        )
    for name in [
        name for name, counterpart in counterparts.items() if counterpart.kind == "experts"
    ]:
        counterparts |= _moe(skeleton, name, counterparts)
    return counterparts


def _language_model(skeleton: Any) -> str:
    if getattr(skeleton.config, "vision_config", None) is None:
        return ROOT
    decoder = skeleton.get_decoder()
    return next(name for name, module in skeleton.named_modules() if module is decoder)


class _Products(TorchFunctionMode):
    """Collects the results of linears, and their casts. A router's logits are among them."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[torch.Tensor] = []
        self.has_scaled = False  # anything, by a plain number
        self.reached_experts = False

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        is_cast = func in _CASTS and any(args[0] is product for product in self.results)
        self.results += [result] if func is nn.functional.linear or is_cast else []
        self.has_scaled |= func.__name__ in _MULTIPLY and isinstance(args[-1], (int, float))
        return result


def _moe(skeleton: Any, name: str, counterparts: dict[str, Counterpart]) -> dict[str, Counterpart]:
    """An MoE's experts and routers, with their slots. Families order a router's outputs in their
    own ways, so the block is run on meta tensors up to its experts, to see which output is which.
    """
    parent, experts = parent_name(name), skeleton.get_submodule(name)
    takes_routes = len(inspect.signature(experts.forward).parameters) == 3
    slots = {"choices": "1", "weights": "2"} if takes_routes else {}
    products = _Products()
    found = _routers(skeleton, parent, counterparts, takes_routes, products)
    scales = products.has_scaled or not (takes_routes and products.reached_experts)
    return found | {
        name: dataclasses.replace(counterparts[name], slots=slots, scales_weights=scales)
    }


def _routers(
    skeleton: Any,
    parent: str,
    counterparts: dict[str, Counterpart],
    takes_routes: bool,
    products: _Products,
) -> dict[str, Counterpart]:
    block = skeleton.get_submodule(parent)
    returned: dict[str, list[tuple[str, torch.Tensor]]] = {}

    def stop(module: nn.Module, args: Any) -> None:
        products.reached_experts = True
        raise StopIteration

    width = skeleton.config.get_text_config().hidden_size
    hidden = torch.empty(1, 2, width, device="meta", dtype=skeleton.dtype)
    with ExitStack() as undo, products:
        undo.callback(block.experts.register_forward_pre_hook(stop).remove)
        for own, child in block.named_children():

            def note(_: object, args: object, out: object, name: str = f"{parent}.{own}") -> None:
                returned[name] = tensors_of(out)

            undo.callback(child.register_forward_hook(note).remove)
        with suppress(Exception):
            block(hidden)
        # A whole block needs more than its hidden state. Its router does not.
        for child in () if products.reached_experts else block.children():
            with suppress(Exception):
                child(hidden[0])
    routers = {}
    for name, outputs in returned.items():
        choices = [tensor for _, tensor in outputs if not tensor.is_floating_point()]
        if len(outputs) > 1 and (choices or len(counterparts[name].size) == 2):
            roles = {id(product): "logits" for product in products.results}
            for _, tensor in outputs if takes_routes and choices else ():
                if tensor.shape == choices[0].shape and id(tensor) not in roles:
                    roles[id(tensor)] = "choices" if tensor is choices[0] else "weights"
            slots = {roles[id(tensor)]: slot for slot, tensor in outputs if id(tensor) in roles}
            routers[name] = dataclasses.replace(counterparts[name], kind="router", slots=slots)
    return routers


def with_keys(
    counterparts: dict[str, Counterpart], skeleton: nn.Module, folder: Path
) -> dict[str, Counterpart]:
    """Both engines read the same files, so a tensor's key there leads from one to the other."""
    files = CheckpointWeights(folder, skeleton)

    def key(name: str, counterpart: Counterpart) -> str | None:
        keys = (k for own in counterpart.shapes for k in files.made_from(f"{name}.{own}"))
        return next(keys, None)

    return {
        name: dataclasses.replace(
            counterpart, key=key(name, counterpart), part=files.part(f"{name}.weight")
        )
        for name, counterpart in counterparts.items()
    }


def own_counterparts(layers: Layers) -> dict[str, Counterpart]:
    """For a model that transformers lacks, each of the engine's modules is its own counterpart."""
    counterparts = {}
    for facts in describe(layers.model):
        module = layers.model.get_submodule(facts.name)
        kind, role = _kind(facts.name, module, facts.leaf), layers.role(module)
        if role is not None and role != "absent":
            kind = role
        elif kind == "function" or (block_of(facts.name)[1] is None and not facts.leaf):
            kind = "other"
        shapes = {"weight": list(layers.linear(module).size)} if role == "linear" else {}
        slots = {"choices": "1", "weights": "2"} if role == "experts" else {}
        counterparts[facts.name] = Counterpart(facts, kind, shapes, slots=slots)
    return counterparts
