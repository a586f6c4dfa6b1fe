"""Ranks on other nodes, under vLLM's own multiprocessing executor.

The first node announces each start in the shared folder. On every other node this module is a
program, which does for each announcement what `vllm serve --headless` would.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.base.files import read_json
from workbench.engines.vllm import internals, standins, warm

_SUFFIX = ".nodes.json"
_OF_ONE_NODE = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES")


def announce(
    folder: Path, arguments: Mapping[str, Any], env: Mapping[str, str], is_offline: bool
) -> None:
    """Call it just before an engine starts. `env` has the side's own variables."""
    if arguments.get("nnodes", 1) == 1 or arguments.get("distributed_executor_backend") == "ray":
        return
    shared = {name: value for name, value in env.items() if name not in _OF_ONE_NODE}
    shared |= {name: value for name, value in os.environ.items() if name in internals.HANDED_ON}
    draft = folder / uuid.uuid4().hex
    draft.write_text(json.dumps({"arguments": arguments, "env": shared, "is_offline": is_offline}))
    draft.rename(draft.with_suffix(_SUFFIX))


def _join(start: dict[str, Any], rank: int) -> None:
    os.environ.update(start["env"])
    warm.set_variables()
    if warm.needs_standins():
        standins.prepare()
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    usage = UsageContext.LLM_CLASS if start["is_offline"] else UsageContext.OPENAI_API_SERVER
    arguments = EngineArgs(**start["arguments"] | {"node_rank": rank})
    config = arguments.create_engine_config(usage_context=usage, headless=True)
    MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Join each vLLM that the first node starts.")
    parser.add_argument("folder", type=Path, help="the side's WORKBENCH_SPOOL")
    parser.add_argument("rank", type=int, help="of this node, from 1")
    given = parser.parse_args()
    if given.rank < 1 or not given.folder.is_dir():
        parser.error("the folder must exist, and rank 0 is the node that runs the workbench")
    while True:
        for file in sorted(given.folder.glob(f"*/*/*{_SUFFIX}")):
            taken = file.with_suffix(f".taken-by-{given.rank}")
            # An announcement names code to run, so another user's is left alone.
            if not taken.exists() and file.stat().st_uid == os.getuid():
                taken.touch()
                context = multiprocessing.get_context("spawn")
                context.Process(target=_join, args=(read_json(file), given.rank)).start()
        multiprocessing.active_children()  # reaps those that have ended
        time.sleep(0.5)


if __name__ == "__main__":
    main()
