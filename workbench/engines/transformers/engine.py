"""The transformers engine: load a checkpoint as asked, or fail with the reason."""

from __future__ import annotations

import dataclasses
import os
from functools import cached_property
from typing import Any

import torch

from workbench.base.errors import UsageError, suggest
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.locate import Checkpoint
from workbench.checkpoint.skeleton import auto_class, keep_first_layers
from workbench.config.settings import Config
from workbench.engines.devices import require_device
from workbench.engines.memory import gpu_bytes, require_memory
from workbench.engines.task import Progress
from workbench.engines.tokens import load_tokenizer
from workbench.engines.torch_model import TorchModel
from workbench.engines.transformers.tensor_parallel import join_ranks, require_splittable
from workbench.recorder.facts import describe_model
from workbench.trace.schema import Model

_HUB_OPTIONS = ("revision", "token", "trust_remote_code", "cache_dir", "subfolder")


class TransformersEngine(TorchModel):
    def __init__(self, config: Config, checkpoint: Checkpoint, tokenizer: str | None) -> None:
        self.name = os.path.expanduser(str(config.model))
        self.arguments = config.engine_arguments()
        self.hub = {key: self.arguments.pop(key) for key in _HUB_OPTIONS if key in self.arguments}
        self.hub.setdefault("trust_remote_code", False)
        if checkpoint.revision:  # a branch may have moved since it was looked up
            self.hub["revision"] = checkpoint.revision
        self.depth: int | None = None
        self.missing: tuple[str, ...] = ()
        loaded = load_tokenizer(tokenizer) if tokenizer else load_tokenizer(self.name, **self.hub)
        super().__init__(config, checkpoint, None, loaded)
        self.folder = checkpoint.folder

    @cached_property
    def model_config(self) -> Any:
        from transformers import AutoConfig

        config, self.arguments = AutoConfig.from_pretrained(
            self.name, return_unused_kwargs=True, **self.hub, **self.arguments
        )
        for key in ("name_or_path", *_HUB_OPTIONS):
            self.arguments.pop(key, None)
        self.depth = dimension(config.to_dict(), "layers")
        keep_first_layers(config, self.config.layers)
        return config

    def describe(self) -> Model:
        config = self.model_config.to_dict()
        facts = describe_model(self.name, self.checkpoint, config, self.tokenizer)
        return dataclasses.replace(facts, missing_weights=self.missing)

    def load(self, progress: Progress, work: int = 0) -> None:
        config = self.config
        model_config = self.model_config
        self._check_attention_name()
        require_device(config.device)
        require_memory(config, self.folder, self.depth, gpu_bytes(config), work)
        progress("loading", 0, 1)
        options = {"attn_implementation": config.attention} if config.attention else {}
        self.model, report = auto_class(model_config).from_pretrained(
            self.name,
            **{
                "config": model_config,
                "dtype": "auto" if config.dtype == "auto" else getattr(torch, config.dtype),
                "output_loading_info": True,
                **options,
                **self._placement(),
                **self.hub,
                **self.arguments,
            },
        )
        self.missing = tuple(sorted(report["missing_keys"]))
        if config.device == "lazy":
            self.model.to("lazy")
        self._require_attention()

    def _placement(self) -> dict[str, Any]:
        if self.config.tp > 1:
            require_splittable(self.model_config, self.config.tp)
            return join_ranks(self.config.tp)
        device = self.config.device or "auto"
        if device in ("cpu", "lazy") or (device == "auto" and not torch.cuda.is_available()):
            return {}
        return {"device_map": device}

    def _check_attention_name(self) -> None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        name, known = self.config.attention, ["eager", *ALL_ATTENTION_FUNCTIONS]
        if name and name.isidentifier() and name not in known:
            raise UsageError(f"Unknown attention {name!r}. {suggest(name, known)}")

    def _require_attention(self) -> None:
        ran = self.model.config._attn_implementation  # type: ignore[union-attr]
        if self.config.attention not in (None, ran):
            raise RuntimeError(
                f"attention={self.config.attention} was asked for, and the engine chose {ran}."
            )
