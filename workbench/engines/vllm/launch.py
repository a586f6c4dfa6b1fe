"""Start vLLM under a side's settings, and talk to its ranks."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.checkpoint.adapter import Adapter
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.locate import Checkpoint
from workbench.config.paste import is_offline
from workbench.config.settings import Config
from workbench.engines.common.serving import Answer, Asked
from workbench.engines.memory import require_memory
from workbench.engines.vllm import arguments as words
from workbench.engines.vllm import internals, lora, nodes, replicas, serving, standins, warm


class Launch:
    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        model: Any,
        tokenizer: str | None,
        scratch: Path,
        adapter: Adapter | None,
    ) -> None:
        """`model` is its config. The ranks leave their failures in `scratch`."""
        self._config, self._checkpoint, self._model = config, checkpoint, model
        self._tokenizer, self.scratch, self._adapter = tokenizer, scratch, adapter
        self._standins = warm.needs_standins()
        self.replica = int(os.environ.get(internals.REPLICA, "0"))
        self.llm: Any = None
        self.changes: Mapping[str, str | None] = {}  # of the side, in the engine that runs
        self._is_offline = is_offline(config)

    def require_memory(self, depth: int | None) -> None:
        """vLLM prefills in chunks, so only its weights count. There is no estimate where it
        quantises a dense checkpoint as it loads it, or has ranks on other nodes.
        """
        config = self._config
        on_gpus = 0 if self._standins else words.gpu_bytes(replicas.replica_size(config))
        as_stored = config.kernel is None or getattr(self._model, "quantization_config", None)
        if as_stored and on_gpus is not None and replicas.replicas(config) == 1:
            require_memory(config, self._checkpoint.folder, depth, on_gpus)

    def arguments(self, config: Config) -> dict[str, Any]:
        """For an engine that is about to start. Its other ranks are told too."""
        if self._standins:
            standins.prepare()
        arguments = words.engine_arguments(config, self._standins, self._model.to_dict())
        arguments = lora.arguments(self._adapter) | arguments
        own_worker = arguments.pop("worker_cls", "auto")
        if own_worker != "auto":
            os.environ[internals.OWN_WORKER] = own_worker
            # vLLM's cache of compiled models does not know what a worker class does to one.
            os.environ.setdefault("VLLM_DISABLE_COMPILE_CACHE", "1")
        adapter = str(self._adapter.folder) if self._adapter else None
        internals.Settings(str(self.scratch), self._standins, config.layers, adapter).hand_on()
        name = os.path.expanduser(str(config.model))
        arguments |= {
            "model": name,
            "revision": self._checkpoint.revision,
            "tokenizer": self._tokenizer or name,
            "skip_tokenizer_init": self._tokenizer is None,
            "worker_cls": "workbench.engines.vllm.worker.Worker",
        }
        nodes.announce(self.scratch, arguments, config.env, self._is_offline)
        return arguments

    def start(self, changes: Mapping[str, str | None]) -> None:
        arguments = self.arguments(self._config.changed(changes))
        os.environ.update(self._joining(0))
        self.llm, self.changes = serving.start(arguments, self._is_offline), changes
        self.call("drafts")  # those of a GPU's warm-up steps are not of any request

    def serve_group(
        self, group: list[Asked], new_tokens: int, conditions: Sequence[str], scored: int | None = 0
    ) -> list[Answer]:
        if group[0].chat:
            self.llm.llm_engine.reset_encoder_cache()  # or the tower would not run again
        return serving.serve_group(self.llm, group, new_tokens, conditions, scored)

    def limits(self) -> dict[str, int]:
        return serving.limits(self.llm)

    def apart(
        self,
        prompts: list[Asked],
        new_tokens: int,
        conditions: Sequence[str],
    ) -> list[Answer]:
        """Serve them from another engine, in a process that ends."""
        answer = self.scratch / "unhooked.json"
        request = {"arguments": self.arguments(self._config), "is_offline": self._is_offline}
        request |= {"prompts": prompts, "new_tokens": new_tokens}
        ended = subprocess.run(
            [sys.executable, "-m", serving.__name__, str(answer)],
            input=json.dumps({**request, "conditions": conditions}),
            text=True,
            check=False,
            env={**os.environ, **self._joining(1)},
        )
        if not answer.exists():
            raise RuntimeError(
                f"Under its own settings, vLLM ended with status {ended.returncode}."
            )
        return [Answer(*fields) for fields in json.loads(answer.read_text())]

    def require_settings(self) -> None:
        """vLLM falls back to another kernel with only a warning."""
        effective = self.call("settings")[0]
        for key in ("kernel", "attention"):
            asked, ran = getattr(self._config, key), effective.get(key, "none")
            if asked in (None, "auto"):
                continue
            if key == "kernel":
                honoured = any(self.call("runs_backend", backend=words.linear_backend(asked)))
            else:
                honoured = asked.lower().replace("_", "") in ran.replace("_", "")
            if not honoured:
                raise RuntimeError(f"{key}={asked} was asked for, and here vLLM chose {ran}.")

    def _joining(self, meeting: int) -> dict[str, str]:
        """The variables that make this engine one of several replicas."""
        if replicas.replicas(self._config) == 1:
            return {}
        if dimension(self._model.to_dict(), "experts"):
            port = os.environ[replicas.PORTS].split(",")[meeting]
            return replicas.joint_environment(self._config, self.replica, port)
        size = replicas.replica_size(self._config)
        return {"CUDA_VISIBLE_DEVICES": words.visible_cards(self.replica * size, size)}

    def call(self, name: str, **arguments: object) -> list[Any]:
        """Every rank's answer."""
        message = json.dumps([name, arguments], default=vars)
        replies = [
            json.loads(r) for r in self.llm.collective_rpc("workbench_call", args=(message,))
        ]
        for reply in replies:
            if "error" in reply:
                raise RuntimeError(reply["error"])
        return [reply["value"] for reply in replies]
