"""What a server computes in, and what its logprobs are then held to."""

# ruff: noqa: F811

import copy

import gguf
import pytest
import torch

import workbench as wb
from benchmarks.tiny import tiny_model
from tests.engines.endpoint.test_endpoint import asked, saved, serve  # noqa: F401
from workbench.crosschecks.emulated import GgufTypes, gguf_types, in_blocks, in_fp8
from workbench.engines.endpoint.client import Client
from workbench.engines.endpoint.precision import Precision, told
from workbench.metrics.resolution import logit_dtype, reporting_error

VLLM_INFO = "/server_info?config_format=json"
METRICS = (
    '# HELP\nvllm:cache_config_info{block_size="16",cache_dtype="fp8",mamba_cache_dtype="x"} 1'
)


def vllm_info(dtype, quantization=None):
    model = {"dtype": f"torch.{dtype}", "quantization": quantization}
    return {VLLM_INFO: {"vllm_config": {"model_config": model}}}


def gguf_file(bits, name="m.gguf"):
    card = {"meta": {"n_params": 10**6, "size": int(bits * 10**6 / 8)}}
    return {"card": card, "pages": {"/props": {"model_path": f"/bf16/{name}"}}}


@pytest.fixture
def changed(saved):
    """The served model in float32, with its matrices rounded, and one of them scaled."""

    def change(rounding=lambda weight: weight, gain=1.0, part=""):
        model = copy.deepcopy(saved[1]).float()
        for name, weight in model.named_parameters():
            if weight.ndim == 2 and part in name:
                weight.data = rounding(weight.data)
        model.model.layers[1].mlp.down_proj.weight.data *= gain
        return model

    return change


def judged(side, asked):
    """Whether it is accused, and else what is left open."""
    result = wb.audit(side, **{**asked, "new_tokens": 6})
    if result.verdict.status in ("diverge", "collapse"):
        return "accused"
    if result.verdict.status == "inconclusive":
        return result.gaps[0].subject.removesuffix(" of this run")
    return result.verdict.status


@pytest.mark.parametrize(
    ("dialect", "settings", "expected"),
    [
        ("plain", {}, {"dtype": "bfloat16", "unknown": "dtype+weights"}),
        ("vllm", {"pages": vllm_info("float16")}, {"dtype": "float16", "unknown": None}),
        ("vllm", {"pages": {"/metrics": METRICS}}, {"kv_cache_dtype": "fp8"}),
        (
            "sglang",
            {"pages": {"/get_server_info": {"dtype": "half", "quantization": "fp8"}}},
            {"dtype": "float16", "served_quantization": "fp8"},
        ),
        ("sglang", {"pages": {"/server_info": {"dtype": "auto"}}}, {"unknown": "dtype"}),
        ("llamacpp", gguf_file(16.1, "M-F16.gguf"), {"dtype": "float16", "unknown": "cache"}),
        ("llamacpp", gguf_file(16.1, "m.bf16.gguf"), {"dtype": "bfloat16", "unknown": "cache"}),
        ("llamacpp", gguf_file(16.1), {"unknown": "dtype+cache"}),
        ("llamacpp", gguf_file(4.5, "m-f16.gguf"), {"bits_per_weight": "4.5000"}),
    ],
)
def test_a_server_tells_its_precision(serve, dialect, settings, expected):
    client = Client(serve(dialect, **settings).url, None)
    precision = told(client, client.call("models")["data"][0])
    assert {key: precision.effective().get(key) for key in expected} == expected
    assert Precision.recorded(precision.effective()) == precision


@pytest.mark.parametrize(
    ("gain", "settings", "expected"),
    [
        (1.0, {}, "agree"),
        (1.03, {}, "the dtype"),
        (1.03, {"pages": vllm_info("float16")}, "accused"),
        (1.25, {}, "the quantisation"),
        (1.25, {"pages": vllm_info("bfloat16")}, "accused"),
        (3.0, {}, "accused"),
    ],
)
@pytest.mark.slow
def test_an_unknown_precision_neither_clears_nor_accuses(
    serve, asked, changed, gain, settings, expected
):
    assert judged(serve(model=changed(gain=gain), **settings).side, asked) == expected


