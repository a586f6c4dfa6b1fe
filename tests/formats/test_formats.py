"""Each reader against its format's own code, and the verdicts on each format."""

import dataclasses
import subprocess
import sys
from functools import partial

import pytest
import torch

import workbench as wb
from benchmarks import accuracy, formats
from benchmarks.format_cases import (
    DOWN,
    IN_MEMORY,
    StandIn,
    file_off,
    folded,
    format_cases,
    in_memory,
    kernel_off,
    loaded,
    original,
    rewrite,
    stand_in,
    stored,
)
from benchmarks.kinds import ATTENTION, MLP, twin
from benchmarks.models import prompts
from benchmarks.parts import change_output
from tests.conftest import gap_codes
from workbench.checkpoint.dequantised import Dequantised
from workbench.checkpoint.files import TensorsInMemory
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights, LiveWeights
from workbench.engines.devices import require_device
from workbench.float32 import float32_side
from workbench.formats.fp8 import with_block_scales
from workbench.formats.numbers import E2M1, E4M3, E5M2
from workbench.formats.on_loading import OnLoading
from workbench.formats.scaled import Scaled
from workbench.replay.results import Reason
from workbench.runner.sides import Side, read_sides

slow = pytest.mark.slow
ASK = {"prompts": prompts("llama"), "new_tokens": 2}
EXPERTS = f"{MLP}.experts"
CASES = {case.name: case for case in format_cases()}


@pytest.fixture(autouse=True)
def uncompiled():
    with formats.uncompiled():
        yield


def weights_in(folder):
    return CheckpointWeights(folder, empty_model(load_config(folder)))


def blamed(result):
    verdict = result.verdict
    return verdict.side, verdict.module, verdict.kind


def with_effective(trace, **settings):
    """The trace as an engine with these settings would have left it."""
    effective = trace.manifest.effective | settings
    trace.manifest = dataclasses.replace(trace.manifest, effective=effective)
    return trace


@pytest.mark.parametrize("number, dtype", [(E4M3, torch.float8_e4m3fn), (E5M2, torch.float8_e5m2)])
def test_rounding_to_fp8_is_torchs_own(number, dtype):
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float()
    values = values[values.abs() <= number.high]
    assert torch.equal(number.round(values), values.to(dtype).float())


def test_fp4_ties_go_to_the_even_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 9])
    assert E2M1.round(-ties).tolist() == [0, -1, -1, -2, -2, -4, -4, -6]


@pytest.mark.parametrize("name", formats.WRITERS)
def test_a_reader_gives_what_the_writer_meant_in_any_tile_and_on_the_second_device(name, tmp_path):
    model = original("gpt_oss" if name == "mxfp4" else "llama")
    meant, ours = formats.write(model, tmp_path, name), weights_in(tmp_path)
    packed = [key for key in ours.shapes if ours.is_packed(key)]
    assert len(packed) == (4 if name == "mxfp4" else 14) and ours.unread() == []
    for key in packed:
        torch.testing.assert_close(ours.read(key), meant[key], rtol=2e-3, atol=1e-7)
        assert torch.equal(ours.read(key, slice(1, 27)), ours.read(key)[1:27])
    if "fp8" not in name and "nvfp4" not in name:  # that device has no FP8
        require_device("lazy")
        tile = ours.on(torch.device("lazy")).read(key)
        assert tile.device.type == "lazy" and torch.allclose(tile.cpu(), ours.read(key))


@slow
@pytest.mark.parametrize("name", [*formats.COMPRESSED, "fp8-block", "mxfp4"])
def test_a_reader_gives_what_transformers_and_compressed_tensors_load(name, tmp_path):
    model = twin(original("gpt_oss" if name == "mxfp4" else "llama"), torch.bfloat16)
    ours, theirs = weights_in(formats.write_any(model, tmp_path, name)), loaded(tmp_path)
    theirs(torch.tensor([[5]]))  # compressed-tensors unpacks at first use
    packed = [key for key in ours.shapes if ours.is_packed(key)]
    assert len(packed) == (4 if name == "mxfp4" else 14)
    for key in packed:
        torch.testing.assert_close(
            ours.read(key), theirs.get_parameter(key).float(), rtol=8e-3, atol=0
        )


