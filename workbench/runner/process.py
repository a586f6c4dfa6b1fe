"""Start, talk to and end one worker process."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from workbench.base.errors import UsageError
from workbench.config.settings import Config
from workbench.engines.locations import engine_python
from workbench.engines.releases import release_python
from workbench.runner import warm
from workbench.runner.worker import Event, Request

POLL_SECONDS = 0.02


def interpreter(config: Config) -> str:
    base = base_interpreter(config)
    return release_python(config.transformers, base) if config.transformers else base


def base_interpreter(config: Config) -> str:
    if config.python is None:
        # Without the engine, the worker's own import error becomes the verdict's reason.
        return engine_python(config.engine) or sys.executable
    path = Path(config.python).expanduser()
    found = shutil.which(str(path / "bin" / "python" if path.is_dir() else path))
    if found is None:
        raise UsageError(f"python={config.python} is not a program. Name an interpreter.")
    return found


class WorkerProcess:
    """Nothing here waits for the worker to start: `exit_code` moves that along."""

    def __init__(self, python: str, folder: Path, rank: int, *env: Mapping[str, str]) -> None:
        self.rank, self._environment = rank, warm.worker_environment(python, *env)
        self._log, events = folder / f"rank{rank}.log", folder / f"rank{rank}.events"
        events.touch()
        self._events, self._unread = events.open("rb"), b""
        given, ours = os.pipe()
        self._given, self._input = os.fdopen(given, "rb"), os.fdopen(ours, "wb", 0)
        os.set_blocking(ours, False)
        self._unsent = bytearray()
        self._pid: int | None = None
        self._code: int | None = None
        self._is_server = False  # one that cannot fork does the work itself
        self._ask()

    def _ask(self) -> None:
        server = warm.warm_server(self._environment)
        self._is_new = server is None
        try:
            self._server = server or warm.new_server(self._environment)
        except OSError as error:
            python = self._environment.python
            raise UsageError(
                f"Cannot start python={python}: {error.strerror}. Name an interpreter."
            ) from None
        changes = self._server.changes(self._environment.variables)
        request = {"changes": changes, "cwd": os.getcwd(), "events": self._events.name}
        ours, theirs = os.pipe()
        self._reply = os.fdopen(ours, "rb", 0)
        with tempfile.TemporaryFile(buffering=0) as file, self._log.open("ab") as log:
            file.write(json.dumps(request).encode())
            file.seek(0)
            self._server.ask([file.fileno(), self._given.fileno(), log.fileno(), theirs])
        os.close(theirs)

    def _listen(self, seconds: float | None = 0) -> None:
        """To the server's next line, if one comes."""
        if self._reply.closed or not wait([self._reply.fileno()], seconds):
            return
        word, _, number = self._reply.readline().decode().strip().partition(" ")
        if word != "forked":
            self._reply.close()
        if word not in ("forked", "exit"):
            self._server.retire()
        if word in ("forked", "became"):
            self._pid, self._is_server = int(number), word == "became"
            self._given.close()
        elif word == "exit":
            self._code = int(number)
        elif self._pid is None and (word or not self._is_new):
            self._ask()
        elif self._pid is None:  # it died as it started
            self._is_server = True

    @property
    def is_on_its_way(self) -> bool:
        """Whether it will get on with its task, even if this process looks away."""
        return not self._unsent

    def send(self, request: Request) -> None:
        self._unsent += json.dumps(request).encode() + b"\n"
        self._send_more()

    def _send_more(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # `exit_code` will tell why
            while self._unsent and (sent := self._input.write(self._unsent)):
                del self._unsent[:sent]

    def events(self) -> list[Event]:
        """What the worker has said since the last call."""
        *lines, self._unread = (self._unread + self._events.read()).split(b"\n")
        return [json.loads(line) for line in lines]

    def exit_code(self) -> int | None:
        self._listen()
        self._send_more()
        if self._is_server:
            return self._server.process.poll()
        orphaned = self._pid and self._reply.closed and self._code is None
        return -signal.SIGKILL if orphaned and not _is_alive(self._pid) else self._code

    def log(self) -> str:
        return self._server.log() + self._log.read_text(encoding="utf-8", errors="replace")

    def stop(self) -> None:
        """End the worker and its descendants, those that left its group too."""
        if self._events.closed:
            return
        if self._pid is not None:
            self._kill(self._pid)
        for file in (self._input, self._given, self._reply, self._events):
            file.close()  # a worker that has yet to start then ends by itself

    def _kill(self, pid: int) -> None:
        processes = []
        if self.exit_code() is None:
            with contextlib.suppress(psutil.Error):
                processes = [worker := psutil.Process(pid), *worker.children(recursive=True)]
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._listen(None)  # until it has gone, and its GPU memory with it
        if self._is_server:
            self._server.process.wait()


def _is_alive(pid: int | None) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
