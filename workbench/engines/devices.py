"""Devices that were asked for by name."""

from __future__ import annotations

import contextlib

import torch


def require_device(device: str | None) -> None:
    """Fail with the reason, where a library would quietly use the CPU."""
    if device == "lazy":
        from torch._lazy import ts_backend

        with contextlib.suppress(RuntimeError):  # a second call complains, and does no harm
            ts_backend.init()
    elif device not in (None, "auto", "cpu"):
        needed, present = int(str(device).partition(":")[2] or 0) + 1, torch.cuda.device_count()
        if present < needed:
            raise RuntimeError(
                f"device={device} needs a CUDA GPU that is not here: torch {torch.__version__} "
                f"sees {present}."
            )
