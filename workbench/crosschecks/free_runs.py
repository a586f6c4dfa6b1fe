"""Run the reference from token ids to logits, with nothing pinned, a block at a time.

Each run has a thread of its own only so that it can stop between blocks. No two ever run at once.
They can thus keep pace with the replay and with each other, and share each read of the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from threading import Semaphore, Thread
from typing import Generic, TypeVar

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.lazy import LazyModel
from workbench.recorder.modules import hookable
from workbench.trace.schema import is_block

Value = TypeVar("Value")


class _CancelledError(Exception):
    pass


class FreeRun(Generic[Value]):
    """`work` runs the model that `build` gives. Neither starts until the run is first advanced."""

    def __init__(self, build: Callable[[], LazyModel], work: Callable[[LazyModel], Value]) -> None:
        self._thread = Thread(target=self._run, args=(build, work), daemon=True)
        self._resumed, self._paused = Semaphore(0), Semaphore(0)
        self._block: str | None = None  # the latest that it has finished
        self._outcome: list[Value | Exception] = []
        self._cancelled = False

    def _run(self, build: Callable[[], LazyModel], work: Callable[[LazyModel], Value]) -> None:
        try:
            lazy = build()
            with plain_arithmetic(lazy.device), ExitStack() as hooks:
                for name, module in hookable(lazy.model).items():
                    if is_block(name):
                        hook = module.register_forward_hook(lambda *_, n=name: self._pause(n))
                        hooks.enter_context(hook)
                self._outcome = [work(lazy)]
        except Exception as error:
            self._outcome = [error]
        finally:
            self._paused.release()

    def _pause(self, block: str) -> None:
        self._block = block
        self._paused.release()
        self._resumed.acquire()
        if self._cancelled:
            raise _CancelledError

    def advance(self) -> bool:
        """Run to the end of the next block. False once it is over."""
        if not self._outcome:
            self._resumed.release() if self._thread.ident else self._thread.start()
            self._paused.acquire()
        return not self._outcome

    def through(self, block: str) -> None:
        while self._block != block and self.advance():
            pass

    def cancel(self) -> None:
        self._cancelled = True
        if self._thread.ident:
            self._resumed.release()
            self._thread.join()
        self._outcome = [_CancelledError()]  # an exception's frames would keep the model

    def result(self) -> Value:
        finish([self])
        if isinstance(self._outcome[0], Exception):
            raise self._outcome[0]
        return self._outcome[0]


def finish(runs: Iterable[FreeRun[Value]], tick: Callable[[], None] = lambda: None) -> None:
    """Each takes a block in turn, in the order given."""
    left = list(runs)
    while left := [run for run in left if run.advance()]:
        tick()
