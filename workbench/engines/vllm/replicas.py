"""Data parallelism. As in vLLM's own offline recipe, each replica is an engine in its own process.

All are given the same prompts, so that their records can be held against one another.
"""

from __future__ import annotations

import json
import socket
import time
from contextlib import ExitStack
from pathlib import Path

from workbench.base.errors import UsageError
from workbench.base.files import write_text
from workbench.config.settings import Config
from workbench.engines.vllm.internals import REPLICA

PORTS = "VLLM_WORKBENCH_PORTS"  # to meet on: for the engine that captures, and for one before it


def _size(config: Config, kind: str) -> int:
    size = config.engine_arguments().get(f"{kind}_parallel_size", 1)
    if type(size) is not int or size < 1:
        raise UsageError(f"{kind}_parallel_size is {size!r}. Give a whole number from 1 up.")
    return size


def replica_size(config: Config) -> int:
    return config.tp * _size(config, "pipeline")


def replicas(config: Config) -> int:
    return _size(config, "data")


def ranks(config: Config) -> int:
    return replicas(config) * replica_size(config)


def replica_environment(config: Config, replica: int, folder: Path) -> dict[str, str]:
    chosen = folder / "ports"
    if replica == 0:
        with ExitStack() as held:
            servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
            chosen.write_text(",".join(str(server.getsockname()[1]) for server in servers))
    return {REPLICA: str(replica), PORTS: chosen.read_text()}


def joint_environment(config: Config, replica: int, port: str) -> dict[str, str]:
    """For an MoE, whose experts are dealt out over all replicas. Dense models share nothing."""
    return {
        "VLLM_DP_SIZE": str(replicas(config)),
        "VLLM_DP_RANK": str(replica),
        "VLLM_DP_RANK_LOCAL": str(replica),
        "VLLM_DP_MASTER_IP": "127.0.0.1",
        "VLLM_DP_MASTER_PORT": port,
    }


def first_replicas(tokens: list[list[int]], replica: int, folder: Path) -> list[list[int]]:
    """Rounding may lead replicas to other tokens, and all must be fed the same. If the first one
    fails, the workbench ends those that wait here.
    """
    shared = folder / "tokens.json"
    if replica == 0:
        write_text(shared, json.dumps(tokens))
    while not shared.exists():
        time.sleep(0.05)
    return json.loads(shared.read_text())
