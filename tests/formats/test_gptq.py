import json
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import workbench as wb
from benchmarks.models import TRAINED, base, prompts
from benchmarks.planting import planted_trace
from benchmarks.rtn import write_gptq
from benchmarks.tiny import byte_tokenizer, tiny_model
from tests.conftest import IDS, ROOT, gap_codes, save
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights
from workbench.engines.locations import engine_python
from workbench.formats.gptq import BITS, pack, unpack
from workbench.metrics.findings import Code
from workbench.reference.rounded import misfit
from workbench.reference.sources import Sources
from workbench.search.what_if import split_sum

slow = pytest.mark.slow
WRITTEN = {
    "2-bit": {"bits": 2, "group_size": 16, "sym": False, "desc_act": False},
    "3-bit": {"bits": 3, "group_size": 32, "sym": False, "desc_act": True},
    "4-bit-v2": {"bits": 4, "group_size": -1, "sym": False, "desc_act": True, "format": "gptq_v2"},
    "mixed": {
        "bits": 4,
        "group_size": 32,
        "desc_act": True,
        "dynamic": {r"+:.*\.mlp\..*": {"bits": 8, "group_size": 64}, r"-:.*\.k_proj": {}},
    },
}


AWQ = {"method": "awq", "format": "gemm", "bits": 4, "group_size": 32, "sym": False}


@pytest.mark.parametrize("bits", BITS)
def test_codes_are_one_little_endian_stream_of_bits(bits):
    codes = torch.randint(2**bits, (64, 1), generator=torch.Generator().manual_seed(bits))
    stream = sum(code << (bits * n) for n, code in enumerate(codes[:, 0].tolist()))
    words = pack(codes, bits)
    assert int.from_bytes(words.numpy().tobytes(), "little") == stream
    assert torch.equal(unpack(words, bits).long(), codes)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    source = save(
        tiny_model("llama", num_hidden_layers=1, num_key_value_heads=4), folder / "source"
    )
    cases = json.dumps(
        {str(folder / name): settings for name, settings in (WRITTEN | {"awq": AWQ}).items()}
    )
    env = {**os.environ, "GPTQMODEL_CPU_WORKERS": "2", "TORCHDYNAMO_DISABLE": "1"}
    command = [
        engine_python("gptqmodel"),
        ROOT / "tests" / "write_with_gptqmodel.py",
        source,
        cases,
    ]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@slow
@pytest.mark.parametrize("name", WRITTEN)
def test_our_dequantiser_reads_what_gptqmodel_wrote(written, name):
    ours = CheckpointWeights(written / name, empty_model(load_config(written / name)))
    theirs = load_file(written / f"{name}.dense")
    assert len(theirs) == 7 - (name == "mixed")
    assert len(list((written / name).glob("*.safetensors"))) > 1
    for key, weight in theirs.items():
        torch.testing.assert_close(ours.read(key), weight, rtol=1e-3, atol=1e-6)
        assert torch.equal(ours.read(key, slice(8, 24)), ours.read(key)[8:24])
    assert wb.check(written / name).ok, wb.check(written / name)
    original = CheckpointWeights(written / "source", empty_model(load_config(written / name)))
    sources = Sources({"a": original, "b": ours}, {}, ours.shapes, set())
    assert [misfit(sources, "b", key) for key in theirs] == [None] * len(theirs)
    assert ours.unread() == []


@slow
def test_an_awq_checkpoint_from_gptqmodel_is_read_runs_and_is_faithful(written):
    ours = CheckpointWeights(written / "awq", empty_model(load_config(written / "awq")))
    theirs = load_file(written / "awq.dense")
    assert len(theirs) == 7
    for key, weight in theirs.items():
        torch.testing.assert_close(ours.read(key), weight, rtol=1e-2, atol=1e-6)
    sides = (f"model={written / name}" for name in ("source", "awq"))
    result = wb.compare(*sides, prompts=IDS[:1], new_tokens=2)
    assert result.trace_b.manifest.effective["engine"] == "gptqmodel"
    assert result.verdict.status == "agree", result
    assert "a factor for each channel" in repr(result) and Code.GENERATION in gap_codes(
        result, False
    )


def quantised_smollm2(folder, **settings):
    AutoTokenizer.from_pretrained(TRAINED["smollm2"]).save_pretrained(folder)
    return write_gptq(base("smollm2"), folder, group_size=64, **settings)


