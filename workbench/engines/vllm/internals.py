"""What depends on the version of vLLM: its workers, its scheduler and its layers' classes.

Run on 0.33 and 0.36. The hooks go on the model and
never on the model runner, which differs between devices and releases. They rely on
`Worker.get_model()`, the scheduler's output, a root that takes `positions`, and `compute_logits`.
"""

from __future__ import annotations

import json
import os
import traceback
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.engines.common.layers import Place, Role
from workbench.trace.schema import block_of

# Executors hand VLLM_ variables on to other nodes, and vLLM's compile cache does not key on these.
REPLICA = "VLLM_WORKBENCH_REPLICA"  # of data parallelism
OWN_WORKER = "VLLM_WORKBENCH_WORKER"  # the user's own worker class
_SETTINGS = "VLLM_WORKBENCH_SETTINGS"
HANDED_ON = (OWN_WORKER, _SETTINGS, "VLLM_DISABLE_COMPILE_CACHE")
_CLASSES: dict[Role, tuple[str, ...]] = {
    "linear": ("LinearBase",),
    "head": ("ParallelLMHead",),  # before the embedding, from which it derives
    "embedding": ("VocabParallelEmbedding",),
    "experts": ("MoERunnerInterface", "FusedMoE"),
    "absent": ("PPMissingLayer", "StageMissingLayer"),
}


class Settings(NamedTuple):
    """What the workbench tells each rank."""

    folder: str  # where a rank leaves its failure
    standins: bool
    layers: int | None = None
    lora: str | None = None  # the adapter's folder

    def hand_on(self) -> None:
        os.environ[_SETTINGS] = json.dumps(self)

    @classmethod
    def received(cls) -> Settings:
        return cls(*json.loads(os.environ[_SETTINGS]))


def platform_worker() -> Any:
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        from vllm.v1.worker.cpu_worker import CPUWorker

        return CPUWorker
    from vllm.v1.worker.gpu_worker import Worker

    return Worker


def scheduler(llm: Any) -> Any:
    """None if the engine's core runs in another process."""
    return getattr(getattr(llm.llm_engine.engine_core, "engine_core", None), "scheduler", None)


def row_order(scheduled: Collection[str]) -> list[str]:
    """The ids of a pass's requests, in the order of their rows. Call it from a hook. Only the model
    runner knows that order: the first keeps it in an attribute, and the second in a local variable.
    """
    if len(scheduled) < 2:
        return list(scheduled)
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_locals
        for batch in (names.get("input_batch"), getattr(names.get("self"), "input_batch", None)):
            if set(ids := getattr(batch, "req_ids", ())) == set(scheduled):
                return list(ids)
    raise RuntimeError("This release of vLLM does not show whose rows are whose. Add batch=1.")


def skip_later_layers(layers: int) -> None:
    """The loader would refuse the weights of the blocks that `layers=` leaves out."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    every = DefaultModelLoader.get_all_weights

    def first(*args: object, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return (item for item in every(*args, **kwargs) if (block_of(item[0])[1] or 0) < layers)

    DefaultModelLoader.get_all_weights = first


def is_a(kind: type, *names: str) -> bool:
    """Whether a class derives from one of vLLM's by these names. Releases move them about."""
    return any(c.__name__ in names and c.__module__.startswith("vllm") for c in kind.__mro__)


@cache
def _role(kind: type) -> Role | None:
    found = (role for role, names in _CLASSES.items() if is_a(kind, *names))
    return next(found, "embedding" if issubclass(kind, nn.Embedding) else None)


def role(module: nn.Module) -> Role | None:
    kind: type = type(module)
    return _role(kind)


def place() -> Place:
    from vllm.distributed import get_pp_group, get_tp_group

    tp, pp, replica = get_tp_group(), get_pp_group(), int(os.environ.get(REPLICA, "0"))
    return Place(tp.rank_in_group, tp.world_size, pp.rank_in_group, pp.world_size, replica)


def summed_over_ranks(partial: torch.Tensor) -> torch.Tensor:
    """A collective, on a copy."""
    from vllm.distributed import tensor_model_parallel_all_reduce

    return tensor_model_parallel_all_reduce(partial.clone(memory_format=torch.contiguous_format))