def test_answers_that_scatter_show_a_coarse_dtype(serve, asked, changed):
    noise = torch.Generator().manual_seed(0)
    mock = serve(model=changed(), report=lambda x: x + 0.008 * torch.randn(len(x), generator=noise))
    assert judged(mock.side, asked) == "agree"
    assert judged(f"{mock.side},dtype=fp16", asked) == "accused"


def test_a_server_that_quantises_as_it_loads_is_not_accused(serve, asked, changed):
    for pages in ({}, vllm_info("bfloat16", "fp8")):
        mock = serve(model=changed(in_fp8, part="layers").bfloat16(), pages=pages)
        assert judged(mock.side, asked) == "the quantisation"
    mock.wrong = "always"
    assert judged(mock.side, asked) == "accused"


@pytest.mark.parametrize(
    ("bits", "gain", "expected"),
    [(4, 1.0, "agree"), (4, 1.3, "accused"), (4.3, 1.0, "the quantisation"), (4.3, -3, "accused")],
)
def test_four_bits_are_told_from_a_fault(serve, asked, changed, bits, gain, expected):
    model = changed(lambda weight: in_blocks(weight, bits), gain)
    size = sum(w.numel() * (4.5 if w.ndim == 2 else 32) for w in model.parameters()) / 8
    card = {"meta": {"n_params": model.num_parameters(), "size": int(size)}}
    assert judged(serve(model=model, card=card).side, asked) == expected


@pytest.mark.parametrize("report", [lambda x: x.double().round(decimals=2), torch.Tensor.bfloat16])
@pytest.mark.slow
def test_rounded_logprobs_agree_and_hide_no_fault(serve, asked, changed, report):
    side = serve(model=changed(), report=report).side
    assert judged(side, asked) == judged(f"{side},dtype=fp32", asked) == "agree"
    side = serve(model=changed(gain=1.03), report=report).side
    assert judged(f"{side},dtype=fp32", asked) == "accused"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("size", [1, 20])
def test_logprobs_show_the_dtype_of_their_logits(dtype, size):
    exact = torch.randn(8, 500, generator=torch.Generator().manual_seed(0)) + size
    logprobs, ids = exact.to(getattr(torch, dtype)).float().log_softmax(-1).topk(20)
    blur = reporting_error(logprobs)
    assert not blur.any()
    assert logit_dtype(logprobs, exact.gather(1, ids), blur) == {"float32": None}.get(dtype, dtype)


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_blocks_are_rounded_as_gguf_does(bits):
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[0], kind = 0, gguf.GGMLQuantizationType[f"Q{bits}_0"]
    theirs = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
    assert torch.equal(in_blocks(weight, bits), torch.from_numpy(theirs))


def test_a_tied_head_is_counted_once():
    model = tiny_model("llama", tie_word_embeddings=True)
    stored = sum(w.numel() * (32 if w.ndim == 1 else 4.5) for w in model.parameters())
    bits = (stored + 4 * model.lm_head.weight.numel()) / model.num_parameters()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # as in a reference
    assert gguf_types(model, bits)[0] == [GgufTypes(4, 8, 8)]


def test_a_finer_head_is_not_taken_for_finer_layers(saved):
    model, total = saved[1], saved[1].num_parameters()
    sizes = {n: 32 if w.ndim == 1 else 4.5 for n, w in model.named_parameters()}
    sizes["lm_head.weight"] = 8.5
    bits = sum(w.numel() * sizes[n] for n, w in model.named_parameters()) / total
    plain, coarsest = gguf_types(model, bits)
    assert (plain, coarsest.layers) == ([GgufTypes(4, 4, 8)], 4)
