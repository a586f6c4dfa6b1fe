"""Read from the source of SGLang 1.0.1."""

from __future__ import annotations

from workbench.config.engines import WARM_UP
from workbench.config.paste.sglang import ENGINE
from workbench.config.settings import OFF, Config
from workbench.engines.sglang import arguments
from workbench.engines.spec import Serving, Spec


def _refuses(key: str, value: str, on_gpu: bool) -> str | None:
    if key == "kernel":
        return "SGLang chooses its kernels by flags of its own"
    needs_gpu = key == "attention" and value not in ("auto", "torch_native", "triton")
    return "needs a CUDA GPU" if needs_gpu and not on_gpu else None


def _start_environment(config: Config) -> dict[str, str]:
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if config.device == "cpu" else {}
    return {WARM_UP: "workbench.engines.sglang.standins:warm_up", **hidden}


SPEC = Spec(
    name=ENGINE,
    engine="SglangEngine",
    choices={"kernel": (), "attention": ("fa3", "flashinfer", "triton", "torch_native")},
    kernels={},
    refuses=_refuses,
    transformers_modules=False,
    replicates_kv_heads=True,
    fuses=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")),
    fused_names={"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"},
    processes=lambda config: 1,
    start_environment=_start_environment,
    serving=Serving(
        arguments.SWITCHED_OFF,
        arguments.reducible,
        lambda config: config,  # its graphs can be set aside while it runs
        {"cuda_graphs": OFF},
        arguments.command,
    ),
    compiles=True,
    checked=arguments.checked,
)
