"""Real builds of llama.cpp, on tiny random models that its own script converted."""

import json
import shutil
import subprocess

import gguf
import pytest
import torch

import workbench as wb
from benchmarks.llama_cpp import files
from benchmarks.llama_cpp.bugs import bugs
from benchmarks.llama_cpp.sweep import ASK, USUAL, against_original, audited, file_of, folder_of
from benchmarks.tiny import byte_tokenizer
from tests.checkpoint.test_gguf import edited
from workbench.checkpoint.gguf.view import view_of
from workbench.engines.llama_cpp.dense_copy import quantize_flags
from workbench.metrics.findings import Code

pytestmark = pytest.mark.slow
DOWN = "model.layers.1.mlp.down_proj"


def agrees(result):
    assert result.verdict.status == "agree", result
    return result


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "Q4_K_M"),
        ("mistral", "BF16"),
        ("mixtral", "F16"),
        ("qwen2", "Q5_1"),
        ("qwen3", "F16"),
        ("qwen3_moe", "Q4_K_M"),
        ("gemma2", "Q8_0"),
        ("phi3", "F16"),
        ("gpt_oss", "Q8_0"),
    ],
)
def test_a_healthy_conversion_agrees_and_recording_changes_no_logit(family, kind):
    result = agrees(against_original(family, kind))
    assert [s.unhooked_error for s in result.trace_b.manifest.sequences] == [0, 0]


def test_the_language_model_of_an_image_text_model_is_held_against_the_whole(tmp_path):
    from transformers import (
        AutoConfig,
        AutoModelForCausalLM,
        Gemma3Config,
        Gemma3ForConditionalGeneration,
    )

    text = AutoConfig.from_pretrained(folder_of("gemma3_text")).to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4)
    model = Gemma3ForConditionalGeneration(config)
    alone = AutoModelForCausalLM
    source = alone.from_pretrained(folder_of("gemma3_text")).model.state_dict()
    model.model.language_model.load_state_dict(source)
    whole = files.saved(model, tmp_path / "whole")
    agrees(wb.compare(f"model={whole},dtype=fp32", f"model={file_of('gemma3_text')}", **ASK))


@pytest.mark.parametrize(
    ("family", "pairs"),
    [
        ("llama", "arg.flash_attn=off,arg.ubatch_size=20"),
        ("llama", "arg.flash_attn=on,kv_cache_dtype=q4_0"),
        ("llama", f"arg.fa=on,arg.ctk=q8_0,build={files.build(7423)}"),  # it rotates nothing
    ],
)
def test_healthy_attention_agrees(family, pairs):
    agrees(audited(family, "Q8_0", pairs))


def test_a_bug_between_two_builds_has_its_side_module_and_cause():
    """llama.cpp 17945, which is real."""
    result = (bug := bugs()[17945]).result()
    assert (result.verdict.side, result.verdict.module) == ("b", bug.module), result
    assert any(key.startswith("rope_parameters.mscale") for key in result.findings[0].causes)


def test_a_bug_of_one_back_end_has_its_module():
    """llama.cpp 28637, which is real: Vulkan's smallest tile is wrong on narrow subgroups."""
    result = (bug := bugs()[28637]).result()
    assert (result.verdict.side, result.verdict.module) == ("b", bug.module), result
    assert {finding.module.rpartition(".")[2] for finding in result.findings} == {"gate"}
    assert result.trace_b.modules[result.verdict.module].device == "Vulkan0"


def build_that_runs(file, folder, only_with=""):
    """A planted fault: a build that runs another file than it is given."""
    script = folder / "llama-server"
    real = files.NEWEST / "bin" / "llama-server"
    script.write_text(
        f'#!/bin/bash\n[[ $1 == --model && "$*" == *"{only_with}"* ]] && '
        f'exec {real} --model {file} "${{@:3}}"\nexec {real} "$@"\n'
    )
    script.chmod(0o755)
    return folder


def changed_down(change):
    def edit(name, data, kind):
        if name == "blk.1.ffn_down.weight":
            values = change(torch.from_numpy(gguf.dequantize(data, kind)))
            return gguf.quantize(values.numpy(), kind)
        return data

    return edit


@pytest.mark.parametrize("change", [lambda w: 1.02 * w, lambda w: w + 0.02 * w.roll(1, 0)])
def test_a_kernel_that_is_two_percent_off_is_named(change, tmp_path):
    wrong = edited(file_of("llama", "Q8_0"), tmp_path / "wrong.gguf", changed_down(change))
    verdict = audited("llama", "Q8_0", f"build={build_that_runs(wrong, tmp_path)}").verdict
    assert (verdict.status, verdict.module) == ("diverge", DOWN), verdict


def test_triage_reduces_a_pasted_command_and_never_runs_its_program(tmp_path):
    file = file_of("llama", "Q8_0")
    wrong = edited(file, tmp_path / "wrong.gguf", changed_down(lambda w: 3 * w))
    (trap := tmp_path / "bin" / "llama-server").parent.mkdir()
    trap.write_text(f"#!/bin/sh\ntouch {tmp_path / 'ran'}\n")
    trap.chmod(0o755)
    side = wb.Config.parse(f"{trap} -m {file} -c 1024 -t 1 -np 2 -ub 64 --swa-full --port 8080")
    build = build_that_runs(wrong, tmp_path, only_with="--ubatch-size 64")
    result = wb.triage(side.replace(build=build), new_tokens=2, minutes=0)
    assert (result.verdict.module, result.verdict.trigger) == (DOWN, ("ubatch_size",)), result
    assert "--swa-full" not in result.triage.failing and not (tmp_path / "ran").exists()


