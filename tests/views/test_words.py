"""What a reader is told, and in which order. Every fault is planted."""

import json
import re
from dataclasses import replace

import pytest
import torch

import workbench as wb
from benchmarks.models import base, variant
from tests.browser import OVERFLOWS, overflowing
from tests.conftest import IDS, byte_tokenizer, save
from workbench.metrics.question import Setting, differing_causes, separating_run
from workbench.search.trials import CureSearch, Trial
from workbench.views.remedy import remedy

ASK = {"prompts": IDS[:1], "new_tokens": 2}
DIALECT = r"(?i)\b(sites?|sound|harm(ed)?|pinned|intervention|arithmetic|culprit)\b|went away"


def visible(result, folder):
    html = result.to_html(folder / "r.html").read_text()
    return re.sub(r"(?s)<(script|style).*?</\1>|<[^>]+>", " ", html)


def labelled(text):
    parts = re.findall(r"(?m)^(What|Where|Why|Cure|Scope): +(.*(?:\n {7}.*)*)", text)
    return {label: " ".join(words.split()) for label, words in parts}


@pytest.fixture(scope="module")
def scaled():
    broken = variant("llama")
    broken.model.layers[1].self_attn.scaling *= 3
    return wb.compare(base("llama"), broken, **ASK)


@pytest.mark.slow
def test_every_view_tells_the_same_parts_in_order_and_in_plain_words(scaled, tmp_path):
    told, page = labelled(repr(scaled)), visible(scaled, tmp_path)
    assert list(told) == ["What", "Where", "Why", "Cure", "Scope"]
    assert scaled.verdict.module in told["Where"] and "scaling" in told["Why"]
    assert labelled(scaled.to_markdown()) == told
    assert re.search(r"(?s)\bWhat .*\bWhere .*\bWhy .*\bCure .*\bScope ", page)
    glossary = page.rpartition("How to read this")[2]
    assert "far more where" in glossary and "which modules were recorded" in glossary
    for text in (repr(scaled), page, scaled.to_markdown()):
        assert not re.search(DIALECT, text)


@pytest.mark.slow
def test_whoever_gave_one_side_is_told_of_no_a_and_b(tmp_path):
    result = wb.audit("dtype=fp16", model=save(overflowing(), tmp_path), **ASK)
    assert result.verdict.module == OVERFLOWS and not re.search(r"\b[AB]\b", repr(result))
    assert "This run (B)" in visible(result, tmp_path)


def test_the_simplest_cure_leads_and_the_count_is_of_what_is_shown(scaled):
    whole = replace(scaled.harm, same_text=True, top1=1.0)
    long = Trial("keep 9 modules in float32", True, whole, settings={"keep_fp32": "x" * 200})
    short = Trial("", True, replace(whole, same_text=False), settings={"attention": "sdpa"})
    search = CureSearch(scaled.harm, (long, short), 2)
    sentence = remedy(replace(scaled._comparison, cure=search))
    assert sentence.startswith("Set `attention=sdpa`.") and "xxx" not in sentence + repr(search)
    assert search.overview.startswith("Found 1 cure and 1 partial cure")


def test_a_large_divergence_beside_agree_is_explained():
    result = wb.compare(base("mixtral"), variant("mixtral", "bfloat16"), prompts=[[*range(3, 200)]])
    assert result.verdict.status == "agree" and result.table.error.max() > 0.5
    assert "sent it to other experts" in result.verdict.summary


@pytest.mark.slow
def test_a_checkpoint_that_contradicts_its_config_is_told_with_what_check_finds(tmp_path):
    good, bad = (save(base("llama"), tmp_path / name) for name in ("good", "bad"))
    config = json.loads((tmp_path / "bad/config.json").read_text())
    (tmp_path / "bad/config.json").write_text(json.dumps(config | {"intermediate_size": 96}))
    told = labelled(repr(wb.compare(f"model={good}", f"model={bad}", **ASK)))
    assert "workbench check" in told["Why"] and "check" in told["Cure"]


def test_what_comes_with_an_engine_or_a_checkpoint_is_not_to_be_changed_apart():
    table = [
        Setting("in effect", "engine", "transformers", "vllm"),
        Setting("in effect", "kernel", "torch", "marlin"),
        Setting("asked", "arg.max_model_len", None, "64"),
        Setting("model", "checkpoint_digest", "1", "2"),
    ]
    causes = differing_causes(table)
    assert causes == ["engine", "checkpoint"] and "run B" not in separating_run(table, causes, True)


def test_operations_that_the_reference_redoes_keep_the_nan_that_the_side_had(tmp_path):
    a = wb.capture(overflowing(), **ASK)
    result = wb.compare(
        a, wb.capture(overflowing("float16"), follow=a), model=save(overflowing(), tmp_path)
    )
    assert result.inside("model.layers.2.mlp", "b").nonfinite.iloc[-1] > 0


def test_bytes_that_make_no_character_are_shown_as_their_ids():
    tokenizer = byte_tokenizer()
    first, second, *rest = tokenizer("éx")["input_ids"][-3:]
    ask = {"prompts": [[second, *rest, first, second, *rest]], "new_tokens": 0}
    result = wb.compare(base("llama"), base("llama"), tokenizer=tokenizer, **ask)
    assert result.tokens.text.tolist() == [f"<{second}>", "x", "", "é", "x"]


def test_a_model_that_two_traces_do_not_use_is_said_to_be_unused(tmp_path):
    other = variant("llama")
    torch.nn.init.zeros_(other.lm_head.weight)
    own, other = save(base("llama"), tmp_path / "own"), save(other, tmp_path / "other")
    live = type(base("llama")).from_pretrained(own)
    a, b = (wb.capture(live, **ASK) for _ in "ab")
    assert "was not used" in repr(wb.compare(a, b, model=other))
    assert "was not used" not in repr(wb.compare(a, b, model=own))


@pytest.mark.slow
def test_a_key_that_is_the_cause_is_the_first_cure(checkpoint):
    result = wb.compare("dtype=fp32", "dtype=fp32,arg.hidden_act=relu", model=checkpoint, **ASK)
    (first, *_) = result.find_cure(1).trials
    assert first.cured and "hidden_act" in labelled(repr(result))["Cure"]
