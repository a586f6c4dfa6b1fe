"""A session holds one loaded model, in workers or in this process, and turns tasks into traces."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, move_to_temporary
from workbench.checkpoint.arithmetic import callers_autocast
from workbench.checkpoint.locate import Checkpoint
from workbench.config.settings import Config
from workbench.engines.spec import spec_of
from workbench.engines.task import LOADING, Engine, Progress, Task
from workbench.recorder.tokenizers import Tokenizer
from workbench.runner.outcome import attempt, from_exit
from workbench.runner.process import POLL_SECONDS, WorkerProcess, interpreter
from workbench.runner.progress import progress_bar
from workbench.runner.worker import Request
from workbench.trace.archive import read_journal, seal
from workbench.trace.condense import condense
from workbench.trace.reader import Trace
from workbench.trace.schema import Outcome
from workbench.trace.spool import Spool

_SPOOL_VARIABLE = "WORKBENCH_SPOOL"


_chore: ContextVar[Callable[[], None] | None] = ContextVar("chore", default=None)


@contextmanager
def while_waiting(chore: Callable[[], None] | None) -> Iterator[None]:
    """This process has to do `chore` anyway, so it does when it first waits for a worker."""
    token = _chore.set(chore)
    try:
        yield
    finally:
        _chore.reset(token)


class Session:
    """Use as a context manager: leaving it, even by Ctrl-C, leaves no process or file behind."""

    def __init__(self, config: Config, title: str) -> None:
        self.config, self.title = config, title

    def __enter__(self) -> Session:
        # Ranks on other nodes need a folder that every node can write to.
        shared = self.config.env.get(_SPOOL_VARIABLE) or os.environ.get(_SPOOL_VARIABLE)
        if shared and not os.path.isdir(shared):
            raise UsageError(f"{_SPOOL_VARIABLE}={shared} is not a folder. Create it first.")
        self.folder = Path(tempfile.mkdtemp(prefix="workbench-", dir=shared))
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, task: Task, out: PathLike | None = None) -> Trace:
        spools = Path(tempfile.mkdtemp(dir=self.folder))
        with progress_bar(self.title) as progress:
            outcome = self._execute(task, spools, progress)
        sealed = spools / "trace.zip"
        ranks = spec_of(self.config).ranks(self.config)
        several = ranks > 1 and outcome.status == "ok"
        if several and read_journal(spools, 0)["detail"]["level"] == "fingerprint":
            seal(spools, spools / "ranks.zip", self.config.pairs(), outcome, ranks)
            condense(Trace(spools / "ranks.zip"), spools / "condensed", out or sealed)
        else:
            seal(spools, out or sealed, self.config.pairs(), outcome, ranks)
        if out is not None:
            return Trace(out)
        return Trace(move_to_temporary(sealed), temporary=True, verify=False)

    def _execute(self, task: Task, spools: Path, progress: Progress) -> Outcome:
        raise NotImplementedError


class LiveSession(Session):
    def __init__(self, engine: Engine, title: str) -> None:
        super().__init__(engine.config, title)
        self._engine = engine

    def _execute(self, task: Task, spools: Path, progress: Progress) -> Outcome:
        with callers_autocast():
            return attempt(self._engine, task, Spool(spools), progress)


class WorkerSession(Session):
    def __init__(
        self, config: Config, checkpoint: Checkpoint, title: str, tokenizer: Tokenizer | str | None
    ) -> None:
        super().__init__(config, title)
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self._workers: list[WorkerProcess] = []
        self._loaded = False

    def __exit__(self, *exception: object) -> None:
        self._stop()
        super().__exit__(*exception)

    def _stop(self) -> None:
        while self._workers:
            self._workers[-1].stop()
            self._workers.pop()

    def _start(self) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        if self._tokenizer is not None and not isinstance(self._tokenizer, str):
            if not hasattr(self._tokenizer, "save_pretrained"):
                raise UsageError("A worker cannot use this tokenizer. Pass its name or folder.")
            self._tokenizer.save_pretrained(folder / "tokenizer")
            self._tokenizer = str(folder / "tokenizer")
        self._loaded, python = False, interpreter(self.config)
        spec = spec_of(self.config)
        for_rank = spec.rank_environment if spec.processes(self.config) > 1 else None
        for rank in range(spec.processes(self.config) if for_rank else 1):
            env = for_rank(self.config, rank, folder) if for_rank else {}
            env |= spec.start_environment(self.config)
            self._workers.append(WorkerProcess(python, folder, rank, env, self.config.env))

    def _execute(self, task: Task, spools: Path, progress: Progress) -> Outcome:
        if not self._workers:
            self._start()
        request: Request = {
            "config": dataclasses.asdict(self.config),
            "checkpoint": (self._checkpoint.name, str(self._checkpoint.folder)),
            "tokenizer": self._tokenizer if isinstance(self._tokenizer, str) else None,
            "folder": str(spools),
        }
        for worker in self._workers:
            worker.send({**request, "task": dataclasses.asdict(task), "rank": worker.rank})
        outcome = self._wait(progress)
        if outcome.status == "failed":
            self._stop()  # other ranks wait in a collective, and a CUDA error is sticky
        return outcome

    def _wait(self, progress: Progress) -> Outcome:
        waiting, state = list(self._workers), ("starting", 0, 1)
        while waiting:
            time.sleep(POLL_SECONDS)
            failures = []
            for worker in list(waiting):
                code, outcome = worker.exit_code(), None  # asked first, so no last word is missed
                for event in worker.events():
                    if "usage" in event:
                        raise UsageError(event["usage"])
                    if "outcome" in event:
                        outcome = Outcome(**event["outcome"])
                    else:
                        state = tuple(event["progress"])
                        self._loaded |= state[0] != LOADING
                silent = outcome is None
                if silent and code is not None:
                    outcome = from_exit(code, self._loaded, worker.log())
                if outcome is not None:
                    waiting.remove(worker)
                    if outcome.status == "failed":
                        failures.append((not silent, worker.rank, outcome))
            if failures:
                # A rank that died is the cause; the others only report a broken connection.
                _, rank, outcome = min(failures, key=lambda failure: failure[:2])
                located = len(self._workers) > 1 and outcome.stage == "runtime"
                return dataclasses.replace(outcome, rank=rank) if located else outcome
            progress(*state)
            if (chore := _chore.get()) and all(worker.is_on_its_way for worker in waiting):
                _chore.set(None)
                chore()
        return Outcome()
