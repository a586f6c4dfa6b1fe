"""`vllm serve` on loopback, on the CPU stand-ins, with the planted fault that is switched on.

Run it with vLLM's interpreter: `python -m benchmarks.vllm_serve MODEL --port 8000`.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile

from benchmarks.worker_faults import SWITCH
from workbench.engines.vllm import internals, standins, warm


def main(words: list[str]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warm.set_variables()
    if SWITCH in os.environ:
        os.environ[internals.OWN_WORKER] = "benchmarks.vllm_worker.Planted"
    standins.prepare()
    from vllm.entrypoints.cli.main import main as vllm

    # The engine's process is forked, and so need not import vLLM again.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    with tempfile.TemporaryDirectory() as folder:
        internals.Settings(folder, standins=True).hand_on()
        flags = {
            "--host": "127.0.0.1",
            "--worker-cls": "workbench.engines.vllm.worker.Worker",
            "--compilation-config": json.dumps({"mode": 0, "custom_ops": ["none"]}),
            "--distributed-executor-backend": "uni",
            "--kv-cache-memory-bytes": str(2**28),
            "--max-model-len": "1024",
        }
        given = [word for pair in flags.items() for word in pair]
        sys.argv = ["vllm", "serve", words[0], "--enforce-eager", *given, *words[1:]]
        vllm()


if __name__ == "__main__":
    main(sys.argv[1:])
