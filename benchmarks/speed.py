"""The speed benchmark: `python -m benchmarks.speed`. Everything is a multiple of a bare pass.

Work and bare passes take turns, so that a slow minute slows both. Each figure is the median of the
rounds, with their range.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import workbench as wb
from benchmarks.models import PROMPT_FILE, TRAINED, base, variant
from workbench.engines.tokens import load_tokenizer
from workbench.recorder.environment import describe_environment
from workbench.runner.progress import listener

Work = Callable[[], object]


def token_ids(count: int) -> list[int]:
    ids = load_tokenizer(TRAINED["smollm2"])(PROMPT_FILE.read_text())["input_ids"]
    return (ids * (count // len(ids) + 1))[:count]


def bare(model: Any, ids: list[int]) -> Any:
    with torch.no_grad():
        return model(torch.tensor([ids], device=model.device)).logits


def _cloning_hooks(model: Any, ids: list[int]) -> None:
    kept = []

    def keep(module: Any, args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        kept.append(first.clone() if torch.is_tensor(first) else None)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.callback(module.register_forward_hook(keep).remove)
        bare(model, ids)


def _writing_hooks(model: Any, ids: list[int]) -> Any:
    """Less than a full capture must do: no inputs or blocks, no checksum and no manifest."""
    file = tempfile.TemporaryFile()  # noqa: SIM115

    def hook(module: Any, args: Any, output: Any) -> None:
        if not module._modules and torch.is_tensor(output):
            file.write(output.contiguous().numpy())

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.callback(module.register_forward_hook(hook).remove)
        bare(model, ids)
    return file


def _peers(model: Any, ids: list[int]) -> dict[str, Work]:
    from transformers.debug_utils import DebugUnderflowOverflow

    watched = copy.deepcopy(model)
    DebugUnderflowOverflow(watched)
    peers: dict[str, Work] = {
        "Plain cloning hooks": lambda: _cloning_hooks(model, ids),
        "Plain hooks that write each leaf's output": lambda: _writing_hooks(model, ids),
        "DebugUnderflowOverflow": lambda: bare(watched, ids),
    }
    if find_spec("nnsight"):
        import nnsight

        wrapped = nnsight.NNsight(copy.deepcopy(model))

        def cache_everything() -> None:
            with torch.no_grad(), wrapped.trace(torch.tensor([ids])) as tracer:
                tracer.cache()

        peers["nnsight"] = cache_everything
    if find_spec("torchlens"):
        logged = copy.deepcopy(model)

        def log_everything() -> None:
            import torchlens

            log = getattr(torchlens, "trace", None) or torchlens.log_forward_pass
            with torch.no_grad():
                log(logged, torch.tensor([ids]))

        peers["TorchLens"] = log_everything
    return peers


def seconds(work: Work) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        kept = work()  # deleting a trace is not part of making it
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    del kept
    gc.collect()
    return elapsed


def ratios(baseline: Work, work: Work, rounds: int) -> list[float]:
    """Each run of `work`, over the mean of the baselines just before and after it."""
    seen, before = [], seconds(baseline)
    for _ in range(rounds):
        elapsed, after = seconds(work), seconds(baseline)
        seen.append(2 * elapsed / (before + after))
        before = after
    return seen


def capture_works(model: Any, ids: list[int]) -> dict[str, Work]:
    ask = {"prompts": [ids], "new_tokens": 0}
    return {
        "Capture, fingerprint": lambda: wb.capture(model, level="fingerprint", **ask),
        "Capture, full": lambda: wb.capture(model, level="full", **ask),
    }


def comparison_works(dtype: str, ids: list[int]) -> tuple[Work, Work]:
    """Two bare passes, and their comparison. Both copies are captured, and both replayed."""
    a, b = variant("smollm2", dtype), variant("smollm2", dtype)
    ask = {"prompts": [ids], "new_tokens": 0}

    def both_bare() -> None:
        for model in (a, b):
            bare(model, ids)

    return both_bare, lambda: wb.assert_agree(a, b, **ask)


def _report(name: str, baseline: Work, work: Work, rounds: int) -> None:
    seen = ratios(baseline, work, rounds)
    spread = f"{min(seen):.2f} to {max(seen):.2f}"
    print(f"| {name} | {statistics.median(seen):.2f} | {spread} in {rounds} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 5120])
    parser.add_argument("--rounds", type=int, default=9, help="at 512 tokens; fewer for more")
    parser.add_argument("--peers", action="store_true", help="time the other tools instead")
    parser.add_argument("--compare", nargs="*", default=["float32", "bfloat16"], metavar="DTYPE")
    args = parser.parse_args()
    listener.set(lambda *progress: None)
    model = base("smollm2")
    print(describe_environment(), f"{torch.get_num_threads()} threads")
    for tokens in args.tokens:
        ids, rounds = token_ids(tokens), max(1, args.rounds * 512 // tokens)
        works = _peers(model, ids) if args.peers else capture_works(model, ids)
        bare(model, ids[:512])
        print(f"\n{tokens} tokens")
        for name, work in works.items():
            if tokens <= 512:
                seconds(work)  # imports and tables, which a process pays for once
            _report(name, partial(bare, model, ids), work, rounds)
        for dtype in () if args.peers else args.compare:
            _report(f"Comparison, {dtype}", *comparison_works(dtype, ids), (rounds + 1) // 2)


if __name__ == "__main__":
    main()
