"""With this folder on a worker's PYTHONPATH, each task runs with the fault that is switched on."""

from typing import Any

from benchmarks.worker_faults import planted
from workbench.engines.torch_model import TorchModel

_run = TorchModel.run


def _run_with_fault(self: Any, task: Any, spool: Any, progress: Any) -> None:
    if not self.loaded:
        self.load(progress)
        self.loaded = True
    with planted(self.model):
        _run(self, task, spool, progress)


TorchModel.run = _run_with_fault  # type: ignore[method-assign]
