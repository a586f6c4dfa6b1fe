"""From the nodes of ggml's graph to the inputs and outputs of transformers' modules.

A node is known by its weight, since the names of nodes repeat and change between builds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from workbench.checkpoint.gguf.tensors import Names, in_halves
from workbench.engines.common.counterparts import Counterpart
from workbench.engines.common.names import last_name, parent_name
from workbench.engines.llama_cpp.node_log import Event, Graph
from workbench.formats.ggml import FLOAT_TYPES
from workbench.trace.schema import PRIMARY, ROOT, Module, block_of

_ENDS_ITS_PARENT = ("o_proj", "down_proj", "experts")


class Place(NamedTuple):
    module: str
    io: Literal["in", "out"]
    slot: str = PRIMARY


Values = dict[Place, torch.Tensor]  # each `[rows, ...]`, in the order in which they were computed


class Translator:
    """With no counterparts, the architecture is not known, and only the logits are taken."""

    def __init__(self, names: Names, counterparts: Mapping[str, Counterpart]) -> None:
        self._names, self._counterparts = names, counterparts
        self._tensors: dict[str, set[str]] = {}  # by module
        self._backends: dict[str, set[str]] = {}
        self._seen = {ROOT}
        self.rotates = False  # what its KV cache holds

    def values(self, graph: Graph) -> Values:
        """A pass that crashed gives what came before the crash."""
        self._found: Values = {}
        self._rows, self._sums = len(graph.rows), list[torch.Tensor]()
        self._stream = torch.empty(0)  # what the next norm is handed
        self._block: str | None = None
        self._experts: str | None = None  # those whose output is still being summed
        for event in graph.events:
            self.rotates |= event.kind == "rotation"
            if event.kind == "logits":
                self._found[Place(ROOT, "out")] = event.values.reshape(self._rows, -1)
            elif self._counterparts and event.kind not in ("tokens", "positions", "rotation"):
                self._take(event)
        self._seen |= {place.module for place in self._found}
        return self._found

    def _module(self, event: Event) -> str | None:
        is_tied_head = event.tensor == "token_embd.weight" and self._block is not None
        name = "lm_head" if is_tied_head else self._names.module(event.tensor)
        if name is None or name not in self._counterparts:
            return None
        self._tensors.setdefault(name, set()).add(event.tensor)
        self._backends.setdefault(name, set()).add(event.backend)
        return name

    def _take(self, event: Event) -> None:
        if event.values.numel() % self._rows:
            return
        found, rows = self._found, event.values.reshape(self._rows, -1)
        if event.kind == "sum":
            self._sums.append(rows)
        elif event.kind == "scaled":
            self._stream = found[Place(f"{self._names.base}.embed_tokens", "out")] = rows
        elif event.kind == "weights" and self._experts:
            self._route("weights", rows)
        elif (name := self._module(event)) is None:
            return
        elif event.kind == "choices":
            self._experts = name
            found[Place(name, "in")] = self._normed
            self._route("choices", rows.long())
        elif event.kind == "input":
            found[Place(name, "in")] = rows
        elif self._counterparts[name].kind == "norm":
            self._norm(name, rows)
        else:
            self._output(name, rows)

    def _output(self, name: str, rows: torch.Tensor) -> None:
        """A bias comes later, and its sum then takes the place of the product."""
        heads, slots = self._names.paired_heads(name), self._counterparts[name].slots
        slot = slots.get("logits") if self._counterparts[name].kind == "router" else PRIMARY
        if slot is not None:
            self._found[Place(name, "out", slot)] = in_halves(rows, heads, 1) if heads else rows
        if last_name(name) in _ENDS_ITS_PARENT:
            self._found[Place(parent_name(name), "out")] = rows
        if last_name(name) in (*_ENDS_ITS_PARENT, "embed_tokens"):
            self._stream = rows

    def _route(self, role: str, rows: torch.Tensor) -> None:
        experts = str(self._experts)
        for name, counterpart in self._counterparts.items():
            is_beside = counterpart.module.parent == parent_name(experts)
            if is_beside and counterpart.kind == "router" and role in counterpart.slots:
                self._found[Place(name, "out", counterpart.slots[role])] = rows
        # The experts' inputs come after all that the router gives.
        hidden = self._found.pop(Place(experts, "in"))
        earlier = [place for place in self._found if place.module == experts]
        routes = {place: self._found.pop(place) for place in earlier}
        routes[Place(experts, "in", self._counterparts[experts].slots[role])] = rows
        self._found |= {Place(experts, "in"): hidden, **routes}

    def _norm(self, name: str, rows: torch.Tensor) -> None:
        if last_name(parent_name(name)) == "self_attn":  # of each head's queries or keys
            size = self._counterparts[name].shapes["weight"][0]
            given = self._found[Place(name.replace("_norm", "_proj"), "out")]
            for io, values in (("in", given), ("out", rows)):
                self._found[Place(name, io)] = values.unflatten(1, (-1, size))  # type: ignore[arg-type]
            return
        # The last sum is the residual's, and the one before it completes the experts' output.
        if self._experts and len(self._sums) > 1:
            self._output(self._experts, self._sums[-2])
        self._stream = self._sums[-1] if self._sums else self._stream
        self._sums, self._experts = [], None
        block = "{}.{}".format(*block_of(name))
        if self._block not in (None, block):
            self._found[Place(str(self._block), "out")] = self._stream
        self._found |= {Place(name, "in"): self._stream, Place(name, "out"): rows}
        if parent_name(name) == self._names.base:
            self._found[Place(self._names.base, "out")] = rows
        self._block, self._normed = block, rows

    def modules(self) -> Iterator[Module]:
        """Those that ran, with the modules around them."""
        if not self._counterparts:
            yield Module(ROOT, "model", ROOT, leaf=False, replayable=False)
        for name, counterpart in self._counterparts.items():
            if any(own == name or own.startswith(f"{name}.") for own in self._seen):
                yield self._described(name, counterpart)

    def _described(self, name: str, counterpart: Counterpart) -> Module:
        tensors = sorted(self._tensors.get(name, ()), key=lambda own: own.endswith("bias"))
        kinds = [self._names.header.tensors[own].type for own in tensors[:1]]
        is_attention = last_name(name) == "self_attn"
        backends = self._backends.get(f"{name}.o_proj" if is_attention else name, ())
        device = ", ".join(sorted(backends)) or None
        kernel = next((kind for kind in kinds if kind not in FLOAT_TYPES), None)
        return replace(
            counterpart.module,
            engine_name=tensors[0].removesuffix(".weight") if tensors else name,
            device=device,
            kernel="ggml attention" if is_attention else kernel and f"{kernel} on {device}",
        )

    def backends(self) -> list[str]:
        return sorted({backend for own in self._backends.values() for backend in own})
