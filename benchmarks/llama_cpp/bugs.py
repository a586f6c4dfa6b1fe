"""Real bugs in builds of llama.cpp, on tiny random models. The labels are model-labelled, from the
upstream threads and the source.
"""

from __future__ import annotations

from dataclasses import dataclass

import workbench as wb
from benchmarks.llama_cpp.files import build, on_vulkan
from benchmarks.llama_cpp.sweep import ASK, USUAL, file_of


@dataclass(frozen=True)
class Bug:
    family: str
    good: str
    bad: str
    module: str

    def result(self) -> wb.Result:
        sides = (f"{side},{USUAL}" for side in (self.good, self.bad))
        return wb.compare(*sides, model=file_of(self.family), **ASK)


def bugs() -> dict[int, Bug]:
    """By their numbers upstream."""
    fixed, broken = (f"build={build(number)}" for number in (7423, 7327))
    vulkan = f"{on_vulkan()},arg.flash_attn=off"
    return {
        17945: Bug("ministral3", fixed, broken, "model.layers.0.self_attn"),
        28637: Bug("mixtral", "device=cpu", vulkan, "model.layers.0.mlp.gate"),
    }


if __name__ == "__main__":
    for number, bug in bugs().items():
        verdict = bug.result().verdict
        place = "exact" if (verdict.side, verdict.module) == ("b", bug.module) else "WRONG"
        print(f"llama.cpp {number}: {place} side and module\n    {verdict.summary}")
