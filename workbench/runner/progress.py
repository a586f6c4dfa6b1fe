"""Show how far a run is."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial

from workbench.engines.task import Progress

# Set by a front end that draws progress itself: (title, stage, done, total). It is called often,
# and may raise KeyboardInterrupt to cancel the run.
listener: ContextVar[Callable[[str, str, int, int], None] | None] = ContextVar(
    "listener", default=None
)
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
_SETTLED_SECONDS = 1  # before a pace is worth telling
_logged: set[tuple[str, str]] = set()


class OutOfTimeError(BaseException):
    """Like Ctrl-C, it is no failure of the model that was running."""


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Work that reports its progress ends at this `time.monotonic()`, by `OutOfTimeError`."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def time_left() -> float:
    return _deadline.get() - time.monotonic()


def check_time() -> None:
    if time_left() < 0:
        raise OutOfTimeError


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    def report(stage: str, done: int, total: int) -> None:
        check_time()
        show(stage, done, total)

    with _display(title) as show:
        yield report


@contextmanager
def _display(title: str) -> Iterator[Progress]:
    """A bar in a terminal or a notebook, and a line for each stage in a log. A stage that
    is over within a second gets no bar, and TQDM_DISABLE=1 silences all.
    """
    custom = listener.get()
    if custom is not None:
        yield lambda stage, done, total: custom(title, stage, done, total)
    elif os.environ.get("TQDM_DISABLE"):
        yield lambda stage, done, total: None
    elif _in_notebook() or sys.stderr.isatty():
        with _bar(title) as update:
            yield update
    else:
        yield partial(_log, title)


def say(text: str) -> None:
    """A line that stays, beside the progress."""
    if listener.get() is None:
        with suppress(BrokenPipeError):
            print(text, file=sys.stdout if _in_notebook() else sys.stderr, flush=True)


def _in_notebook() -> bool:
    """A kernel is running. A script may have imported one and still write to a log."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def _log(title: str, stage: str, done: int, total: int) -> None:
    stage = stage.partition(",")[0]
    if (title, stage) not in _logged:
        if any(earlier != title for earlier, _ in _logged):
            _logged.clear()
        _logged.add((title, stage))
        with suppress(BrokenPipeError):
            print(f"{title}: {stage}", file=sys.stderr, flush=True)


class Clock:
    """Says how long a stage has yet to run, from its pace so far.

    A stage's name ends at its first comma. What follows, such as the layer, is only a detail.
    """

    def __init__(self) -> None:
        self._stage: object = None
        self._start = (0.0, 0)

    def text(self, title: str, stage: str, done: int, total: int) -> str:
        now, own = time.monotonic(), (title, stage.partition(",")[0], total)
        if own != self._stage or done < self._start[1]:
            self._stage, self._start = own, (now, done)
        seconds, steps = now - self._start[0], done - self._start[1]
        if not steps or seconds < _SETTLED_SECONDS:
            return f"{title}: {stage}"
        return f"{title}: {stage}, about {duration(seconds / steps * (total - done))} left"


def duration(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 100 else f"{round(seconds / 60)} min"


@contextmanager
def _bar(title: str) -> Iterator[Progress]:
    from tqdm.auto import tqdm

    clock, layout = Clock(), "{desc} |{bar}| [{elapsed}]"
    with tqdm(total=1, desc=title, leave=False, bar_format=layout, miniters=0, delay=1) as bar:

        def update(stage: str, done: int, total: int) -> None:
            bar.total = total
            bar.set_description_str(clock.text(title, stage, done, total), refresh=False)
            bar.update(done - bar.n)

        yield update
        bar.total = bar.n  # a notebook would keep an unfinished bar, in red
