"""A prompt that was prefilled in parts needs a reference that goes on from its recurrent state.

transformers' Mamba 1 does so only for a single token, and starts any longer step from zero.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.lazy import LazyModel
from workbench.engines.stepping import Stepper, prefill_rows
from workbench.metrics import tolerances as t
from workbench.metrics.divergence import relative_error
from workbench.trace.reader import Trace
from workbench.trace.schema import Step

_SCAN = "mamba_scan_forward"
_HALF = 4  # tokens


def is_recurrent(module: nn.Module) -> bool:
    return hasattr(module, "A_log")


def has_continued_steps(trace: Trace) -> bool:
    """Whether a step of several tokens starts in the middle of its sequence."""
    steps = (step.streams["decoder"] for step in trace.manifest.steps)
    return any(rows.shape[-1] > 1 and rows.position[0] > 0 for rows in steps)


def _by_token(scan: Callable[..., torch.Tensor], module: Any, *args: Any, **kwargs: Any) -> Any:
    x, dt, b, c, gate, *rest = args
    steps = zip(x.split(1, -1), dt.split(1, -1), b.split(1, 1), c.split(1, 1), gate.split(1, -1))
    return torch.cat([scan(module, *step, *rest, **kwargs) for step in steps], -1)


_PATCHING = threading.RLock()  # the scan is a global of the model's file, which all threads share


@contextmanager
def carrying_state(model: nn.Module, trace: Trace) -> Iterator[None]:
    recurrent = filter(is_recurrent, model.modules()) if has_continued_steps(trace) else ()
    homes = {sys.modules[type(module).__module__] for module in recurrent}
    with ExitStack() as undo:
        for home in (home for home in homes if hasattr(home, _SCAN)):
            undo.enter_context(_PATCHING)
            undo.enter_context(patch.object(home, _SCAN, partial(_by_token, getattr(home, _SCAN))))
        yield


def forgets_state(lazy: LazyModel, trace: Trace, mixer: str) -> bool:
    """Whether this mixer still gives other values for tokens in two steps than in one."""
    rows = prefill_rows([0], [range(3, 3 + 2 * _HALF)], 0, left=True)
    parts = (rows, rows.columns(0, _HALF), rows.columns(_HALF, 2 * _HALF))
    outputs: list[torch.Tensor] = []

    def keep(module: nn.Module, args: object, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple) else output)[0, -_HALF:].cpu())

    stepper = Stepper(lazy.model, lazy.device)
    hook = lazy.model.get_submodule(mixer).register_forward_hook(keep)
    with hook, plain_arithmetic(lazy.device), carrying_state(lazy.model, trace):
        for index, part in enumerate(parts):
            stepper(Step(index, min(index, 1), {"decoder": part}))
    return float(relative_error(outputs[-1], outputs[0]).max()) > t.PAST_FP32
