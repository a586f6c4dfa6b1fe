"""What a checkpoint holds, beside what its config says that it should hold."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from torch import nn

from workbench.base.errors import one_line
from workbench.base.files import read_json
from workbench.check.declared import MALFORMED, Declared, read_declared
from workbench.check.linears import Linear
from workbench.check.report import CheckFinding, Unchecked
from workbench.checkpoint.files import TensorFiles
from workbench.checkpoint.lazy import is_linear
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights, stored_tensors
from workbench.formats.interface import FLOATS, Layout, Stored
from workbench.formats.registry import all_formats

# What a quantised weight's tensors add to its prefix in any format, the dense name last.
PARTS = sorted(
    {p for known in all_formats() for p in known.PARTS}, key=lambda p: (p == ".weight", p)
)
# With this, a checkpoint's names are matched to the model's and no weight is interpreted.
_UNREAD = cast(Layout, SimpleNamespace(readable=False))


@dataclass
class Inventory:
    folder: Path
    config: dict[str, Any]  # with transformers' defaults filled in, where it knows the model
    files: TensorFiles
    declared: Declared
    expected: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the dense tensors
    optional: set[str] = field(default_factory=set)  # those that a loader can do without
    buffers: set[str] = field(default_factory=set)  # those that are not trained
    computed: set[str] = field(default_factory=set)  # those that the model makes, if none is stored
    ties: dict[str, str] = field(default_factory=dict)  # from a tied weight to its source
    keys: dict[str, str] = field(default_factory=dict)  # from the model's name to the file's
    linears: list[Linear] = field(default_factory=list)
    dense: dict[str, Stored] = field(default_factory=dict)  # the linears and experts stored so
    unread: list[str] = field(default_factory=list)  # quantised, in tensors that we cannot place
    has_tp_plan: bool = True

    @cached_property
    def linear_named(self) -> dict[str, Linear]:
        return {linear.name: linear for linear in self.linears}

    def add(self, name: str, stored: Stored) -> None:
        self.linears.append(Linear(name, stored, self.declared, self.files))


def take_inventory(folder: Path) -> tuple[Inventory, list[CheckFinding]]:
    stated, files = read_json(folder / "config.json"), TensorFiles(folder)
    declared, findings = read_declared(folder)
    try:
        layout = declared.layout
        found = {stored.prefix: stored for stored in layout.find(files)} if layout else {}
    except MALFORMED as error:
        message = f"A tensor that describes a quantised weight is damaged ({one_line(error, 120)})."
        declared, found = Declared(declared.settings, foreign=True), {}
        findings.append(Unchecked("error", None, message))
    inventory = Inventory(folder, stated, files, declared)
    try:
        config = load_config(folder)
        skeleton = empty_model(config, model_class=_model_class(config))
    except Exception as error:
        for stored in found.values():  # with no model to ask, the codes give the sizes
            inventory.add(stored.prefix, stored)
        return inventory, [*findings, _unbuildable(stated, error)]
    inventory.config = {**config.to_dict(), **{k: v for k, v in stated.items() if v}}
    inventory.has_tp_plan = bool(getattr(config.get_text_config(), "base_model_tp_plan", None))
    _expect(inventory, skeleton, found)
    _set_aside_experts(inventory, found)
    return inventory, findings


def _model_class(config: Any) -> Any:
    """The whole of a multimodal model, unless the checkpoint is of its language model alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING

    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return None
    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    named = whole.__name__ in (config.architectures or ())
    return whole if named or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING else None


def _unbuildable(config: dict[str, Any], error: Exception) -> CheckFinding:
    from transformers import CONFIG_MAPPING

    known = str(config.get("model_type")) in CONFIG_MAPPING and "auto_map" not in config
    at_fault = known and "Unrecognized configuration class" not in str(error)
    return Unchecked(
        "error" if at_fault else "warning",
        None,
        f"transformers cannot build a language model from config.json ({one_line(error, 200)}), "
        "so missing and misshapen tensors were not looked for.",
    )


