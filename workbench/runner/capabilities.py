"""What this machine can run, found without importing an engine or making a CUDA context."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from workbench.config.engines import SERVER
from workbench.config.settings import Config
from workbench.engines.locations import engine_python
from workbench.engines.spec import spec_of, specs

_CHOICES = {
    "dtype": ("auto", "float32", "float16", "bfloat16"),
    "tp": ("1", "2", "3", "4", "8"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e5m2"),
    "device": ("auto", "cpu", "cuda"),
    "compile": ("auto", "on", "off"),
}


@dataclass(frozen=True)
class Capabilities:
    gpus: tuple[str, ...]

    def choices(self, key: str, config: Config) -> tuple[str, ...]:
        """The usual values of a setting. An engine may take more."""
        if key == "device" and len(self.gpus) > 1:
            return (*_CHOICES[key], *(f"cuda:{n}" for n in range(len(self.gpus))))
        engines = tuple(name for name in specs() if name != SERVER)  # that one takes an address
        return {"engine": engines, **_CHOICES, **spec_of(config).choices}[key]

    def unavailable(self, key: str, value: str, config: Config) -> str | None:
        """Why `key=value` cannot run here beside the rest of `config`; None if it may."""
        on_gpu = bool(self.gpus) and config.device != "cpu"
        if key == "device" and value.startswith("cuda") and not self.gpus:
            return "needs a CUDA GPU"
        if key == "engine" and config.python is None and engine_python(value) is None:
            return "not installed: run `make engines`"
        if reason := spec_of(config).refuses(key, value, on_gpu):
            return reason
        if (key, value) == ("compile", "on") and not spec_of(config).compiles:
            return f"{config.engine} takes no compile="
        if key == "tp" and on_gpu and int(value) > len(self.gpus):
            return f"needs {value} GPUs"
        if (key, value) == ("attention", "flash_attention_2") and not find_spec("flash_attn"):
            return "flash-attn is not installed"
        return None


def gpu_names() -> tuple[str, ...]:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    names = listing.stdout.strip().splitlines()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return tuple(names)
    ids = [part.strip() for part in visible.split(",") if part.strip() not in ("", "-1")]
    return tuple(names[int(i) % len(names) if i.isdigit() else 0] for i in ids[: len(names)])


@cache
def capabilities() -> Capabilities:
    return Capabilities(gpu_names())
