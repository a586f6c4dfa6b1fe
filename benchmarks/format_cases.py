"""The accuracy benchmark's cases for each quantised format: a tiny model against its copy.

B is the format's own code where that runs in this process on a CPU. For the other formats it is a
stand-in, which multiplies by the weights that the writer meant and rounds inputs in its own code.
"""

from __future__ import annotations

import copy
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import workbench as wb
from benchmarks import formats
from benchmarks.cases import Built, Case
from benchmarks.kinds import GAP, MLP, build, twin
from benchmarks.models import prompts
from benchmarks.parts import change_output
from workbench.checkpoint.skeleton import quiet_transformers
from workbench.metrics.findings import Pattern

DOWN, VALUE = f"{MLP}.down_proj", "model.layers.1.self_attn.v_proj"
LOADED = (*formats.COMPRESSED, "fp8-block", "mxfp4")
IN_MEMORY = ("bnb-nf4", "bnb-int8", "torchao-int8", "torchao-w8a8", "torchao-fp8")
NAMES = (*dict.fromkeys([*formats.WRITERS, *LOADED]), *IN_MEMORY)
LADDER = (1.0, 0.5, 0.3, 0.2, 0.15, 0.1, 0.07, 0.05, 0.04, 0.03, 0.02, 0.01, 0.005)
Change = Callable[[torch.Tensor], torch.Tensor]


def _to_fp8(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (x / scale.clamp(min=1e-30)).clamp(-448, 448).to(formats.FP8).float() * scale


def _to_nvfp4(x: torch.Tensor, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    groups = x.unflatten(-1, (-1, 16))
    scales = _to_fp8(groups.abs().amax(-1, True) / 6, parts["input_scale"]).clamp(min=1e-30)
    return (formats.to_fp4(groups / scales)[1] * scales).flatten(-2)


_INPUTS: dict[str, Callable[[torch.Tensor, dict[str, torch.Tensor]], torch.Tensor]] = {
    "awq": lambda x, parts: x,
    "fp8-tensor": lambda x, parts: _to_fp8(x, x.abs().max() / 448),
    "fp8-channel": lambda x, parts: _to_fp8(x, x.abs().amax(-1, True) / 448),
    "fp8-static": lambda x, parts: _to_fp8(x, parts["input_scale"]),
    "fp8-block": lambda x, parts: x,
    "modelopt-nvfp4": _to_nvfp4,
}


class StandIn(nn.Module):
    def __init__(self, weight: torch.Tensor, inputs: Change) -> None:
        super().__init__()
        self.qweight, self.inputs = weight, inputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.inputs(x.float()) @ self.qweight.T).to(x.dtype)


@cache
def _home() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_home().name))


def original(family: str = "llama", **settings: Any) -> Any:
    """Its weights fit in bfloat16, and its logits are mild enough for four bits to do no harm."""
    model = build(family, num_hidden_layers=2, **settings)
    model.lm_head.weight.mul_(0.3)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    return model


def stored(path: Path) -> dict[str, torch.Tensor]:
    return load((path / "model.safetensors").read_bytes())


def rewrite(path: Path, changes: dict[str, torch.Tensor]) -> None:
    save_file(stored(path) | changes, path / "model.safetensors", {"format": "pt"})


def loaded(path: Path, **options: Any) -> Any:
    with quiet_transformers():
        return AutoModelForCausalLM.from_pretrained(path, **{"dtype": torch.bfloat16, **options})


def stand_in(model: Any, name: str, writer: formats.Writer | None = None) -> Any:
    path, side = folder(), twin(model, torch.bfloat16)
    dense, tensors = formats.write(side, path, name, writer), stored(path)
    for module in (key.removesuffix(".weight") for key in dense if key.endswith("_proj.weight")):
        parts = {k.rpartition(".")[2]: v for k, v in tensors.items() if k.startswith(module)}
        side.set_submodule(
            module, StandIn(dense[f"{module}.weight"], partial(_INPUTS[name], parts=parts))
        )
    side.name_or_path, side.config.quantization_config = str(path), formats.WRITERS[name][1]
    side.workbench_labels = ["stand-in: torch code in place of a quantised kernel"]
    return side


