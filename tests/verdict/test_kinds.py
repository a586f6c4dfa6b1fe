"""Each way in which a fault could pass for `agree`, and the healthy twin of each."""

import pytest

import workbench as wb
from benchmarks.cases import is_explained
from benchmarks.kinds import GAP, KINDS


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
