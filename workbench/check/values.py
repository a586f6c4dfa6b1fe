"""Weights whose values are wrong by themselves, and tied weights whose copies differ."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from workbench.base.files import read_json
from workbench.base.text import count, number
from workbench.check.inventory import Inventory
from workbench.check.report import CheckFinding, Severity
from workbench.checkpoint.lazy import tiles
from workbench.formats.interface import ALL, FLOATS, Tensors
from workbench.metrics import tolerances as t
from workbench.metrics.outliers import Extremes, Scanner, some_values

ANY_FLOAT = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
_SAMPLED = 2**12  # elements of each tile, to learn a weight's usual magnitude


def module_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _tiles(files: Tensors, key: str) -> Iterator[tuple[slice, torch.Tensor]]:
    for rows in tiles(files.entries[key].shape):
        tile = files.read(key, None if rows == ALL else rows)
        yield rows, tile.float() if tile.element_size() == 1 else tile


def _extremes(files: Tensors, key: str) -> Extremes:
    scanner = Scanner(files.entries[key].shape)
    for rows, tile in _tiles(files, key):
        scanner.add(rows, tile)
    return scanner.extremes()


def _usual(sample: torch.Tensor, is_matrix: bool) -> float:
    """The magnitude that most of a weight's non-zero values stay under, within trained bounds."""
    sample = sample[sample.isfinite() & (sample > 0)]
    size = float(sample.kthvalue(math.ceil(t.MOST * len(sample)))[0]) if len(sample) else 0
    return min(max(size, t.USUAL_MATRIX if is_matrix else t.USUAL_VECTOR), t.LARGEST_USUAL)


def check_values(
    files: Tensors,
    key: str,
    module: str,
    dtype: str = "",
    may_be_zero: bool = False,
    is_trained: bool = False,
) -> Iterator[CheckFinding]:
    """Only a tensor that `is_trained` has a usual size: codes, scales and masks have none. A good
    tensor is read once, and a damaged one again for the indices.
    """
    entry = files.entries[key]
    if entry.dtype not in ANY_FLOAT or not math.prod(entry.shape):
        return
    peaks, samples = [], []
    for _, tile in _tiles(files, key):
        sizes = tile.abs().flatten()
        peaks.append(float(sizes.max()))
        samples.append(sizes[:: len(sizes) // _SAMPLED | 1].to(torch.float64, copy=True))
    is_matrix = sum(size > 1 for size in entry.shape) > 1
    usual = _usual(torch.cat(samples), is_matrix) if is_trained else math.inf
    peak, limit = max(peaks), t.OUTLIER * usual
    if not math.isfinite(sum(peaks)) or peak > limit:
        extremes = _extremes(files, key)
        peak = extremes.peak
        if extremes.nonfinite:
            some = count(extremes.nonfinite, "non-finite value")
            message = f"{key} holds {some} (NaN or inf), first {extremes.first_nonfinite}."
            yield CheckFinding("error", module, message)
        if outliers := [element for element in extremes.largest if abs(element.value) > limit]:
            severity: Severity = "error" if peak > t.BLOWN_UP * usual else "warning"
            message = (
                f"{key} holds {some_values(outliers)}. Training seldom takes a value of such a "
                f"tensor past {number(limit)}. Compare it with an earlier checkpoint."
            )
            yield CheckFinding(severity, module, message)
    elif peak == 0 and is_matrix and not may_be_zero:
        yield CheckFinding("warning", module, f"{key} is all zeros.")
    if dtype == "float16" and peak > torch.finfo(torch.float16).max:
        message = f"{key} reaches {number(peak)}, which is inf in float16. Use bfloat16."
        yield CheckFinding("error", module, message)


def check_ties(inventory: Inventory) -> Iterator[CheckFinding]:
    """transformers unties two stored copies that differ. vLLM ties them as the config says."""
    # Some model classes always tie, and rely on that untying where config.json says not to.
    if read_json(inventory.folder / "config.json").get("tie_word_embeddings") is False:
        return
    entries, seen = inventory.files.entries, set()
    for name, source in inventory.ties.items():
        one, two = (inventory.keys.get(n, "") for n in (name, source))
        if one == two or (one, two) in seen or not {one, two} <= entries.keys():
            continue
        seen.add((one, two))
        are_dense = all(entries[key].dtype in FLOATS for key in (one, two))
        are_alike = are_dense and entries[one].shape == entries[two].shape
        if are_alike and not _are_copies(inventory.files, one, two):
            message = (
                f"{name} is tied to {source}, and the files hold other values for each. "
                "transformers keeps both, and vLLM ties them. Set tie_word_embeddings=false in "
                f"config.json if {one} was trained, and delete it if it was not."
            )
            yield CheckFinding("warning", module_of(name), message)


def _are_copies(files: Tensors, one: str, two: str) -> bool:
    """Either may be a cast of the other."""
    pairs = zip(_tiles(files, one), _tiles(files, two))
    return all(x.to(y.dtype).equal(y) or y.to(x.dtype).equal(x) for (_, x), (_, y) in pairs)