def in_memory(model: Any, name: str) -> Any:
    side = twin(model, torch.bfloat16)
    if name.startswith("bnb"):
        from transformers import BitsAndBytesConfig

        side.save_pretrained(path := folder())
        four = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
        }
        settings = BitsAndBytesConfig(**four if name == "bnb-nf4" else {"load_in_8bit": True})
        return loaded(path, quantization_config=settings, device_map="cpu")
    sys.path.append(str(Path(__file__).parents[1] / ".engines" / "torchao"))
    try:
        from torchao import quantization
    finally:
        sys.path.pop()
    config = {
        "torchao-int8": quantization.Int8WeightOnlyConfig,
        "torchao-w8a8": quantization.Int8DynamicActivationInt8WeightConfig,
        "torchao-fp8": quantization.Float8WeightOnlyConfig,
    }[name]
    quantization.quantize_(side.model.layers, config(set_inductor_config=False))
    return side


def quantised(model: Any, name: str) -> Any:
    if name in IN_MEMORY:
        return in_memory(model, name)
    if name in LOADED:
        return loaded(formats.write_any(twin(model, torch.bfloat16), folder(), name))
    return stand_in(model, name)


def _pair(a: Any, b: Any, culprit: str | None = None) -> Built:
    if culprit:
        b.workbench_labels = [*getattr(b, "workbench_labels", ()), "planted fault"]
    return Built(a, b, {"prompts": prompts("llama")}, culprit)


def _model_for(name: str) -> tuple[Any, str]:
    return (original("gpt_oss"), f"{MLP}.experts") if name == "mxfp4" else (original(), DOWN)


def healthy(name: str) -> Built:
    model, _ = _model_for(name)
    return _pair(model, quantised(model, name))


def kernel_off(name: str, error: float) -> Built:
    """The kernel takes a scale to be larger than the file has it."""
    model, culprit = _model_for(name)
    side = quantised(model, name)
    change_output(side.get_submodule(culprit), lambda y: y * (1 + error))
    return _pair(model, side, culprit)


def file_off(name: str, error: float) -> Built:
    """The kernel is faithful to a weight whose scales are too large."""
    model, culprit = _model_for(name)
    other = copy.deepcopy(model)
    module = other.get_submodule(culprit)
    (module.down_proj if name == "mxfp4" else module.weight).mul_(1 + error)
    return _pair(model, quantised(other, name), culprit)


