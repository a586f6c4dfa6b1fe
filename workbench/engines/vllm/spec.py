"""Read from the source of vLLM 0.33.0. Other versions differ."""

from __future__ import annotations

from dataclasses import replace

from workbench.config.settings import OFF
from workbench.engines.spec import Serving, Spec
from workbench.engines.vllm import arguments, compiling, reductions, replicas, warm
from workbench.formats.limits import Limits, Loader

# Its loader sets these, whichever kernel follows.
_ANY = Limits("vLLM 0.33", (4, 8), (-1, 32, 64, 128), asymmetric=False, act_order=False)
_KERNELS = {
    "marlin": replace(_ANY, title="Marlin in vLLM 0.33", device="cuda"),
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
_MARLIN = replace(_KERNELS["marlin"], asymmetric=True)
_LOADERS = {
    "gptq": Loader(least_expert_group=32, asks_by_fused_name=True),
    "awq": Loader({"marlin": _MARLIN}, least_expert_group=32),
    "compressed_tensors": Loader(
        {
            None: Limits(
                _ANY.title,
                tuple(range(2, 9)),
                None,
                act_order=False,
                dtypes=(*_ANY.dtypes, "float32"),
                whole_groups=False,
            ),
            "marlin": _MARLIN,
        }
    ),
    "fp8": Loader(least_expert_group=32),
    "mxfp4": Loader(pads_experts=True),
}
_ON_A_CPU = {
    "kernel": ("auto", "torch", "triton", "emulation"),
    "attention": ("auto", "cpu_attn", "triton_attn"),
    "kv_cache_dtype": ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"),
}


def _refuses(key: str, value: str, on_gpu: bool) -> str | None:
    needs_gpu = key in _ON_A_CPU and value.lower() not in _ON_A_CPU[key]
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
    fused_names={"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"},
    loaders=_LOADERS,
    ranks=replicas.ranks,
    replicas=replicas.replicas,
    processes=replicas.replicas,
    rank_environment=replicas.replica_environment,
    start_environment=warm.start_environment,
    serving=Serving(
        reductions.SWITCHED_OFF,
        reductions.reducible,
        arguments.hookable,
        {"compile": OFF, "cuda_graphs": OFF},
        reductions.command,
        reductions.BOUND,
        lambda config: config.engine_arguments().get("enable_sleep_mode") is True,
    ),
    applies_adapters=True,
    compiles=True,
    spelled=compiling.spelled,
)
