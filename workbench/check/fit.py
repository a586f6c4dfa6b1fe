"""What a kernel, a dtype or a tensor-parallel size cannot take of this checkpoint."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from workbench.base.errors import suggest
from workbench.base.text import count
from workbench.check.inventory import Inventory, Linear
from workbench.check.report import CheckFinding, Severity
from workbench.checkpoint.architecture import dimension
from workbench.config.settings import Config
from workbench.engines.spec import spec_of
from workbench.formats import limits as kernels

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
# Split by inputs. The other linears of a block are split by outputs.
_ROW_PARALLEL = (
    *("o", "o_proj", "out_proj", "dense", "c_proj"),
    *("down_proj", "dense_4h_to_h", "fc2", "fc_out", "w2", "wo"),
)


def check_fit(inventory: Inventory, config: Config) -> Iterator[CheckFinding]:
    stored = _stored_dtype(inventory)
    if stored == "bfloat16" and config.dtype == "float16":
        message = (
            "This is a bfloat16 model forced to float16, where any value past 65,504 becomes inf. "
            "Use dtype=bfloat16, or run `workbench audit` to see whether it overflows."
        )
        yield CheckFinding("warning", None, message)
    yield from _split(inventory, config)
    yield from _kernel(inventory, config, stored)
    limits = spec_of(config).limits(config.kernel)
    affected: dict[tuple[Severity, str], list[str]] = {}
    for linear in inventory.linears:
        for problem in _linear(inventory, linear, config, limits):
            affected.setdefault(problem, []).append(linear.name)
    for (severity, message), names in affected.items():
        others = f" The same holds for {count(len(names) - 1, 'more linear')}." if names[1:] else ""
        yield CheckFinding(severity, names[0], message + others)


def _stored_dtype(inventory: Inventory) -> str | None:
    """bfloat16 if either the config or most of the weights say so."""
    sizes: Counter[str] = Counter()
    for entry in inventory.files.entries.values():
        if entry.dtype in _DTYPES:
            sizes[_DTYPES[entry.dtype]] += math.prod(entry.shape)
    common = max(sizes, key=sizes.__getitem__, default=None)
    declared = inventory.config.get("dtype") or inventory.config.get("torch_dtype")
    return "bfloat16" if common == "bfloat16" else declared or common


def _split(inventory: Inventory, config: Config) -> Iterator[CheckFinding]:
    model, tp = inventory.config, config.tp
    sizes = {
        "attention heads": dimension(model, "heads"),
        "KV heads": dimension(model, "kv_heads"),
        "MLP channels (intermediate size)": dimension(model, "mlp"),
        "channels of each expert": model.get("moe_intermediate_size"),
    }

    def misfits(ranks: int) -> list[str]:
        return [
            f"{size} {what}"
            for what, size in sizes.items()
            if isinstance(size, int) and size % ranks
            if not (
                what == "KV heads" and spec_of(config).replicates_kv_heads and ranks % size == 0
            )
        ]

    fitting = [str(n) for n in range(1, (sizes["attention heads"] or 1) + 1) if not misfits(n)]
    for what in misfits(tp):
        message = f"tp={tp} does not divide the model's {what}. Choose from: {', '.join(fitting)}."
        yield CheckFinding("error", None, message)
    if tp > 1 and spec_of(config).rank_environment and not inventory.has_tp_plan:
        message = "transformers has no tensor-parallel plan for this architecture. Try engine=vllm."
        yield CheckFinding("warning", None, message)


def _kernel(inventory: Inventory, config: Config, stored: str | None) -> Iterator[CheckFinding]:
    if not inventory.linears:
        if config.kernel and not inventory.foreign and inventory.files.entries:
            message = f"kernel={config.kernel} is asked for, and no weight is quantised."
            yield CheckFinding("error", None, message)
        return
    known = list(spec_of(config).kernels)
    if config.kernel and config.kernel.removeprefix("gptq_") not in known:
        message = f"The limits of kernel={config.kernel} are not known, and were not checked."
        yield CheckFinding("warning", None, f"{message} {suggest(config.kernel, known)}")
    limits = spec_of(config).limits(config.kernel)
    if limits is None:
        return
    # Left to themselves, engines run a float32 checkpoint's packed weights in 16 bits.
    dtype = config.dtype if config.dtype != "auto" else stored if stored == "bfloat16" else None
    if dtype and dtype not in limits.dtypes:
        message = f"{limits.title} runs GPTQ weights in {' or '.join(limits.dtypes)}, not {dtype}."
        yield CheckFinding("error", None, message)
    elif dtype and limits.computes_in not in (None, dtype):
        message = f"{limits.title} casts {dtype} to {limits.computes_in}, which can overflow."
        yield CheckFinding("warning", None, message)
    device = (config.device or "").partition(":")[0]
    if limits.device and device in ("cpu", "cuda") and device != limits.device:
        yield CheckFinding("error", None, f"{limits.title} runs on {limits.device}, not {device}.")


def _linear(
    inventory: Inventory, linear: Linear, config: Config, limits: kernels.Limits | None
) -> Iterator[tuple[Severity, str]]:
    scheme, tp = linear.scheme, config.tp
    if scheme is None:
        return
    inputs, outputs = _piece(inventory, linear, config)
    if inputs < linear.inputs and 0 < scheme.group_size < linear.inputs:
        if scheme.desc_act:
            message = (
                f"With act-order, tp={tp} spreads each group over the ranks, so each needs all the "
                "scales and its part of g_idx. An engine that splits the scales is silently wrong."
            )
            yield "warning", message
        if inputs % scheme.group_size:
            message = (
                f"tp={tp} leaves each rank {inputs} of {linear.inputs} inputs, which cuts a group "
                f"of {scheme.group_size} in two. Use another tp or a smaller group_size."
            )
            yield "warning" if scheme.desc_act else "error", message
    if limits is not None:
        for problem in kernels.scheme_problems(limits, scheme, linear.inputs):
            yield "error", f"{limits.title} {problem}."
        for problem in kernels.shape_problems(limits, scheme, inputs, outputs):
            yield "error", f"{limits.title} {problem}{f' at tp={tp}' if tp > 1 else ''}."


def _piece(inventory: Inventory, linear: Linear, config: Config) -> tuple[int, int]:
    """The inputs and outputs that a kernel sees on one rank."""
    parent, _, leaf = linear.name.rpartition(".")
    if leaf in _ROW_PARALLEL:
        return linear.inputs // config.tp, linear.outputs
    fused = next((f for f in spec_of(config).fuses if leaf in f), (leaf,))
    kv_ranks = min(config.tp, dimension(inventory.config, "kv_heads") or config.tp)
    outputs = 0
    for name in fused:
        part = inventory.linear_named.get(f"{parent}.{name}", linear)
        outputs += part.outputs // (kv_ranks if name in ("k_proj", "v_proj") else config.tp)
    return linear.inputs, outputs
