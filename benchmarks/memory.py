"""The memory benchmark: `python -m benchmarks.memory`. Each figure is one process's peak RSS."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

import workbench as wb
from benchmarks.models import base
from benchmarks.speed import bare, token_ids
from workbench.checkpoint.lazy import LazyModel
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.tiny import tiny_model
from workbench.checkpoint.weights import CheckpointWeights
from workbench.runner.progress import listener

MISTRAL_LARGE = {"hidden_size": 12288, "intermediate_size": 28672, "num_attention_heads": 96}
NARROW = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
_GROUP = 128


def write_random_gptq(folder: Path, layers: int, shape: dict[str, int]) -> None:
    """A 4-bit Llama-shaped checkpoint of random codes, a file for each tensor's module."""
    settings = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True}
    config = LlamaConfig(**shape, num_hidden_layers=layers, num_key_value_heads=8, vocab_size=32768)
    config.quantization_config = settings
    config.save_pretrained(folder)
    places = {}
    for number, (name, weight) in enumerate(empty_model(config).named_parameters()):
        if "proj" in name:
            (outputs, inputs), prefix = weight.shape, name.removesuffix("weight")
            tensors = {
                f"{prefix}qweight": torch.randint(
                    -(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32
                ),
                f"{prefix}qzeros": torch.full((inputs // _GROUP, outputs // 8), 0x77777777).int(),
                f"{prefix}scales": (
                    0.2 / inputs**0.5 * torch.randn(inputs // _GROUP, outputs)
                ).half(),
                f"{prefix}g_idx": (torch.randperm(inputs) // _GROUP).int(),
            }
        else:
            values = torch.empty(weight.shape, dtype=torch.float16)
            tensors = {name: values.fill_(1) if weight.ndim == 1 else values.uniform_(-0.02, 0.02)}
        save_file(tensors, folder / f"model-{number}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def _record_generated(folder: str, layers: int, shape: dict[str, int]) -> None:
    """The trace to audit comes from the workbench's own reader, as no engine would fit either."""
    path = Path(folder)
    write_random_gptq(path, layers, shape)
    config = load_config(path)
    skeleton: Any = empty_model(config, "sdpa")
    model: Any = LazyModel(
        skeleton, CheckpointWeights(path, skeleton), torch.float32, torch.device("cpu")
    ).model
    model.name_or_path, model.config.quantization_config = folder, config.quantization_config
    wb.capture(model, prompts=[list(range(3, 35))], new_tokens=0, out=path / "trace.zip")


def _audit(folder: str) -> None:
    result = wb.audit(Path(folder) / "trace.zip")
    if result.verdict.status != "agree" or not result.table.added_b.notna().all():
        raise RuntimeError(f"The replay did not judge every site: {result}")


def _bare(tokens: int) -> None:
    bare(base("smollm2"), token_ids(tokens))


def _capture(tokens: int) -> None:
    wb.capture(base("smollm2"), prompts=[token_ids(tokens)], new_tokens=0, level="full")


def peak_mib(function: Any, *arguments: Any) -> int:
    command = [sys.executable, "-m", __spec__.name, function.__name__, json.dumps(arguments)]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def fingerprint_bytes(ranks: int) -> int:
    """A fingerprint's size does not depend on the width, so a narrow model of 80 layers serves."""
    with tempfile.TemporaryDirectory() as folder:
        tiny_model("llama", num_hidden_layers=80).save_pretrained(folder)
        ask = {"model": folder, "prompts": [[n % 250 for n in range(256)]], "level": "fingerprint"}
        trace = wb.capture(f"tp={ranks},device=cpu", **ask)
    if trace.failed:
        raise RuntimeError(trace.manifest.outcome.error)
    return trace.path.stat().st_size


def main() -> None:
    os.environ["WORKBENCH_CACHE"] = "off"
    for ranks in (1, 2):
        size = fingerprint_bytes(ranks) / 1e6
        print(f"| Fingerprint, 80 layers, 256 tokens, tp={ranks} | {size:.1f} MB |", flush=True)
    for tokens in (512, 5120):
        peaks = [peak_mib(work, tokens) for work in (_bare, _capture)]
        print(f"| Bare pass, full capture; {tokens} tokens | {peaks} MiB |", flush=True)
    for layers, shape in ((2, NARROW), (20, NARROW), (2, MISTRAL_LARGE)):
        with tempfile.TemporaryDirectory() as folder:
            peak_mib(_record_generated, folder, layers, shape)
            name = f"Audit of a trace, {layers} layers, {shape['hidden_size']} wide"
            print(f"| {name} | {peak_mib(_audit, folder)} MiB |", flush=True)


if __name__ == "__main__":
    listener.set(lambda *progress: None)
    if len(sys.argv) == 1:
        main()
    else:
        globals()[sys.argv[1]](*json.loads(sys.argv[2]))
        # Unlike getrusage, this does not count what the parent held when it forked.
        print(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024)
