"""Trained weights, with nothing planted."""

import copy

import pytest

import workbench as wb
from benchmarks.models import TRAINED, base

pytestmark = pytest.mark.slow
PYTHIA, SMOL = TRAINED["pythia"], TRAINED["smollm2"]


@pytest.fixture(scope="module")
def overflow():
    return wb.compare("dtype=fp32", "dtype=fp16,attention=eager", model=PYTHIA)


def test_pythia_overflows_inside_its_attention(overflow):
    v, table = overflow.verdict, overflow.table
    assert (v.status, v.kind, v.side) == ("collapse", "overflow", "b")
    assert v.module == f"gpt_neox.layers.{v.layer}.attention"
    assert table[table.nonfinite_b > 0].layer.iloc[0] == v.layer
    for words in ("q.k product", "65,504", "modeling_gpt_neox.py", "and 11 too"):
        assert words in v.summary


def test_swapping_the_sides_swaps_the_blame(overflow):
    v = wb.compare("dtype=fp16,attention=eager", "dtype=fp32", model=PYTHIA).verdict
    assert (v.status, v.kind, v.side, v.module) == (
        "collapse",
        "overflow",
        "a",
        overflow.verdict.module,
    )


def test_a_cure_restores_the_text_within_its_budget(overflow):
    assert overflow.find_cure(0).trials == ()
    search = overflow.find_cure(2)
    assert search.loads == 2
    assert search.cures[0].change == "attention=sdpa"
    assert search.cures[1].texts[0] == overflow.trace_a.manifest.sequences[0].text


def test_pythia_in_bfloat16_loses_its_logits_to_rounding():
    result = wb.audit("dtype=bf16,attention=sdpa", model=PYTHIA)
    assert (result.verdict.module, result.verdict.kind) == ("lm_head", "precision")
    cure = result.find_cure(2).cures[-1]
    assert cure.change == "keep in float32: lm_head"
    assert result.harm.kl > 0.3 and cure.harm.kl < 0.05


def test_flan_t5_hides_an_overflow_behind_a_clamp():
    prompt = "Translate English to German: The house is wonderful."
    result = wb.compare(base("flan-t5"), copy.deepcopy(base("flan-t5")).half(), prompts=[prompt])
    assert (result.verdict.status, result.verdict.kind) == ("diverge", "overflow")
    assert result.verdict.module.startswith("encoder.block.")
    assert result.harm.same_text


def test_smollm2_agrees_between_the_16_bit_types():
    result = wb.compare("dtype=fp16", "dtype=bf16", model=SMOL, new_tokens=4)
    assert result.verdict.status == "agree", result
    assert result.table.error.max() > 0.01
