"""The transformers engine: load a checkpoint as asked, or fail with the reason."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch

from workbench.base.errors import UsageError, suggest
from workbench.checkpoint.adapted import updates_for
from workbench.checkpoint.adapter import Adapter, find_adapter
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.locate import Checkpoint
from workbench.checkpoint.outputs import (
    named_head,
    output_of,
    require_text_checkpoint,
    without_pooler,
)
from workbench.checkpoint.skeleton import auto_class, keep_first_layers
from workbench.config.settings import ATTENTION, Config
from workbench.engines import images
from workbench.engines.devices import require_device
from workbench.engines.memory import gpu_bytes, require_memory
from workbench.engines.replacement import from_checkpoint
from workbench.engines.task import LOADING, Progress
from workbench.engines.tokens import load_tokenizer, warm_tokenizer
from workbench.engines.torch_model import TorchModel
from workbench.engines.transformers.misshapen import naming_misshapen_tensors
from workbench.engines.transformers.older import ThroughGenerate, is_older
from workbench.engines.transformers.tensor_parallel import join_ranks, require_splittable
from workbench.formats.registry import stored_layout, stored_settings
from workbench.recorder.facts import describe_model, with_adapter
from workbench.recorder.generation import generation_of
from workbench.trace.schema import Model, block_of

_HUB_OPTIONS = ("revision", "token", "trust_remote_code", "cache_dir", "subfolder")


class TransformersEngine(TorchModel):
    def __init__(self, config: Config, checkpoint: Checkpoint, tokenizer: str | None) -> None:
        self.name = os.path.expanduser(str(config.model))
        self.arguments = config.engine_arguments()
        self.hub = {key: self.arguments.pop(key) for key in _HUB_OPTIONS if key in self.arguments}
        self.hub["trust_remote_code"] = config.trusts_code
        if checkpoint.revision:  # a branch may have moved since it was looked up
            self.hub["revision"] = checkpoint.revision
        self.adapter = find_adapter(config.lora, self.hub.get("token")) if config.lora else None
        if self.adapter is not None and find_spec("peft") is None:
            raise UsageError("An adapter needs PEFT. Run `pip install peft`, or add engine=vllm.")
        if self.adapter is not None and config.tp > 1:
            raise UsageError("transformers cannot split an adapter. Use tp=1, or engine=vllm.")
        if (config.tp > 1 or config.compiles) and is_older():
            key = "compile" if config.compiles else "tp"
            raise UsageError(f"{key}= needs transformers 5 or later. Leave it out of this side.")
        if config.uncompiled and not config.compiles:
            raise UsageError("uncompiled= takes modules out of a compiled model. Add compile=.")
        if not config.cuda_graphs:
            raise UsageError("cuda_graphs= is a setting of vLLM. Leave it out of this side.")
        self.depth: int | None = None
        self.missing: tuple[str, ...] = ()
        self.unread: tuple[str, ...] = ()
        loaded = (
            load_tokenizer(tokenizer)
            if tokenizer
            else warm_tokenizer(self.name, checkpoint.folder, self.hub)
        )
        trusted = checkpoint.folder if config.trusts_code else None
        replacements = partial(from_checkpoint, trusted=trusted)
        super().__init__(config, checkpoint, None, loaded, replacements)
        self.folder, self._tokenizer_name = checkpoint.folder, tokenizer
        if is_older():
            self.generator = ThroughGenerate

    def load_processor(self) -> Any:
        """One that came with `tokenizer=`, or else the model's."""
        with suppress(UsageError):
            return images.load_processor(self._tokenizer_name)
        return images.load_processor(self.name, **self.hub)

    @cached_property
    def model_config(self) -> Any:
        from transformers import AutoConfig

        config, self.arguments = AutoConfig.from_pretrained(
            self.name, return_unused_kwargs=True, **self.hub, **self.arguments
        )
        for key in ("name_or_path", *_HUB_OPTIONS):
            self.arguments.pop(key, None)
        if stored_layout(self.folder) and not getattr(config, "quantization_config", None):
            # Older checkpoints keep these in a file of their own, which transformers does not read.
            config.quantization_config = stored_settings(self.folder)
        self.depth = dimension(config.to_dict(), "layers")
        keep_first_layers(config, self.config.layers)
        return config

    def describe(self) -> Model:
        require_text_checkpoint(self.model_config)
        config, head = self.model_config.to_dict(), named_head(self.model_config)
        facts = describe_model(self.name, self.checkpoint, config, self.tokenizer)
        return dataclasses.replace(
            with_adapter(facts, self.adapter),
            output=output_of(self.model) if head and self.loaded else head[1] if head else "tokens",
            missing_weights=self.missing,
            unread_weights=self.unread,
            generation=generation_of(self.model) if self.loaded else None,
        )

    def load(self, progress: Progress, work: int = 0) -> None:
        config = self.config
        model_config = self.model_config
        self._check_attention_name()
        require_device(config.device)
        require_memory(config, self.folder, self.depth, gpu_bytes(config), work)
        progress(LOADING, 0, 1)
        options = {"attn_implementation": config.attention} if config.attention else {}
        with naming_misshapen_tensors():
            self.model, report = auto_class(model_config).from_pretrained(
                self.name,
                **{
                    "config": copy.deepcopy(model_config),  # it may lose its quantisation settings
                    "torch_dtype" if is_older() else "dtype": getattr(torch, config.dtype, "auto"),
                    "output_loading_info": True,
                    **options,
                    **self._placement(),
                    **self.hub,
                    **self.arguments,
                },
            )
        self.missing = tuple(sorted(report["missing_keys"]))
        self._drop_unsaved_parts()
        if self.adapter is not None:
            self._apply(self.adapter)
        self.note_unread(report["unexpected_keys"])
        if config.device == "lazy":
            self.model.to("lazy")
        self._require_attention()

    def _drop_unsaved_parts(self) -> None:
        """Embedding checkpoints often leave out a pooler, or name the masked LM that they came from
        and hold only its encoder.
        """
        model: Any = self.model
        inside = f"{model.base_model_prefix}."
        head = [name for name, _ in model.named_parameters() if not name.startswith(inside)]
        if type(model).__name__.endswith("ForMaskedLM") and head and {*head} <= {*self.missing}:
            self.model = model.base_model
            self.missing = tuple(
                n.removeprefix(inside) for n in self.missing if n.startswith(inside)
            )
        if "pooler.dense.weight" in self.missing and without_pooler(self.model).pooler is None:
            self.missing = tuple(name for name in self.missing if not name.startswith("pooler."))

    def _apply(self, adapter: Adapter) -> None:
        """PEFT's own layers run it. One that does not fit is refused first, in our words."""
        from peft import PeftModel

        updates_for(adapter, self.model, shortened=bool(self.config.layers))
        self.model = PeftModel.from_pretrained(self.model, adapter.folder).get_base_model()

    def note_unread(self, names: Iterable[str]) -> None:
        """Those of the blocks that `layers=` leaves out are meant to be unread."""
        kept = self.config.layers or math.inf
        self.unread = tuple(sorted(n for n in names if (block_of(n)[1] or 0) < kept))

    def _placement(self) -> dict[str, Any]:
        if self.config.tp > 1:
            require_splittable(self.model_config, self.config.tp)
            return join_ranks(self.config.tp)
        device = self.config.device or "auto"
        if device in ("cpu", "lazy") or (device == "auto" and not torch.cuda.is_available()):
            return {}
        return {"device_map": device}

    def _check_attention_name(self) -> None:
        from transformers import modeling_utils

        name = self.config.attention
        known = ["eager", *getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", ATTENTION)]
        if name and name.isidentifier() and name not in known:
            raise UsageError(f"Unknown attention {name!r}. {suggest(name, known)}")

    def _require_attention(self) -> None:
        ran = self.model.config._attn_implementation  # type: ignore[union-attr]
        if self.config.attention not in (None, ran):
            raise RuntimeError(
                f"attention={self.config.attention} was asked for, and the engine chose {ran}."
            )
