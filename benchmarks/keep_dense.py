"""Sensitivity and a keep-list on 4-bit SmolLM2: `python -m benchmarks.keep_dense`.

The set is judged apart from the search, by swapping weights in a plain transformers model.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import workbench as wb
from benchmarks.models import PROMPT_FILE, TRAINED, base, variant
from benchmarks.rtn import write_gptq
from benchmarks.timing import bare, seconds
from workbench.checkpoint.weights import CheckpointWeights

_MODEL = "smollm2"


class Swaps:
    def __init__(self, folder: Path) -> None:
        self._dense, self._model = base(_MODEL), variant(_MODEL)
        files = CheckpointWeights(folder, self._dense)
        names = (name for name, _ in self._dense.named_modules())
        self.rounded = {
            n: files.read(f"{n}.weight") for n in names if files.is_packed(f"{n}.weight")
        }
        self._truth: dict[tuple[int, ...], torch.Tensor] = {}

    @torch.no_grad()
    def kl(self, quantised: Collection[str], prompts: Sequence[list[int]]) -> float:
        for name, weight in self.rounded.items():
            own = weight if name in quantised else self._dense.get_submodule(name).weight
            self._model.get_submodule(name).weight.data = own
        total = 0.0
        for ids in prompts:
            if tuple(ids) not in self._truth:
                self._truth[tuple(ids)] = _log_probabilities(self._dense, ids)
            p, q = self._truth[tuple(ids)], _log_probabilities(self._model, ids)
            total += float((p.exp() * (p - q)).sum())
        return total / sum(map(len, prompts))


def _log_probabilities(model: Any, ids: list[int]) -> torch.Tensor:
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def _cost(took: float, ids: list[list[int]]) -> str:
    def passes() -> None:
        for one in ids:
            bare(base(_MODEL), one)

    unit = statistics.median(seconds(passes) for _ in range(5))
    return f"{took:.1f} s, {took / unit:.0f} passes"


def measure(folder: Path, swaps: Swaps, prompts: list[Any], unseen: list[Any], ranks: bool) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TRAINED[_MODEL])
    sides = f"model={TRAINED[_MODEL]},dtype=fp32", f"model={folder}"
    result = wb.compare(*sides, prompts=prompts, new_tokens=1)
    ids = [list(sequence.prompt_ids) for sequence in result.trace_a.manifest.sequences]
    print(f"| Prompts | {len(ids)}, of {sum(map(len, ids))} tokens: {result.verdict.status} |")
    found: list[Any] = []
    took = seconds(lambda: found.append(result.sensitivity()))
    table = found.pop()
    print(f"| sensitivity() | {_cost(took, ids)}; {sum(table.basis == 'measured')} measured |")
    if ranks:
        truth = table.module.map(lambda name: swaps.kl([name], ids))
        worst = list(truth.nlargest(10).index + 1)
        print(f"| Its ranks of the ten worst by brute force | {worst} |")
        print(f"| Rank correlation over all | {table.kl.rank().corr(truth.rank()):.2f} |")
        cost = result.table.set_index("module").quantization_cost.rank(ascending=False)
        old = [int(cost[name]) for name in table.module[truth.nlargest(10).index]]
        print(f"| Their ranks by quantization_cost | {old} |")
    print(f"| find_cure(0), with no engine | {_cost(seconds(lambda: result.find_cure(0)), ids)} |")
    took = seconds(lambda: found.append(result.find_cure()))
    search = found.pop()
    kept = search.trials[-1].kept
    print(f"| find_cure() | {_cost(took, ids)} |")
    print(f"| Left dense | {len(search.keep_dense)}, {kept.extra_bytes / 2**20:.1f} MiB more |")
    print(f"| KL on those prompts | {kept.own} |\n| KL on its own held-out ones | {kept.unseen} |")
    others = [
        tokenizer(prompt).input_ids
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        for prompt in unseen
    ]
    every = set(swaps.rounded)
    before, after = (swaps.kl(q, others) for q in (every, every - set(search.keep_dense)))
    print(f"| KL on {len(others)} unseen prompts | from {before:.3f} to {after:.3f} |", flush=True)
    print(f"| Larger sets, emulated | {[(n, round(kl, 3)) for n, kl in kept.larger]} |\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", action="store_true", help="also run each module alone")
    args = parser.parse_args()
    os.environ["WORKBENCH_CACHE"] = "off"
    texts = wb.read_prompts(PROMPT_FILE)
    short, long = texts[:4], texts[4:]
    chats = [[{"role": "user", "content": text}] for text in long]
    with tempfile.TemporaryDirectory() as name:
        tokenizer = AutoTokenizer.from_pretrained(TRAINED[_MODEL])
        folder = write_gptq(base(_MODEL), name, group_size=64, tokenizer=tokenizer)
        swaps = Swaps(folder)
        measure(folder, swaps, long[:1], [*short, *long[1:]], args.ranks)
        measure(folder, swaps, long, short, False)
        measure(folder, swaps, chats[:1], chats[1:], False)


if __name__ == "__main__":
    main()
