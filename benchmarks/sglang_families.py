"""Audit a tiny model of every text family that SGLang and transformers share.

A family passes if a healthy run agrees, and a doubled projection is named. Arguments name families.
"""

from __future__ import annotations

import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import workbench as wb
from benchmarks.family_models import write_checkpoint
from benchmarks.planting import with_fault
from benchmarks.sglang_faults import TARGETS
from workbench.base.errors import one_line
from workbench.engines.locations import engine_python
from workbench.engines.task import Task
from workbench.runner.progress import listener
from workbench.runner.sides import read_sides

_PROMPTS = [[3 + step * n % 241 for n in range(size)] for step, size in ((37, 24), (11, 7))]
_SERVED = [["batching", "chunked_prefill"]]

# Some families refuse its attention in torch, and a hybrid's radix cache needs a GPU.
_TRIED = ("", "attention=triton,arg.disable_radix_cache=true")
# SGLang reads these keys, which transformers does not save.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "deepseek_v2": {"scoring_func": "softmax"},
    "minimax_m2": {"use_qk_norm": True},
    "flint": {"layer_types": ["sliding_attention", "full_attention"], "no_rope_layer_indices": [1]},
}


def shared_families() -> list[str]:
    """The types of causal LM whose class one of SGLang's model files defines."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    home = Path(str(engine_python("sglang"))).parents[1]
    sources = (file.read_text() for file in home.glob("lib/*/*/sglang/srt/models/*.py"))
    classes = {name for source in sources for name in re.findall(r"(?m)^class (\w+)", source)}
    return sorted(
        family
        for family, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if architecture in classes and CONFIG_MAPPING[family].model_type == family
        if "text_config" not in CONFIG_MAPPING[family].sub_configs
    )


def judged(family: str, folder: Path, pairs: str) -> tuple[str, str]:
    (switch := folder / "fault").write_text("")
    (side,) = read_sides(
        [with_fault(f"engine=sglang,dtype=bf16,{pairs}", switch)], folder / "model"
    )
    with side.session(family) as session:
        healthy = session.run(Task([*_PROMPTS], 3, conditions=_SERVED))
        if healthy.failed:
            return "does not run", str(healthy.manifest.outcome.error)
        switch.write_text("wrong projection")
        faulty = session.run(replace(Task.following(healthy.manifest), conditions=_SERVED))
    verdict = wb.audit(healthy, model=folder / "model").verdict
    if verdict.status != "agree":
        return f"healthy gives {verdict.status}", verdict.summary
    if not any("planted" in label for label in faulty.manifest.labels):
        return "agrees, and has no such projection", ""
    verdict = wb.audit(faulty, model=folder / "model").verdict
    named = faulty.modules[verdict.module].engine_name if verdict.module else ""
    is_right = any(fnmatch(named, target) for target in TARGETS)
    return ("passes", "") if is_right else ("fault missed", verdict.summary)


def main(families: list[str]) -> None:
    listener.set(lambda *progress: None)
    counts: Counter[str] = Counter()
    for family in families or shared_families():
        with tempfile.TemporaryDirectory() as folder:
            try:
                write_checkpoint(family, Path(folder) / "model", **_PUBLISHED.get(family, {}))
                for pairs in _TRIED:
                    outcome, why = judged(family, Path(folder), pairs)
                    if outcome != "does not run":
                        break
            except Exception as error:
                outcome, why = "cannot be built", one_line(error)
        counts[outcome] += 1
        print(f"{family}: {outcome} {why[:400]}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(sys.argv[1:])
