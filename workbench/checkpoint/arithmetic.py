"""The settings under which a reference computes, whatever the caller's process has set."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import cast
from unittest.mock import patch

import torch

from workbench.checkpoint.attention import tiled_attention

_KERNELS = "transformers.integrations.hub_kernels"
_set_aside: ContextVar[tuple[tuple[str, torch.dtype], ...]] = ContextVar("autocast", default=())


class _OwnKernels:
    """No TF32, and no kernel from fla or mamba_ssm in place of transformers' torch code: those are
    what a reference judges. The switches are the process's, so the last thread out restores them.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._switch()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def _switch(self) -> None:
        backends = torch.backends
        holders: list[object] = [backends.cuda.matmul, backends.cudnn]
        name, value = "allow_tf32", cast("object", False)
        if hasattr(holders[0], "fp32_precision"):
            holders[1] = backends.cudnn.conv  # type: ignore[attr-defined]
            # On a CPU with AMX, a matmul precision of "medium" multiplies in bfloat16.
            holders += filter(None, (getattr(backends.mkldnn, n, None) for n in ("matmul", "conv")))
            name, value = "fp32_precision", "ieee"
        for holder in holders:
            self._undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        # transformers takes its own code for any model that is being exported.
        if hasattr(kernels := sys.modules.get(_KERNELS), "is_torchdynamo_exporting"):
            self._undo.enter_context(
                patch.object(kernels, "is_torchdynamo_exporting", lambda: True)
            )


own_kernels = _OwnKernels()


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """For every run of a reference. The caller's autocast and inference mode must not reach it, and
    its attention takes long prompts a tile at a time.
    """
    kind = "cuda" if device.type == "cuda" else "cpu"
    autocast, token = torch.autocast(kind, enabled=False), _set_aside.set(())
    try:
        with torch.inference_mode(False), torch.no_grad(), autocast, tiled_attention(), own_kernels:
            yield
    finally:
        _set_aside.reset(token)


@contextmanager
def without_autocast() -> Iterator[None]:
    """For the analysis. The caller's autocast is meant for their live model, which gets it back
    from `callers_autocast` if it has to run again.
    """
    active = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    with ExitStack() as undo:
        own = ((kind, torch.get_autocast_dtype(kind)) for kind in active)
        undo.callback(_set_aside.reset, _set_aside.set((*_set_aside.get(), *own)))
        for kind in active:
            undo.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def callers_autocast() -> Iterator[None]:
    with ExitStack() as undo:
        for kind, dtype in _set_aside.get():
            undo.enter_context(torch.autocast(kind, dtype))
        yield
