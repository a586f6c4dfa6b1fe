"""Some of vLLM's modules refuse a CPU, though the interpreter can run their kernels."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType


def pretend(modules: Iterable[ModuleType], **answers: bool) -> None:
    """To these modules alone, the platform gives these answers."""
    from vllm.platforms import current_platform

    platform = type(current_platform)()
    for question, answer in answers.items():
        setattr(platform, question, lambda *asked, answer=answer: answer)
    for module in modules:
        vars(module)["current_platform"] = platform
