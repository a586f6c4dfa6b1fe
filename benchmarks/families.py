"""Audit a tiny model of every text family that vLLM and transformers share: `make families`.

A family passes if a healthy run in vLLM agrees, and each planted fault is named exactly: a scaled
linear layer (`faulty`), and in an MoE one scaled expert (`expert`). vLLM runs on a CPU, with
stand-ins.
"""

from __future__ import annotations

import argparse
import dataclasses
import io
import json
import os
import subprocess
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from pathlib import Path

from benchmarks.family_models import write_checkpoint
from benchmarks.family_scores import Score, score
from workbench.base.errors import one_line
from workbench.engines.locations import engine_python
from workbench.engines.vllm import standins

_TARGET = 0.9
_ROOT = Path(__file__).parents[1]


def _in_engine(*arguments: str) -> str:
    python = engine_python("vllm")
    if python is None:
        raise SystemExit("vLLM is not installed. Run `make engines`.")
    command = [python, "-m", "benchmarks.family_runner", *arguments]
    env = {**os.environ, **standins.ENVIRONMENT, "OMP_NUM_THREADS": "1"}
    return subprocess.check_output(command, cwd=_ROOT, env=env, text=True)


def shared_families() -> list[str]:
    return list(json.loads(_in_engine().splitlines()[-1]))


def capture(families: Sequence[str], folder: Path, dtype: str = "bf16") -> None:
    """Fill `folder/FAMILY` for each, from one engine process. A checkpoint there is reused."""
    ready = []
    for home in (folder.resolve() / family for family in families):
        home.mkdir(parents=True, exist_ok=True)
        for stale in (*home.glob("*.zip"), *home.glob("*.json")):
            stale.unlink()
        try:
            if not (home / "model" / "tokenizer.json").exists():  # it is written last
                write_checkpoint(home.name, home / "model")
        except Exception as error:
            (home / "log").write_text(f"the checkpoint cannot be built: {one_line(error)}")
        else:
            ready.append(str(home))
    if ready:
        _in_engine(dtype, *ready)


def judge(families: Sequence[str], folder: Path) -> Iterator[Score]:
    for family in families:
        with redirect_stderr(io.StringIO()):  # each audit's progress
            found = score(folder.resolve() / family)
        (folder / family / "result.json").write_text(json.dumps(dataclasses.asdict(found)))
        yield found


def _row(found: Score) -> str:
    matched = "-" if found.matched is None else f"{found.matched:.0%}"
    named = ", ".join(f"{k} {'named' if v else 'MISSED'}" for k, v in found.named.items())
    reasons = (f"\n    {textwrap.shorten(reason, 400)}" for reason in found.reasons)
    return f"{found.family:<20} {matched:>7}  {found.healthy or '-':<13} {named}{''.join(reasons)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types; by default, all")
    parser.add_argument("--dtype", default="bf16", choices=("bf16", "fp16", "fp32"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for checkpoints and traces")
    parser.add_argument("--rejudge", action="store_true", help="audit the traces in DIR again")
    given = parser.parse_args()
    kept = sorted(log.parent.name for log in given.keep.glob("*/log")) if given.keep else []
    if given.rejudge and not (kept and set(given.names) <= set(kept)):
        parser.error("--rejudge needs the --keep DIR of an earlier run of those families")
    families = given.names or (kept if given.rejudge else shared_families())
    scores = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        if not given.rejudge:
            capture(families, folder, given.dtype)
        print(f"{'family':<20} matched  {'healthy':<13} planted faults")
        for found in judge(families, folder):
            print(_row(found), flush=True)
            scores.append(found)
    passed, accused = sum(s.passes for s in scores), sum(s.accused for s in scores)
    print(
        f"\nFamilies: {len(scores)}. Generate in vLLM on CPU stand-ins: "
        f"{sum(s.generates for s in scores)}. Pass: {passed} ({passed / len(scores):.0%}; the "
        f"target is {_TARGET:.0%}). Healthy and accused: {accused}."
    )
    return int(accused > 0 or passed < _TARGET * len(scores))


if __name__ == "__main__":
    raise SystemExit(main())
