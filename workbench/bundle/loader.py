"""Record a torch model where nothing can be installed. This file needs only torch.

    with record(model, "trace.zip"):
        model.generate(input_ids, max_new_tokens=8, do_sample=False)

Copy trace.zip to a machine that has the workbench, and pass it to `compare` or `audit`.
"""

import linecache
import sys
import types


def _load(name: str, source: str) -> None:
    """Make a module of one of the sources below."""
    file = f"{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # for tracebacks
    sys.modules[name] = types.ModuleType(name)
    exec(compile(source, file, "exec"), vars(sys.modules[name]))
