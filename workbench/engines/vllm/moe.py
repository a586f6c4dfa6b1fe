"""Look inside vLLM's fused MoE layers, which route and multiply within one call.

transformers has a router, then `experts(hidden, choices, weights)`. The same values are taken here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from workbench.engines.common.counterparts import Counterpart
from workbench.engines.common.layers import Experts, Record
from workbench.engines.vllm import internals
from workbench.trace.schema import PRIMARY

_PLAIN_EXPERTS = ("CPU", "TRITON", "BATCHED_TRITON")  # the other backends reorder their weights


def _can_be_tapped(runner: nn.Module) -> bool:
    """Earlier releases have no router of its own to listen to."""
    return hasattr(runner, "router") and hasattr(runner, "_forward_impl")


def shows_routes(runner: Any) -> bool:
    """A monolithic kernel routes by itself, and sequence parallelism deals the tokens out."""
    return _can_be_tapped(runner) and not (
        runner.is_monolithic or runner.moe_config.is_sequence_parallel
    )


def _width(runner: Any) -> int:
    return int(runner.moe_config.hidden_dim_unpadded)


def _is_reduced(runner: Any) -> bool:
    config = runner.moe_config
    return bool(runner._fused_output_is_reduced or config.tp_size == config.ep_size == 1)


def _own_rows(gathered: int, own: int) -> slice:
    """Under data parallelism, a router may be handed every replica's tokens."""
    if gathered == own:
        return slice(None)
    from vllm.forward_context import get_forward_context

    sizes = get_forward_context().dp_metadata.num_tokens_across_dp_cpu
    start = int(sizes[: internals.place().replica].sum())
    return slice(start, start + own)


def _own_experts(runner: Any) -> list[int] | None:
    """In the order in which this rank holds them. None where load balancing moves them about."""
    if not _can_be_tapped(runner) or getattr(runner.router, "eplb_state", None):
        return None
    count = runner.moe_config.num_experts
    local = range(count) if runner.expert_map is None else runner.expert_map[:count].tolist()
    return sorted((expert for expert in range(count) if local[expert] >= 0), key=local.__getitem__)


def expert_ranks(module: Any) -> tuple[int, ...]:
    """A collective: the trace's rank that holds each expert, under expert parallelism."""
    own = _own_experts(module) if internals.role(module) == "experts" else None
    if own is None or module.moe_config.ep_size == 1:
        return ()
    from vllm.distributed import get_ep_group

    group = get_ep_group()
    each: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(each, (internals.place().in_trace, own), group.cpu_group)
    holders = {expert: rank for rank, experts in each for expert in experts}
    return tuple(holders[expert] for expert in sorted(holders))


def dense_experts(runner: Any) -> Experts | None:
    own, held = _own_experts(runner), getattr(runner, "routed_experts", None)
    backend = getattr(getattr(held, "quant_method", None), "unquantized_backend", None)
    if own is None or held is None or getattr(backend, "name", None) not in _PLAIN_EXPERTS:
        return None
    config = runner.moe_config
    return Experts(held.w13_weight, held.w2_weight, own, config.tp_rank, config.tp_size)


class MoeTap:
    def __init__(
        self,
        runner: Any,
        name: str,
        counterparts: Mapping[str, Counterpart],
        record: Record,
        on: Callable[[], bool],
    ) -> None:
        self._runner, self._name, self._record, self._on = runner, name, record, on
        self._experts, parent = counterparts[name], name.rpartition(".")[0]
        beside = (
            n for n, t in counterparts.items() if t.kind == "router" and t.module.parent == parent
        )
        self._routers = {router: counterparts[router].slots for router in beside}
        # transformers mostly puts this factor into the weights. vLLM may leave it for the output.
        late = getattr(runner, "routed_scaling_factor", 1.0)
        self._factor = late if self._experts.scales_weights else 1.0
        self._rows = 0

    def attach(self) -> ExitStack:
        runner, router, undo = self._runner, self._runner.router, ExitStack()
        # Load balancing turns the chosen experts into places, after `_compute_routing`.
        method = "_compute_routing" if getattr(router, "eplb_state", None) else "select_experts"
        self._select, self._forward = getattr(router, method), runner._forward_impl
        has_zero_experts = hasattr(type(router), "zero_expert_output")
        routed = self._routed_with_zero_experts if has_zero_experts else self._routed
        undo.enter_context(patch.object(router, method, routed))
        undo.enter_context(patch.object(runner, "_forward_impl", self._run))
        if getattr(runner.shared_experts, "_stream", None) is not None:
            undo.enter_context(patch.object(runner.shared_experts, "_stream", None))
        return undo

    def _run(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._on():
            return self._forward(hidden, *args, **kwargs)
        width, self._rows = _width(self._runner), len(hidden)
        if self._experts.slots:
            self._record(self._name, "in", hidden[:, :width], PRIMARY)
        result = self._forward(hidden, *args, **kwargs)
        routed = result[1] if isinstance(result, tuple) else result
        if self._experts.slots and isinstance(routed, torch.Tensor):
            routed = routed[:, :width]
            if not _is_reduced(self._runner):
                routed = internals.summed_over_ranks(routed)
            scaled = routed if self._factor == 1 else routed.float() * self._factor
            self._record(self._name, "out", scaled, PRIMARY)
        return result

    def _routed(self, *args: Any, **kwargs: Any) -> Any:
        result = self._select(*args, **kwargs)
        if self._on():
            values = self._record_routers(*result)
            self._record(self._name, "in", values["choices"], "1")
            if self._experts.slots:
                self._record(self._name, "in", values["weights"], "2")
        return result

    def _routed_with_zero_experts(self, *args: Any, **kwargs: Any) -> Any:
        """Such a router computes them itself. Each engine then puts other ids in their places, so
        the experts' own copy of the choices is left out.
        """
        home = sys.modules[type(self._runner.router).__module__]
        compute = home.zero_experts_compute_triton

        def listen(**given: Any) -> Any:
            if self._on():
                self._record_routers(given["expert_scales"], given["expert_indices"])
            return compute(**given)

        with patch.object(home, "zero_experts_compute_triton", listen):
            return self._select(*args, **kwargs)

    def _record_routers(
        self, weights: torch.Tensor, choices: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        rows = _own_rows(len(choices), self._rows)
        values = {"choices": choices[rows].long(), "weights": weights[rows] * self._factor}
        for router, slots in self._routers.items():
            for role in sorted(values.keys() & slots.keys(), key=slots.__getitem__):
                self._record(router, "out", values[role], slots[role])
        return values
