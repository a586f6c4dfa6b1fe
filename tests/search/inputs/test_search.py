"""The search for a failing input, on tiny random models. Every fault is planted."""

import json
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from benchmarks.hidden_faults import DOWN, EMBEDDING, HIDDEN, Pass, scaled
from benchmarks.tiny import byte_tokenizer, tiny_model
from tests.conftest import save
from tests.mock_server import Mock
from workbench.engines.endpoint import client
from workbench.runner.progress import listener
from workbench.search.inputs.corpus import Corpus, boundaries

SMALL = {"num_hidden_layers": 2, "max_position_embeddings": 272}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_model("llama", **SMALL), tmp_path_factory.mktemp("model"))


def live(folder, where=None, module=DOWN, factor=3):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if where:
        scaled(factor, where)(model, Pass(model), module)
    return model


def test_the_lengths_cross_what_the_config_and_the_engine_name():
    config = {"sliding_window": 100, "rope_parameters": {"original_max_position_embeddings": 300}}
    config |= {"hidden_size": 96, "vision_config": {"window_size": 112}}
    assert boundaries(config, {"block": 16, "step": 9000}, 600) == [16, 64, 100, 128, 256, 300, 512]


def test_a_long_text_ends_as_it_began_and_no_placeholder_is_swept():
    corpus = Corpus({"vocab_size": 256, "image_token_id": 9}, byte_tokenizer())
    text = corpus.text(5000)
    assert len(text) == 5000 and text[-24:] == text[:24] and text != corpus.text(5000, seed=1)
    assert corpus.vocabulary == [token for token in range(256) if token != 9]


@slow
def test_a_fault_at_length_gives_the_shortest_prompt_as_a_file(folder, tmp_path):
    model = live(folder, lambda now: now.positions >= 200)
    result = wb.triage(model)
    verdict = result.verdict
    assert (verdict.module, verdict.position, verdict.trigger) == (DOWN, 200, ("context_length",))
    assert "a context past 200 tokens" in verdict.summary
    (prompt,) = wb.read_prompts(result.triage.write_prompts(tmp_path / "failing.jsonl"))
    statuses = [
        wb.audit(model, prompts=[p], new_tokens=1).verdict.status for p in (prompt, prompt[1:])
    ]
    assert len(prompt) == 201 and statuses[0] != "agree" == statuses[1]
    assert str(prompt) in result.to_html(tmp_path / "report.html").read_text()
    assert (
        str(prompt[:8])[:-1] not in result.to_html(tmp_path / "safe.html", redact=True).read_text()
    )


@slow
@pytest.mark.parametrize(
    ("where", "module", "trigger", "sizes"),
    [
        (lambda now: now.decoded > 40, DOWN, "generated_length", (None, 42)),
        (lambda now: now.ids == 251, EMBEDDING, "token", (1, 1)),
        (lambda now: now.ids == 0, DOWN, "token", (2, 1)),  # its embedding is all zeros
        (lambda now: now.passes > 100, DOWN, "uptime", (None, 8)),
    ],
)
def test_each_kind_of_trigger_is_told_apart(folder, where, module, trigger, sizes):
    result = wb.triage(live(folder, where, module, -1))
    assert (result.verdict.module, result.verdict.trigger) == (module, (trigger,)), result
    assert sizes[0] in (None, len(result.triage.prompts[0]))
    assert result.triage.new_tokens == sizes[1]


@slow
def test_a_healthy_worker_agrees_and_says_how_far_it_looked(folder, cli, tmp_path):
    report, figure = tmp_path / "result.json", tmp_path / "headroom.png"
    status, out, err = cli(
        "triage", f"model={folder},dtype=bf16", "--json", report, "--headroom", figure
    )
    tested = json.loads(report.read_text())["tested"]
    assert status == 0 and "fp16_fused" in out and figure.stat().st_size, out + err
    assert (tested["context_length"], tested["audited_length"]) == (271, 271)
    assert tested["generated_length"] > 200 and tested["vocabulary"] == [256, 256]
    assert tested["cut_off"] == [] and "uptime" in tested["conditions"]


@slow
def test_what_the_time_or_ctrl_c_cut_off_is_listed(folder):
    model = live(folder)
    model.register_forward_hook(lambda *_: time.sleep(0.02))
    tested = wb.triage(model, minutes=0.02).tested
    assert tested.generated_length < 200 and "a long generation (out of time)" in tested.cut_off

    def interrupt(title, stage, done, total):
        if title == "Search" and done > 20:
            raise KeyboardInterrupt

    token = listener.set(interrupt)
    try:
        result = wb.triage(live(folder))
    finally:
        listener.reset(token)
    assert result.verdict.status == "agree" and result.triage.stopped == "it was interrupted"
    assert "a long generation (interrupted)" in result.verdict.summary


@slow
def test_running_out_of_memory_is_a_limit_and_any_other_crash_is_a_fault(folder):
    def crashing(error):
        def hook(module, args):
            if args[0].shape[1] > 200:
                raise error

        model = live(folder)
        model.get_submodule(DOWN).register_forward_pre_hook(hook)
        return wb.triage(model, minutes=0.5)

    full, broken = crashing(torch.OutOfMemoryError("no room")), crashing(IndexError("a bug"))
    assert full.verdict.status == "agree" and "no room" in full.tested.cut_off[0]
    assert (broken.verdict.status, broken.verdict.trigger) == ("failed", ("context_length",))
    assert len(broken.triage.prompts[0]) == 201


@slow
def test_a_server_is_searched_within_its_limits(folder, monkeypatch):
    monkeypatch.setattr(client, "PER_SECOND", 1000.0)
    model = live(folder)

    def late(module, args, y):
        y[:, 230:] *= -1

    model.model.norm.register_forward_hook(late)
    mock = Mock(model, byte_tokenizer())
    try:
        result = wb.triage(f"{mock.side},dtype=fp32", model=folder, new_tokens=4)
    finally:
        mock.close()
    assert (result.verdict.trigger, result.verdict.position) == (("context_length",), 230), result
    assert mock.most_at_once <= client.AT_ONCE


@slow
def test_vllm_is_worn_preempted_and_put_to_sleep(tmp_path):
    result = wb.triage(HIDDEN["vllm-woken"].side(tmp_path).changed({"arg.max_model_len": "48"}))
    assert (result.verdict.module, result.verdict.trigger) == (DOWN, ("sleep",)), result
    assert {"uptime", "preemption"} <= {*result.tested.conditions}


@pytest.mark.parametrize("minutes", [-1, "5", float("nan"), True])
def test_minutes_must_be_a_number_from_zero_up(folder, minutes):
    with pytest.raises(wb.UsageError, match="minutes is"):
        wb.triage("dtype=fp32", model=folder, minutes=minutes)


@pytest.mark.parametrize("factor", [2, torch.nan])
def test_every_failing_prompt_is_listed_and_counted(folder, factor):
    prompts = [[5, 6, 100 + n, 7] for n in range(20)]
    model = live(folder, lambda now: (now.ids == 103) | (now.ids == 117), DOWN, factor)
    result = wb.audit(model, prompts=prompts, new_tokens=1)
    rows = result.failures[["prompt", "position", "module"]].to_numpy().tolist()
    assert rows == [[3, 2, DOWN], [17, 2, DOWN]]
    assert "2 of 20 prompts (3 and 17)" in result.verdict.summary
    assert wb.audit(live(folder), prompts=prompts[:2], new_tokens=1).failures.empty
