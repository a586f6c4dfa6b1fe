"""The versions and hardware that a maintainer will ask for."""

from __future__ import annotations

import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from workbench.config.engines import ENGINES

_PACKAGES = (
    *ENGINES,
    "tokenizers",
    "accelerate",
    "triton",
    "flash_attn",
)


def _first_match(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match.group(1) if match else None


@cache
def _software_and_cpu() -> dict[str, str]:
    facts = {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "cpu": _first_match("/proc/cpuinfo", r"model name\s*: (.*)") or platform.processor(),
        "torch": str(torch.__version__),
    }
    for package in _PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return facts


def describe_environment(gpus: bool = True) -> dict[str, str]:
    """With `gpus` off, CUDA is left alone, so that a notebook gains no CUDA context."""
    facts = dict(_software_and_cpu())
    if gpus and torch.cuda.is_available():
        cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        facts["gpu"] = "; ".join(
            f"{card.name} (sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, "
            f"{card.total_memory / 2**30:.0f} GiB)"
            for card in cards
        )
        facts["cuda"] = str(torch.version.cuda or torch.version.hip)
        driver = _first_match("/proc/driver/nvidia/version", r"\s(\d+\.\d+[\d.]*)\s")
        facts["driver"] = driver or "unknown"
    return facts
