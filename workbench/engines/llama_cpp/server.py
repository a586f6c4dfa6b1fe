"""Start a build's llama-server with the tap in it, on a socket in a private folder."""

from __future__ import annotations

import json
import os
import re
import socket
import subprocess
import time
from array import array
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from workbench.base.errors import UsageError
from workbench.engines.llama_cpp.builds import tap_library

_POLL_SECONDS, _DYING_SECONDS = 0.02, 30
_CANNOT_WRITE = 74  # the tap's exit status
_LOG_TAIL = 6000
# These would open it to the network, load other files, or set flags that the side does not show.
_NOT_INHERITED = re.compile(r"LLAMA_(ARG_\w+|API_KEY|LOG_\w+)")


class EndedError(Exception):
    """The server's process has ended."""

    def __init__(self, status: int, log: str) -> None:
        super().__init__(f"llama-server ended with status {status}")
        self.status, self.log = status, log


class RefusedError(RuntimeError):
    """It answered with an error."""


def output_of(program: Path, flag: str) -> str:
    ended = subprocess.run(
        [program, flag], capture_output=True, text=True, errors="replace", check=False
    )
    if ended.returncode:
        raise EndedError(ended.returncode, ended.stderr[-_LOG_TAIL:])
    return ended.stdout + ended.stderr


class _Connection(HTTPConnection):
    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self.host)


class Server:
    def __init__(self, program: Path, arguments: Sequence[str], folder: Path) -> None:
        self.folder, self.node_log = folder, folder / "node_log"
        # The path of a socket can have only some hundred characters, and a preloaded library's no
        # space. The folder's own may be anything.
        self._descriptor = os.open(folder, os.O_RDONLY)
        short = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        (folder / "tap.so").symlink_to(tap_library())
        self._socket = f"{short}/server.sock"
        env = {name: v for name, v in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
        env["LD_PRELOAD"] = f"{short}/tap.so {env.get('LD_PRELOAD', '')}".strip()
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [str(program), *arguments, "--host", self._socket],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**env, "WORKBENCH_TAP": str(folder)},
            )
        while not self._is_ready():
            self._raise_if_ended(_POLL_SECONDS)
        properties = self.call("/props")
        self.slots = int(properties["total_slots"])
        self.context = int(properties["default_generation_settings"]["n_ctx"])  # of one slot

    def _is_ready(self) -> bool:
        with suppress(OSError, HTTPException):
            return self._send("/health", None)[0] == 200
        return False

    def _raise_if_ended(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (status := self._process.poll()) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if status == _CANNOT_WRITE:
            raise UsageError("Cannot write the trace. Point TMPDIR at a disk with more space.")
        if status is not None:
            log = (self.folder / "log").read_bytes()[-_LOG_TAIL:].decode(errors="replace")
            raise EndedError(status, log)

    def _send(self, route: str, body: object) -> tuple[int, bytes]:
        with closing(_Connection(self._socket)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request(
                "GET" if body is None else "POST", route, data, {"Host": "localhost"}
            )
            reply = connection.getresponse()
            return reply.status, reply.read()

    def call(self, route: str, body: object = None) -> Any:
        try:
            status, raw = self._send(route, body)
        except (OSError, HTTPException):
            self._raise_if_ended(_DYING_SECONDS)
            raise
        text = raw.decode(errors="replace")
        if status != 200:
            raise RefusedError(f"llama-server answers HTTP {status}: {text[:300]}")
        return json.loads(text)

    def complete(self, plan: Sequence[int], body: dict[str, object]) -> RefusedError | None:
        """The tap logs each node. The server may fail to put its tokens into words after all
        have run, so whether a refusal matters shows only there.
        """
        (self.folder / "plan").write_bytes(array("i", plan).tobytes())
        try:
            self.call("/completion", body)
        except RefusedError as error:
            return error
        if (self.folder / "plan").exists():
            raise UsageError(
                "This llama-server cannot be recorded: it is linked statically, or is a wrapper. "
                "Build it with -DBUILD_SHARED_LIBS=ON, or give it as endpoint=URL."
            )
        return None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._descriptor)
