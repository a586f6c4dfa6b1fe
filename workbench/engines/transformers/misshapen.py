"""transformers 5 logs which tensors do not fit, and then raises an error that names none."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from workbench.base.text import count
from workbench.engines.task import EngineError
from workbench.recorder.failure import from_exception
from workbench.trace.schema import block_of


@contextmanager
def naming_misshapen_tensors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        found = getattr(frame.f_locals.get("loading_info"), "mismatched_keys", None)
        if not found:
            raise
        name, stored, wanted = min(found, key=lambda one: (block_of(one[0])[1] or 0, one[0]))
        why = f"{name} has shape {[*stored]} in the checkpoint, and {[*wanted]} by the config"
        why += f". In all, {count(len(found), 'tensor')} do not fit" * (len(found) > 1)
        outcome = from_exception(error, False, name.rpartition(".")[0])
        frames = str(outcome.traceback).replace(str(error), why)
        raise EngineError(replace(outcome, error=why, traceback=frames)) from None
