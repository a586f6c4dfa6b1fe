"""transformers' own tensor parallelism: a worker for each rank, joined through a file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from workbench.base.text import listing
from workbench.checkpoint.architecture import dimension
from workbench.config.settings import Config

_RENDEZVOUS = "WORKBENCH_RENDEZVOUS"


def rank_environment(config: Config, rank: int, folder: Path) -> dict[str, str]:
    """The ranks meet in a file and talk over loopback, so nothing listens on the network."""
    threads = max(1, (os.cpu_count() or 1) // config.tp)
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(config.tp),
        _RENDEZVOUS: (folder / "rendezvous").as_uri(),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        **({"CUDA_VISIBLE_DEVICES": ""} if config.device == "cpu" else {}),
    }


def _uneven(config: dict[str, Any], tp: int, replicates_kv: bool) -> list[str]:
    names = {"heads": "attention heads", "kv_heads": "KV heads", "mlp": "MLP channels"}
    sizes = {key: size for key in names if (size := dimension(config, key))}
    if replicates_kv and tp % sizes.get("kv_heads", tp + 1) == 0:
        del sizes["kv_heads"]
    return [f"{size} {names[key]}" for key, size in sizes.items() if size % tp]


def require_splittable(config: Any, tp: int) -> None:
    """Uneven heads would load, and then crash in the forward pass with an error about a view."""
    plan = getattr(config.get_text_config(), "base_model_tp_plan", None)
    if not plan:
        raise RuntimeError(f"transformers has no tensor-parallel plan for {config.model_type}.")
    if getattr(config, "quantization_config", None):
        raise RuntimeError("Quantised layers cannot be split by transformers. Use engine=vllm.")
    facts, replicates_kv = config.to_dict(), any("unit" in str(style) for style in plan.values())
    problems = _uneven(facts, tp, replicates_kv)
    if problems:
        sizes = [n for n in range(1, 17) if not _uneven(facts, n, replicates_kv)]
        raise RuntimeError(
            f"tp={tp} does not divide the model's {listing(problems)}. "
            f"It can take tp={listing(sizes, 8).replace(' and ', ' or ')}."
        )


def join_ranks(tp: int) -> dict[str, Any]:
    """Start the process group, and return what `from_pretrained` needs to use it."""
    from transformers.distributed import DistributedConfig

    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    if 0 < gpus < tp:
        raise RuntimeError(f"tp={tp} needs {tp} GPUs, and {gpus} are visible. Or add device=cpu.")
    if gpus:
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl" if gpus else "gloo", os.environ[_RENDEZVOUS], rank=rank, world_size=tp
    )
    return {"distributed_config": DistributedConfig(tp_size=tp)}