@slow
@pytest.mark.parametrize("name", IN_MEMORY)
def test_a_live_module_is_read_as_its_library_dequantises_it(name, tmp_path):
    model = in_memory(original(), name)
    module, key = model.get_submodule(DOWN), f"{DOWN}.weight"
    if name == "bnb-nf4":
        from bitsandbytes.functional import dequantize_4bit

        theirs = dequantize_4bit(module.weight.data, module.weight.quant_state)
    elif name == "bnb-int8":
        from bitsandbytes.functional import int8_vectorwise_dequant

        theirs = int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
    else:
        theirs = module.weight.dequantize()
    close = partial(torch.testing.assert_close, expected=theirs.float(), rtol=1e-2, atol=0)
    close(LiveWeights(model).read(key))
    if name.startswith("bnb"):
        model.save_pretrained(tmp_path)
        close(weights_in(tmp_path).read(key))
    model(torch.tensor([[5]]))  # a kernel may repack at first use
    close(LiveWeights(model).read(key))


@slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case_gets_its_verdict(case):
    score = accuracy.score(case)
    assert score.right["workbench"] and score.right_kind, score.summary
    assert score.right_explanation is not False, score.summary


@slow
def test_config_groups_and_ignore_patterns_in_a_worker(tmp_path):
    schemes = [("W4A16", r"re:.*mlp\..*_proj"), ("FP8_DYNAMIC", "Linear"), ("W8A8", DOWN)]
    groups = (formats.preset(name, [target]) for name, target in schemes)
    formats.compress(twin(original(), torch.bfloat16), tmp_path, *groups, ignore=("re:.*o_proj",))
    ours = weights_in(tmp_path)
    assert sum(map(ours.is_packed, ours.shapes)) == 12
    result = wb.audit("dtype=bf16", model=tmp_path, **ASK)
    assert result.verdict.status == "agree", result
    (ways,) = (check.detail for check in result.checks if "kernels" in check.name)
    assert (
        "6 modules with inputs rounded to FP8" in ways
        and "1 module with inputs rounded to int8" in ways
    )


@slow
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_quantised_experts_are_judged_and_held_against_the_original(family, tmp_path):
    model = original(family)
    formats.write(twin(model, torch.bfloat16), tmp_path, "fp8-block")
    assert wb.compare(model, loaded(tmp_path), **ASK).verdict.status == "agree"
    wrong = loaded(tmp_path)
    change_output(wrong.get_submodule(EXPERTS), lambda y: 1.2 * y)
    assert wb.compare(model, wrong, **ASK).verdict.module == EXPERTS
    key = [k for k in sorted(stored(tmp_path)) if "layers.1" in k and "experts.2" in k][-1]
    rewrite(tmp_path, {key: 2 * stored(tmp_path)[key]})
    result = wb.compare(model, loaded(tmp_path), **ASK)
    assert blamed(result) == ("b", EXPERTS, "quantization")
    assert "In expert 2" in result.verdict.summary


@slow
@pytest.mark.parametrize("most", [32, 2], ids=["from every token", "from one token"])
@pytest.mark.parametrize("factor, culprit", [(1, None), (1.2, EXPERTS)])
def test_experts_that_round_the_inputs_of_both_products(
    factor, culprit, most, tmp_path, monkeypatch
):
    monkeypatch.setattr("workbench.reference.readings._MOST_EXPERTS", most)
    model = original("qwen3_moe")
    formats.write(twin(model, torch.bfloat16), tmp_path, "fp8-block")
    side = loaded(tmp_path, dtype=torch.float32)

    def rounded(x):
        groups = x.unflatten(-1, (-1, 32))
        scales = groups.abs().amax(-1, True).clamp(min=1e-20) / 448
        return ((groups / scales).to(formats.FP8).float() * scales).flatten(-2)

    def kernel(experts, gain, x, chosen, weights):
        gate, up = torch.einsum("ti,tkoi->tko", rounded(x), experts.gate_up_proj[chosen]).chunk(
            2, -1
        )
        inner = rounded(experts.act_fn(gate) * up)
        return gain * torch.einsum("tki,tkoi,tk->to", inner, experts.down_proj[chosen], weights)

    for layer, gain in zip(side.model.layers, (1, factor)):
        layer.mlp.experts.forward = partial(kernel, layer.mlp.experts, gain)
    result = wb.compare(model, side, **ASK)
    assert (result.verdict.module, result.verdict.status == "agree") == (culprit, not culprit), (
        result
    )


