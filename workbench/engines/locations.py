"""Where each engine is installed."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import workbench
from workbench.engines.spec import specs

FOLDER_VARIABLE = "WORKBENCH_ENGINES"


def engine_homes() -> list[Path]:
    """Where `make engines` builds. The working folder is not searched: it may be a stranger's
    download.
    """
    if os.environ.get(FOLDER_VARIABLE):
        return [Path(os.environ[FOLDER_VARIABLE]).expanduser()]
    return [Path(sys.prefix).parent / ".engines", Path(workbench.__file__).parents[1] / ".engines"]


def engine_python(engine: str) -> str | None:
    """The interpreter of the engine's own environment, or else this one if it has the engine."""
    if not specs()[engine].own_environment:
        return sys.executable
    for home in engine_homes():
        if (home / engine / ".ready").exists():
            return str(home / engine / "bin" / "python")
    return sys.executable if find_spec(engine) else None
