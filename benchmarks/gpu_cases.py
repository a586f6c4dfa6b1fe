"""The comparisons of `make gpu-check`. Each writes its own checkpoint, and so can run alone."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from benchmarks import formats
from benchmarks.format_cases import original
from benchmarks.gguf_file import write_gguf
from benchmarks.kinds import MLP, miscompiling, twin
from benchmarks.parts import change_output
from benchmarks.planting import planted_trace
from benchmarks.rtn import write_gptq
from benchmarks.tiny import byte_tokenizer
from workbench.engines.locations import engine_python
from workbench.engines.spec import specs

# Wide enough for Marlin's tiles, FP8's blocks and CUDA's attention kernels, on two ranks too.
SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": _MOE | {"num_experts": 8, "norm_topk_prob": True},
    "gpt_oss": {
        "head_dim": 64,
        "intermediate_size": 256,
        "sliding_window": 16,
        "max_position_embeddings": 131072,
    },
    "deepseek_v3": _MOE
    | {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        # The only sizes that the MLA kernels take.
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "q_lora_rank": 128,
        "num_key_value_heads": 4,
        "head_dim": None,
    },
    "qwen3_next": _MOE
    | {
        "shared_expert_intermediate_size": 256,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
# Past 1 GiB of weights the replay goes to a GPU by itself, and cuBLAS splits sums of this length.
_WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
# Exllama changes its arithmetic above 50 rows, so one prompt is longer than that, and the decode
# steps are shorter.
PROMPTS = [[(7 * n) % 250 + 3 for n in range(length)] for length in (80, 11)]
_ASK: dict[str, Any] = {"prompts": PROMPTS, "new_tokens": 4}
_VLLM = "engine=vllm,arg.max_model_len=256,arg.gpu_memory_utilization=0.3"
_SGLANG = "engine=sglang,arg.context_length=256,arg.mem_fraction_static=0.3"
_BLOCK = 128
_DOWN = f"{MLP}.down_proj"


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Path], wb.Result]  # given a folder for its checkpoints
    culprit: str | None = None  # of a planted fault; any other case must agree
    needs: tuple[str, ...] = ()  # engines and packages
    cards: int = 1
    rehearses: bool = True

    def obstacle(self, cards: int) -> str | None:
        """Why it cannot run with so many GPUs. With none, this is a rehearsal."""
        if not (cards or self.rehearses):
            return "it has no rehearsal on a CPU"
        if 0 < cards < self.cards:
            return f"it needs {self.cards} GPUs"
        for name in self.needs:
            if not (engine_python if name in specs() else find_spec)(name):
                return f"{name} is not installed"
        return None


def _model(family: str = "llama", **shape: Any) -> Any:
    return original(family, **SHAPE | FAMILIES.get(family, {}) | shape)


def _saved(model: Any, folder: Path) -> Path:
    for part in (model, byte_tokenizer()):
        part.save_pretrained(folder)
    return folder


def write_dense(family: str, folder: Path) -> Path:
    return _saved(_model(family), folder)


def _fp8_by_channel(weight: torch.Tensor) -> formats.Written:
    """vLLM's ModelOpt loader takes the scales only as a vector."""
    parts, dense = formats.fp8(weight, by_channel=True)
    return parts | {"weight_scale": parts["weight_scale"].flatten()}, dense


def _quantised(model: Any, folder: Path, name: str, **settings: Any) -> Path:
    """`settings` are added to the checkpoint's own."""
    model = twin(model, torch.float16 if name in ("gptq", "awq") else torch.bfloat16)
    if name == "gptq":
        write_gptq(model, folder, group_size=_BLOCK, tokenizer=byte_tokenizer(), **settings)
        return folder
    if name in formats.COMPRESSED:
        scheme = formats.preset(formats.COMPRESSED[name], ["Linear"], _BLOCK)
        return formats.compress(model, folder, scheme)
    writer: formats.Writer | None = _fp8_by_channel if name == "fp8-channel" else None
    if name == "fp8-block":
        writer = partial(formats.fp8_block, size=_BLOCK)
        settings["weight_block_size"] = [_BLOCK, _BLOCK]
    if name == "mxfp4":
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
        settings["modules_to_not_convert"] = [*kept, "lm_head"]
    formats.write(model, folder, name, writer)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@dataclass(frozen=True)
