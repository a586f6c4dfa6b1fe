"""The servers that this process keeps, so that a worker starts with its imports done.

Standard library only: the command starts one before it imports torch itself.
"""

from __future__ import annotations

import atexit
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import workbench
from workbench.runner.variables import needed_at_start

# `-c` puts the working folder on the path, where a stray `torch/` would shadow the real one.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from workbench.runner.server import main; main()"
)
_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}
_MOST_SERVERS = 3  # one side on one rank, and one on two; each holds some 500 MiB
Variables = Mapping[str, str]


@dataclass(frozen=True)
class Environment:
    """A worker's interpreter and variables. Two are equal if one server can serve both."""

    python: str
    at_start: Variables
    variables: Variables = field(compare=False)


def worker_environment(python: str, *own: Variables) -> Environment:
    chosen = {name: value for more in own for name, value in more.items()}
    variables = {**os.environ, **_QUIET, **chosen}
    paths = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    return Environment(python, needed_at_start(variables, chosen), variables)


class Server:
    """Our end of a `runner.server`."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        python, variables = environment.python, environment.variables
        self._folder = Path(tempfile.mkdtemp(prefix="workbench-"))
        # Our package alone goes on the worker's path. Its neighbours may be the wrong versions.
        (packages := self._folder / "packages").mkdir()
        (packages / "workbench").symlink_to(Path(workbench.__file__).parent)
        paths = os.pathsep.join(filter(None, [str(packages), variables["PYTHONPATH"]]))
        self._log = (self._folder / "log").open("w+b")
        self._channel, theirs = socket.socketpair()
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [python, "-c", _START, str(theirs.fileno()), str(self._folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=subprocess.STDOUT,
                    env={**variables, "PYTHONPATH": paths},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for this process to handle
                )
        except OSError:
            self._channel.close()
            self.clear_away()
            raise

    def changes(self, wanted: Variables) -> dict[str, str | None]:
        """What a worker sets after the fork: the variables that are not needed at the start."""
        own = self.environment.variables
        return {n: wanted.get(n) for n in {*wanted, *own} if wanted.get(n) != own.get(n)}

    def ask(self, descriptors: Sequence[int]) -> None:
        with suppress(OSError):  # it has ended, and the reply's end will tell
            socket.send_fds(self._channel, [b"\n"], descriptors)

    def log(self) -> str:
        """What it printed as it started."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def retire(self) -> None:
        """It ends once its workers have."""
        with _lock:
            if self in _servers:
                _servers.remove(self)
                _retired.append(self)
        self._channel.close()

    def clear_away(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


_servers: list[Server] = []  # the least recently used first
_retired: list[Server] = []
_lock = threading.RLock()


def warm_server(environment: Environment) -> Server | None:
    with _lock:
        found = next((server for server in _servers if server.environment == environment), None)
        _servers.sort(key=lambda server: server is found)
        return found


def new_server(environment: Environment) -> Server:
    with _lock:
        _servers.append(server := Server(environment))
        for oldest in _servers[:-_MOST_SERVERS]:
            oldest.retire()
        for ended in [old for old in _retired if old.process.poll() is not None]:
            ended.clear_away()
            _retired.remove(ended)
        return server


def warm_up(*own: Variables) -> None:
    """Start on the imports of this interpreter's workers, ahead of the first run."""
    environment = worker_environment(sys.executable, *own)
    if warm_server(environment) is None:
        new_server(environment)


@atexit.register
def stop_servers() -> None:
    with _lock:
        for server in [*_servers, *_retired]:
            server.retire()
            if server.process.poll() is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(server.process.pid, signal.SIGKILL)
                server.process.wait()
            server.clear_away()
        _retired.clear()


def _forget() -> None:
    """A fork of this process must not keep the servers alive, nor end them."""
    global _lock
    _lock = threading.RLock()
    for server in list(_servers):
        server.retire()
    _retired.clear()


os.register_at_fork(after_in_child=_forget)
