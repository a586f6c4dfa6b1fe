import pytest

import workbench as wb
from benchmarks.faults import FAULTS
from benchmarks.models import base, variant
from tests.conftest import IDS, byte_tokenizer


@pytest.fixture(scope="module")
def found():
    broken = variant("llama")
    FAULTS["wrong_from_sixteen_rows_up"].plant(broken, 1)
    sides = {"sound": variant("llama", "bfloat16"), "<b>long</b>": broken}
    options = {"prompts": ["Once upon"], "tokenizer": byte_tokenizer(), "new_tokens": 1}
    return wb.sweep(base("llama"), sides, lengths=[4, 32, 5000], **options)


@pytest.mark.slow
def test_a_fault_shows_only_from_its_length_up(found):
    assert found.grid.loc["sound"].tolist() == ["agree", "agree", "not run"]
    assert found.grid.loc["<b>long</b>", 4] == "agree"
    assert found["<b>long</b>", 32].verdict.layer == 1
    assert len(found["sound", 32].trace_b.manifest.sequences[0].prompt_ids) == 32
    assert found.table["length"].tolist() == [4, 32, 5000] * 2


def test_a_cell_that_cannot_run_says_why(found):
    assert "context" in repr(found)
    with pytest.raises(wb.UsageError, match="context"):
        found["sound", 5000]
    with pytest.raises(wb.UsageError, match="no cell"):
        found["sound"]


def test_a_notebook_shows_the_grid_with_labels_as_text(found):
    html = found._repr_html_()
    assert html.count('class="wb-status') == 6
    assert "&lt;b&gt;long" in html and "<b>long" not in html


def test_with_no_reference_each_side_is_audited():
    sides = [variant("llama", "bfloat16"), variant("llama", "float16")]
    audits = wb.sweep(None, sides, prompts=IDS, new_tokens=1)
    assert audits.grid["status"].tolist() == ["agree", "agree"]


@pytest.mark.parametrize(
    ("configs", "lengths", "says"),
    [
        ("dtype=fp16", None, "list of sides"),
        ([], None, "list of sides"),
        (["dtype=fp16", "dtype=fp61"], None, "Unknown dtype"),
        (["dtype=fp16"], [8, 0], "whole number"),
        (["dtype=fp16"], 8, "list of token counts"),
    ],
)
def test_a_slip_is_refused_before_anything_runs(checkpoint, capsys, configs, lengths, says):
    with pytest.raises(wb.UsageError, match=says):
        wb.sweep("dtype=fp32", configs, model=checkpoint, prompts=IDS, lengths=lengths)
    assert "starting" not in capsys.readouterr().err
