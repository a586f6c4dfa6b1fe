"""Check a checkpoint before it is loaded: a tensor at a time, with no GPU and no engine."""

from workbench.check.report import CheckFinding, CheckReport
from workbench.check.run import check

__all__ = ["CheckFinding", "CheckReport", "check"]
