"""What is vLLM's own in driving a serving engine."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.base.errors import UsageError
from workbench.base.text import listing
from workbench.checkpoint.locate import Checkpoint
from workbench.checkpoint.skeleton import stored_generation_config
from workbench.config.conditions import Conditions
from workbench.config.settings import Config
from workbench.engines.common.engine import ServingEngine, hub_of
from workbench.engines.common.serving import Answer
from workbench.engines.devices import require_device
from workbench.engines.task import Task
from workbench.engines.vllm import arguments as words
from workbench.engines.vllm import lora, replicas, standins, unapplied, warm
from workbench.engines.vllm.launch import Launch
from workbench.recorder.generation import steering
from workbench.trace.schema import LOGPROBS, Sequence
from workbench.trace.spool import Spool


def _model_config(name: str, hub: dict[str, Any], overrides: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(name, **hub, **overrides)
    except ValueError:  # vLLM has the configs of some models that transformers lacks
        from vllm.transformers_utils.config import get_config

        return get_config(name, **hub, hf_overrides_kw=overrides)


class VllmEngine(ServingEngine):
    _launch: Launch

    def __init__(self, config: Config, checkpoint: Checkpoint, tokenizer: str | None) -> None:
        if find_spec("vllm") is None:
            raise RuntimeError("vLLM is not installed. Run `make engines`, or add python=PATH.")
        given = config.engine_arguments()
        if config.keep_fp32 or config.batch not in (None, 1) or not config.cache:
            raise UsageError("vLLM takes no keep_fp32= or cache=, and no batch= but 1.")
        if config.uncompiled:
            raise UsageError("vLLM compiles a model whole, and takes no uncompiled=.")
        if config.compiles and given.get("enforce_eager") is True:
            raise UsageError("arg.enforce_eager=true switches compile= off. Keep one of the two.")
        words.require_version(config)
        warm.set_variables()
        require_device(None if config.device == "cpu" else config.device)
        if first := int(str(config.device).partition(":")[2] or 0):
            os.environ["CUDA_VISIBLE_DEVICES"] = words.visible_cards(first)
        name, hub = os.path.expanduser(str(config.model)), hub_of(config, checkpoint)
        model = _model_config(name, hub, given.get("hf_overrides", {}))
        label = standins.LABEL if warm.needs_standins() else None
        super().__init__(config, checkpoint, tokenizer or given.get("tokenizer"), model, label)
        self._adapter = lora.adapter_of(config, self._skeleton)

    def _new_launch(self, scratch: Path) -> Launch:
        tokenizer = None if self._tokenizer is None else self._tokenizer_name
        return Launch(self.config, self._checkpoint, self._hf, tokenizer, scratch, self._adapter)

    def _generation(self) -> dict[str, object]:
        given = self.config.engine_arguments()
        stored = stored_generation_config(self._checkpoint.folder, self._hf).to_dict()
        if given.get("generation_config") == "vllm":
            stored = {"eos_token_id": stored.get("eos_token_id")}
        changes = given.get("override_generation_config") or {}
        sampled = {"do_sample": True} if changes.get("temperature") else {}
        return steering({**stored, **changes, **sampled})

    def _load(self, task: Task, sequences: list[Sequence], spool: Spool) -> list[Answer] | None:
        launch, free = self._launch, None
        changes = {} if task.level == LOGPROBS else words.capture_changes(self.config)
        if launch.llm is None:
            launch.require_memory(self._depth)
        elif changes != launch.changes:
            raise RuntimeError(f"Hooks do not fire here without {listing(changes)}.")
        if words.needs_own_start(changes, bool(self._standins)):
            free = launch.apart(self._asked(sequences), task.new_tokens, self._conditions(task))
        if launch.llm is None:
            launch.start(changes)
        if self._adopt_settings():  # a hub model's files are here only now
            spool.note(model=self._facts())
        launch.require_settings()
        self.loaded = True
        return free

    def _own_conditions(self) -> Conditions:
        return words.conditions(self.config)

    def _unapplied(self, met: set[str]) -> dict[str, str]:
        drafts = self._launch.call("drafts")[0]
        run = unapplied.describe_run(self._launch.llm, met, drafts, self._checkpoint.folder)
        return unapplied.find(self.config, run)

    def _after_logprobs(self) -> str:
        if changes := words.capture_changes(self.config):
            return f"Hooks need another {listing(changes)}, under which the fault may not show."
        return super()._after_logprobs()

    def _fed(self, own: list[list[int]], spool: Spool) -> list[list[int]]:
        if replicas.replicas(self.config) == 1:
            return own
        return replicas.first_replicas(own, self._launch.replica, spool.folder)
