"""Turn the way a run ended into an `Outcome` that names the root cause."""

from __future__ import annotations

import errno
import re
import signal
from typing import Literal

from workbench.base.errors import UsageError
from workbench.engines.task import Engine, EngineError, Progress, Task
from workbench.recorder.failure import from_exception
from workbench.trace.schema import Outcome
from workbench.trace.spool import Spool

_LOG_TAIL = 6000
_LAST_ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)


def attempt(engine: Engine, task: Task, spool: Spool, progress: Progress) -> Outcome:
    """Run a task and close its spool. A wrong call is raised; a broken model is an outcome."""
    try:
        try:
            engine.run(task, spool, progress)
        finally:
            spool.close()
    except UsageError:
        raise
    except EngineError as error:
        return error.outcome
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UsageError(
                f"Cannot write the trace: {error.strerror}. Free some space, or point TMPDIR at "
                "a larger disk."
            ) from None
        return from_exception(error, engine.loaded, *engine.where)
    return Outcome()


def from_exit(code: int, loaded: bool, log: str) -> Outcome:
    """For a worker that ended without a word."""
    name = {s.value: s.name for s in signal.Signals}.get(-code, f"signal {-code}")
    if code == -signal.SIGKILL:
        message = "The worker was killed (SIGKILL), most often for running out of memory"
    elif code < 0:
        message = f"The worker crashed with {name} ({signal.strsignal(-code)})"
    else:
        errors, name = _LAST_ERROR.findall(log[-_LOG_TAIL:]), f"status {code}"
        message = f"The worker exited with {name}" + (f": {errors[-1]}" if errors else "")
    stage: Literal["runtime", "load"] = "runtime" if loaded else "load"
    return Outcome("failed", stage, message, log[-_LOG_TAIL:] or None, exception=name)