class _Runs:
    """The ways to run a case. The replay is on `device` too."""

    device: str

    def _compare(self, a: Any, b: Any, **options: Any) -> wb.Result:
        return wb.compare(a, b, **_ASK | {"replay_device": self.device} | options)

    def pair(self, family: str, a: str, b: str, folder: Path, **options: Any) -> wb.Result:
        return self._compare(a, b, model=write_dense(family, folder), **options)

    def kernels(self, a: str, b: str, folder: Path) -> wb.Result:
        return self._compare(a, b, model=_quantised(_model(), folder, "gptq", desc_act=True))

    def copy(self, family: str, name: str, b: str, folder: Path, **settings: Any) -> wb.Result:
        """The original against its quantised copy."""
        model = _model(family)
        dense, packed = _saved(model, folder / "dense"), folder / name
        _quantised(model, packed, name, **settings)
        a = wb.Config.parse(f"device={self.device},dtype=fp32").replace(model=str(dense))
        return self._compare(a, wb.Config.parse(b).replace(model=str(packed)))

    def gguf(self, kind: str, b: str, folder: Path) -> wb.Result:
        dense = _saved(_model(), folder / "dense")
        file = write_gguf(dense, folder / "model.gguf", kind)
        return self._compare(f"model={dense},device={self.device},dtype=fp32", f"model={file},{b}")

    def audit(self, shape: dict[str, Any], folder: Path) -> wb.Result:
        path = _saved(_model(**shape), folder)
        return wb.audit(f"device={self.device},dtype=bf16", model=path, **_ASK)

    def in_worker(self, fault: str, b: str, folder: Path) -> wb.Result:
        path = _saved(_model(), folder)
        a = wb.capture(f"device={self.device},dtype=bf16", model=path, **_ASK)
        return wb.compare(a, planted_trace(fault, b, path, a), replay_device=self.device)

    def miscompiled(self, folder: Path) -> wb.Result:
        model = _model().to(self.device)
        b = twin(model, torch.bfloat16)
        b.workbench_labels = ["planted fault"]
        return self._compare(model, torch.compile(b, backend=miscompiling))

    def live(self, family: str, plant: Callable[[Any], None] | None, folder: Path) -> wb.Result:
        model = _model(family).to(self.device)
        b = twin(model, torch.float16)
        b.workbench_labels = ["planted fault"] if plant else []
        if plant:
            plant(b)
        return self._compare(model, b)


def _one_percent(model: Any) -> None:
    change_output(model.get_submodule(_DOWN), lambda y: 1.01 * y)


def _overflow(model: Any) -> None:
    change_output(model.get_submodule(_DOWN), lambda y: y * 6e4 * 1e3 / 6e4 / 1e3)


def _one_expert(model: Any) -> None:
    experts = model.get_submodule(f"{MLP}.experts")
    forward = experts.forward
    experts.forward = lambda x, chosen, weights: forward(x, chosen, weights * (1 + (chosen == 3)))


def _transformers(runs: _Runs) -> Iterator[Case]:
    on = f"device={runs.device}"
    fp32, fp16, bf16 = (f"{on},dtype={dtype}" for dtype in ("fp32", "fp16", "bf16"))
    dense = partial(runs.pair, "llama")
    yield Case("cpu-cuda", partial(dense, "device=cpu,dtype=fp32", fp32))
    yield Case("fp16-bf16", partial(dense, fp16, bf16))
    yield Case("eager-sdpa", partial(dense, f"{bf16},attention=eager", bf16))
    yield Case("live", partial(runs.live, "llama", None))
    yield Case("audit", partial(runs.audit, _WIDE if runs.device == "cuda" else {}))
    yield Case("tp1-tp2", partial(dense, bf16, "tp=2,dtype=bf16"), cards=2)
    spread = partial(dense, bf16, "device=balanced,dtype=bf16")
    yield Case("one-card-spread", spread, cards=2, rehearses=False)
    for family in FAMILIES:
        yield Case(family, partial(runs.pair, family, fp32, bf16))
    for name in formats.COMPRESSED:
        yield Case(name, partial(runs.copy, "llama", name, bf16), needs=("compressed_tensors",))
    # transformers' kernels for these two come from the Hub, and this check is offline.
    for family, name in (("llama", "fp8-block"), ("gpt_oss", "mxfp4")):
        yield Case(f"{name}-dequantised", partial(runs.copy, family, name, bf16, dequantize=True))
    yield Case("compiled", partial(dense, fp32, f"{bf16},compile=inductor"))
    yield Case("planted-in-the-compiler", runs.miscompiled, "model.layers.0.mlp")
    yield Case("planted-in-worker", partial(runs.in_worker, "wrong projection", bf16), _DOWN)
    yield Case("planted-one-percent", partial(runs.live, "llama", _one_percent), _DOWN)
    yield Case("planted-overflow", partial(runs.live, "llama", _overflow), _DOWN)
    yield Case("planted-expert", partial(runs.live, "qwen3_moe", _one_expert), f"{MLP}.experts")


