"""What tensor parallelism cuts: heads, widths, and the groups and blocks that share a scale."""

from __future__ import annotations

import math
from collections.abc import Iterator

from workbench.check.inventory import Inventory
from workbench.check.linears import Linear, is_expert
from workbench.check.report import CheckFinding, Problems
from workbench.checkpoint.architecture import dimension
from workbench.config.settings import Config
from workbench.engines.spec import spec_of
from workbench.formats.limits import Rounding

_MLP_OUTPUTS = ("down_proj", "dense_4h_to_h", "fc2", "fc_out", "w2", "wo", "output_linear")
# Split by inputs, and not at all. The other linears of a block are split by outputs.
_ROW_PARALLEL = ("o", "o_proj", "out_proj", "dense", "c_proj", "linear_fc2", *_MLP_OUTPUTS)
_REPLICATED = (
    *("q_a_proj", "kv_a_proj_with_mqa", "wq_b", "wk", "weights_proj"),
    *("gate", "router", "shared_expert_gate"),
)

_KV_HEADS = "KV heads"


def _experts_stay_whole(config: Config) -> bool:
    return bool(config.engine_arguments().get("enable_expert_parallel"))


def check_sizes(inventory: Inventory, config: Config) -> Iterator[CheckFinding]:
    model, tp, whole = inventory.config, config.tp, _experts_stay_whole(config)
    mlp = None if whole and _only_experts(inventory) else dimension(model, "mlp")
    sizes = {
        "attention heads": dimension(model, "heads"),
        _KV_HEADS: dimension(model, "kv_heads"),
        "MLP channels (intermediate size)": mlp,
        "channels of each expert": None if whole else model.get("moe_intermediate_size"),
    }

    def misfits(ranks: int) -> list[str]:
        return [
            f"{size} {what}"
            for what, size in sizes.items()
            if isinstance(size, int) and size % ranks
            if not (what == _KV_HEADS and spec_of(config).replicates_kv_heads and ranks % size == 0)
        ]

    fitting = [str(n) for n in range(1, (sizes["attention heads"] or 1) + 1) if not misfits(n)]
    for what in misfits(tp):
        message = f"tp={tp} does not divide the model's {what}. Choose from: {', '.join(fitting)}."
        yield CheckFinding("error", None, message)
    if tp > 1 and spec_of(config).rank_environment and not inventory.has_tp_plan:
        message = "transformers has no tensor-parallel plan for this architecture. Try engine=vllm."
        yield CheckFinding("warning", None, message)


def _only_experts(inventory: Inventory) -> bool:
    """Whether the model has no MLP beside its experts."""
    keys = inventory.files.entries
    return any(map(is_expert, keys)) and not any(
        set(key.split(".")) & set(_MLP_OUTPUTS) and not is_expert(key) for key in keys
    )


def shard(inventory: Inventory, linear: Linear, config: Config) -> tuple[int, int]:
    """The inputs and outputs that one rank holds."""
    leaf, tp = linear.name.rpartition(".")[2], config.tp
    inputs, outputs = linear.stored.inputs, linear.stored.outputs
    if leaf in _REPLICATED or (is_expert(linear.name) and _experts_stay_whole(config)):
        return inputs, outputs
    if leaf in _ROW_PARALLEL:
        return inputs // tp, outputs
    if leaf in ("k_proj", "v_proj"):
        tp = min(tp, dimension(inventory.config, "kv_heads") or tp)
    return inputs, outputs // tp


def check_cuts(inventory: Inventory, linear: Linear, how: Rounding, config: Config) -> Problems:
    (inputs, outputs), stored, tp = shard(inventory, linear, config), linear.stored, config.tp
    cuts = []
    # A weight's only group is shared by the ranks, and its only block is not.
    if inputs < stored.inputs and (how.height > 1 or 0 < how.group_size < stored.inputs):
        cuts.append((inputs, stored.inputs, "inputs", how.group_size))
        if how.desc_act:
            message = (
                f"With act-order, tp={tp} spreads each group over the ranks, so each needs all the "
                "scales and its part of g_idx. An engine that splits the scales is silently wrong."
            )
            yield "warning", message
    if outputs < stored.outputs:
        cuts.append((outputs, stored.outputs, "outputs", how.height))
    loader, expert = spec_of(config).loader(inventory.declared.family), is_expert(linear.name)
    for piece, whole, axis, size in cuts:
        if piece % size == 0 or (expert and loader.pads_experts):
            continue
        unit, smaller = "block" if how.height > 1 else "group", math.gcd(piece, size)
        cut = f"tp={tp} leaves each rank {piece} of {whole} {axis}, which cuts a {unit} of {size}"
        if expert and smaller >= (loader.least_expert_group or math.inf):
            yield "warning", f"{cut} in two. The engine regroups by {smaller}, for another kernel."
            continue
        cure = "a smaller group_size" if unit == "group" else "smaller blocks"
        cure += ", or expert parallelism" if expert else ""
        yield "warning" if how.desc_act else "error", f"{cut} in two. Use another tp or {cure}."
