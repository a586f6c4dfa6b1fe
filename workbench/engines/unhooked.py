"""Hold a captured run against the same tokens run as the user runs them: no hooks, and compiled."""

from __future__ import annotations

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from workbench.recorder.modules import is_library_code
from workbench.trace.fingerprint import estimated_error, fingerprint, top_logits
from workbench.trace.rows import row_blocks
from workbench.trace.schema import Sequence, Step

_REDUCED_AT_ONCE = 2**22  # elements


def runs_the_same_under_hooks(model: nn.Module) -> bool:
    """Whether this is transformers' own eager code throughout, which a hook cannot change.

    For such a model the captured run is the user's run, and a second one would prove nothing.
    """
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return attention in ("eager", "sdpa") and all(
        is_library_code(module)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (vars(module).get("forward") or vars(module).get("_compiled_call_impl"))
        for module in model.modules()
    )


def eager() -> AbstractContextManager[object]:
    """Compiled parts run as plain Python inside this, so that their hooks fire."""
    able = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if able else nullcontext()


class LogitLog:
    """A few numbers for each token of a run."""

    def __init__(self) -> None:
        self._steps: list[tuple[Step, torch.Tensor, torch.Tensor]] = []

    def __call__(self, step: Step, logits: torch.Tensor) -> None:
        rows = logits.flatten(0, 1)
        blocks = row_blocks(rows, _REDUCED_AT_ONCE)
        prints = [
            fingerprint(block.float().nan_to_num(neginf=0.0, nan=math.nan)) for block in blocks
        ]
        self._steps.append((step, torch.cat(prints), top_logits(rows)))

    def held_against(self, unhooked: LogitLog, sequences: list[Sequence]) -> list[Sequence]:
        """The sequences, with how far the two runs are apart on each."""
        errors, deficits = [0.0] * len(sequences), [0.0] * len(sequences)
        for (step, prints, best), (_, other, other_best) in zip(self._steps, unhooked._steps):
            prints, best, other, other_best = (x.cpu() for x in (prints, best, other, other_best))
            same = ((prints == other) | (prints.isnan() & other.isnan())).all(-1)
            error = estimated_error(other, prints).masked_fill(same, 0).clamp(max=1e30)
            k = best.shape[1] // 2
            chosen = best[:, k:-1] == other_best[:, k, None]
            logit = best[:, :k].where(chosen, best[:, k - 1 : k]).amax(-1)
            deficit = (best[:, 0] - logit).masked_fill(same, 0).nan_to_num()
            rows = step.streams["decoder"]
            for prompt, padding, e, d in zip(
                rows.prompt, rows.padding, error.tolist(), deficit.tolist()
            ):
                if not padding:
                    errors[prompt], deficits[prompt] = (
                        max(errors[prompt], e),
                        max(deficits[prompt], d),
                    )
        return [
            replace(sequence, unhooked_error=error, surprise=deficit)
            for sequence, error, deficit in zip(sequences, errors, deficits)
        ]
