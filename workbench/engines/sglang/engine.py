"""What is SGLang's own in driving a serving engine."""

from __future__ import annotations

import os
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.base.errors import UsageError, suggest
from workbench.checkpoint.locate import Checkpoint
from workbench.config.conditions import Conditions
from workbench.config.images import image_parts
from workbench.config.settings import Config
from workbench.engines.common.engine import ServingEngine, hub_of
from workbench.engines.devices import require_device
from workbench.engines.sglang import arguments as words
from workbench.engines.sglang import standins
from workbench.engines.sglang.serving import Launch
from workbench.engines.task import Task
from workbench.trace.schema import Sequence
from workbench.trace.spool import Spool

_LOOPBACK = "127.0.0.1"


def _defaults() -> dict[str, object]:
    import msgspec
    from sglang.srt.server_args import ServerArgs

    fields = msgspec.structs.fields(ServerArgs)
    return {f.name: None if f.default is msgspec.NODEFAULT else f.default for f in fields}


class SglangEngine(ServingEngine):
    _launch: Launch

    def __init__(self, config: Config, checkpoint: Checkpoint, tokenizer: str | None) -> None:
        from transformers import AutoConfig

        if find_spec("sglang") is None:
            raise RuntimeError("SGLang is not installed. Run `make engines`, or add python=PATH.")
        if (version := metadata.version("sglang")).startswith("0."):
            raise RuntimeError(f"Capture needs SGLang 1.0 or later, and this is {version}.")
        require_device(None if config.device == "cpu" else config.device)
        standins.warm_up()
        name, hub = os.path.expanduser(str(config.model)), hub_of(config, checkpoint)
        model = AutoConfig.from_pretrained(name, **hub, **words.overrides(config))
        label = standins.LABEL if standins.are_needed() else None
        tokenizer = tokenizer or config.args.get("tokenizer_path")
        super().__init__(config, checkpoint, tokenizer, model, label)

    def _new_launch(self, scratch: Path) -> Launch:
        return Launch(scratch)

    def _arguments(self) -> dict[str, Any]:
        known, given = _defaults(), words.engine_arguments(self.config)
        for name in (name for name in given if name not in known and not self.config.pasted):
            raise UsageError(f"SGLang has no argument {name!r}. {suggest(name, sorted(known))}")
        return {
            **(standins.arguments(self.config.tp) if self._standins else {}),
            **{name: value for name, value in given.items() if name in known},
            "model_path": self.name,
            "revision": self._checkpoint.revision,
            "skip_tokenizer_init": True,  # it is given token ids
            "host": _LOOPBACK,
        }

    def _load(self, task: Task, sequences: list[Sequence], spool: Spool) -> None:
        if any(map(image_parts, task.prompts)):
            raise UsageError("SGLang is recorded on text alone. Leave the image out.")
        if self._launch.engine is None:
            self._launch.start(self._arguments())
        self.loaded, room = True, self._launch.limits()["context"]
        if max(len(s.prompt_ids) for s in sequences) + task.new_tokens > room:
            raise UsageError(
                f"SGLang serves {room:,} tokens here. Shorten the prompts, or the text."
            )

    def _own_conditions(self) -> Conditions:
        return words.conditions(self.config)

    def _unapplied(self, met: set[str]) -> dict[str, str]:
        version = metadata.version("sglang")
        return dict(words.unapplied(self.config, _defaults(), met, bool(self._standins), version))
