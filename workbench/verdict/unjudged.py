"""The words for each reason why a module was not judged: why, and what would judge it."""

from __future__ import annotations

from workbench.replay.pair import REPORT_IT
from workbench.replay.results import NoReplay, Reason

_WORDS: dict[Reason, tuple[str, str]] = {
    Reason.LEFT_OUT: (
        "the filters left them out",
        "Capture with no --only-layers or --only-modules.",
    ),
    Reason.NO_WEIGHTS: (
        "the reference has no weights for them",
        "Name the checkpoint with model=, or pass A as a live module.",
    ),
    Reason.MIXED_RANKS: (
        "they mix the work of ranks that no longer agree",
        "Fix the fault before them, and run again.",
    ),
    Reason.UNMODELLED_CACHE: (
        "they differ from the reference, which cannot model a KV cache in this dtype",
        "Compare with kv_cache_dtype=auto or fp8.",
    ),
    Reason.UNRECORDED_INPUT: (
        "they differ from the reference, and depend on something that was not recorded",
        "Compare with the unfused or unquantised form of these modules.",
    ),
    Reason.UNKNOWN_ADAPTER: (
        "they ran with an adapter that the trace does not name",
        "Pass the PEFT model itself as the side, or name the adapter's folder as the model.",
    ),
    Reason.NO_RECURRENT_STATE: (
        "a prompt was prefilled in parts, and the reference forgets its recurrent state",
        "Capture with no prefix cache, and with max_num_batched_tokens above the prompts' length.",
    ),
    Reason.UNREAD_WEIGHTS: (
        "they were quantised in memory, and those weights could not be read",
        "Save the quantised model and name it with model=, or pass it as a live module.",
    ),
    Reason.OTHER_INPUT_ROUNDING: (
        "they differ from the reference by no more than rounding their inputs would, and none of "
        "the known ways to round them fits",
        "Compare with a kernel that leaves its inputs in 16 bits, such as Marlin.",
    ),
    Reason.AFTER_A_COMPILED_FAULT: (
        "they read the residual stream after a fault, and compiled code does not show that stream",
        "Fix the first fault, and run again.",
    ),
    Reason.MAY_CANCEL: (
        "they differ from the reference, and the test of whether that cancels did not run",
        REPORT_IT,
    ),
    Reason.OTHER_SIDES_WEIGHTS: (
        "they were held against the other side's weights, which differ from their own",
        "Run this where both checkpoints are.",
    ),
    Reason.REFERENCE_IN_DOUBT: (
        "they differ from a reference that may itself be wrong",
        "Judge the traces again under another, unpatched release of the model's code.",
    ),
    Reason.NONFINITE_REFERENCE: (
        "the reference gives inf or NaN there",
        "Look at it with result.inside().",
    ),
    Reason.UNSEEN_ROUTER_SCORES: (
        "it chooses other experts, and its selection scores could not be seen",
        "Look at it with result.inside().",
    ),
    Reason.NONFINITE_INPUT: ("an inf or NaN reached them", "Fix that, and run again."),
    Reason.INSIDE_A_FAULT: (
        "they lie inside a module that is at fault",
        "Fix that module, and run again.",
    ),
    Reason.NO_COUNTERPART: (
        "the reference has no output of that shape",
        "Check that both sides are the same model.",
    ),
}


def words_for(reason: Reason, obstacle: NoReplay | None) -> tuple[str, str]:
    """`obstacle` is why the module's whole side had no replay. A judged module has no words."""
    if reason is Reason.NO_REPLAY and obstacle:
        return obstacle.why, obstacle.next_step
    return _WORDS.get(reason, ("", ""))
