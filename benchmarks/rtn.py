"""Write a model in the GPTQ layout by rounding to nearest. It takes seconds and needs no data.

This is for checks and re-creations. It has none of GPTQ's error correction, so it loses more.
gptqmodel takes asymmetric weights from another writer only in format v2.
"""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from workbench import __version__
from workbench.checkpoint.lazy import is_linear
from workbench.formats.gptq import SETTINGS_FILES, Scheme, pack
from workbench.trace.schema import block_of


def quantise(weight: torch.Tensor, scheme: Scheme) -> dict[str, torch.Tensor]:
    """`[outputs, inputs]` to the four tensors of a quantised linear."""
    values, top = weight.detach().float().T, 2**scheme.bits - 1
    size = scheme.group_size if scheme.group_size > 0 else len(values)
    # Act-order groups inputs by importance. With no calibration data, their size stands for it.
    order = values.norm(dim=1).argsort(descending=True, stable=True)
    groups = (order.argsort() if scheme.desc_act else torch.arange(len(values))) // size
    bounds = torch.zeros(int(groups.max()) + 1, values.shape[1])
    index = groups[:, None].expand_as(values)
    low, high = (bounds.scatter_reduce(0, index, values, how) for how in ("amin", "amax"))
    if scheme.sym:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).clamp(min=1e-6).half()
    zeros = torch.full_like(low, (top + 1) // 2) if scheme.sym else (-low / scales).round()
    zeros = zeros.clamp(scheme.zero_offset, top)
    codes = (values / scales[groups] + zeros[groups]).round().clamp(0, top)
    return {
        "qweight": pack(codes, scheme.bits),
        "qzeros": pack((zeros - scheme.zero_offset).T, scheme.bits).T,
        "scales": scales,
        "g_idx": groups.int(),
    }


def write_gptq(
    model: Any,
    folder: str | Path,
    bits: int = 4,
    group_size: int = 32,
    sym: bool = True,
    desc_act: bool = False,
    v2: bool = False,
    tokenizer: Any = None,
) -> Path:
    """Quantise the linears inside the blocks, and keep the rest in float16."""
    scheme = Scheme(bits, group_size, sym, desc_act, "gptq_v2" if v2 else "gptq")
    tensors = {name: weight.detach().half() for name, weight in model.named_parameters()}
    for name, module in model.named_modules():
        if is_linear(module) and block_of(name)[1] is not None:
            weight = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
            if any(size % 32 for size in weight.shape):  # a router, say: it fills no whole word
                continue
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": value for part, value in quantise(weight, scheme).items()}
    settings = {
        "quant_method": "gptq",
        "checkpoint_format": scheme.format,
        "bits": bits,
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
        "meta": {"quantizer": [f"numerics-workbench:{__version__}"]},
    }
    config = copy.deepcopy(model.config)
    config.quantization_config, config.dtype = settings, "float16"
    config.architectures = [type(model).__name__]
    path = Path(folder)
    config.save_pretrained(path)
    if tokenizer is not None:  # gptqmodel does not load without one
        tokenizer.save_pretrained(path)
    (path / SETTINGS_FILES[0]).write_text(json.dumps(settings, indent=1))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path
