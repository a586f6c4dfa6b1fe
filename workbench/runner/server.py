"""A process that has done a worker's imports, and forks a worker for each request.

It never runs a model and never touches a GPU, so each worker starts clean, and a crash ends that
worker alone. It ends when its socket closes, as it does when the notebook ends in any way.

A request is four descriptors: a JSON file, and the worker's input, log and reply. The reply is a
line, `stale`, `forked PID` or `became PID`, and after `forked` a line `exit STATUS`.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import json
import os
import pkgutil
import select
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from workbench.base.files import stamp
from workbench.base.forking import release_openmp_threads
from workbench.base.heap import young_collections_only
from workbench.config.engines import WARM_UP
from workbench.runner import worker

_IMPORTS = (
    "torch",
    "workbench.engines.transformers.engine",
    "workbench.engines.registry",
    "workbench.runner.outcome",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.masking_utils",
    "transformers.generation.utils",
)
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # else asking for a GPU starts the driver
_NOT_INITIALIZED = 3  # CUDA's error code


class Request(TypedDict):
    changes: dict[str, str | None]  # of variables; None removes one
    cwd: str
    events: str  # the file that the worker appends to


@young_collections_only()
def _import_all() -> None:
    asked = os.environ.get(_ASK_NVML)
    os.environ[_ASK_NVML] = "1"
    if WARM_UP in os.environ:
        with suppress(Exception):
            pkgutil.resolve_name(os.environ[WARM_UP])()
    for name in _IMPORTS:
        with suppress(Exception):  # the worker will meet it again, and report it
            importlib.import_module(name)
    with suppress(Exception):  # its table of rules is built at the first load
        importlib.import_module(
            "transformers.conversion_mapping"
        ).get_checkpoint_conversion_mapping("")
    os.environ.pop(_ASK_NVML)
    os.environ.update({} if asked is None else {_ASK_NVML: asked})
    release_openmp_threads()
    gc.freeze()  # a worker's collections then leave these pages shared


def _can_fork() -> bool:
    """Neither threads nor a started CUDA driver survive a fork."""
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return "/dev/kfd" not in Path("/proc/self/maps").read_text()  # AMD's driver
    return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) == _NOT_INITIALIZED)


def _installed() -> list[list[str]]:
    return [sorted(os.listdir(p)) for p in sys.path if p.endswith("-packages") and os.path.isdir(p)]


def _loaded_sources() -> list[str]:
    modules = list(sys.modules.values())
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return [file for file in files if isinstance(file, str)]


def _stamps(sources: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """People edit an engine's code, and install packages, while they debug."""
    return {source: stamp(source) if os.path.isfile(source) else () for source in sources}


def _work(server: _Server, request: Request, given: int, log: int) -> None:
    """Become what a new process would be."""
    for source, target in ((given, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    for descriptor in (given, log):
        os.close(descriptor)
    os.chdir(request["cwd"])
    for name, value in request["changes"].items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    importlib.invalidate_caches()
    with suppress(KeyError, AttributeError):  # else both sides would draw the same missing weights
        sys.modules["torch"].default_generator.seed()
        sys.modules["numpy.random"].seed()
    worker.main(Path(request["events"]), server.note_tokenizer)


def _fetched_file() -> Path:
    return Path(sys.argv[2]) / "fetched"


def _load_latest_tokenizer() -> None:
    """It takes as long as to load a small model, and the next run most often wants the same."""
    with suppress(Exception):
        from workbench.engines.tokens import FETCHED, tokenizer_in
        from workbench.recorder.tokenizers import tokenizer_digest

        folder = _fetched_file().read_text(encoding="utf-8")
        if folder and tokenizer_digest(tokenizer_in(Path(folder))):
            FETCHED[:] = [folder]


class _Server:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._stamps = channel, _stamps(_loaded_sources())
        self._installed = _installed()
        self._replies: dict[int, int] = {}  # by worker
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)

    def serve(self) -> tuple[Request, int, int] | None:
        """Returns in each worker, with what it needs, and in the server when that is done."""
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake)
        listening: list[int] = [self._channel.fileno()]
        while listening or self._replies:
            if self._woken in select.select([self._woken, *listening], [], [])[0]:
                os.read(self._woken, 1024)
                self._report_exits()
                if listening:
                    self._prepare()
                continue
            descriptors = socket.recv_fds(self._channel, 1, 4)[1]
            if not descriptors:
                listening.clear()
                continue
            file, given, log, reply = descriptors
            with os.fdopen(file, "rb") as text:
                request = json.load(text)
            if self._answer(reply):
                self._step_down(reply)
                return request, given, log
            os.close(given)
            os.close(log)
        return None

    def note_tokenizer(self, folder: str) -> None:
        """Called in a worker. The server then loads it for the next, while this one runs."""
        with suppress(OSError):
            _fetched_file().write_text(folder, encoding="utf-8")
            os.write(self._wake, b"\n")

    def _prepare(self) -> None:
        _load_latest_tokenizer()
        self._stamps |= _stamps(set(_loaded_sources()) - set(self._stamps))

    def _answer(self, reply: int) -> bool:
        """True in the process that is to do the work."""
        if _stamps(self._stamps) != self._stamps or _installed() != self._installed:
            _say(reply, "stale", last=True)
        elif not _can_fork():
            _say(reply, f"became {os.getpid()}")
            return True
        elif worker_id := os.fork():
            self._replies[worker_id] = reply
            _say(reply, f"forked {worker_id}")
        else:
            os.setsid()  # its own group, so that its children end with it
            return True
        return False

    def _step_down(self, reply: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._channel.close()
        for descriptor in (reply, *self._replies.values()):
            os.close(descriptor)

    def _report_exits(self) -> None:
        for worker_id in list(self._replies):
            ended, status = os.waitpid(worker_id, os.WNOHANG)
            if ended:
                _say(
                    self._replies.pop(ended), f"exit {os.waitstatus_to_exitcode(status)}", last=True
                )


def _say(reply: int, line: str, last: bool = False) -> None:
    with suppress(BrokenPipeError):
        os.write(reply, f"{line}\n".encode())
    if last:
        os.close(reply)


def main() -> None:
    channel, folder = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]

    def leave() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    done, wake = os.pipe()

    def watch() -> None:
        """The parent's death is noticed while torch loads."""
        events = select.poll()
        events.register(channel, select.POLLHUP)
        events.register(done, select.POLLIN)
        if done not in dict(events.poll()):
            leave()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    _import_all()
    os.write(wake, b"\n")
    watcher.join()
    os.close(done)
    os.close(wake)
    server = _Server(channel)
    job = server.serve()
    if job is None:
        leave()
    else:
        _work(server, *job)
