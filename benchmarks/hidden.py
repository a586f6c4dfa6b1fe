"""Triage tiny random models with hidden faults, and no prompt: `python -m benchmarks.hidden`.

A fault is found if the verdict has its trigger and its module. Each distinct model is also
triaged with no fault, and must agree.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import workbench as wb
from benchmarks.hidden_faults import HELD_OUT, HIDDEN
from workbench.checkpoint.skeleton import quiet_transformers
from workbench.runner.progress import listener

_TARGET = 0.9


def _passes(name: str, healthy: bool) -> bool:
    fault, began = HIDDEN[name], time.monotonic()
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        result = wb.triage(fault.side(Path(folder), healthy))
    verdict, found = result.verdict, result.triage
    passes = verdict.module == fault.module and fault.trigger in verdict.trigger
    passes = verdict.status == "agree" if healthy else passes
    title = f"{'twin of ' * healthy}{name}{' (held out)' * (name in HELD_OUT and not healthy)}"
    size = f"{len(found.prompts[0])}+{found.new_tokens} tokens" if found and found.prompts else ""
    print(
        f"{'ok   ' if passes else 'WRONG'} {title:<36} {time.monotonic() - began:4.0f} s  "
        f"{verdict.status} {verdict.module or ''} {'+'.join(verdict.trigger)} {size}"
        + f"\n      {verdict.summary}"
        * (not passes),
        flush=True,
    )
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="of a fault; by default, all")
    parser.add_argument("--only", choices=("fit", "held-out", "twins"))
    given = parser.parse_args()
    listener.set(lambda *progress: None)
    names = given.names or [*HIDDEN]
    kinds = {n: "held-out" if n in HELD_OUT else "fit" for n in names}
    faults = [_passes(name, False) for name in names if given.only in (None, kinds[name])]
    models = {
        (own.family, own.dtype, isinstance(own.plant, str)): name
        for name, own in HIDDEN.items()
        if name in names and (given.only == "twins" or not (given.only or given.names))
    }
    twins = [_passes(name, True) for name in models.values()]
    print(f"\nFound: {sum(faults)} of {len(faults)}. Healthy twins: {sum(twins)} of {len(twins)}.")
    return int(sum(faults) < _TARGET * len(faults) or not all(twins))


if __name__ == "__main__":
    raise SystemExit(main())
