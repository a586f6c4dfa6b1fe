"""Where each engine is installed."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import workbench
from workbench.engines.spec import specs

FOLDER_VARIABLE = "WORKBENCH_ENGINES"


def engine_python(engine: str) -> str | None:
    """The interpreter of the environment that `make engines` built, or else this one if it has the
    engine. The working folder is not searched: it may be a stranger's download.
    """
    if not specs()[engine].own_environment:
        return sys.executable
    homes = [Path(sys.prefix).parent / ".engines", Path(workbench.__file__).parents[1] / ".engines"]
    if os.environ.get(FOLDER_VARIABLE):
        homes = [Path(os.environ[FOLDER_VARIABLE]).expanduser()]
    for home in homes:
        if (home / engine / ".ready").exists():
            return str(home / engine / "bin" / "python")
    return sys.executable if find_spec(engine) else None
