"""The worker process: one rank of one configuration, in any interpreter.

It reads tasks from standard input, a line each, and appends progress and outcomes to an event file.
When standard input closes, the parent is gone, and it ends itself and all that it started.
"""

from __future__ import annotations

import faulthandler
import json
import os
import queue
import signal
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict


class Request(TypedDict, total=False):
    """A line of standard input: a task with all that it needs, or else a `call`."""

    config: dict[str, Any]  # the fields of a `Config`
    checkpoint: tuple[str, str]  # its name and folder
    tokenizer: str | None
    task: dict[str, Any]  # the fields of a `Task`
    folder: str  # of the spools
    rank: int
    call: str  # the folder of a `remote.call`


class Event(TypedDict, total=False):
    """A line of the event file."""

    progress: list[Any]  # the arguments of a `Progress`; of a call, its bar's title comes first
    usage: str  # the message of a `UsageError`
    outcome: dict[str, Any]  # the fields of an `Outcome`
    error: str  # what a call raised
    done: bool  # a call has left its result


def _listen(descriptor: int, requests: queue.Queue[Request]) -> None:
    with os.fdopen(descriptor, encoding="utf-8") as lines:
        for line in lines:
            requests.put(json.loads(line))
    os.killpg(0, signal.SIGKILL)


def main(event_file: Path, on_tokenizer: Callable[[str], None]) -> None:
    """`on_tokenizer` is told the folder of the tokenizer that was loaded, if there is one."""
    faulthandler.enable()
    requests: queue.Queue[Request] = queue.Queue()
    # Keep the pipe to ourselves: a library that prompts must not swallow a task.
    threading.Thread(target=_listen, args=(os.dup(0), requests), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    events = event_file.open("a", buffering=1, encoding="utf-8")

    def tell(**event: object) -> None:
        events.write(json.dumps(event) + "\n")

    # Imported late: the server imports this file before it watches for its parent's death.
    from workbench.base.errors import UsageError
    from workbench.checkpoint.locate import Checkpoint
    from workbench.config.settings import Config
    from workbench.engines.registry import create_engine
    from workbench.engines.task import Task
    from workbench.engines.tokens import FETCHED
    from workbench.recorder.failure import from_exception
    from workbench.runner.outcome import attempt
    from workbench.trace.spool import Spool

    engine, answers = None, []
    while True:
        request = requests.get()
        if "call" in request:  # only ever in the workbench's own environment
            from workbench.runner.remote import answer

            answers.append(answer(Path(request["call"]), tell))
            continue
        try:
            name, folder = request["checkpoint"]
            config, checkpoint = Config(**request["config"]), Checkpoint(name, Path(folder))
            engine = engine or create_engine(config, checkpoint, request["tokenizer"])
            on_tokenizer("".join(FETCHED[-1:]))
            spool = Spool(Path(request["folder"]), request["rank"])
            outcome = attempt(engine, Task(**request["task"]), spool, lambda *p: tell(progress=p))
        except UsageError as error:
            tell(usage=str(error))
        except Exception as error:
            tell(outcome=asdict(from_exception(error, loaded=False)))
        else:
            tell(outcome=asdict(outcome))
