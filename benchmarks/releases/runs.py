"""Have old releases run tiny models, and hold their logits against the installed release's.

That is the truth about whether a release differs. The workbench's verdict has no part in it.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from workbench.engines.releases import release_python

SAME_LOGITS = 2e-5  # relative, in float32: healthy runs stay under a fifth of it


@dataclass(frozen=True)
class Run:
    release: str
    variant: str
    attention: str = "eager"
    dtype: str = "float32"
    length: int = 40
    autocast: bool = False

    def __str__(self) -> str:
        return f"{self.variant} in {self.release}, {self.attention}, {self.dtype}"

    def folder(self, root: Path) -> Path:
        own = f"{self.attention}-{self.dtype}-{self.length}-{self.autocast}"
        return self.checkpoint(root).with_name(own)

    def checkpoint(self, root: Path) -> Path:
        return root / self.release / self.variant.replace("/", "-") / "model"


def perform(runs: Iterable[Run], root: Path, traced: bool = True) -> None:
    """One process for each release. Runs that have their folder already are left out."""
    lines: dict[str, list[str]] = {}
    for run in runs:
        if not (folder := run.folder(root)).exists():
            folder.mkdir(parents=True)
            lines.setdefault(run.release, []).append(json.dumps([asdict(run), str(folder), traced]))
    for release, own in lines.items():
        subprocess.run(
            [release_python(release, sys.executable), "-m", "benchmarks.releases.inside"],
            input="\n".join(own).encode(),
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
            capture_output=True,
            check=True,
        )


@lru_cache(1)
def _installed(checkpoint: Path) -> Any:
    from transformers import AutoModelForCausalLM

    from workbench.checkpoint.skeleton import quiet_transformers

    with quiet_transformers():
        return AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=torch.float32, attn_implementation="eager"
        )


@torch.no_grad()
def distance(run: Run, root: Path) -> float:
    """The worst token's relative error, against one pass of the installed release's eager code."""
    if (failure := run.folder(root) / "error.txt").exists():
        raise RuntimeError(failure.read_text())
    model, errors = _installed(run.checkpoint(root)), []
    for ids, theirs in torch.load(run.folder(root) / "logits.pt"):
        ours = model(ids[None], use_cache=False).logits[0, -len(theirs) :]
        errors.append((theirs - ours).norm(dim=1) / ours.norm(dim=1))
    return float(torch.cat(errors).max())
