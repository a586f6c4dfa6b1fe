"""Real OpenAI-compatible servers on loopback, each for the length of a `with` block."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.worker_faults import SWITCH
from workbench.engines.locations import FOLDER_VARIABLE, engine_python

_ROOT = Path(__file__).parents[1]
_PATIENCE = 600  # seconds, on a loaded machine


def _is_up(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def _serving(command: list[str], env: Mapping[str, str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*command, "--port", str(port)],
            env={**os.environ, **env},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + _PATIENCE
            while not _is_up(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The server did not start.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        except Exception:
            log.seek(0)
            print(log.read()[-20_000:], file=sys.stderr)
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def vllm_server(model: str, switch: Path, *flags: str) -> AbstractContextManager[str]:
    """Gives its URL. The file `switch` names the planted fault, or is empty."""
    python = engine_python("vllm")
    assert python, "vLLM is not installed. Run `make engines`."
    env = {"PYTHONPATH": str(_ROOT), SWITCH: str(switch), "TMPDIR": str(switch.parent)}
    return _serving([python, "-m", "benchmarks.vllm_serve", model, *flags], env)


def llama_server(file: Path, *flags: str) -> AbstractContextManager[str]:
    home = Path(os.environ.get(FOLDER_VARIABLE) or _ROOT / ".engines")
    program = Path(os.environ.get("LLAMA_SERVER") or home / "llama.cpp" / "bin" / "llama-server")
    assert program.exists(), "llama-server is not installed. Run `make llama-cpp`."
    settings = ["--host", "127.0.0.1", "--threads", "1", "--ctx-size", "4096", "--parallel", "4"]
    return _serving([str(program), "--model", str(file), *settings, *flags], {})
