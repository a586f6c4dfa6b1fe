"""The verdict as an assertion, for a test suite."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING

from workbench.api import compare
from workbench.base.errors import UsageError
from workbench.base.files import PathLike, writable
from workbench.base.text import number
from workbench.result import Result
from workbench.runner.sides import SideLike

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from workbench.options import CompareOptions


def assert_agree(
    a: SideLike | Callable[..., object],
    b: SideLike | Callable[..., object],
    *,
    max_kl: float | None = None,
    report: PathLike | None = None,
    **options: Unpack[CompareOptions],
) -> Result:
    """For a test suite: `compare`, and fail with the verdict's summary unless the two agree, with
    a mean KL of at most `max_kl`. A failure writes the HTML report to `report`.
    """
    __tracebackhide__ = True
    is_number = isinstance(max_kl, Real) and not isinstance(max_kl, bool)
    if max_kl is not None and not (is_number and max_kl >= 0):
        raise UsageError(f"max_kl is {max_kl!r}. Give a number from 0 up.")
    if report is not None:
        writable(report)
    result = compare(a, b, **options)
    verdict, harm = result.verdict, result.harm
    problem = None if verdict.status == "agree" else f"{verdict.status}: {verdict.summary}"
    if max_kl is not None and harm is not None and not problem:
        if not harm.has_kl:
            raise UsageError("This output has no KL. Leave max_kl out, and test result.harm.error.")
        if harm.kl > max_kl:
            problem = f"Mean KL is {number(harm.kl)}, past max_kl={max_kl:g}. {verdict.summary}"
    if problem:
        raise AssertionError(problem + (f"\nReport: {result.to_html(report)}" if report else ""))
    return result
