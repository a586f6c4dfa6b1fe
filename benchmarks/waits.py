"""What a user waits for: `python -m benchmarks.waits [NAME...]`. Ratios, each within one run."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, logging

import workbench as wb
from benchmarks.models import TRAINED, base
from benchmarks.peers import peers
from benchmarks.timing import bare, row
from workbench.recorder.environment import describe_environment
from workbench.runner.progress import listener

_SMALL = TRAINED["smollm2"]
_PROMPT = "A ferry leaves the north pier at seven and is back by noon"
_WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
_SCRIPT = f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
ids = AutoTokenizer.from_pretrained({_SMALL!r})({_PROMPT!r}, return_tensors="pt")
def load_and_generate(dtype, **options):
    model = AutoModelForCausalLM.from_pretrained({_SMALL!r}, dtype=dtype, **options)
    model.generate(**ids, max_new_tokens=8, min_new_tokens=8, do_sample=False)
"""


def flip(folder: Path) -> Iterator[str]:
    script: dict[str, Any] = {}
    exec(_SCRIPT, script)
    os.environ["WORKBENCH_CACHE"], turn = str(folder), itertools.count()

    def flipped(variable: str = "WORKBENCH_TURN") -> None:
        """A variable that nothing reads keeps B out of the trace cache."""
        b = f"dtype=fp32,attention=eager,env.{variable}={next(turn)}"
        wb.compare("dtype=fp32", b, model=_SMALL, prompts=[_PROMPT]).plot()

    alone = partial(script["load_and_generate"], torch.float32, attn_implementation="eager")
    flipped()
    alone()
    yield row("A flip in a warm notebook, to verdict and figure", alone, flipped, 5)
    yield row("The same, of a variable: B's worker starts cold", alone, partial(flipped, "TURN"), 2)
    os.environ["WORKBENCH_CACHE"] = "off"


def command(folder: Path) -> Iterator[str]:
    sides = ["--a", "dtype=fp32", "--b", "dtype=bf16", "--prompt", _PROMPT]
    ours = ["-m", "workbench", "compare", _SMALL, *sides, "--html", str(folder / "report.html")]
    theirs = [
        "-c",
        f"{_SCRIPT}for dtype in (torch.float32, torch.bfloat16): load_and_generate(dtype)",
    ]
    script, work = (
        partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)
        for words in (theirs, ours)
    )
    yield row("The command, from a cold start to a report", script, work, 3)


def decode(folder: Path) -> Iterator[str]:
    model, ids, steps = base("smollm2"), list(range(100, 116)), 64
    capture = partial(wb.capture, model, prompts=[ids], level="fingerprint")
    capture(new_tokens=2)
    works = {"fingerprints": partial(capture, new_tokens=steps), **peers(model, ids, steps)}
    for name, work in works.items():
        yield row(f"{steps} decode steps: {name}", partial(bare, model, ids, steps), work, 3)


def _wide() -> LlamaForCausalLM:
    config = LlamaConfig(**_WIDE, num_key_value_heads=8, num_hidden_layers=2, vocab_size=2048)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def prefill(folder: Path) -> Iterator[str]:
    model, ids = _wide(), list(range(100, 612))
    one_pass, size = partial(bare, model, ids), 0
    for level in ("fingerprint", "full"):
        work = partial(wb.capture, model, prompts=[ids], new_tokens=0, level=level)
        trace = work()
        size = trace.path.stat().st_size
        yield row(f"512 tokens at width 4,096: {level} capture", one_pass, work, 3)
    piece = bytes(size // 32)

    def pass_and_write() -> None:
        one_pass()
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines([piece] * 32)

    yield row(
        "The same: a bare pass, and a plain write of as many bytes", one_pass, pass_and_write, 3
    )


def judging(folder: Path) -> Iterator[str]:
    model, ids = _wide(), list(range(100, 132))
    model.save_pretrained(folder)
    trace = wb.capture("dtype=fp32", model=folder, prompts=[ids], new_tokens=32)
    run, audit = partial(bare, model, ids, 32), partial(wb.audit, trace, model=folder)
    yield row("Judging a stored trace of 32 + 32 tokens, at width 4,096", run, audit, 3)


WAITS: list[Callable[[Path], Iterator[str]]] = [flip, command, decode, prefill, judging]


def main() -> None:
    os.environ["WORKBENCH_CACHE"] = "off"
    listener.set(lambda *progress: None)
    logging.disable_progress_bar()
    print(describe_environment(), f"{torch.get_num_threads()} threads")
    for wait in WAITS:
        with tempfile.TemporaryDirectory() as folder:
            for line in (
                wait(Path(folder)) if wait.__name__ in (sys.argv[1:] or [wait.__name__]) else ()
            ):
                print(line, flush=True)


if __name__ == "__main__":
    main()
