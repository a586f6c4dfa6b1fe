"""Write a model in each quantised format, by rounding to nearest.

compressed-tensors checkpoints come from that library's own code. The others are written here, from
each format's description and with none of the workbench's readers.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.tiny import byte_tokenizer

FP8 = torch.float8_e4m3fn
CALIBRATION = [[(53 * n + 7) % 250 + 3 for n in range(96)]]
Written = tuple[dict[str, torch.Tensor], torch.Tensor]  # the parts, and what they stand for
Writer = Callable[[torch.Tensor], Written]
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_LINEARS = ("_proj.weight", "_mqa.weight", ".w1.weight", ".w2.weight", ".w3.weight")
_INPUT_REACH = 24.0  # the tiny models' inputs stay below it


def to_fp4(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Packed two to a byte, and as numbers."""
    sizes = torch.bucketize(values.abs().contiguous(), (_FP4[1:] + _FP4[:-1]) / 2)
    codes = (sizes + 8 * (values < 0)).to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2], _FP4[sizes] * values.sign()


def awq(weight: torch.Tensor, size: int = 32) -> Written:
    groups = weight.unflatten(1, (-1, size))
    scales = ((groups.amax(2, True) - groups.amin(2, True)) / 15).half()
    zeros = (-groups.amin(2, True) / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)

    def words(values: torch.Tensor) -> torch.Tensor:
        eights = values.flatten(1).T.long().unflatten(1, (-1, 8))
        return sum(eights[..., n] << 4 * (n // 2 + 4 * (n % 2)) for n in range(8)).int()

    parts = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales[..., 0].T}
    return parts, ((codes - zeros) * scales).flatten(1)


def fp8(weight: torch.Tensor, by_channel: bool = False, static: bool = False) -> Written:
    scale = (weight.abs().amax(1, True) if by_channel else weight.abs().max()) / 448
    parts = {"weight": (weight / scale).to(FP8), "weight_scale": scale}
    more = {"input_scale": torch.tensor(_INPUT_REACH / 448)} if static else {}
    return parts | more, parts["weight"].float() * scale


def fp8_block(weight: torch.Tensor, size: int = 32) -> Written:
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
    spread = scales.kron(torch.ones(size, size))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(FP8)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def nvfp4(weight: torch.Tensor, largest: float | None = 1.0) -> Written:
    """`largest` gives all weights one global scale, as fused projections need."""
    groups = weight.unflatten(1, (-1, 16))
    whole = torch.tensor((largest or float(weight.abs().max())) / 6 / 448)
    scales = (groups.abs().amax(2, True) / 6 / whole).clamp(2**-9, 448).to(FP8)
    packed, values = to_fp4(groups / (scales.float() * whole))
    parts = {"weight": packed.flatten(1), "weight_scale": scales[..., 0], "weight_scale_2": whole}
    parts["input_scale"] = torch.tensor(_INPUT_REACH / 6 / 448)
    return parts, (values * scales.float() * whole).flatten(1)


def mxfp4(experts: torch.Tensor) -> Written:
    groups = experts.mT.unflatten(2, (-1, 32))
    exponents = (groups.abs().amax(3, True) / 6).log2().ceil()
    packed, values = to_fp4(groups / 2**exponents)
    parts = {"blocks": packed, "scales": (exponents[..., 0] + 127).to(torch.uint8)}
    return parts, (values * 2**exponents).flatten(2).mT


_DYNAMIC = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
WRITERS: dict[str, tuple[Writer, dict[str, Any]]] = {
    "awq": (
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    ),
    "fp8-tensor": (fp8, _DYNAMIC),
    "fp8-channel": (
        lambda weight: fp8(weight, by_channel=True),
        _MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "fp8-static": (lambda w: fp8(w, static=True), _DYNAMIC | {"activation_scheme": "static"}),
    "fp8-block": (fp8_block, _DYNAMIC | {"weight_block_size": [32, 32]}),
    "modelopt-nvfp4": (nvfp4, _MODELOPT | {"quant_algo": "NVFP4", "group_size": 16}),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
}
# By the names of its presets.
COMPRESSED = {
    "ct-w4a16": "W4A16",
    "ct-w4a16-asym": "W4A16_ASYM",
    "ct-w8a16": "W8A16",
    "ct-w8a8": "W8A8",
    "ct-fp8-static": "FP8",
    "ct-fp8-dynamic": "FP8_DYNAMIC",
    "ct-fp8-block": "FP8_BLOCK",
    "ct-nvfp4": "NVFP4",
    "ct-nvfp4a16": "NVFP4A16",
}


def write(
    model: Any, folder: Path, name: str, writer: Writer | None = None, **more: Any
) -> dict[str, torch.Tensor]:
    """Gives the checkpoint's weights as dense tensors. `writer` is in place of the format's own,
    and `more` has the settings that it needs.
    """
    own, settings = WRITERS.get(name, (writer, {}))
    model.save_pretrained(folder)  # under the names on disk, with a tensor for each expert
    stored, dense = {}, {}
    for key, value in load_file(folder / "model.safetensors").items():
        stored[key] = dense[key] = value.clone()
        is_stacked = value.ndim == 3 and key.endswith("_proj")
        is_linear = key.endswith(_LINEARS)
        if is_stacked if name == "mxfp4" else is_linear:
            parts, dense[key] = (writer or own)(stored.pop(key).float())
            prefix = f"{key}_" if is_stacked else key.removesuffix("weight")
            stored |= {prefix + part: tensor for part, tensor in parts.items()}
    config = copy.deepcopy(model.config)
    config.quantization_config, config.architectures = settings | more, [type(model).__name__]
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    stored = {key: tensor.contiguous() for key, tensor in stored.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return dense


def write_block_fp8(model: Any, folder: Path) -> None:
    """In the blocks of 128 that real kernels take."""
    dense = [name for name, _ in model.named_modules() if name.endswith((".gate", "lm_head"))]
    more = {"weight_block_size": [128, 128], "modules_to_not_convert": dense}
    write(model, folder, "fp8-block", lambda x: fp8_block(x, 128), **more)


def _w4a16(weight: torch.Tensor) -> Written:
    from compressed_tensors.compressors import pack_to_int32

    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, True) / 7).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    parts = {"weight_packed": pack_to_int32(codes.flatten(1).to(torch.int8), 4)}
    parts |= {"weight_scale": scales[..., 0], "weight_shape": torch.tensor(weight.shape)}
    return parts, (codes * scales).flatten(1)


def write_w4a16(model: Any, folder: Path) -> None:
    """compressed-tensors' own code quantises only linears, and would leave experts dense."""
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    more = {"config_groups": {"all": group}, "ignore": ["lm_head", "re:.*gate$"]}
    write(model, folder, "w4a16", _w4a16, **settings, **more, quantization_status="compressed")


def preset(name: str, targets: list[str], size: int = 32) -> Any:
    """One of compressed-tensors' own schemes, with groups and blocks that suit a tiny model."""
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(name, targets)
    for arguments in filter(None, (scheme.weights, scheme.input_activations)):
        if arguments.group_size == 128:
            arguments.group_size = size
        if arguments.block_structure:
            arguments.block_structure = [size, size]
    return scheme


@contextmanager
def uncompiled() -> Iterator[None]:
    """compressed-tensors would spend a minute on compiling its FP4 code."""
    with torch.compiler.set_stance("force_eager"):
        yield


@uncompiled()
def compress(
    model: Any, folder: Path, *schemes: Any, ignore: tuple[str, ...] = (), **more: Any
) -> Path:
    """As llm-compressor's min-max observers would, with one global scale for a parent's linears."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, reach = copy.deepcopy(model), {}
    linears = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    hooks = [
        m.register_forward_pre_hook(lambda m, args: reach.update({m: args[0].aminmax()}))
        for m in linears.values()
    ]
    with torch.no_grad():
        model(torch.tensor(CALIBRATION))
        for hook in hooks:
            hook.remove()
        groups = {f"group_{n}": scheme for n, scheme in enumerate(schemes)}
        config = QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore], **more)
        apply_quantization_config(model, config)
        for name, module in linears.items():
            parent = name.rpartition(".")[0]
            beside = (m.weight for n, m in linears.items() if n.rpartition(".")[0] == parent)
            if getattr(module, "quantization_scheme", None):
                _observe(module, max(weight.abs().max() for weight in beside), reach[module])
        for name, scale in model.named_parameters():
            if name.endswith((".k_scale", ".v_scale")):
                scale.fill_(_INPUT_REACH / 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    byte_tokenizer().save_pretrained(folder)
    return folder


def _observe(module: Any, largest: torch.Tensor, reach: Any) -> None:
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def keep(of: str, arguments: Any, low: torch.Tensor, high: torch.Tensor) -> None:
        whole = getattr(module, f"{of}_global_scale", None)
        for part, value in zip(
            ("scale", "zero_point"), calculate_qparams(low, high, arguments, whole)
        ):
            if hasattr(module, f"{of}_{part}"):
                held = getattr(module, f"{of}_{part}")
                held.copy_(value.reshape(held.shape))

    scheme, weight = module.quantization_scheme, module.weight
    low, high = (2 * bound for bound in reach)  # room for other prompts
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.copy_(generate_gparam(-largest, largest))
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.copy_(generate_gparam(low, high))
    elif hasattr(module, "input_scale"):
        keep("input", scheme.input_activations, low, high)
    rows, columns = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    keep("weight", scheme.weights, blocks.amin((1, 3)), blocks.amax((1, 3)))


def write_any(model: Any, folder: Path, name: str) -> Path:
    if name in COMPRESSED:
        return compress(model, folder, preset(COMPRESSED[name], ["Linear"]))
    write(model, folder, name)
    return folder
