"""Another release of transformers, in an environment that borrows torch and all else from ours."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from workbench.base.errors import UsageError
from workbench.base.files import cache_home
from workbench.base.privacy import Scrubber

# Run by the base interpreter. The new environment's own packages come first on its path.
# transformers imports `kernels` if it is there, and each release needs its own version of that.
_LEND = """
import pathlib, site, sys, venv
venv.create(sys.argv[1], symlinks=True)
own = next(pathlib.Path(sys.argv[1]).glob("lib/*/site-packages"))
lent = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
lines = [f"import site; site.addsitedir({path!r})" for path in lent]
(own / "lent.pth").write_text("\\n".join([*lines, "import sys; sys.modules['kernels'] = None"]))
"""


def release_python(release: str, base: str) -> str:
    """An interpreter like `base` that imports this release. pip installs it at the first use."""
    name = hashlib.sha256(bytes(Path(base).parent.resolve())).hexdigest()[:12]
    folder = cache_home() / "releases" / f"transformers-{release}-{name}"
    python, ready = folder / "bin" / "python", folder / ".ready"
    if not (ready.exists() and python.exists()):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                if not (ready.exists() and python.exists()):
                    _install(release, base, folder)
                    ready.touch()
        except OSError as error:
            raise UsageError(
                f"Cannot install transformers {release}: {error.strerror}. Point WORKBENCH_CACHE "
                "at a folder with room."
            ) from None
    return str(python)


def _install(release: str, base: str, folder: Path) -> None:
    """Wheels only, so that no package's build script runs."""
    print(f"Installing transformers {release} into the cache.", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    pip = [str(folder / "bin" / "python"), "-m", "pip", "--disable-pip-version-check", "install"]
    options = ["--quiet", "--no-input", "--no-compile", "--no-user", "--only-binary", ":all:"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for command in ([base, "-c", _LEND, str(folder)], [*pip, *options, f"transformers=={release}"]):
        done = subprocess.run(
            command, cwd=folder.parent, env=variables, capture_output=True, text=True, check=False
        )
        if done.returncode:
            shutil.rmtree(folder, ignore_errors=True)
            last = Scrubber().text(done.stderr.strip().rpartition("\n")[2])[:200]
            raise UsageError(
                f"pip could not install transformers {release} ({last}). Check the number, or "
                "install it in an environment of your own and name that with python=."
            )
