"""The real bugs of bugs.yml, and the healthy pairs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.releases.runs import Run


@dataclass(frozen=True)
class Bug:
    run: Run
    held_out: bool
    mechanism: str
    modules: list[str]
    causes: list[str]
    is_ours: bool = False


BUGS = [
    Bug(Run(*bug.pop("run").split(), **bug.pop("options", {})), part == "held_out", **bug)
    for part, bugs in yaml.safe_load(Path(__file__).with_suffix(".yml").read_text()).items()
    for bug in bugs
]

_HEALTHY = {
    "4.38.1": "llama mistral mixtral gemma qwen2 phi gpt2 gpt_neox opt bloom falcon",
    "4.42.4": "llama/linear_rope mistral/window gemma2 gemma2/final_cap phi3 cohere qwen2_moe",
    "4.46.3": "llama/llama3_rope mixtral/window gemma2/scalar granite olmoe mamba mamba2 jamba",
    "4.51.1": "llama/yarn qwen3 qwen3_moe olmo2 glm bamba phi3/partial_rope deepseek_v3",
    "4.57.6": "gemma3_text/window gpt_oss smollm3 cohere2/window llama4_text exaone4/window",
}
# Each variant in float32, and two in three in 16 bits too.
HEALTHY = [
    Run(release, variant, dtype=dtype)
    for release, variants in _HEALTHY.items()
    for n, variant in enumerate(variants.split())
    for dtype in ("float32", "bfloat16", "float16")
    if dtype == "float32" or n % 3 == ("bfloat16", "float16").index(dtype)
]
