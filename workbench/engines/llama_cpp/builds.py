"""Find a build of llama.cpp, and compile the library that is preloaded into it."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from workbench.base.errors import UsageError
from workbench.base.files import cache_home
from workbench.config.engines import GGUF_ENGINE
from workbench.config.settings import Config
from workbench.engines.locations import engine_homes

PROGRAM = "llama-server"
_TAP = Path(__file__).with_name("tap.c")


def find_server(config: Config) -> Path | None:
    """That of `build=`, or else the one on the PATH, or else that of `make llama-cpp`."""
    if config.build:
        home = Path(config.build).expanduser()
        places = [home / inner / PROGRAM for inner in ("", "bin", "build/bin")]
        places += [home] if home.name == PROGRAM else []
    else:
        places = [Path(found) for found in [shutil.which(PROGRAM)] if found]
        places += [home / GGUF_ENGINE / "bin" / PROGRAM for home in engine_homes()]
    programs = (place for place in places if place.is_file() and os.access(place, os.X_OK))
    return next((program.resolve() for program in programs), None)


def server_of(config: Config) -> Path:
    if sys.platform != "linux":
        raise UsageError("llama.cpp is recorded on Linux only. Give its server as endpoint=URL.")
    server = find_server(config)
    if server is None and config.build:
        raise UsageError(f"build={config.build} has no {PROGRAM}. Name the folder of a build.")
    if server is None:
        raise UsageError(f"There is no {PROGRAM} on the PATH. Name your build with build=FOLDER.")
    return server


def build_files(config: Config) -> list[Path]:
    """All that a rebuild may change."""
    server = server_of(config)
    homes = (server.parent, server.parents[1] / "lib", server.parents[1] / "lib64")
    patterns = ("libggml*", "libllama*")
    return [server, *(file for home in homes for own in patterns for file in home.glob(own))]


def tap_library() -> Path:
    key = hashlib.sha256(_TAP.read_bytes() + platform.platform().encode()).hexdigest()[:16]
    library = cache_home() / "llama.cpp" / f"tap-{key}.so"
    if library.exists():
        return library
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if shutil.which(compiler[0]) is None:
        raise UsageError("Recording llama.cpp takes a C compiler. Install gcc, or name one in CC.")
    library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        draft = Path(folder) / library.name
        command = [*compiler, "-O2", "-shared", "-fPIC", str(_TAP), "-o", str(draft), "-ldl", "-lm"]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        if ended.returncode:
            raise UsageError(f"Cannot compile {_TAP.name}: {ended.stderr[-400:]}")
        draft.replace(library)
    return library
