"""Start, talk to and end one worker process."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

import workbench
from workbench.base.errors import UsageError
from workbench.config.settings import Config
from workbench.engines.locations import engine_python

# `-c` puts the working folder on the path, where a stray `torch/` would shadow the real one.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from workbench.runner.worker import main; main()"
)
_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}


def interpreter(config: Config) -> str:
    if config.python is None:
        # Without the engine, the worker's own import error becomes the verdict's reason.
        return engine_python(config.engine) or sys.executable
    path = Path(config.python).expanduser()
    found = shutil.which(str(path / "bin" / "python" if path.is_dir() else path))
    if found is None:
        raise UsageError(f"python={config.python} is not a program. Name an interpreter.")
    return found


class WorkerProcess:
    def __init__(self, config: Config, folder: Path, rank: int, env: Mapping[str, str]) -> None:
        self.rank = rank
        self._log = folder / f"rank{rank}.log"
        events = folder / f"rank{rank}.events"
        events.touch()
        # Our package alone goes on the worker's path. Its neighbours may be the wrong versions.
        packages = folder / "packages"
        if not packages.exists():
            packages.mkdir()
            (packages / "workbench").symlink_to(Path(workbench.__file__).parent)
        variables = {**os.environ, **_QUIET, **env, **config.env}
        paths = [str(packages), variables.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        with self._log.open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    [interpreter(config), "-c", _START, str(events)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env=variables,
                    bufsize=0,
                    start_new_session=True,  # its own group, so that its children end with it
                )
            except OSError as error:
                raise UsageError(
                    f"Cannot start python={config.python}: {error.strerror}. Name an interpreter."
                ) from None
        self._events = events.open("rb")
        self._unread = b""

    def send(self, request: Mapping[str, object]) -> None:
        assert self._process.stdin is not None
        data = memoryview(json.dumps(request).encode() + b"\n")
        with contextlib.suppress(BrokenPipeError):  # `exit_code` will tell why
            while data:
                data = data[self._process.stdin.write(data) :]

    def events(self) -> list[dict[str, Any]]:
        """What the worker has said since the last call."""
        *lines, self._unread = (self._unread + self._events.read()).split(b"\n")
        return [json.loads(line) for line in lines]

    def exit_code(self) -> int | None:
        return self._process.poll()

    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def stop(self) -> None:
        """End the worker and its descendants, those that left its group too."""
        if self._events.closed:
            return
        descendants = []
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._events.close()
