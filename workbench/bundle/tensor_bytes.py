"""Stands in for `safetensors.torch.save` inside the bundle, without safetensors or numpy."""

from __future__ import annotations

import ctypes
import json

import torch

_CODES = {
    "torch.bool": "BOOL",
    "torch.uint8": "U8",
    "torch.bfloat16": "BF16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"torch.float{bits}": f"F{bits}" for bits in (16, 32, 64)},
}


def save(tensors: dict[str, torch.Tensor]) -> bytes:
    """The header's length, a JSON header, then the data: widest first, so that all is aligned."""
    header, data, offset = {}, [], 0
    for name in sorted(tensors, key=lambda name: -tensors[name].element_size()):
        tensor = tensors[name].cpu().contiguous()
        size = tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": _CODES[str(tensor.dtype)],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + size],
        }
        data.append(ctypes.string_at(tensor.data_ptr(), size))
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *data])
