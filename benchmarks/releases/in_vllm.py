"""Where vLLM's own model code differs from transformers': `python -m benchmarks.releases.in_vllm`.

Nothing is planted. vLLM runs in bf16, on CPU stand-ins. The modules and causes are model-labelled
from the two sources, which do not settle who is right, so no side is scored.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import workbench as wb
from benchmarks.families import capture
from benchmarks.family_models import write_checkpoint
from workbench.runner.progress import listener
from workbench.trace.schema import ROOT

_WINDOW = {"sliding_window": 16, "sliding_window_size": 16}  # shorter than the prompt
DIFFERENCES = {
    "cohere2": ("model.layers.0.self_attn", {"sliding_window"}),
    "cohere2_moe": ("model.layers.0.self_attn", {"sliding_window"}),
    "mimo_v2_flash": ("model.layers.1.self_attn", {"sliding_window", "sliding_window_size"}),
    "hrm_text": ("model.L_module.layers.0.self_attn", {"later_tokens"}),
    "gemma3n_text": (ROOT, set()),  # neither its `model` nor its blocks are recorded
    "ergo": ("model.layers.0.self_attn", {"sliding_window"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="of a family; by default, all")
    names = parser.parse_args().names
    chosen = {family: DIFFERENCES[family] for family in names or DIFFERENCES}
    listener.set(lambda *progress: None)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for family, (_, causes) in chosen.items():
            settings = _WINDOW if "sliding_window" in causes else {}
            write_checkpoint(family, root / family / "model", healthy=False, **settings)
        capture(list(chosen), root)
        for family, (module, causes) in chosen.items():
            result = wb.audit(root / family / "healthy.zip", model=root / family / "model")
            named = {*result.findings[0].causes} if result.findings else set()
            cause = "no" if not named else "right" if named <= causes else "WRONG"
            place = "exact" if result.verdict.module == module else "WRONG"
            print(f"{family}: {place} module, {cause} cause\n    {result.verdict.summary}")


if __name__ == "__main__":
    main()