@slow
def test_folded_factors_do_not_excuse_one_wrong_expert(tmp_path):
    model = original("qwen3_moe")
    other, factors = twin(model, torch.float32), torch.linspace(0.5, 2, 64)
    for layer in other.model.layers:
        layer.post_attention_layernorm.weight.div_(factors)
        layer.mlp.gate.weight.mul_(factors)
        layer.mlp.experts.gate_up_proj.mul_(factors)
    for gain, culprit in ((1, None), (2, EXPERTS)):
        other.get_submodule(EXPERTS).down_proj[3].mul_(gain)
        formats.write(twin(other, torch.bfloat16), tmp_path / str(gain), "fp8-block")
        result = wb.compare(model, loaded(tmp_path / str(gain)), **ASK)
        assert (result.verdict.module, result.verdict.status == "agree") == (
            culprit,
            not culprit,
        ), result


@slow
def test_a_folded_copy_can_be_either_side():
    model = original()
    assert wb.compare(stand_in(folded(model), "awq"), model, **ASK).verdict.status == "agree"


@slow
def test_an_unknown_way_to_round_inputs_is_a_gap_and_no_accusation():
    model = original()
    side = stand_in(model, "modelopt-nvfp4")
    for kernel in (m for m in side.modules() if isinstance(m, StandIn)):
        kernel.inputs = _coarse
    result = wb.compare(model, side, **ASK)
    assert result.verdict.status == "inconclusive", result
    assert result.gaps[0].code is Reason.OTHER_INPUT_ROUNDING


@slow
def test_the_suspect_is_the_module_that_could_not_be_judged():
    model = original()
    side = stand_in(model, "modelopt-nvfp4")
    side.get_submodule(DOWN).inputs = _coarse
    verdict = wb.compare(model, side, **ASK).verdict
    assert (verdict.status, verdict.module) == ("inconclusive", DOWN)


def _coarse(x):
    step = x.abs().amax(-1, True).clamp(min=1e-20) / 15
    return (x / step).round() * step


@slow
def test_an_unknown_format_is_a_named_gap():
    model = original()
    side = stand_in(folded(model), "awq")
    side.config.quantization_config = {"quant_method": "hqq"}
    result = wb.compare(model, side, **ASK)
    assert (result.verdict.status, result.findings) == ("inconclusive", []), result
    assert "cannot dequantise hqq weights" in result.verdict.summary and result.harm.kl > 0


@slow
def test_the_trace_of_a_model_that_was_quantised_in_memory_is_a_gap(tmp_path):
    model = original()
    model.save_pretrained(tmp_path)
    trace = wb.capture(in_memory(model, "bnb-nf4"), **ASK)
    result = wb.compare(model, trace, model=tmp_path)
    assert (result.verdict.status, result.findings) == ("inconclusive", []), result
    assert Reason.UNREAD_WEIGHTS in gap_codes(result)


@slow
def test_a_cache_with_scales_is_modelled_and_one_that_ignores_them_is_named(tmp_path):
    model = original()
    attention = model.get_submodule(ATTENTION)
    attention.v_proj.weight.mul_(2**11)
    attention.o_proj.weight.mul_(2**-11)
    formats.write(twin(model, torch.bfloat16), tmp_path, "fp8-block")
    fp8 = wb.Config(kv_cache_dtype="fp8")
    unscaled = wb.capture(Side(fp8, loaded(tmp_path)), **ASK)
    scales = {"k_scale": torch.tensor(0.05), "v_scale": torch.tensor(32.0)}
    rewrite(tmp_path, {f"{ATTENTION}.{name}": scale for name, scale in scales.items()})
    assert wb.compare(model, Side(fp8, loaded(tmp_path)), **ASK).verdict.status == "agree"
    digest = dataclasses.replace(unscaled.manifest.model, checkpoint_digest=None)
    unscaled.manifest = dataclasses.replace(unscaled.manifest, model=digest)
    result = wb.compare(model, unscaled, model=tmp_path)
    assert blamed(result) == ("b", ATTENTION, "quantization")
    assert result.findings[0].pattern == ("cache_scales_ignored",)


@slow
def test_a_cache_that_compressed_tensors_rounds_by_itself(tmp_path):
    model, cache = original(), {"num_bits": 8, "type": "float", "strategy": "tensor"}
    scheme = formats.preset("W8A16", ["Linear"])
    formats.compress(twin(model, torch.bfloat16), tmp_path, scheme, kv_cache_scheme=cache)
    result = wb.compare(model, loaded(tmp_path), **ASK)
    assert result.trace_b.manifest.effective["kv_cache_dtype"] == "fp8"
    assert result.verdict.status == "agree", result


