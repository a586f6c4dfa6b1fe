"""A vLLM worker class that runs with the planted fault that is switched on."""

from __future__ import annotations

from typing import Any

from benchmarks.worker_faults import planted, switched_on
from workbench.engines.vllm.internals import platform_worker


class Planted(platform_worker()):  # type: ignore[misc]
    def get_model(self) -> Any:
        model = super().get_model()
        model.workbench_labels = [f"planted fault: {switched_on()}"] if switched_on() else []
        return model

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with planted(self.get_model()):
            return super().execute_model(*args, **kwargs)
