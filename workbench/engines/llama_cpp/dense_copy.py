"""A quantised GGUF file with some of its tensors back in 16 bits, as llama-quantize leaves those
that its flags name. The others keep their blocks, and so whatever importance matrix made them.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

import gguf
import torch

from workbench.checkpoint.gguf.header import open_reader
from workbench.checkpoint.gguf.tensors import GgufTensors, in_halves
from workbench.checkpoint.gguf.view import files_in, tensors_in
from workbench.checkpoint.weights import Weights
from workbench.formats.ggml import FLOAT_TYPES

_OWN_FLAGS = {
    "token_embd.weight": "--token-embedding-type",
    "output.weight": "--output-tensor-type",
}
_WRITTEN_ANEW = ("GGUF.", "split.", "general.architecture", "general.alignment")


def tensors_of(tensors: GgufTensors, modules: Collection[str]) -> list[str]:
    """The quantised tensors of these modules."""
    header = tensors.header
    head = ["token_embd.weight"] * ("lm_head" in modules and "output.weight" not in header.tensors)
    own = [name for name in header.tensors if name in head or tensors.names.module(name) in modules]
    return [name for name in own if header.tensors[name].type not in FLOAT_TYPES]


def quantize_flags(folder: Path, modules: Sequence[str]) -> list[str]:
    flags = []
    for name in tensors_of(tensors_in(folder), modules):
        by_pattern = ["--tensor-type", f"^{re.escape(name)}$=f16"]
        flags += [_OWN_FLAGS[name], "f16"] if name in _OWN_FLAGS else by_pattern
    return flags


def keep_list(folder: Path, modules: Sequence[str]) -> str:
    flags = quantize_flags(folder, modules)
    lines = [shlex.join(flags[at : at + 2]) for at in range(0, len(flags), 2)]
    return " \\\n  ".join(["llama-quantize", *lines, "ORIGINAL.gguf KEPT.gguf YOUR_TYPE"])


def _original(tensors: GgufTensors, original: Weights, name: str) -> torch.Tensor:
    """In the file's shape and order of rows."""
    module, shape = str(tensors.names.module(name)), tensors.header.tensors[name].shape
    if not module.endswith(".experts"):
        weight, heads = original.read(f"{module}.weight"), tensors.names.paired_heads(module)
        return weight[in_halves(torch.arange(len(weight)), heads).argsort()] if heads else weight
    stack = original.read(f"{module}.{'down' if '_down_' in name else 'gate_up'}_proj")
    alternates = tensors.header.architecture == "gpt-oss"
    stack, is_up = stack.mT if alternates else stack, "ffn_up_" in name
    if stack.shape[1] == shape[1]:
        return stack
    return stack[:, is_up::2] if alternates else stack.chunk(2, 1)[is_up]


def write_dense_copy(folder: Path, original: Weights, modules: Collection[str], out: Path) -> Path:
    tensors, file = tensors_in(folder), out / "kept.gguf"
    header, dense = tensors.header, tensors_of(tensors, modules)
    writer = gguf.GGUFWriter(file, header.architecture)
    for key, field in open_reader(files_in(folder)[0]).fields.items():
        if not key.startswith(_WRITTEN_ANEW):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for name, info in header.tensors.items():
        if name in dense:
            writer.add_tensor(name, _original(tensors, original, name).half().contiguous().numpy())
        else:
            data = tensors.stored(name).view(torch.uint8).numpy()
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[info.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
