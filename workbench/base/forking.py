"""Prepare a process that has used torch for a fork. Standard library only."""

import ctypes
from contextlib import suppress

_HARD = 2  # omp_pause_hard


def release_openmp_threads() -> None:
    """GNU OpenMP's threads would be missing in the child, which would wait for them for ever."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_HARD)