def _gptqmodel(runs: _Runs) -> Iterator[Case]:
    case = partial(Case, needs=("gptqmodel",))

    def side(kernel: str, on_a_cpu: str) -> str:
        ran = kernel if runs.device == "cuda" else on_a_cpu
        return f"device={runs.device},dtype=fp16,kernel={ran}"

    for a, b in (("marlin", "exllama"), ("gptq_torch", "gptq_triton")):
        yield case(f"{a}-{b}", partial(runs.kernels, side(a, "gptq_torch"), side(b, "torch_aten")))
    yield case("gptq", partial(runs.copy, "llama", "gptq", side("exllama", "gptq_torch")))
    yield case("awq", partial(runs.copy, "llama", "awq", side("awq_marlin", "awq_torch")))


def _vllm(runs: _Runs) -> Iterator[Case]:
    """A side is compiled, and first runs under its CUDA graphs, unless it says otherwise."""
    case = partial(Case, needs=("vllm",))
    a, b = f"device={runs.device},dtype=bf16", f"{_VLLM},dtype=bf16"
    for family in ("llama", *FAMILIES):
        yield case(f"vllm-{family}", partial(runs.pair, family, a, b))
    for name, family, more in (
        ("tp2", "llama", "tp=2"),
        ("expert-parallel", "qwen3_moe", "tp=2,arg.enable_expert_parallel=true"),
        ("pipeline-parallel", "llama", "arg.pipeline_parallel_size=2"),
    ):
        yield case(f"vllm-{name}", partial(runs.pair, family, a, f"{b},{more}"), cards=2)
    for name in ("gptq", *formats.WRITERS, *formats.COMPRESSED):
        run = partial(runs.copy, "gpt_oss" if name == "mxfp4" else "llama", name, _VLLM)
        needs = ("vllm", "compressed_tensors") if name in formats.COMPRESSED else ("vllm",)
        yield Case(f"vllm-{name}", run, needs=needs, rehearses=name != "mxfp4")
    for name in ("gptq", "fp8-block"):
        run = partial(runs.copy, "qwen3_moe", name, _VLLM)
        yield case(f"vllm-qwen3_moe-{name}", run, rehearses=False)
    yield case("vllm-planted", partial(runs.in_worker, "wrong projection", b), _DOWN)
    compiled = partial(runs.in_worker, "wrong when compiled", f"{b},arg.enforce_eager=false")
    yield case("vllm-planted-compiled", compiled, MLP)
    for name, more in (("eager", "arg.enforce_eager=true"), ("triton", "attention=triton_attn")):
        yield case(f"vllm-{name}", partial(runs.pair, "llama", a, f"{b},{more}"))


def _sglang(runs: _Runs) -> Iterator[Case]:
    """A side first runs under its CUDA graphs."""
    case = partial(Case, needs=("sglang",))
    a, b = f"device={runs.device},dtype=bf16", f"{_SGLANG},dtype=bf16"
    for family in ("llama", *FAMILIES):
        run = partial(runs.pair, family, a, b)
        yield case(f"sglang-{family}", run, rehearses=family in ("llama", "qwen3_moe"))
    yield case("sglang-tp2", partial(runs.pair, "llama", a, f"{b},tp=2"), cards=2)
    yield case("sglang-triton", partial(runs.pair, "llama", a, f"{b},attention=triton"))
    for name in ("gptq", "fp8-block"):
        yield case(f"sglang-{name}", partial(runs.copy, "llama", name, _SGLANG), rehearses=False)
    planted = partial(runs.in_worker, "wrong projection", f"{b},cuda_graphs=off")
    yield case("sglang-planted", planted, "model.layers.1.self_attn.o_proj")
    both = partial(runs.pair, "llama", f"{_VLLM},dtype=bf16", b)
    yield Case("vllm-against-sglang", both, needs=("vllm", "sglang"))


def _llama_cpp(runs: _Runs) -> Iterator[Case]:
    """It takes the build on the PATH. One that finds no GPU does not agree."""
    layers = f"arg.gpu_layers={99 if runs.device == 'cuda' else 0}"
    for name, kind, more in (
        ("f16", "F16", "arg.flash_attn=off"),
        ("q4_0", "Q4_0", "arg.flash_attn=on"),
        ("q8_0-cache", "Q8_0", "arg.flash_attn=on,kv_cache_dtype=q8_0"),
    ):
        yield Case(f"llama.cpp-{name}", partial(runs.gguf, kind, f"{layers},{more}"))


def gpu_cases(device: str) -> list[Case]:
    groups = (_transformers, _gptqmodel, _vllm, _sglang, _llama_cpp)
    return [case for group in groups for case in group(_Runs(device))]
