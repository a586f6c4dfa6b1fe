"""From an engine's name to its module, which is imported only in the worker that needs it."""

from __future__ import annotations

from importlib import import_module

from workbench.checkpoint.locate import Checkpoint
from workbench.config.engines import FOLDERS
from workbench.config.settings import Config
from workbench.engines.spec import spec_of
from workbench.engines.task import Engine
from workbench.recorder.tokenizers import Tokenizer


def create_engine(
    config: Config, checkpoint: Checkpoint, tokenizer: Tokenizer | str | None
) -> Engine:
    module = import_module(f"workbench.engines.{FOLDERS[config.engine]}.engine")
    return getattr(module, spec_of(config).engine)(config, checkpoint, tokenizer)
