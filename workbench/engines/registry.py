"""From an engine's name to its module, which is imported only in the worker that needs it."""

from __future__ import annotations

from workbench.base.errors import UsageError
from workbench.config.settings import Config
from workbench.engines.donor import checkpoint_donor
from workbench.engines.task import Engine


def create_engine(config: Config, tokenizer: str | None) -> Engine:
    if config.engine == "transformers" and config.tp == 1:
        from workbench.engines.transformers_engine import TransformersEngine

        return TransformersEngine(config, tokenizer, checkpoint_donor)
    raise UsageError("This version runs engine=transformers at tp=1. Use that, or a live module.")
