"""Show how far a run is."""

from __future__ import annotations

import os
import sys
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
_logged: set[tuple[str, str]] = set()


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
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


def _in_notebook() -> bool:
    """A kernel is running. A script may have imported one and still write to a log."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def _log(title: str, stage: str, done: int, total: int) -> None:
    if (title, stage) not in _logged:
        if any(earlier != title for earlier, _ in _logged):
            _logged.clear()
        _logged.add((title, stage))
        with suppress(BrokenPipeError):
            print(f"{title}: {stage}", file=sys.stderr, flush=True)


@contextmanager
def _bar(title: str) -> Iterator[Progress]:
    from tqdm.auto import tqdm

    layout = "{desc} |{bar}| {n_fmt}/{total_fmt} [{elapsed}]"
    with tqdm(total=1, desc=title, leave=False, bar_format=layout, miniters=0, delay=1) as bar:

        def update(stage: str, done: int, total: int) -> None:
            bar.total = total
            bar.set_description_str(f"{title}: {stage}", refresh=False)
            bar.update(done - bar.n)

        yield update
