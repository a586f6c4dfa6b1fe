"""Emulated GPU arithmetic must agree: `python -m benchmarks.honest [SEED ...]`.

No bound was set on these families and seeds together.
"""

from __future__ import annotations

import sys
from itertools import product
from typing import Any

import torch

import workbench as wb
from benchmarks.kernels import tf32_trace, with_gpu_arithmetic
from benchmarks.kinds import build, long_prompt, twin
from benchmarks.margins import measured_in_full, ratios_of
from workbench.runner.progress import listener

FAMILIES = ("qwen2", "phi3", "olmo2", "granite", "starcoder2", "gemma3_text", "cohere", "gpt_neox")
FAMILIES += ("mixtral", "qwen2_moe")
WAYS = ("bfloat16", "float16", "tf32")


def sharp_model(family: str, seed: int = 0, **settings: Any) -> Any:
    """Its attention scores reach ten or so, as those of trained heads do."""
    model = build(family, seed=seed, **settings)
    model.set_attn_implementation("eager")
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight", "qkv_proj.weight", "key_value.weight")):
            weight.mul_(2)
    return model


def honest_result(family: str, way: str, seed: int) -> wb.Result:
    a, prompts = sharp_model(family, seed), [*long_prompt(96), [5, 17, 33, 9, 120]]
    if way == "tf32":
        return wb.compare(a, tf32_trace(a, prompts=prompts))
    return wb.compare(a, with_gpu_arithmetic(twin(a, getattr(torch, way))), prompts=prompts)


def main() -> int:
    listener.set(lambda *progress: None)
    seeds, missed = [int(word) for word in sys.argv[1:]] or [1, 2], 0
    print("| Emulation | Pairs | `agree` | False alarms | Highest ratio |\n|---|---|---|---|---|")
    for way in WAYS:
        statuses, highest = [], 0.0
        for family, seed in product(FAMILIES, seeds):
            with measured_in_full() as in_full:
                result = honest_result(family, way, seed)
            statuses.append(result.verdict.status)
            highest = max(highest, *ratios_of(result, in_full).values())
            if statuses[-1] != "agree":
                print(family, way, seed, result.verdict.summary, file=sys.stderr)
        agreed, alarms = (
            statuses.count("agree"),
            sum(s in ("diverge", "collapse") for s in statuses),
        )
        print(f"| {way} | {len(statuses)} | {agreed} | {alarms} | {highest:.2f} |", flush=True)
        missed += len(statuses) - agreed
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
