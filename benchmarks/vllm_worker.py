"""A vLLM worker class that runs with the planted fault that is switched on."""

from __future__ import annotations

from typing import Any

from benchmarks.worker_faults import labels, planted, switched_on
from workbench.engines.vllm.internals import platform_worker, role
from workbench.engines.vllm.layers import VllmLayers
from workbench.engines.vllm.moe import shows_routes


def _slice_fused_tensors_by_output() -> None:
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    every = DefaultModelLoader.get_all_weights

    def sliced(*args: Any, **kwargs: Any) -> Any:
        for name, loaded_weight in every(*args, **kwargs):
            if name.endswith("c_attn.g_idx"):
                loaded_weight = loaded_weight.narrow(1, 0, 64)
            yield name, loaded_weight

    DefaultModelLoader.get_all_weights = sliced


class Planted(platform_worker()):  # type: ignore[misc]
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if switched_on() == "g idx sliced by output":
            _slice_fused_tensors_by_output()
        super().load_model(*args, **kwargs)
        if switched_on() == "wrong when compiled":
            self.for_good = planted(self.get_model())
            self.for_good.__enter__()
        if switched_on() == "zeroed head":
            for head in (m for m in self.get_model().modules() if role(m) == "head"):
                head.weight.data.zero_()

    def get_model(self) -> Any:
        model = super().get_model()
        model.workbench_labels = labels()
        hides_routes = "monolithic experts" in switched_on()
        VllmLayers.shows_routes = staticmethod(lambda x: shows_routes(x) and not hides_routes)
        return model

    def wake_up(self, *args: Any, **kwargs: Any) -> Any:
        self.get_model().has_slept = True
        return super().wake_up(*args, **kwargs)

    def execute_model(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        self.get_model().scheduled = scheduled
        self.get_model().blocks = self.vllm_config.cache_config.num_gpu_blocks
        with planted(self.get_model()):
            return super().execute_model(scheduled, *args, **kwargs)
