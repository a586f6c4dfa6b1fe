"""Stand-ins for large quantised models: random codes, run by the workbench's own reader."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import DeepseekV3Config, LlamaConfig

from workbench.checkpoint.lazy import LazyModel, is_linear
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights
from workbench.engines.task import Task
from workbench.runner.pair import record
from workbench.runner.sides import read_sides

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
PROMPT_TOKENS = 32
_GROUP = 128
Tensors = dict[str, torch.Tensor]


def _write(folder: Path, files: Iterable[Tensors]) -> None:
    places = {}
    for number, tensors in enumerate(files):
        save_file(tensors, folder / f"model-{number}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def _dense(name: str, shape: torch.Size) -> Tensors:
    values = torch.empty(shape, dtype=torch.float16)
    return {name: values.fill_(1) if len(shape) == 1 else values.uniform_(-0.02, 0.02)}


def write_random_gptq(folder: Path, layers: int, shape: dict[str, int]) -> None:
    """A 4-bit Llama-shaped checkpoint, with a file for each module."""
    settings = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True}
    config = LlamaConfig(**shape, num_hidden_layers=layers, num_key_value_heads=8, vocab_size=32768)
    config.quantization_config = settings
    config.save_pretrained(folder)

    def packed(name: str, shape: torch.Size) -> Tensors:
        (outputs, inputs), prefix = shape, name.removesuffix("weight")
        parts = {
            "qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32),
            "qzeros": torch.full((inputs // _GROUP, outputs // 8), 0x77777777).int(),
            "scales": (0.2 / inputs**0.5 * torch.randn(inputs // _GROUP, outputs)).half(),
            "g_idx": (torch.randperm(inputs) // _GROUP).int(),
        }
        return {prefix + part: tensor for part, tensor in parts.items()}

    weights = empty_model(config).named_parameters()
    _write(folder, ((packed if "proj" in n else _dense)(n, w.shape) for n, w in weights))


def write_random_fp8_moe(folder: Path) -> None:
    """One MoE layer of DeepSeek-V3, whose shape is that config's default, in block FP8: 12 GB,
    and 3.7 GB for the embedding and the head."""
    config = DeepseekV3Config(num_hidden_layers=1, first_k_dense_replace=0)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]}
    config.save_pretrained(folder)
    pool = (64 * torch.randn(2**27 + 2**16)).to(torch.float8_e4m3fn)

    def packed(name: str, outputs: int, inputs: int) -> Tensors:
        codes = pool[int(torch.randint(2**16, ())) :][: outputs * inputs].view(outputs, inputs)
        scales = torch.full((-(-outputs // _GROUP), inputs // _GROUP), inputs**-0.5 / 64)
        return {name: codes.clone(), f"{name}_scale_inv": scales}

    def files() -> Iterator[Tensors]:
        for name, weight in empty_model(config).state_dict().items():
            if weight.ndim == 3:
                parts = ("gate_proj", "up_proj") if "gate_up" in name else ("down_proj",)
                shape = (weight.shape[1] // len(parts), weight.shape[2])
                for expert, part in product(range(len(weight)), parts):
                    yield packed(f"{name.rpartition('.')[0]}.{expert}.{part}.weight", *shape)
            else:
                yield packed(name, *weight.shape) if "proj" in name else _dense(name, weight.shape)

    _write(folder, files())


def lazy_model(folder: Path, device: str = "cpu") -> LazyModel:
    config = load_config(folder)
    skeleton: Any = empty_model(config, "sdpa")
    weights = CheckpointWeights(folder, skeleton)
    skeleton.name_or_path, skeleton.config.quantization_config = (
        str(folder),
        config.quantization_config,
    )
    skeleton.workbench_labels = ["stand-in: random weights, run by the workbench's own reader"]
    where = torch.device(device)
    return LazyModel(
        skeleton, weights if device == "cpu" else weights.on(where), torch.float32, where
    )


def record_decoding(folder: Path, steps: list[int], device: str = "cpu") -> None:
    """A trace for each number of steps, as `STEPS.zip`.

    To read the weights at each step would take an hour. So one pass computes each linear for all
    tokens, and the steps, which run on a real cache, are handed their rows of that.
    """
    model, outputs = lazy_model(folder, device).model, {}
    ids = [3 + n for n in range(PROMPT_TOKENS + max(steps))]
    linears = [module for module in model.modules() if is_linear(module)]
    hooks = [m.register_forward_hook(lambda m, _, y: outputs.update({m: y})) for m in linears]
    with torch.no_grad():
        model(torch.tensor([ids], device=device))
    for hook in hooks:
        hook.remove()

    def next_rows(left: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        rows, left[0] = left[0][:, : x.shape[1]], left[0][:, x.shape[1] :]
        return rows.clone()

    for count in steps:
        for module in linears:
            module.forward = partial(next_rows, [outputs[module]])
        prompt, fed = ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:][:count]
        task = Task([prompt], count, [[prompt, fed]], own_text=False)
        record(read_sides([model])[0], "stand-in", task, folder / f"{count}.zip")
