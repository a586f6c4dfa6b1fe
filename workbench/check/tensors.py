"""Files and tensors that are missing, misshapen, unused or damaged."""

from __future__ import annotations

from collections.abc import Iterator

from workbench.base.files import read_json
from workbench.base.text import count, listing
from workbench.check.inventory import PARTS, Inventory
from workbench.check.linears import is_expert
from workbench.check.report import CheckFinding, Severity, Unchecked
from workbench.check.values import ANY_FLOAT, check_ties, check_values, module_of
from workbench.checkpoint.locate import weight_files
from workbench.formats.interface import FLOATS
from workbench.formats.kv_cache import SCALE


def check_tensors(inventory: Inventory, dtype: str) -> Iterator[CheckFinding]:
    yield from _files(inventory)
    if not inventory.files.entries:
        return
    yield from _shapes(inventory)
    yield from _head(inventory)
    yield from check_ties(inventory)
    used = _used(inventory)
    yield from _unused(inventory, [key for key in inventory.files.entries if key not in used])
    parts = {key: part for x in inventory.linears for key, part in (x.parts or {}).items()}
    for key, name in used.items():
        if key not in parts and not SCALE.search(key):
            is_weight = not inventory.declared.foreign or "scale" not in key
            yield from check_values(
                inventory.files,
                key,
                module_of(name),
                dtype if is_weight else "",
                name in inventory.buffers,
                _is_trained(inventory, key, name),
            )
        elif key in parts and not parts[key].is_scale:
            # Codes in 16 or 32 bits of "floats" are only stored as such.
            is_codes = key.endswith(".weight")
            if not (is_codes and inventory.files.entries[key].dtype in FLOATS):
                yield from check_values(inventory.files, key, module_of(name), "", not is_codes)


def _is_trained(inventory: Inventory, key: str, name: str) -> bool:
    """Whether a stored tensor holds a parameter's own values."""
    entry = inventory.files.entries[key]
    if inventory.expected and not inventory.declared.foreign:
        is_parameter = name in inventory.expected and name not in inventory.buffers
    else:  # a format that is not read may keep its codes in floats of another shape
        has_shape = not inventory.declared.foreign or inventory.expected.get(name) == entry.shape
        is_parameter = has_shape and key.endswith(".weight")
    return is_parameter and entry.dtype in FLOATS


def _files(inventory: Inventory) -> Iterator[CheckFinding]:
    files, paths = inventory.files, weight_files(inventory.folder)
    for name, why in files.unreadable.items():
        state = f"cannot be read ({why})" if (inventory.folder / name).exists() else "is missing"
        yield CheckFinding("error", None, f"{name} {state}. Download it again.")
    if not paths:
        yield CheckFinding("error", None, "There are no safetensors weights beside config.json.")
    elif paths[0].suffix != ".safetensors":
        message = "The weights are pickled, and were not opened. Save them as safetensors."
        yield Unchecked("warning", None, message)
    for index in sorted(inventory.folder.glob("model*.safetensors.index.json"))[:1]:
        for key, file in read_json(index).get("weight_map", {}).items():
            entry = files.entries.get(key)
            if file not in files.unreadable and (
                entry is None or entry.file != inventory.folder / file
            ):
                message = f"{index.name} puts {key} in {file}, which does not hold it."
                yield CheckFinding("warning", module_of(key), message)


def _shapes(inventory: Inventory) -> Iterator[CheckFinding]:
    modules = {key[:at] for key in inventory.keys for at, char in enumerate(key) if char == "."}
    for name, shape in inventory.expected.items():
        # In a format that we do not read, a matrix is missing only if its module has no tensor.
        if inventory.declared.foreign and len(shape) > 1 and _may_be_packed(name, modules):
            continue
        key = inventory.keys.get(name)
        if key is None and name in inventory.computed:
            continue
        if key is None:
            severity: Severity = "warning" if name in inventory.optional else "error"
            yield CheckFinding(severity, module_of(name), f"{name} is missing.")
            continue
        entry = inventory.files.entries[key]
        if entry.shape != shape:
            message = f"{key} has shape {list(entry.shape)}, and config.json implies {list(shape)}."
            yield CheckFinding("error", module_of(name), message)
        elif entry.dtype not in ANY_FLOAT and name not in inventory.optional:
            message = f"{key} is stored as {entry.dtype}, not as floats."
            yield CheckFinding("error", module_of(name), message)


def _may_be_packed(name: str, modules: set[str]) -> bool:
    return module_of(name) in modules or is_expert(name)


def _head(inventory: Inventory) -> Iterator[CheckFinding]:
    """Engines tie by the outer config. Where that is silent, its default overrules the inner."""
    stated = read_json(inventory.folder / "config.json")
    text = None if "tie_word_embeddings" in stated else stated.get("text_config")
    if isinstance(text, dict) and text.get("tie_word_embeddings") is False:
        for name in inventory.expected:
            if name.endswith("lm_head.weight") and "embed" in inventory.keys.get(name, ""):
                message = (
                    f"{name} is missing, and text_config has tie_word_embeddings=false. "
                    "Engines take the embedding for it, which is wrong unless they were tied."
                )
                yield CheckFinding("warning", module_of(name), message)


def _used(inventory: Inventory) -> dict[str, str]:
    """From each key that a loader reads to the model's name for it."""
    keys, entries = inventory.keys, inventory.files.entries
    if inventory.declared.foreign or not inventory.expected:
        return {key: key for key in entries}
    used = {keys[name]: name for name in reversed(inventory.expected) if name in keys}
    for linear in inventory.linears:
        stored = linear.stored
        own = linear.parts or [stored.prefix + part for part in PARTS]
        used |= dict.fromkeys(own, f"{linear.name}.weight")
    unread = tuple(keys.get(name, name) for name in inventory.unread)
    used |= {key: key for key in entries if SCALE.search(key) or key.startswith(unread)}
    return {key: used[key] for key in entries if key in used}


def _unused(inventory: Inventory, keys: list[str]) -> Iterator[CheckFinding]:
    weights = [key for key in keys if key.endswith("weight")]
    if keys:  # older checkpoints carry masks and tables, which are harmless
        yield CheckFinding(
            "warning" if weights else "note",
            None,
            f"The model has no place for {count(len(keys), 'stored tensor')}: "
            f"{listing(dict.fromkeys(weights + keys), 2)}.",
        )
    unused = set(keys)
    for linear in inventory.linears:
        bias = f"{linear.stored.prefix}.bias"
        if bias in unused and bool(inventory.files.read(bias).any()):
            message = f"{bias} is not zero, and config.json declares no bias, so it is dropped."
            yield CheckFinding("warning", linear.name, message)