def test_a_batch_and_a_cached_prefix_are_recorded():
    prompts = [*ASK["prompts"], [*range(60, 72)], "Some text"]
    side = f"model={file_of('gemma2')},arg.parallel=3,arg.ub=16,conditions=prefix_cache"
    result = agrees(wb.audit(side, prompts=prompts, new_tokens=3))
    assert result.tested.conditions == ("batching", "prefix_cache")
    assert result.trace_a.manifest.sequences[3].text == result.trace_b.manifest.sequences[3].text


def test_a_tokenizer_or_a_template_that_the_conversion_changed_is_named(tmp_path):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    folder = shutil.copytree(folder_of("qwen3"), tmp_path / "original")
    words = byte_tokenizer()
    words.chat_template = template
    words.save_pretrained(folder)

    def verdict(prompt, **metadata):
        keys = {"tokenizer.chat_template": template, **metadata}
        file = edited(file_of("qwen3"), tmp_path / f"{len(prompt)}{len(keys)}.gguf", metadata=keys)
        return wb.compare(f"model={folder},dtype=fp32", file, prompts=prompt, new_tokens=2).verdict

    chat = [{"role": "user", "content": "Hello"}]
    assert verdict([chat, "Hi"]).status == "agree"
    other = verdict([chat], **{"tokenizer.chat_template": template + ":"})
    assert other.kind == "inputs" and "chat template" in other.summary
    start = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 1}
    assert "B starts with token 1" in verdict(["Hi"], **start).summary


@pytest.mark.parametrize(("end", "status"), [(2, "agree"), (203, "inconclusive")])
def test_the_end_token_is_one_of_the_originals(end, status, tmp_path):
    keys = {"tokenizer.ggml.eos_token_id": end}
    file = edited(file_of("llama"), tmp_path / "m.gguf", metadata=keys)
    result = wb.compare(f"model={folder_of('llama')},dtype=fp32", file, **ASK)
    assert result.verdict.status == status, result


def test_a_file_with_more_layers_than_it_says_fails_its_check(tmp_path):
    file = edited(file_of("llama"), tmp_path / "m.gguf", metadata={"llama.block_count": 1})
    assert not wb.check(file).ok


def test_the_keep_list_is_run_and_llama_quantize_makes_the_same_file():
    result = against_original("llama", "Q2_K")
    assert result.findings[0].code is Code.FORMAT_TOO_COARSE and len(result.sensitivity()) == 16
    (trial,) = [trial for trial in result.find_cure().trials if trial.kept]
    assert trial.kept.why_emulated is None and trial.kept.own.after < 0.8 * trial.kept.own.before
    flags = quantize_flags(view_of(file_of("llama", "Q2_K")), trial.kept.modules)
    assert all(flag in trial.recipe for flag in flags)
    side = f"model={files.quantize(file_of('llama'), 'Q2_K', *flags)},{USUAL}"
    real = wb.compare(result.trace_a, side)
    assert real.harm.kl == pytest.approx(trial.kept.own.after, rel=0.05)


def test_a_split_file_and_a_model_of_ollamas_run(tmp_path, monkeypatch):
    split = [files.NEWEST / "bin" / "llama-gguf-split", "--split-max-tensors", "9"]
    subprocess.run([*split, file_of("llama", "Q8_0"), tmp_path / "m"], check=True)
    agrees(wb.audit(next(tmp_path.glob("m-00002-*.gguf")), **ASK))
    store, digest = tmp_path / "store", "ab" * 32
    (manifest := store / "manifests/host.example/library/tiny/1b").parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    (store / "blobs").mkdir()
    shutil.copy(file_of("llama", "Q8_0"), store / "blobs" / f"sha256-{digest}")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    assert not wb.capture("engine=llama.cpp", model="tiny:1b", **ASK).failed


def test_another_architecture_is_a_gap(tmp_path):
    result = wb.audit(files.convert(files.saved(files.tiny("olmo2"), tmp_path / "olmo2")), **ASK)
    assert result.verdict.status == "inconclusive" and not result.findings, result


def test_a_load_failure_names_the_module(tmp_path):
    def cut(name, data, kind):
        return data[:128] if name == "blk.1.ffn_down.weight" else data

    trace = wb.capture(edited(file_of("llama"), tmp_path / "cut.gguf", cut), **ASK)
    assert (trace.manifest.outcome.stage, trace.manifest.outcome.module) == ("load", DOWN)


def test_a_flag_that_does_not_act_is_a_gap():
    paste = f"GGML_CUDA_FORCE_MMQ=1 llama-cli -m {file_of('llama')} -c 512 -ngl -1 --lora a.gguf"
    side = wb.Config.parse(f"{paste} --context-shift -p hi").changed({"arg.yarn_attn_factor": "1"})
    subjects = {gap.subject.split()[0] for gap in wb.audit(side, **ASK).gaps if gap.matters}
    flags = ("gpu-layers", "lora", "context-shift", "yarn-attn-factor")
    assert subjects == {"GGML_CUDA_FORCE_MMQ", *(f"--{name}" for name in flags)}


@pytest.mark.parametrize(
    ("pairs", "says"),
    [
        ("dtype=fp16", "takes no dtype"),
        ("arg.host=0.0.0.0", "arg.host"),
        ("env.LLAMA_ARG_ROPE_FREQ_BASE=100", "arg.rope_freq_base"),
        ("arg.ctx_sise=512", "ctx_size"),
        ("build=/nowhere", "has no llama-server"),
        ("engine=vllm", "only engine=llama.cpp"),
    ],
)
def test_a_wrong_side_is_refused(pairs, says):
    with pytest.raises(wb.UsageError, match=says):
        wb.capture(pairs, model=file_of("llama"), **ASK)
