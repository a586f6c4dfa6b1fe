"""Keep a side's errors in the trace cache, so that a flipped toggle judges only the other side.

A stale hit would give a wrong verdict, so the key holds all that the errors rest on, and a side
that is judged on a live module's code or weights is not cached.
"""

from __future__ import annotations

import sys
from pathlib import Path
from types import FunctionType

import msgspec
import numpy as np
import torch
from torch import nn

from workbench.replay.judge import Errors
from workbench.replay.replay import Replay
from workbench.runner import cache


def keep(place: Path | None, errors: Errors) -> None:
    if place is not None:
        data = msgspec.msgpack.encode(errors, enc_hook=lambda x: x.double().numpy().tobytes())
        cache.keep_judgement(place, data)


def recall(place: Path | None) -> Errors | None:
    def tensor(kind: type, data: bytes) -> torch.Tensor:
        return torch.from_numpy(np.frombuffer(data).copy())

    data = cache.read_judgement(place) if place else None
    return None if data is None else msgspec.msgpack.decode(data, type=Errors, dec_hook=tensor)


def _code(skeleton: nn.Module) -> list[object]:
    """Where each function of the model's files was written: one may be patched in this process."""
    found: list[object] = []
    for home in sorted({type(module).__module__ for module in skeleton.modules()}):
        members = list(vars(sys.modules[home]).values())
        # transformers adds helpers to `nn.Module` itself as it loads a model.
        for owner in [m for m in members if isinstance(m, type) and m is not nn.Module]:
            members += vars(owner).values()
        codes = (member.__code__ for member in members if isinstance(member, FunctionType))
        found += [(code.co_filename, code.co_firstlineno, code.co_code.hex()) for code in codes]
    return found


def place_of(replay: Replay) -> Path | None:
    """None if this side's errors are not to be kept."""
    reference, manifest = replay.reference, replay.trace.manifest
    if reference.sources.live or reference.code.lender or cache.folder() is None:
        return None
    folders = reference.folders
    own = folders[replay.side]
    facts = {
        "trace": [replay.trace.digest, replay.rank, repr((manifest.effective, manifest.detail))],
        "tables": replay.unseen_tables,
        "adapter": manifest.model.adapter_digest,
        "excused": sorted(map(str, replay.nonfinite.tainted.items())),
        "model": [reference.skeleton.config.to_dict(), _code(reference.skeleton)],  # type: ignore[operator, union-attr]
        # Between two checkpoints, which weight a side is judged on depends on both sides.
        "choice": len(set(folders.values()) - {None}) > 1
        and [replay.side, str(own), sorted(map(str, reference.sources.dtypes))],
        "device": reference.device.type,
    }
    return cache.judgement_path(facts, [folder for folder in folders.values() if folder])