@slow
@pytest.mark.parametrize("dtype", ["nvfp4", "int8_per_token_head"])
def test_a_cache_that_is_not_modelled_is_a_gap(dtype):
    model = original()
    trace = wb.capture(Side(wb.Config(kv_cache_dtype="fp8"), model), **ASK)
    result = wb.compare(model, with_effective(trace, kv_cache_dtype=dtype))
    assert (result.verdict.status, result.findings) == ("inconclusive", []), result
    unjudged = result._case.evidence.results["b"].values()
    assert {one.reason for one in unjudged if one.state == "unjudged"} == {Reason.UNMODELLED_CACHE}


@pytest.mark.parametrize(
    "name, engine",
    [
        ("awq", "gptqmodel"),
        ("fp8-block", "transformers"),
        ("fp8-static", "vllm"),
        ("modelopt-nvfp4", "vllm"),
    ],
)
def test_an_installed_engine_is_picked_for_the_format(name, engine, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.runner.sides.engine_python", lambda engine: "python")
    formats.write(original(), tmp_path, name)
    assert read_sides(["dtype=bf16"], tmp_path)[0].config.engine == engine


def test_an_audit_passes_no_argument_of_another_engine_to_transformers(tmp_path):
    model = original()
    formats.write(model, tmp_path, "awq")
    trace = wb.capture(model, **ASK)
    trace.manifest.model.config["quantization_config"] = {"quant_method": "hqq"}
    (side,) = read_sides(["engine=vllm,arg.max_model_len=64,arg.trust_remote_code=false"], tmp_path)
    assert float32_side(side, trace, torch.device("cpu"))[0].config.args == {
        "trust_remote_code": "false"
    }


@slow
@pytest.mark.parametrize(
    "place, factor", [(slice(0, 4), 1.8), ((5, 1), 0), ((slice(None), 1), 0), (5, 0.25)]
)
def test_a_few_damaged_scales_are_no_rounding(place, factor, tmp_path):
    model, key = original(), f"{DOWN}.weight_scale"
    scales = stored(formats.write_any(twin(model, torch.bfloat16), tmp_path, "ct-w4a16"))[key]
    scales[place] *= factor
    rewrite(tmp_path, {key: scales})
    assert blamed(wb.compare(model, loaded(tmp_path), **ASK)) == ("b", DOWN, "quantization")


@slow
@pytest.mark.parametrize("source, status", [("up_proj", "agree"), ("gate_proj", "diverge")])
def test_a_fold_between_two_linears_alone_must_pass_no_activation(source, status, tmp_path):
    model = original()
    other, factors = twin(model, torch.float32), torch.linspace(0.4, 2.5, 128)
    other.get_submodule(f"{MLP}.{source}").weight.div_(factors[:, None])
    other.get_submodule(DOWN).weight.mul_(factors)
    side = loaded(formats.write_any(twin(other, torch.bfloat16), tmp_path, "ct-w8a16"))
    assert wb.compare(model, side, **ASK).verdict.status == status


def test_blocks_on_loading_are_cut_from_each_ranks_fused_shards():
    chance = torch.Generator().manual_seed(0)
    q, k = (torch.randn(rows, 200, generator=chance) for rows in (384, 128))
    tensors = TensorsInMemory({"q.weight": q, "k.weight": 3 * k})
    layout = OnLoading(
        "fp8_per_block", dict.fromkeys("qk", "qk"), shards=dict.fromkeys("qk", (2, 1))
    )
    on_ranks = [formats.fp8_block(torch.cat(p), 128)[1] for p in zip(q.chunk(2), (3 * k).chunk(2))]
    for name, rows in (("q", slice(0, 192)), ("k", slice(192, None))):
        wanted = torch.cat([weight[rows] for weight in on_ranks])
        torch.testing.assert_close(Dequantised(tensors, layout).read(f"{name}.weight"), wanted)


@slow
@pytest.mark.parametrize("part", ["self_attn.v_proj.bias", "mlp.down_proj.weight"])
def test_a_fold_does_not_excuse_what_has_vanished(part, tmp_path):
    model = original("qwen2")
    other, name = folded(model), f"model.layers.1.{part}"
    other.get_parameter(name)[: 32 if "bias" in part else 1] = 0
    side = loaded(formats.write_any(twin(other, torch.bfloat16), tmp_path, "ct-w4a16"))
    assert wb.compare(model, side, **ASK).verdict.module == name.rpartition(".")[0]


@slow
def test_a_loader_that_dequantises_wrongly_is_blamed_and_not_the_reference(tmp_path):
    formats.write(twin(original(), torch.bfloat16), tmp_path, "fp8-block")
    side = loaded(tmp_path)
    side.get_submodule(DOWN).weight.data[:32] *= 1.2
    for result in (wb.audit(side, **ASK), wb.compare(loaded(tmp_path), side, **ASK)):
        assert blamed(result)[:2] == ("b", DOWN), result


@slow
def test_the_reproducer_of_a_kernel_that_rounds_its_inputs_fails_only_the_record(tmp_path):
    built = kernel_off("ct-nvfp4", 0.2)
    script = wb.compare(built.a, built.b, **ASK).to_reproducer(tmp_path) / "reproduce.py"
    lines = subprocess.run([sys.executable, script], capture_output=True, text=True).stdout
    assert [line.split()[-1] for line in lines.splitlines()[1:]] == ["ok", "ok", "MISMATCH"]


@slow
def test_no_cure_is_sought_for_a_wrong_file():
    built = file_off("ct-w4a16", 1)
    assert "quantise that module again" in wb.compare(built.a, built.b, **ASK).find_cure().obstacle


@slow
def test_one_damaged_row_deep_in_a_block_is_no_fold(tmp_path):
    model, name = original("qwen2_moe"), f"{MLP}.shared_expert.up_proj"
    other = twin(model, torch.bfloat16)
    other.get_submodule(name).weight[5] *= 1.5
    formats.write(other, tmp_path, "fp8-block")
    assert blamed(wb.compare(model, loaded(tmp_path), **ASK)) == ("b", name, "quantization")


@slow
def test_fp8_experts_that_are_all_a_little_too_large_do_not_agree(tmp_path):
    """No token is past the floor of quantised experts."""
    formats.write(twin(original("qwen3_moe"), torch.bfloat16), tmp_path, "fp8-block")
    side = loaded(tmp_path)
    assert wb.audit(side, **ASK).verdict.status == "agree"
    change_output(side.get_submodule(EXPERTS), lambda y: 1.04 * y)
    verdict = wb.audit(side, **ASK).verdict
    assert verdict.status != "agree" and verdict.module == EXPERTS


@slow
@pytest.mark.parametrize("name", ["awq", "fp8-channel"])
def test_a_quantised_linear_that_is_a_little_too_large_does_not_agree(name):
    """No token is past the floor of a quantised linear."""
    case = kernel_off(name, 0.02)
    verdict = wb.compare(case.a, case.b, **ASK).verdict
    assert verdict.status != "agree" and verdict.module == DOWN


@slow
@pytest.mark.parametrize("gain", [1.02, 1.035])
def test_a_bias_in_decode_matters_though_the_sides_stay_close(gain):
    side = stand_in(original(), "fp8-block")
    change_output(side.get_submodule(DOWN), lambda y: y * (gain if y.shape[1] == 1 else 1))
    result = wb.audit(side, prompts=prompts("llama"), new_tokens=12)
    assert result.verdict.status != "agree" and result.verdict.module == DOWN


@slow
def test_a_wrong_scale_in_one_block_of_experts_does_not_agree(tmp_path):
    model = twin(original("qwen3_moe", hidden_size=384), torch.bfloat16)
    formats.write(model, tmp_path, "fp8-block")
    side = loaded(tmp_path)
    assert wb.audit(side, **ASK).verdict.status == "agree"
    gains = torch.where(torch.arange(384) >= 256, 1.03, 1).bfloat16()
    change_output(side.get_submodule(EXPERTS), lambda y: gains * y)
    verdict = wb.audit(side, **ASK).verdict
    assert verdict.status != "agree" and verdict.module == EXPERTS


@pytest.mark.parametrize("first", [0, 5])
def test_a_weight_that_is_made_in_parts_has_every_value_and_its_own_scale(monkeypatch, first):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(16, 16)
    scales = torch.rand(6, 3)
    spread = scales.repeat_interleave(3, 0).repeat_interleave(6, 1)[:16, :16]
    monkeypatch.setattr("workbench.formats.numbers.CACHED", 2 * 16)
    weight = Scaled(E4M3, codes[first:], scales, (3, 6), first).weight()
    expected = (codes.float() * spread)[first:]
    torch.testing.assert_close(weight, expected, rtol=0, atol=0, equal_nan=True)


def test_blocks_are_rounded_again_whole_however_the_weight_is_cut(monkeypatch):
    weight, again = torch.randn(50, 40), with_block_scales([], (16, 16))[0].weights
    whole = again(weight)
    monkeypatch.setattr("workbench.formats.numbers.CACHED", 20 * 40)
    assert torch.equal(again(weight), whole) and not torch.equal(whole, weight)
