"""Each way in which a fault could pass for `agree`, and the healthy twin of each."""

import pytest

import workbench as wb
from benchmarks.cases import is_explained
from benchmarks.kinds import ATTENTION, GAP, KINDS


@pytest.mark.slow
@pytest.mark.parametrize("case", KINDS.values(), ids=KINDS)
def test_a_case_gets_its_verdict(case):
    built = case.build()
    result = wb.compare(built.a, built.b, **{"new_tokens": 4, **built.options})
    verdict, states = result.verdict, result.table.set_index("module").state_b
    assert is_explained(result, case.pattern), result
    if case.kind is None:
        assert verdict.status == "agree", result
        assert not any(gap.matters for gap in result.gaps)
        assert set(states) == {"clean"} or isinstance(built.a, wb.Trace)
    elif case.kind == GAP:
        assert verdict.status != "agree", result
        assert result.findings or any(gap.matters and gap.next_step for gap in result.gaps)
    else:
        assert (verdict.side, verdict.module, verdict.kind) == ("b", built.culprit, case.kind), (
            result
        )
        assert states[built.culprit] == "faulty"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("decode_collapses_after_a_long_prompt", "in the decode of prompt 0"),
        ("unreplayable_and_wrong", ATTENTION),
        ("other_generation_settings", "no_repeat_ngram_size"),
        ("one_module_miscompiled", "`compile`"),
        ("spaces_dropped", "drops the spaces"),
        ("a_digit_dropped", "drops '4'"),
    ],
)
def test_the_wording_has_what_no_field_does(name, words):
    built = KINDS[f"{name}/float32"].build()
    result = wb.compare(built.a, built.b, **{"new_tokens": 4, **built.options})
    assert words in result.verdict.summary
