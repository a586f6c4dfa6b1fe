"""Faults that are planted in SGLang through its own `forward_hooks` option."""

from __future__ import annotations

from collections.abc import Callable
from traceback import walk_stack
from typing import Any

from benchmarks.worker_faults import labels, switched_on

# The output projection of the second layer's attention, under the names that families give it.
TARGETS = [f"*.1.*att*.{name}" for name in ("o_proj", "out_proj", "dense", "c_proj", "wo")]
HOOK = {"target_modules": TARGETS, "hook_factory": f"{__name__}:planted"}


def _resumes(batch: Any) -> bool:
    return batch.forward_mode.is_extend() and any(batch.extend_prefix_lens_cpu)


_WHEN: dict[str, Callable[[Any], bool]] = {
    "": lambda batch: False,
    "wrong projection": lambda batch: True,
    "wrong in a batch": lambda batch: batch.batch_size > 1,
    "wrong in a resumed prefill": _resumes,
    "wrong past 400 tokens": lambda batch: int(batch.seq_lens.max()) > 400,
    "raises in decode": lambda batch: batch.forward_mode.is_decode() and 1 / 0 > 0,
}


def _batch() -> Any:
    """A projection is not handed the batch, and the modules that call it are."""
    callers = (frame.f_locals for frame, _ in walk_stack(None))
    return next(names["forward_batch"] for names in callers if "forward_batch" in names)


def planted(config: object) -> Callable[..., Any]:
    def hook(module: Any, args: object, output: Any) -> Any:
        module.workbench_labels = labels()
        if not _WHEN[switched_on()](_batch()):
            return output
        return (output[0] * 2, *output[1:]) if isinstance(output, tuple) else output * 2

    return hook
