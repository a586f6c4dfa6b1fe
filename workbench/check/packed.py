"""The four tensors of each GPTQ linear, against each other and against the settings."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import torch

from workbench.base.text import percent
from workbench.check.inventory import Inventory, Linear
from workbench.check.report import CheckFinding, Severity
from workbench.checkpoint.files import TensorFiles
from workbench.formats.gptq import Scheme, read_zeros
from workbench.formats.limits import reorders

_FUSED = re.compile(r"qkv|query_key_value|c_attn|gate_up|w_pack", re.IGNORECASE)
_Problems = Iterator[tuple[Severity, str]]


def check_packed(inventory: Inventory) -> Iterator[CheckFinding]:
    settings = inventory.config.get("quantization_config") or {}
    for linear in inventory.linears:
        for severity, message in _linear(inventory, linear, bool(settings.get("static_groups"))):
            yield CheckFinding(severity, linear.name, message)
    if inventory.scheme and inventory.files.entries and not inventory.linears:
        message = "The settings declare GPTQ weights, and the files hold no qweight tensor."
        yield CheckFinding("error", None, message)
    kinds = {re.sub(r"\d+\.", "", linear.name) for linear in inventory.linears}
    for name in inventory.expected:
        module = name.removesuffix(".weight")
        declared = inventory.scheme and inventory.scheme.for_module(module)
        if declared and name in inventory.keys and re.sub(r"\d+\.", "", module) in kinds:
            message = "It is dense, though the settings and the other layers have it quantised."
            yield CheckFinding("warning", module, message)


def _linear(inventory: Inventory, linear: Linear, static_groups: bool) -> _Problems:
    files, scheme = inventory.files, linear.scheme
    if scheme is None:
        yield "error", "It is stored packed, and no quantisation settings say that it is."
        return
    if not scheme.readable:
        yield "note", f"Its {scheme.bits}-bit layout was not checked."
        return
    faults = dict(_layout(files, linear, scheme))
    for message in faults.values():
        yield "error", message
    if f"{linear.prefix}.g_idx" in files.entries:
        if "g_idx" not in faults:
            yield from _groups(files.read(f"{linear.prefix}.g_idx"), scheme, static_groups)
        if _FUSED.search(linear.name.rpartition(".")[2]):
            message = (
                "This fused projection has a g_idx, which runs along the inputs. A loader that "
                "cuts it by outputs, as it does the other tensors, fails here."
            )
            yield "note", message
    if scheme.sym and "qzeros" not in faults:
        yield from _zeros(files.read(f"{linear.prefix}.qzeros"), scheme, linear.outputs)


def _group_size(scheme: Scheme, inputs: int) -> int:
    return scheme.group_size if scheme.group_size > 0 else inputs


def _layout(files: TensorFiles, linear: Linear, scheme: Scheme) -> Iterator[tuple[str, str]]:
    inputs, outputs = linear.inputs, linear.outputs
    groups = math.ceil(inputs / _group_size(scheme, inputs))
    layout = {
        "qweight": ((math.ceil(inputs * scheme.bits / 32), outputs), ("I32",)),
        "qzeros": ((groups, math.ceil(outputs * scheme.bits / 32)), ("I32",)),
        "scales": ((groups, outputs), ("F16", "BF16", "F32")),
        "g_idx": ((inputs,), ("I32", "I64")),
    }
    for part, (shape, dtypes) in layout.items():
        key = f"{linear.prefix}.{part}"
        entry = files.entries.get(key)
        if entry is None:
            if part != "g_idx":
                yield part, f"{key} is missing."
            elif reorders(scheme, inputs):
                yield part, f"{key} is missing, and desc_act=true needs it."
        elif entry.shape != shape:
            settings = f"bits={scheme.bits} and group_size={scheme.group_size}"
            yield part, f"{key} has shape {list(entry.shape)}; {settings} imply {list(shape)}."
        elif entry.dtype not in dtypes:
            yield part, f"{key} is stored as {entry.dtype}, not {dtypes[0]}."


def _groups(g_idx: torch.Tensor, scheme: Scheme, static_groups: bool) -> _Problems:
    groups = g_idx.long()
    in_order = torch.arange(len(groups)) // _group_size(scheme, len(groups))
    low, high, last = int(groups.min()), int(groups.max()), int(in_order[-1])
    if low < 0 or high > last:
        yield "error", f"g_idx is out of range: it runs from {low} to {high}, not 0 to {last}."
    elif torch.equal(groups, in_order):
        if reorders(scheme, len(groups)) and not static_groups:
            message = (
                "desc_act is true, but g_idx is in plain order. Unless the groups were static, "
                "the order was lost and the weights are wrong."
            )
            yield "warning", message
    elif not scheme.desc_act:
        yield "error", "g_idx is reordered, but desc_act is false, so kernels will ignore it."
    elif not torch.equal(groups.sort().values, in_order):
        yield "error", f"g_idx does not give each group {scheme.group_size} inputs."


def _zeros(qzeros: torch.Tensor, scheme: Scheme, outputs: int) -> _Problems:
    """Symmetric kernels assume the middle code, and the others read what is stored."""
    if scheme.bits == 3 and qzeros.shape[1] % 3:  # a last, partial period cannot be unpacked
        return
    zeros, middle = read_zeros(qzeros, scheme)[:, :outputs], 2 ** (scheme.bits - 1)
    if bool((zeros == middle + (1 if scheme.zero_offset else -1)).all()):
        other = "gptq_v2" if scheme.zero_offset else "gptq"
        message = f"qzeros is off by one: the format is declared {scheme.format} and fits {other}."
        yield "error", message
    elif share := float((zeros != middle).float().mean()):
        yield "error", f"sym is true, but {percent(share)} of the zero points are not {middle}."