@slow
def test_two_real_kernels_agree_on_4_bit_smollm2(tmp_path):
    """Notebook 4 has a symmetric checkpoint, and notebook 9 the harm of rounding all layers."""
    model = quantised_smollm2(tmp_path, sym=False, v2=True, desc_act=True)
    rest = "device=cpu,layers=6"
    sides = (f"kernel={kernel},{rest},dtype=bf16" for kernel in ("gptq_torch", "gptq_torch_aten"))
    result = wb.compare(*sides, model=model, prompts=prompts("smollm2")[:1], new_tokens=2)
    assert result.verdict.status == "agree", result
    assert result.table.error.max() > 0
    ran = result.table.set_index("module").loc["model.layers.0.mlp.up_proj"]
    assert ran.kernel_a.startswith("TorchLinear") and ran.kernel_b == "TorchAtenLinear (inference)"
    wrong = planted_trace("g idx ignored", f"kernel=gptq_torch,{rest}", model, result.trace_a)
    result = wb.compare(result.trace_a, wrong)
    verdict = result.verdict
    assert (verdict.status, verdict.module) == ("collapse", "model.layers.0.self_attn.q_proj")
    assert result.findings[0].pattern == ("act_order",)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = tiny_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=2)
    folder = write_gptq(
        model, tmp_path_factory.mktemp("small"), desc_act=True, tokenizer=byte_tokenizer()
    )
    return folder, wb.capture(
        "kernel=gptq_torch,dtype=fp16", model=folder, prompts=IDS, new_tokens=2
    )


@slow
def test_marlin_on_a_cpu_fails_and_lists_what_can_run(small):
    verdict = wb.compare(small[1], "kernel=marlin,device=cpu", model=small[0]).verdict
    assert (verdict.status, verdict.kind, verdict.side) == ("failed", "load", "b")
    assert "gptq_torch_aten" in verdict.summary


@slow
def test_a_copy_that_lost_its_g_idx_is_explained(small, tmp_path):
    shutil.copytree(small[0], tmp_path, dirs_exist_ok=True)
    tensors, name = load_file(small[0] / "model.safetensors"), "model.layers.1.mlp.down_proj"
    tensors[f"{name}.g_idx"] = tensors[f"{name}.g_idx"].sort().values
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    found = wb.compare(small[1], f"model={tmp_path},kernel=gptq_torch,dtype=fp16").findings[0]
    assert (found.side, found.module, found.pattern) == ("b", name, ("act_order",))


@slow
def test_audit_and_what_if_of_a_quantised_trace(small, cli):
    assert wb.audit(small[1]).verdict.status == "agree"
    risks = wb.what_if(small[1], sms=72)
    assert risks.module[0].endswith("down_proj") and risks.partial_sums[0] == 8
    assert risks.error_fp16[0] > risks.error_fp32[0]
    assert set(wb.what_if(small[1], sms=1).partial_sums) == {1}
    for wrong, cause in (({"tp": 7}, "does not divide"), ({"prompts": [[9]]}, "its own prompts")):
        with pytest.raises(wb.UsageError, match=cause):
            wb.what_if(small[1], sms=72, **wrong)
    with pytest.raises(wb.UsageError, match="--level full"):
        wb.what_if(base("llama"), sms=72, prompts=IDS, new_tokens=1, level="fingerprint")
    few = {"model": small[1].manifest.model.name, "prompts": IDS[:1], "only_tokens": "0-3"}
    assert set(wb.what_if("engine=gptqmodel,dtype=fp16", sms=72, **few).module) == set(risks.module)
    status, out, _ = cli("what-if", small[1].path, "--sms", 72, "--tp", 2)
    assert status == 0 and out.startswith("emulation")


def test_partial_sums_in_16_bits_can_overflow_where_the_total_does_not():
    x = torch.cat([torch.full((1, 256), 300.0), torch.full((1, 256), -300.0)], 1)
    narrow, wide, pieces, peak = split_sum(x, torch.ones(1, 512), torch.zeros(1).long(), 1, sms=4)
    assert (narrow.item(), wide.item(), pieces, peak) == (float("inf"), 0, 4, 76800)


@slow
def test_settings_in_their_own_file_alone_still_load_the_weights(small, tmp_path):
    shutil.copytree(small[0], tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = wb.compare(small[1], f"model={tmp_path},kernel=gptq_torch,dtype=fp16")
    assert (result.verdict.status, result.table.error.max(), result.gaps) == ("agree", 0, [])
