"""From an engine's name to its module, which is imported only in the worker that needs it."""

from __future__ import annotations

from workbench.config.settings import Config
from workbench.engines.donor import checkpoint_donor
from workbench.engines.task import Engine


def create_engine(config: Config, tokenizer: str | None) -> Engine:
    if config.engine == "vllm":
        from workbench.engines.vllm.engine import VllmEngine

        return VllmEngine(config, tokenizer)
    if config.engine == "gptqmodel":
        from workbench.engines.gptqmodel_engine import GptqModelEngine

        return GptqModelEngine(config, tokenizer, checkpoint_donor)
    from workbench.engines.transformers_engine import TransformersEngine

    return TransformersEngine(config, tokenizer, checkpoint_donor)
