"""transformers has no GPTQ kernels of its own: it calls on gptqmodel's."""

from __future__ import annotations

from workbench.engines.gptqmodel.spec import SPEC as GPTQMODEL
from workbench.engines.spec import Spec
from workbench.engines.transformers.tensor_parallel import rank_environment


def _refuses(key: str, value: str, on_gpu: bool) -> str | None:
    if key == "kernel":
        needs_gpu = None if on_gpu else GPTQMODEL.refuses(key, value, on_gpu)
        return needs_gpu or "needs the gptqmodel or vllm engine"
    return GPTQMODEL.refuses(key, value, on_gpu) if key == "attention" else None


SPEC = Spec(
    name="transformers",
    engine="TransformersEngine",
    choices=GPTQMODEL.choices,
    kernels=GPTQMODEL.kernels,
    refuses=_refuses,
    own_environment=False,
    quantised_by=GPTQMODEL.name,
    rank_environment=rank_environment,
    applies_adapters=True,
    compiles=True,
)
