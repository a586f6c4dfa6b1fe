"""The engines' names, which are those of their folders, with a dot for an underscore.

None of them is imported here.
"""

from __future__ import annotations

import pkgutil
from pathlib import Path

DEFAULT = "transformers"
PASTED = "vllm"  # whose settings a paste holds, unless it starts another
GGUF_ENGINE = "llama.cpp"
SERVING = (PASTED, "sglang")  # each has attention back ends of its own
SERVER = "endpoint"  # it loads nothing, and asks a running server
_FOLDERS = pkgutil.iter_modules([str(Path(__file__).parents[1] / "engines")])
FOLDERS = {m.name.replace("_", "."): m.name for m in _FOLDERS if m.ispkg and m.name != "common"}
ENGINES = tuple(dict.fromkeys([DEFAULT, *FOLDERS]))
# The variable that names a function for a new server of workers to call, as `module:function`.
WARM_UP = "NUMERICS_WORKBENCH_WARM_UP"