def folded(model: Any) -> Any:
    """As AWQ does: a factor for each channel goes from a norm, or a linear, to what it feeds."""
    other, chance = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for layer in other.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for source, fed in (
            (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
            (mlp.up_proj, (mlp.down_proj,)),
        ):
            factors = (0.3 * torch.randn(len(source.weight), generator=chance)).exp()
            factors /= (factors.max() * factors.min()).sqrt()
            source.weight.movedim(0, -1).div_(factors)
            for linear in fed:
                linear.weight.mul_(factors)
    return other


def _folded(name: str, fault: str | None = None) -> Built:
    model = original()
    other = folded(model) if fault != "norm alone" else copy.deepcopy(model)
    layer, culprit = other.model.layers[1], None
    if fault == "scale":
        layer.mlp.down_proj.weight.mul_(2)
        culprit = DOWN
    elif fault == "half":
        layer.mlp.gate_proj.weight.copy_(model.model.layers[1].mlp.gate_proj.weight)
        culprit = MLP
    elif fault == "norm alone":
        layer.post_attention_layernorm.weight.mul_(1.05)
        culprit = "model.layers.1.post_attention_layernorm"
    return _pair(model, quantised(other, name), culprit)


def _misread(
    name: str, misread: Callable[[torch.Tensor, dict[str, torch.Tensor]], torch.Tensor]
) -> Built:
    model = original()
    model.get_submodule(VALUE).weight.mul_(2)
    model.get_submodule(VALUE).weight[:, :32].mul_(0.25)
    own_scale = partial(formats.nvfp4, largest=None) if "nvfp4" in name else None
    side = stand_in(model, name, own_scale)
    attention, kernel = VALUE.rpartition(".")[0], side.get_submodule(VALUE)
    tensors = stored(Path(side.name_or_path))
    parts = {key.removeprefix(f"{attention}."): value for key, value in tensors.items()}
    kernel.qweight = misread(kernel.qweight, parts)
    return _pair(model, side, VALUE)


_MISREADINGS: dict[tuple[str, str], Callable[..., torch.Tensor]] = {
    ("fp8-tensor", "scales_ignored"): lambda w, p: w / p["v_proj.weight_scale"],
    ("fp8-channel", "scales_inverted"): lambda w, p: w / p["v_proj.weight_scale"] ** 2,
    ("fp8-static", "neighbours_scales"): lambda w, p: (
        p["v_proj.weight"].float() * p["q_proj.weight_scale"]
    ),
    ("fp8-block", "wrong_group"): lambda w, p: (
        p["v_proj.weight"].float() * p["v_proj.weight_scale_inv"].flip(1).kron(torch.ones(32, 32))
    ),
    ("modelopt-nvfp4", "global_scale"): lambda w, p: (
        w / p["v_proj.weight_scale_2"] * p["k_proj.weight_scale_2"]
    ),
    ("modelopt-nvfp4", "code_order"): lambda w, p: w.unflatten(1, (-1, 2)).flip(2).flatten(1),
}


def _input_scale(covers: float, in_the_file: bool) -> Built:
    model, small = original(), torch.tensor(covers / 448)
    side = stand_in(model, "fp8-static")
    side.get_submodule(DOWN).inputs = partial(_to_fp8, scale=small)
    if in_the_file:
        rewrite(Path(side.name_or_path), {f"{DOWN}.input_scale": small})
    return _pair(model, side, DOWN)


def _in_decoding() -> Built:
    """By less than an input on a tie can move a token."""
    model = original()
    side = quantised(model, "ct-nvfp4")
    change_output(side.get_submodule(DOWN), lambda y: y * 1.06 if y.shape[1] == 1 else y)
    return _pair(model, side, DOWN)


def format_cases() -> Iterator[Case]:
    def case(
        name: str, make: Callable[[], Built], kind: str | None = None, pattern: Pattern = ()
    ) -> Case:
        return Case(f"format/{name}", "kinds", make, kind, pattern, logic=True)

    for name in NAMES:
        kind = "arithmetic" if name == "mxfp4" else "quantization"
        yield case(f"{name}/healthy", partial(healthy, name))
        yield case(f"{name}/kernel", partial(kernel_off, name, 0.2), kind, ("factor", 1.2))
        yield case(f"{name}/file", partial(file_off, name, 1.0), "quantization", ("no_rounding",))
    for name in ("awq", "ct-w8a8"):
        yield case(f"{name}/folded", partial(_folded, name))
        for fault, kind in (
            ("scale", "quantization"),
            ("half", "quantization"),
            ("norm alone", "weights"),
        ):
            yield case(f"{name}/folded, {fault}", partial(_folded, name, fault), kind)
    for (name, way), misread in _MISREADINGS.items():
        yield case(f"{name}/{way}", partial(_misread, name, misread), "quantization", (way,))
    for where in ("kernel", "file"):
        saturating = partial(_input_scale, 0.2, where == "file")
        pattern = ("inputs_saturated", 0.2)
        yield case(f"fp8-static/saturation in the {where}", saturating, "quantization", pattern)
    coarse = partial(_input_scale, 1e7, True)
    yield case("fp8-static/a huge input scale", coarse, "quantization", ("inputs_too_coarse",))
    yield case("ct-nvfp4/decode alone", _in_decoding, GAP)


@formats.uncompiled()
def smallest_scale_error(name: str, plant: Callable[[str, float], Built]) -> float | None:
    """By bisecting the ladder."""
    low, high = -1, len(LADDER)
    while high - low > 1:
        middle = (low + high) // 2
        built = plant(name, LADDER[middle])
        verdict = wb.compare(built.a, built.b, **built.options, new_tokens=0).verdict
        caught = verdict.module == built.culprit and verdict.status in ("diverge", "collapse")
        low, high = (middle, high) if caught else (low, middle)
    return LADDER[low] if low >= 0 else None
