"""Look at SGLang's fused experts, which are handed their routes as one object."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from workbench.engines.common.counterparts import Counterpart
from workbench.engines.common.layers import Experts, Record
from workbench.engines.common.names import parent_name
from workbench.trace.schema import PRIMARY

# The other back ends route inside their kernel, or take the routes in a form of their own.
_TAKE_PLAIN_ROUTES = ("auto", "triton", "deep_gemm", "cutlass", "marlin", "flashinfer_cutlass")


def _backend(experts: Any) -> str:
    return str(getattr(getattr(experts, "runner_backend", None), "value", "auto"))


def shows_routes(experts: Any) -> bool:
    """A shared expert may be fused in as one more, and an all-to-all deals the tokens out."""
    is_local = type(experts.dispatcher).__name__ == "StandardDispatcher"
    has_own_ids = experts.num_fused_shared_experts == 0
    return is_local and has_own_ids and _backend(experts) in _TAKE_PLAIN_ROUTES


def dense_experts(experts: Any) -> Experts | None:
    is_reordered = getattr(experts.quant_method, "w13_swiglu_interleaved", False)
    is_plain = _backend(experts) in ("auto", "triton") and not is_reordered
    if not (is_plain and shows_routes(experts)):
        return None
    first = experts.moe_ep_rank * experts.num_local_experts
    numbers = [*range(first, first + experts.num_local_experts)]
    shard = experts.moe_tp_rank, experts.moe_tp_size
    return Experts(experts.w13_weight, experts.w2_weight, numbers, *shard)


def tap(
    model: nn.Module,
    experts: Any,
    name: str,
    counterparts: Mapping[str, Counterpart],
    record: Record,
    is_on: Callable[[], bool],
    completed: Callable[[torch.Tensor], torch.Tensor],
) -> ExitStack:
    """`completed` sums an output over the ranks, if the experts have not."""
    own, undo = counterparts[name], ExitStack()
    beside = (n for n, c in counterparts.items() if c.module.parent == parent_name(name))
    routers = {n: counterparts[n].slots for n in beside if counterparts[n].kind == "router"}
    # transformers has a routing factor in the weights. SGLang applies it in the router, in the
    # kernel or after it, by device and back end. So only the MoE's whole output is then comparable.
    holders = (experts.moe_runner_config, *model.modules())
    has_factor = any(getattr(one, "routed_scaling_factor", 1) not in (None, 1) for one in holders)

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_on():
            hidden, routes = [*args, *kwargs.values()][:2]
            values = {"choices": routes.topk_ids.long()}
            values |= {} if has_factor else {"weights": routes.topk_weights}
            for router, slots in routers.items():
                for role in sorted(values.keys() & slots.keys(), key=slots.__getitem__):
                    record(router, "out", values[role], slots[role])
            if own.slots and not has_factor:
                record(name, "in", hidden, PRIMARY)
            for role in values if own.slots else ["choices"]:
                record(name, "in", values[role], own.slots.get(role, "1"))

    def after(module: nn.Module, args: object, output: object) -> None:
        if is_on() and own.slots and not has_factor and isinstance(output, torch.Tensor):
            record(name, "out", completed(output), PRIMARY)

    undo.enter_context(experts.register_forward_pre_hook(before, with_kwargs=True))
    undo.enter_context(experts.register_forward_hook(after))
    return undo
