"""Check a checkpoint before it is loaded: a tensor at a time, with no GPU and no engine."""

from workbench.diagnosis.check.report import CheckFinding, CheckReport
from workbench.diagnosis.check.run import check

__all__ = ["CheckFinding", "CheckReport", "check"]
