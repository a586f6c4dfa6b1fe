"""Faults that are planted in SGLang through its own `forward_hooks` option."""

from __future__ import annotations

from collections.abc import Callable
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


def planted(config: object) -> Callable[..., Any]:
    from sglang.srt.model_executor.forward_context import get_forward_context

    def hook(module: Any, args: object, output: Any) -> Any:
        module.workbench_labels = labels()
        if not _WHEN[switched_on()](get_forward_context().forward_batch):
            return output
        return (output[0] * 2, *output[1:]) if isinstance(output, tuple) else output * 2

    return hook