def _expect(inventory: Inventory, skeleton: nn.Module, found: dict[str, Stored]) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    weights = CheckpointWeights(inventory.folder, skeleton, _UNREAD)
    inventory.keys, tensors = weights.keys, stored_tensors(skeleton)
    # What transformers assembles on loading, such as stacked experts, is stored in pieces.
    assembled = [n for n in tensors if weights.is_assembled(n) and not _prefix(inventory, n)]
    pieces = {}
    if assembled and inventory.files.entries:
        pieces = revert_weight_conversion(skeleton, {n: tensors.pop(n) for n in assembled})
    linears = {f"{name}.weight" for name, module in skeleton.named_modules() if is_linear(module)}
    ties = getattr(skeleton, "all_tied_weights_keys", None) or {}
    wide = set(getattr(skeleton, "_keep_in_fp32_modules", None) or ())  # no quantiser takes these
    for name, tensor in {**tensors, **pieces}.items():
        shape, module = tuple(tensor.shape), name.removesuffix(".weight")
        stored = _as_stored(inventory, name, shape[::-1] if name in weights.transposed else shape)
        tied = ties.get(name, "").removesuffix(".weight")
        shares = stored is None or stored.key == inventory.keys.get(ties.get(name, ""))
        if tied and shares and any(linear.name == tied for linear in inventory.linears):
            continue
        if stored and _is_quantised(inventory, stored, found):
            inventory.add(module, stored)
            continue
        inventory.expected[name] = shape
        if name in ties or wide & set(name.split(".")):
            continue
        if stored and (stored.experts or name in linears or name in pieces):
            inventory.dense[module] = stored
    spared = getattr(skeleton, "_keys_to_ignore_on_load_missing", None) or ()
    unneeded = {name for name in inventory.expected if any(re.search(r, name) for r in spared)}
    inventory.ties, inventory.buffers = ties, {name for name, _ in skeleton.named_buffers()}
    inventory.optional = inventory.buffers | unneeded
    # A table of positions may be declared as a parameter, and be frozen or never saved.
    fixed = inventory.buffers | {n for n, p in skeleton.named_parameters() if not p.requires_grad}
    unsaved = getattr(skeleton, "_keys_to_ignore_on_save", None) or ()
    inventory.computed = (unneeded & fixed) | set(unsaved)


def _prefix(inventory: Inventory, name: str) -> str | None:
    """Of the tensors that the files have for a weight, dense or in any format."""
    module = name.removesuffix(".weight")
    for part in (*PARTS, "") if module == name else PARTS:
        key = inventory.keys.get(module + part)
        if key is not None and key.endswith(part):
            return key.removesuffix(part)
    return inventory.keys.get(name)


def _as_stored(inventory: Inventory, name: str, shape: tuple[int, ...]) -> Stored | None:
    """None unless it is a matrix or a stack of experts, and the files have something of it."""
    is_weight = name.endswith(".weight")
    prefix = _prefix(inventory, name) if len(shape) == (2 if is_weight else 3) else None
    if prefix is None or inventory.declared.foreign:
        return None
    return Stored(prefix, *shape) if is_weight else Stored(prefix, *shape[::-1])


def _is_quantised(inventory: Inventory, stored: Stored, found: dict[str, Stored]) -> bool:
    """Any one part is enough, so that the others can be missed. But a dense weight that the
    settings leave so may have scales left over.
    """
    if stored.prefix in found:
        return True
    declared, entries = inventory.declared, inventory.files.entries
    parts = PARTS if declared.format is None else declared.format.PARTS
    if not any(stored.prefix + part in entries for part in parts if part != ".weight"):
        return False
    if stored.key not in entries or entries[stored.key].dtype not in FLOATS:
        return True
    return Linear(stored.prefix, stored, declared, inventory.files).parts is not None


def _set_aside_experts(inventory: Inventory, found: dict[str, Stored]) -> None:
    """Quantisers store stacked experts in ways of their own: as linears, or still stacked."""
    entries = inventory.files.entries
    placed = {linear.stored.prefix for linear in inventory.linears}
    strays = [stored for prefix, stored in found.items() if prefix not in placed]
    for name, shape in list(inventory.expected.items()) if inventory.declared.layout else ():
        key, parent = inventory.keys.get(name), name.rpartition(".")[0]
        if len(shape) != 3 or (key and entries[key].dtype in FLOATS):
            continue
        inside = [stored for stored in strays if stored.prefix.startswith(f"{parent}.")]
        if key or inside:
            del inventory.expected[name]
            inventory.dense.pop(name, None)
            inventory.unread.append(name)
        for stored in inside:
            if stored.prefix not in placed:
                placed.add(stored.prefix)
                inventory.add(stored.prefix, stored)
