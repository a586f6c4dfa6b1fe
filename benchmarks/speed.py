"""The speed benchmark: `python -m benchmarks.speed`. Everything is a multiple of a bare pass.

The kinds of work take turns, so that a slow minute slows them all. Each figure is the median of
its ratios to the bare passes of its own round.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import io
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

import workbench as wb
from benchmarks.models import PROMPT_FILE, TRAINED, base, variant
from workbench.engines.environment import describe_environment
from workbench.engines.tokens import load_tokenizer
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


def _peers(model: Any, ids: list[int]) -> dict[str, Work]:
    from transformers.debug_utils import DebugUnderflowOverflow

    watched = copy.deepcopy(model)
    DebugUnderflowOverflow(watched)
    peers: dict[str, Work] = {
        "Plain cloning hooks": lambda: _cloning_hooks(model, ids),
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


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        kept = work()  # deleting a trace is not part of making it
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    del kept
    return elapsed


def ratios(baseline: Work, works: dict[str, Work], rounds: int) -> dict[str, float]:
    seen: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        before = _seconds(baseline)
        for name, work in works.items():
            elapsed, after = _seconds(work), _seconds(baseline)
            seen[name].append(2 * elapsed / (before + after))
            before = after
    return {name: statistics.median(values) for name, values in seen.items()}


def capture_works(model: Any, ids: list[int]) -> dict[str, Work]:
    ask = {"prompts": [ids], "new_tokens": 0, "tokenizer": load_tokenizer(model.name_or_path)}
    return {
        "Capture, fingerprint": lambda: wb.capture(model, level="fingerprint", **ask),
        "Capture, full": lambda: wb.capture(model, level="full", **ask),
    }


def _comparison(dtype: str, ids: list[int], rounds: int) -> float:
    """Two copies of the model, so that both are captured and both are replayed."""
    a, b = variant("smollm2", dtype), variant("smollm2", dtype)
    ask = {"prompts": [ids], "new_tokens": 0, "tokenizer": load_tokenizer(a.name_or_path)}

    def compare() -> object:
        return wb.assert_agree(a, b, **ask)

    return ratios(lambda: (bare(a, ids), bare(b, ids)), {"": compare}, rounds)[""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 5120])
    parser.add_argument("--rounds", type=int, default=5, help="at 512 tokens; fewer for more")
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
        print(f"\n{tokens} tokens, {rounds} rounds")
        for name, work in works.items():
            ratio = ratios(lambda: bare(model, ids), {name: work}, rounds)[name]  # noqa: B023
            print(f"| {name} | {ratio:.2f} |", flush=True)
        for dtype in () if args.peers else args.compare:
            ratio = _comparison(dtype, ids, min(rounds, 3))
            print(f"| Comparison, {dtype} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
