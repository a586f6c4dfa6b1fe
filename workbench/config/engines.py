"""The engines' names, which are those of their folders. None of them is imported here."""

from __future__ import annotations

import pkgutil
from pathlib import Path

DEFAULT = "transformers"
PASTED = "vllm"  # whose commands a paste holds
SERVER = "endpoint"  # it loads nothing, and asks a running server
_FOLDERS = pkgutil.iter_modules([str(Path(__file__).parents[1] / "engines")])
ENGINES = tuple(
    dict.fromkeys([DEFAULT, *(m.name for m in _FOLDERS if m.ispkg and m.name != "common")])
)
# The variable that names a function for a new server of workers to call, as `module:function`.
WARM_UP = "NUMERICS_WORKBENCH_WARM_UP"
