"""Capture vLLM at TP2 with a rank on each of two nodes: `python -m benchmarks.two_nodes`.

The nodes are network namespaces that reach only each other, over a virtual cable. They share this
machine's files. It needs `unshare`, `nsenter` and `ip`, and the right to make namespaces.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile

import workbench as wb
from benchmarks.engine_cases import checkpoint
from benchmarks.models import prompts
from benchmarks.planting import planted_traces
from workbench.engines.locations import engine_python

_FIRST, _SECOND = "10.0.0.1", "10.0.0.2"
_FAULT, _CULPRIT = "one shard is wrong", "model.layers.1.mlp.gate_proj"


def _wire(other: int) -> None:
    subprocess.check_call(f"ip link add wire type veth peer name wire netns {other}".split())
    for enter, address in (("", _FIRST), (f"nsenter -n -t {other}", _SECOND)):
        for words in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
            subprocess.check_call(f"{enter} ip {words}".split())


def _as_the_first_node(spool: str) -> int:
    joins = f"echo; exec {engine_python('vllm')} -m workbench.engines.vllm.nodes {spool} 1 >&2"
    env = {**os.environ, "VLLM_HOST_IP": _SECOND, "GLOO_SOCKET_IFNAME": "wire"}
    second = subprocess.Popen(
        ["unshare", "-n", "sh", "-c", joins],
        env=env,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        assert second.stdout and second.stdout.readline()  # its namespace exists
        _wire(second.pid)
        model = checkpoint("llama")
        a = wb.capture("dtype=fp32", model=model, prompts=prompts("llama"), new_tokens=3)
        side = f"engine=vllm,dtype=bf16,tp=2,arg.nnodes=2,arg.master_addr={_FIRST}"
        side += (
            f",env.VLLM_HOST_IP={_FIRST},env.GLOO_SOCKET_IFNAME=wire,env.WORKBENCH_SPOOL={spool}"
        )
        traces = planted_traces(side, model, a, ["", _FAULT])
    finally:
        os.killpg(second.pid, signal.SIGKILL)
    healthy, faulty = (wb.compare(a, trace).verdict for trace in traces.values())
    print(f"Healthy: {healthy.status}. {healthy.summary}\n\nPlanted: {faulty.summary}")
    return int((healthy.status, faulty.module, faulty.rank) != ("agree", _CULPRIT, 1))


def main() -> int:
    if sys.argv[1:]:
        return _as_the_first_node(sys.argv[1])
    with tempfile.TemporaryDirectory() as spool:
        return subprocess.call(["unshare", "-rn", sys.executable, "-m", __spec__.name, spool])


if __name__ == "__main__":
    raise SystemExit(main())
