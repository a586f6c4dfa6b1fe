"""What the notebooks plant and build. A user with a real fault needs none of this."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.faults import FAULTS
from benchmarks.hidden_faults import DOWN, HIDDEN, Pass, scaled
from benchmarks.llama_cpp.cost import smollm2_file
from benchmarks.models import TRAINED, base, variant
from benchmarks.planting import planted_trace, planted_traces, with_fault
from benchmarks.rollouts import sample
from benchmarks.rtn import write_gptq
from benchmarks.tiny import byte_tokenizer, tiny_model
from workbench.checkpoint.skeleton import quiet_transformers
from workbench.config.settings import Config
from workbench.runner.capabilities import capabilities

__all__ = ["planted_trace", "planted_traces"]

OUT = Path("../out/notebooks")
KERNELS = ("marlin", "exllama") if capabilities().gpus else ("gptq_torch_aten", "gptq_torch")


def loud_smollm2(dtype: str) -> Any:
    """SmolLM2 with its residual stream four times as large. Its norms cancel the factor, so it
    computes the same, but now with values past 65,504, as Gemma 2 27B does.
    """
    model = variant("smollm2", dtype)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    for name, module in model.named_modules():
        if name.endswith(("embed_tokens", "o_proj", "down_proj")):
            module.weight.data *= 4
    model.workbench_labels = ["re-creation: the residual stream was scaled by 4"]
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def tiny_gemma2(dtype: str, soft_cap: bool = True) -> Any:
    model = variant("gemma2", dtype, "eager")
    if not soft_cap:
        FAULTS["attention_soft_cap_dropped"].plant(model, layer=0)
    return model


def _saved(model: Any, name: str) -> str:
    with quiet_transformers():
        for part in (model, byte_tokenizer()):
            part.save_pretrained(OUT / name)
    return str(OUT / name)


def tiny_gemma2_checkpoint() -> str:
    model = tiny_model("gemma2", attn_logit_softcapping=1.0, query_pre_attn_scalar=16)
    return _saved(model, "tiny-gemma2")


def pythia_4_bit() -> str:
    """Trained weights, rounded to nearest with act-order, in shapes that Marlin can take."""
    folder = OUT / "pythia-160m-4bit"
    if not (folder / "model.safetensors").exists():
        tokenizer = AutoTokenizer.from_pretrained(TRAINED["pythia"])
        write_gptq(base("pythia"), folder, group_size=32, desc_act=True, tokenizer=tokenizer)
    return str(folder)


def smollm2_4_bit() -> str:
    """Trained weights, rounded to nearest in groups of 64."""
    folder = OUT / "smollm2-135m-4bit"
    if not (folder / "model.safetensors").exists():
        tokenizer = AutoTokenizer.from_pretrained(TRAINED["smollm2"])
        write_gptq(base("smollm2"), folder, group_size=64, tokenizer=tokenizer)
    return str(folder)


def smollm2_gguf(swapped: bool = False) -> str:
    """A Q8_0 file from llama.cpp's own tools. In the bad one, two tensors have changed places."""
    OUT.mkdir(parents=True, exist_ok=True)
    file = OUT / "smollm2-q8_0.gguf"
    if not file.exists():
        smollm2_file(OUT, "q8_0")
    if not swapped:
        return str(file)
    bad = shutil.copy(file, OUT / "downloaded.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(bad, "r+").tensors}
    up, gate = (tensors[f"blk.7.ffn_{name}.weight"] for name in ("up", "gate"))
    up[:], gate[:] = gate.copy(), up.copy()
    return str(bad)


def tiny_moe() -> str:
    """Random weights: two layers of eight experts, of which each token takes two."""
    shape = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128}
    model = tiny_model("qwen3_moe", num_hidden_layers=2, num_experts=8, **shape)
    model.model.embed_tokens.weight.data *= 50  # so that tokens differ, and spread over the experts
    return _saved(model.bfloat16(), "tiny-moe")


def tiny_llama() -> str:
    return _saved(tiny_model("llama", hidden_size=256, head_dim=64).bfloat16(), "tiny-llama")


def llama_that_stops_counting() -> Any:
    return HIDDEN["positions-clamped"].side(OUT / "stops-counting")


def rollout_engine(folder: str, wrong_from: int | None = None) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if wrong_from is not None:
        model.workbench_labels = ["planted fault"]
        scaled(1.5, lambda now: now.positions >= wrong_from)(model, Pass(model), DOWN)
    return model


def rollouts(engine: Any, **settings: Any) -> Path:
    torch.manual_seed(0)
    lines = sample(engine, torch.randint(3, 256, (8, 12)), 112, **settings)
    (file := OUT / "rollouts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return file


def planted(fault: str, command: str) -> Config:
    """The pasted command, with a worker class that has this fault."""
    (OUT / "fault").write_text(fault)
    return with_fault(command, OUT / "fault")


def tiny_bigcode_4_bit() -> str:
    model = tiny_model("gpt_bigcode", hidden_size=256, num_key_value_heads=None)
    return str(write_gptq(model, OUT / "bigcode-4bit", tokenizer=byte_tokenizer()))
