"""How the replay grows: `python -m benchmarks.scale [NAME...]`. All models are random stand-ins.

Each figure is from a new process, which judges stored traces against their checkpoint.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

import workbench as wb
from benchmarks.generated import lazy_model, write_random_fp8_moe
from benchmarks.kinds import build, twin
from benchmarks.parts import change_output
from benchmarks.processes import in_a_process
from benchmarks.timing import seconds
from workbench.checkpoint.files import TensorFiles
from workbench.engines.task import Task
from workbench.runner.pair import record
from workbench.runner.progress import listener
from workbench.runner.sides import read_sides

_LONG = {"num_hidden_layers": 1, "head_dim": 8, "max_position_embeddings": 2**15 + 8}
_FAULTS = {
    "healthy": None,
    "a faulty linear": "self_attn.o_proj",
    "a faulty attention": "self_attn",
}


def prepare(
    folder: Path, family: str, shape: dict[str, Any], tokens: int, steps: int, every: bool
) -> None:
    """A in float32, and B in bfloat16 under each fault: in `every` layer, or in the last."""
    model = twin(twin(build(family, **shape), torch.bfloat16), torch.float32)
    model.save_pretrained(folder)
    model.name_or_path, ids = str(folder), [3 + n * n % 250 for n in range(tokens)]
    first = wb.capture(model, prompts=[ids], new_tokens=steps, level="full", out=folder / "a.zip")
    for name, module in _FAULTS.items():
        broken = twin(model, torch.bfloat16)
        for layer in broken.model.layers[0 if every else -1 :] if module else ():
            if module == "self_attn":
                layer.self_attn.scaling *= 1.5
            else:
                change_output(layer.get_submodule(module), lambda y: 1.2 * y)
        wb.capture(broken, follow=first, level="full", out=folder / f"{name}.zip")


def judge(folder: Path, fault: str, verb: str = "compare") -> tuple[float, Counter[str]]:
    """The seconds that it takes, and how often each matrix was read."""
    import_module("transformers.models.llama.modeling_llama")
    reads, read, b = Counter[str](), TensorFiles.read, folder / f"{fault}.zip"

    def counting(files: TensorFiles, name: str, *index: Any) -> torch.Tensor:
        reads[name] += len(files.entries[name].shape) > 1
        return read(files, name, *index)

    def work() -> None:
        result = wb.audit(b) if verb == "audit" else wb.compare(folder / "a.zip", b)
        verdict, module = result.verdict, _FAULTS[fault]
        if not (str(verdict.module).endswith(module) if module else verdict.status == "agree"):
            raise RuntimeError(f"The verdict is wrong: {result}")

    with patch.object(TensorFiles, "read", counting):
        return seconds(work), +reads


def reads(folder: Path) -> Iterator[str]:
    models = {"llama": ({}, 256), "qwen3_moe": ({"num_experts": 256, "num_local_experts": 256}, 16)}
    for family, (shape, steps) in models.items():
        in_a_process(prepare, folder / family, family, shape, 24, steps, False)
        for verb, fault in product(("compare", "audit"), _FAULTS):
            counts = judge(folder / family, fault, verb)[1]
            last = [n for name, n in counts.items() if ".layers.2." in name]
            rest = [n for name, n in counts.items() if ".layers.2." not in name]
            case = f"{family}, {steps} steps, {verb}, {fault}"
            yield f"| Most reads of a weight: {case} | {max(rest)} | {max(last)} in the last |"


def twins(folder: Path, shape: dict[str, Any], tokens: int, steps: int) -> Iterator[str]:
    in_a_process(prepare, folder, "llama", shape, tokens, steps, True)
    rounds = [{f: in_a_process(judge, folder, f) for f in _FAULTS} for _ in range(3)]
    took = {fault: median(own[fault][0][0] for own in rounds) for fault in _FAULTS}
    peak = {fault: median(own[fault][1] for own in rounds) for fault in _FAULTS}
    for fault in _FAULTS:
        ratios = f"{took[fault] / took['healthy']:.2f} | {peak[fault] / peak['healthy']:.2f}"
        case = f"{tokens:,} tokens, {shape['num_hidden_layers']} layers, {fault}"
        yield f"| {case} | {took[fault]:.1f} s | {peak[fault]:,} MiB | {ratios} |"


def growth(folder: Path) -> Iterator[str]:
    for tokens in (3_200, 10_000, 32_000):
        in_a_process(prepare, folder, "llama", _LONG, tokens, 2, True)
        (took, _), peak = in_a_process(judge, folder, "a faulty attention")
        yield f"| {tokens:,} tokens, a faulty attention | {took:.1f} s | {peak:,} MiB |"


def _record_moe(folder: Path) -> None:
    write_random_fp8_moe(folder)
    task = Task([list(range(3, 35))], 0, own_text=False)
    record(read_sides([lazy_model(folder).model])[0], "stand-in", task, folder / "healthy.zip")


def moe(folder: Path) -> Iterator[str]:
    in_a_process(_record_moe, folder)
    (took, _), peak = in_a_process(judge, folder, "healthy", "audit")
    yield f"| One FP8 MoE layer of DeepSeek-V3's shape, 32 tokens | {took:.0f} s | {peak:,} MiB |"


PARTS: dict[str, Callable[[Path], Iterator[str]]] = {
    "reads": reads,
    "long": partial(twins, shape=_LONG | {"num_attention_heads": 32}, tokens=8192, steps=2),
    "deep": partial(twins, shape={"num_hidden_layers": 80}, tokens=32, steps=8),
    "growth": growth,
    "moe": moe,
}


def main() -> None:
    os.environ["WORKBENCH_CACHE"] = "off"
    listener.set(lambda *progress: None)
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            for line in PARTS[name](Path(folder)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
