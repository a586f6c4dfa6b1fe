"""Give freed memory back to the system, so that a long pass does not grow with the model's depth.

glibc cannot reuse the gap that a large aligned block leaves between small ones, and every tensor
is an aligned block. The gaps stay resident until it is asked to let them go.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NEVER = 2**30
_SLACK_BYTES = 2**26  # released pages cost time to touch again, so allow this much growth


def trim_heap() -> None:
    """Without glibc, this does nothing."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer:
    """Call it after each block. It trims once the process has grown."""

    def __init__(self) -> None:
        self._settled: int | None = None

    def __call__(self) -> None:
        with suppress(OSError):
            pages, of_files = map(int, Path("/proc/self/statm").read_bytes().split()[1:3])
            resident = (pages - of_files) * mmap.PAGESIZE
            if self._settled is None:
                self._settled = resident
            elif resident > self._settled + _SLACK_BYTES:
                trim_heap()
                self._settled = None


@contextmanager
def young_collections_only() -> Iterator[None]:
    """A trace has tens of thousands of records. Making them sets off the collection of all objects,
    those of torch and transformers too, which frees nothing and takes a third of a second. Nor
    is anything moved to the oldest generation meanwhile: each move brings that collection nearer.
    """
    before = gc.get_threshold()
    if before[2] == _NEVER:  # an outer call, or another thread's, will put it back
        yield
        return
    gc.set_threshold(before[0], _NEVER, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*before)
