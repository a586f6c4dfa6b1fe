"""Look for damage in a GGUF file: in its metadata, its list of tensors, and their values."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch

from workbench.base.errors import one_line
from workbench.base.text import count, listing, number
from workbench.check.report import CheckFinding, Unchecked
from workbench.check.values import check_values
from workbench.checkpoint.gguf.config import ARCHITECTURES, MetadataError, config_of
from workbench.checkpoint.gguf.header import Header
from workbench.checkpoint.gguf.tensors import GgufTensors
from workbench.checkpoint.gguf.view import tensors_in
from workbench.checkpoint.lazy import tiles
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights
from workbench.formats.ggml import BLOCK, FLOAT_TYPES, can_dequantise, dequantised
from workbench.formats.interface import Entry
from workbench.metrics import tolerances as t

_VOCABULARY = "tokenizer.ggml."


class _Values:
    """The file's tensors under their own names, dequantised."""

    def __init__(self, tensors: GgufTensors) -> None:
        self._tensors, infos = tensors, tensors.header.tensors.items()
        self.entries = {name: Entry((*info.shape,), "F32") for name, info in infos}

    def read(self, name: str, index: slice | tuple[slice, ...] | None = None) -> torch.Tensor:
        stored, kind = self._tensors.stored(name), self._tensors.header.tensors[name].type
        stored = stored if index is None else stored[index]
        return stored if kind in FLOAT_TYPES else dequantised(stored, kind)


def check_gguf(folder: Path) -> tuple[int, list[CheckFinding]]:
    """The number of tensors, and the findings."""
    tensors = tensors_in(folder)
    header, values = tensors.header, _Values(tensors)
    found = [*_vocabulary(header), *_model(folder, tensors)]
    for name, info in header.tensors.items():
        module = tensors.names.module(name) or name.rpartition(".")[0]
        if info.type not in FLOAT_TYPES and not can_dequantise(info.type):
            found.append(Unchecked("warning", module, f"{name} is {info.type}, which is not read."))
            continue
        own = [*check_values(values, name, module, is_trained=not name.startswith("rope_"))]
        found += own if own or info.type in FLOAT_TYPES else _scales(values, name, module)
    return len(header.tensors), found


def _scales(values: _Values, name: str, module: str) -> Iterator[CheckFinding]:
    """A scale that was overwritten leaves a run of zeros in a row that has other weights."""
    zeroed = 0
    for rows in tiles(values.entries[name].shape):
        peaks = values.read(name, rows).abs().unflatten(-1, (-1, BLOCK)).amax(-1).flatten(0, -2)
        # An input that is never used leaves the same block empty in every row.
        is_used = (peaks > 0).float().mean(0) > t.MOST
        holes = (peaks == 0) & is_used & (peaks > 0).any(1, keepdim=True)
        zeroed += int(holes.sum())
    if zeroed:
        message = (
            f"{name} has {count(zeroed, 'block')} of zeros amid other weights, as if their scales "
            "were lost. Compare the file's checksum with its publisher's."
        )
        yield CheckFinding("warning", module, message)


def _vocabulary(header: Header) -> Iterator[CheckFinding]:
    size, table = (
        header.lengths.get(f"{_VOCABULARY}tokens"),
        header.tensors.get("token_embd.weight"),
    )
    if size is None:
        yield CheckFinding("warning", None, "It has no vocabulary, so it takes only token ids.")
        return
    if table and table.shape[0] != size:
        message = (
            f"token_embd.weight has {table.shape[0]:,} rows, and the vocabulary {size:,} tokens."
        )
        yield CheckFinding("error", None, message)
    for key in (f"{_VOCABULARY}{own}" for own in ("scores", "token_type")):
        if header.lengths.get(key, size) != size:
            yield CheckFinding("error", None, f"{key} is not as long as the vocabulary.")
    for key, value in header.metadata.items():
        is_id = key.startswith(_VOCABULARY) and key.endswith("_token_id") and isinstance(value, int)
        if is_id and not 0 <= value < size:
            yield CheckFinding("error", None, f"{key} is {value:,}, past the {size:,} tokens.")
    is_bpe = header.metadata.get(f"{_VOCABULARY}model") == "gpt2"
    if is_bpe and f"{_VOCABULARY}pre" not in header.metadata:
        message = f"{_VOCABULARY}pre is missing, so text may be split wrongly. Convert it again."
        yield CheckFinding("warning", None, message)


def _model(folder: Path, tensors: GgufTensors) -> Iterator[CheckFinding]:
    header, unchecked = tensors.header, "so missing and misshapen tensors were not looked for"
    if header.architecture not in ARCHITECTURES:
        message = f"The architecture {header.architecture[:40]!r} is not known, {unchecked}."
        yield Unchecked("warning", None, message)
        return
    try:
        config = config_of(header, tensors.stored)
        weights = CheckpointWeights(folder, empty_model(load_config(folder)))
    except Exception as error:  # each library that checks a config has exceptions of its own
        why = str(error) if isinstance(error, MetadataError) else one_line(error, 200)
        yield Unchecked("error", None, f"Its metadata cannot be right ({why}), {unchecked}.")
        return
    if f"blk.{(layers := config['num_hidden_layers'])}.attn_norm.weight" in header.tensors:
        yield CheckFinding("error", None, f"It has more layers than its block_count of {layers}.")
    if config["rms_norm_eps"] >= t.USUAL_MATRIX:
        message = f"Its norms' epsilon is {number(config['rms_norm_eps'])}, as large as a weight."
        yield CheckFinding("warning", None, message)
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if not isinstance(turned := header.own("rope.dimension_count", size), int) or turned > size:
        yield CheckFinding("error", None, f"RoPE is to turn {turned} of a head's {size} channels.")
    if weights.layout and not weights.layout.readable:
        return
    for name, shape in weights.shapes.items():
        module = name.removesuffix(".weight").removesuffix(".bias")
        own = [n for n in header.tensors if tensors.names.module(n) == module]
        own = [n for n in own if n.endswith(".bias") == name.endswith(".bias")]
        if weights.has(name):
            continue
        if own:
            stored = header.tensors[own[0]].shape
            message = f"{own[0]} has shape {stored}, and the metadata implies {[*shape]}."
        else:
            message = f"The file has no tensor for {name}, or none of the shape {[*shape]}."
        yield CheckFinding("error", module, message)
    if spare := [name for name in weights.unread() if name.startswith("blk.")]:
        message = f"The model has no place for {count(len(spare), 'tensor')}: {listing(spare, 2)}."
        yield Unchecked("warning", None, message)
