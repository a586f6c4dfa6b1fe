"""Record a torch model where nothing can be installed. This file needs only torch.

    with record(model, "trace.zip"):
        model.generate(input_ids, max_new_tokens=8, do_sample=False)

Copy trace.zip to a machine that has the workbench, and pass it to `compare` or `audit`.
"""

import atexit
import base64
import importlib
import sys
import tempfile


def _load(package: str, sources: str) -> object:
    """`sources` is a zip of Python files, in base64."""
    archive = tempfile.NamedTemporaryFile(suffix=".zip")  # noqa: SIM115
    atexit.register(archive.close)
    archive.write(base64.b64decode(sources))
    archive.flush()
    sys.path.append(archive.name)
    return importlib.import_module(f"{package}.recorder.record").record
