import pytest

from workbench.metrics.findings import Code, Finding
from workbench.verdict.rules import Gap, decide

FAULT = [Finding("b", "model.norm", "arithmetic", "is wrong")]
OPEN = [Gap(Code.UNRECORDED, "a site", "it was not judged", "Judge it.")]
VOUCHED = [Gap(Code.UNRECORDED, "a site", "it was not judged", "Judge it.", matters=False)]


@pytest.mark.parametrize(
    ("failed", "findings", "harmful", "gaps", "status"),
    [
        (False, [], False, [], "agree"),
        (False, [], False, VOUCHED, "agree"),
        (False, [], False, OPEN, "inconclusive"),
        (False, [], False, VOUCHED + OPEN, "inconclusive"),
        (False, FAULT, False, [], "diverge"),
        (False, FAULT, False, OPEN, "diverge"),
        (False, FAULT, True, [], "collapse"),
        (False, FAULT, True, OPEN, "collapse"),
        (False, [], True, [], "collapse"),
        (False, [], True, OPEN, "collapse"),
        (True, [], False, [], "failed"),
        (True, FAULT, True, OPEN, "failed"),
    ],
)
def test_the_status(failed, findings, harmful, gaps, status):
    assert decide(failed, findings, harmful, gaps) == status
