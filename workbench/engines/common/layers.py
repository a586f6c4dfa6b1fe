"""What a serving engine must say about its own modules, so that they can be captured.

Serving engines are alike in how they differ from transformers: they fuse projections, shard them
over ranks, carry the residual beside the hidden state, and run many requests as one flat batch.
The rest of this folder undoes all that. It knows an engine only through `Layers`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import nn

from workbench.trace.schema import Module

if TYPE_CHECKING:
    from workbench.engines.common.counterparts import Counterpart

# An absent module is a placeholder: for another stage's layer, or a tower that is switched off.
Role = Literal["linear", "head", "embedding", "experts", "absent"]
Io = Literal["in", "out"]
Record = Callable[[str, Io, torch.Tensor, str], None]  # a module's name, io, the values, a slot


@dataclass(frozen=True)
class Place:
    """Where a worker is. A trace numbers its ranks by replica, then stage, then rank."""

    rank: int  # of tensor parallelism
    ranks: int
    stage: int  # of the pipeline
    stages: int
    replica: int  # of data parallelism

    @property
    def in_trace(self) -> int:
        return (self.replica * self.stages + self.stage) * self.ranks + self.rank

    @property
    def has_logits(self) -> bool:
        return self.stage == self.stages - 1

    def shard(self, count: int) -> int:
        """Which of `count` shards this rank holds. With fewer shards than ranks, some share one."""
        return self.rank * count // self.ranks


@dataclass(frozen=True)
class Linear:
    """How one rank holds a linear, which may be several projections fused into one."""

    parts: tuple[tuple[int, int], ...]  # for each projection: its width here, and its shards
    inputs: int  # over all ranks
    input_shards: int

    @classmethod
    def of(cls, module: Any, ranks: int) -> Linear:
        """From the attributes that both vLLM and SGLang give it. `ranks` share its outputs."""
        widths = getattr(module, "output_partition_sizes", [module.output_size])
        copies, inputs = getattr(module, "num_kv_head_replicas", 1), module.input_size
        parts = [(width, ranks // (copies if n else 1)) for n, width in enumerate(widths)]
        if getattr(module, "gather_output", False):
            parts = [(width * ranks, 1) for width in widths]
        shards = inputs // getattr(module, "input_size_per_partition", inputs)
        return cls(tuple(parts), inputs, int(shards))

    @property
    def size(self) -> tuple[int, int]:
        """Its outputs and inputs over all ranks. A replicated KV head counts once."""
        return sum(width * shards for width, shards in self.parts), self.inputs


@dataclass(frozen=True)
class Experts:
    """The dense expert weights that one rank holds, each `[experts, outputs, inputs]`."""

    gate_up: torch.Tensor
    down: torch.Tensor
    numbers: list[int]  # of the experts, in the order in which they are held
    shard: int  # of each expert, under tensor parallelism
    shards: int


class Layers(Protocol):
    """One rank's loaded model. Every rank must call a collective, in the same order."""

    model: nn.Module
    place: Place

    def role(self, module: nn.Module) -> Role | None:
        """Which of the engine's own layer classes this is, if any."""

    def linear(self, module: nn.Module) -> Linear:
        """For a module whose role is `linear`."""

    def bias(self, linear: nn.Module) -> torch.Tensor | None:
        """What this rank adds to its product. Of ranks that each hold a term of a sum, one does."""

    def fused_parts(self) -> dict[str, list[str]]:
        """The projections in each fused one, as in `{"qkv_proj": ["q_proj", ...]}`."""

    def destination(self, key: str) -> tuple[nn.Module, int]:
        """The innermost module that the loader hands a checkpoint's tensor to, and how many parts
        of the tensor's name are left over there.
        """

    def annotated(self, module: nn.Module, facts: Module) -> Module:
        """A collective: `facts`, with the module's `kernel`, `replayable` and `expert_ranks`."""

    def head_is_plain(self) -> bool:
        """Whether the logits are the head's own output, with no cap or scale on top."""

    def has_batch_axis(self) -> bool:
        """Whether activations are `[1, tokens, ...]`, and not `[tokens, ...]`."""

    def cache_readers(self) -> set[nn.Module]:
        """The linears that attention also applies to cached tokens, as MLA does."""

    def adds_residual(self, norm: nn.Module) -> bool:
        """Whether this norm can take `(x, residual)`, and then normalises their sum."""

    def keeps_residual_aside(self, block: nn.Module) -> bool:
        """Whether a block's residual reaches the next norm by another way than its outputs."""

    def leaves_sum_unreduced(self, module: nn.Module) -> bool:
        """Whether its output is only this rank's term of a sum, which a later module completes."""

    def summed_over_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        """A collective, which leaves `partial` as it is."""

    def let_hooks_fire(self, module: nn.Module, undo: ExitStack) -> None:
        """Make calls of this module run its hooks, until `undo` is closed."""

    def shows_routes(self, experts: nn.Module) -> bool:
        """Whether this MoE's choices of experts can be seen from outside its kernel."""

    def tap_experts(
        self,
        experts: nn.Module,
        name: str,
        counterparts: Mapping[str, Counterpart],
        record: Record,
        is_on: Callable[[], bool],
    ) -> ExitStack:
        """Record an MoE's routes, inputs and outputs while `is_on`, until the stack is closed."""

    def is_dense(self, module: nn.Module) -> bool:
        """Whether its weights are plain values, which no kernel has quantised or repacked."""

    def vocabulary_rows(self, module: nn.Module) -> range | None:
        """The token ids whose rows this rank holds, if this is a sharded embedding or head."""

    def dense_experts(self, experts: nn.Module) -> Experts | None:
        """None unless their weights are dense, and in the checkpoint's layout."""
