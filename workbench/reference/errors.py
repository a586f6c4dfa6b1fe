"""Why a side has no reference."""

from __future__ import annotations


class NoReferenceError(Exception):
    """There is nothing to replay on. The message says why."""

    def __init__(
        self,
        why: str,
        next_step: str = "Run this where the checkpoint is, and name it with model=.",
    ) -> None:
        super().__init__(why)
        self.next_step = next_step


class UnknownModelError(NoReferenceError):
    """transformers cannot build this model, and the checkpoint brings no code that may be run."""
