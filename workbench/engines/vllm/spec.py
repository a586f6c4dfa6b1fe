"""Read from the source of vLLM 0.33.0. Other versions differ."""

from __future__ import annotations

from dataclasses import replace

from workbench.engines.spec import Spec
from workbench.formats.limits import Limits

# Its loader sets these, whichever kernel follows.
_ANY = Limits("vLLM 0.33", (4, 8), None, asymmetric=False, act_order=False)
_KERNELS = {
    "marlin": replace(
        _ANY, title="Marlin in vLLM 0.33", group_sizes=(-1, 32, 64, 128), device="cuda"
    ),
    "exllama": replace(
        _ANY,
        title="Exllama in vLLM 0.33",
        dtypes=("float16",),
        device="cuda",
        whole_words=True,
        channelwise=False,
    ),
    "machete": replace(
        _ANY,
        title="Machete in vLLM 0.33",
        group_sizes=(-1, 64, 128),
        device="cuda",
        multiples=(64, 128),
    ),
}


def _refuses(key: str, value: str, on_gpu: bool) -> str | None:
    needs_gpu = key in ("kernel", "attention") or (key == "kv_cache_dtype" and value != "auto")
    return "needs a CUDA GPU" if needs_gpu and not on_gpu else None


SPEC = Spec(
    name="vllm",
    engine="VllmEngine",
    choices={"kernel": tuple(_KERNELS), "attention": ("flash_attn", "flashinfer", "triton_attn")},
    kernels=_KERNELS,
    refuses=_refuses,
    any_kernel=_ANY,
    transformers_modules=False,
    replicates_kv_heads=True,
    fuses=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")),
)
