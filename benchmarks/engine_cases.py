"""The accuracy benchmark's cases on real ranks, real gptqmodel and real vLLM."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import workbench as wb
from benchmarks.cases import NEW_TOKENS, Built, Case
from benchmarks.models import TRAINED, base, prompts
from benchmarks.planting import planted_traces
from benchmarks.rtn import write_gptq
from benchmarks.tiny import byte_tokenizer, tiny_model
from workbench.metrics.findings import Pattern


@dataclass(frozen=True)
class Expected:
    module: str
    kind: str
    pattern: Pattern = ()
    rank: int | None = None
    phase: str = "prefill"


@dataclass(frozen=True, eq=False)
class Rig:
    """Two configurations of one checkpoint. B runs once with no fault, and once with each."""

    model: str
    a: str
    b: str
    faults: dict[str, Expected]


_ATTENTION, _MLP = "model.layers.1.self_attn", "model.layers.1.mlp"
_NO_REDUCE = Expected(f"{_ATTENTION}.o_proj", "sharding", ("all_reduce", 0), 0)
_TWO_REDUCES = Expected(f"{_MLP}.down_proj", "sharding", ("all_reduce", 2), 0)
_ONE_SHARD = Expected(f"{_MLP}.gate_proj", "sharding", ("factor", 1.5), 1)
RIGS = {
    "ranks": Rig(
        "llama",
        "dtype=bf16",
        "dtype=bf16,tp=2",
        {
            "missing all reduce": _NO_REDUCE,
            "doubled all reduce": _TWO_REDUCES,
            "one shard is wrong": _ONE_SHARD,
            "scales split by rank": Expected(f"{_ATTENTION}.o_proj", "sharding", (), 0),
        },
    ),
    "pythia ranks": Rig(
        "pythia",
        "dtype=fp32",
        "dtype=fp32,tp=2",
        {
            "fused projection cut in the wrong place": Expected(
                "gpt_neox.layers.1.attention.query_key_value", "sharding", (), 1
            ),
        },
    ),
    "smollm2 ranks": Rig("smollm2", "dtype=bf16", "dtype=bf16,tp=3", {}),
    "gptqmodel": Rig(
        "act-order",
        "kernel=gptq_torch_aten,dtype=bf16",
        "kernel=gptq_torch,dtype=fp16",
        {
            "g idx ignored": Expected(
                "model.layers.0.self_attn.q_proj", "quantization", ("act_order",)
            ),
            "zero points off by one": Expected(f"{_MLP}.up_proj", "quantization", ("zero_points",)),
            "scales from the next group": Expected(
                f"{_MLP}.down_proj", "quantization", ("wrong_group",)
            ),
        },
    ),
    "vllm ranks": Rig(
        "llama",
        "dtype=fp32",
        "engine=vllm,dtype=fp32,tp=2",
        {
            "wrong projection": Expected(
                f"{_MLP}.down_proj", "sharding", ("permuted_channels",), 0
            ),
            "one shard is wrong": _ONE_SHARD,
            "wrong values in decode": Expected(
                f"{_ATTENTION}.v_proj", "sharding", ("factor", 2.0), 0, "decode"
            ),
            "doubled all reduce": _TWO_REDUCES,
        },
    ),
}


@cache
def checkpoint(model: str) -> str:
    if model in TRAINED:
        return TRAINED[model]
    folder = Path(tempfile.mkdtemp(prefix="workbench-benchmark-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if model == "act-order":
        write_gptq(
            base("llama"), folder, sym=False, desc_act=True, v2=True, tokenizer=byte_tokenizer()
        )
    else:  # vLLM's attention backends take no head narrower than 32
        tiny_model(model, hidden_size=128, head_dim=32).save_pretrained(folder)
    return str(folder)


@cache
def traces(rig: Rig) -> tuple[wb.Trace, dict[str, wb.Trace]]:
    model = checkpoint(rig.model)
    asked = prompts(rig.model if rig.model in TRAINED else "llama")
    a = wb.capture(rig.a, model=model, prompts=asked, new_tokens=NEW_TOKENS)
    return a, planted_traces(rig.b, model, a, ["", *rig.faults])


def _built(rig: Rig, fault: str) -> Built:
    a, planted = traces(rig)
    return Built(a, planted[fault], {}, rig.faults[fault].module if fault else None)


def engine_cases() -> Iterator[Case]:
    for name, rig in RIGS.items():
        yield Case(f"healthy/{name}", name, partial(_built, rig, ""), heavy=True)
        for fault, wanted in rig.faults.items():
            build = partial(_built, rig, fault)
            yield Case(f"{fault}/{name}", name, build, wanted.kind, wanted.pattern, heavy=True)
