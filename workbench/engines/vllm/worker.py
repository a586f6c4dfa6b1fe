"""The class that vLLM runs on each rank: its own worker, with our calls added.

Calls are made by name and carry JSON, which every executor can deliver. None of them raises: an
exception would put the ranks' later replies out of step.
"""

from __future__ import annotations

import json
import os
import pkgutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from workbench.base.errors import one_line
from workbench.base.text import dtype_name
from workbench.engines.common.batches import Request
from workbench.engines.common.calls import Finished, Hooks, Loaded, Names, call_with_json
from workbench.engines.common.capture import RankCapture
from workbench.engines.common.counterparts import own_counterparts
from workbench.engines.common.failures import save_failure
from workbench.engines.common.matching import describe_matches, match_modules
from workbench.engines.common.sketches import Piece, in_use, sketch_pieces
from workbench.engines.task import EVERY_MODULE
from workbench.engines.vllm import compiling, internals, lora, quantisation, standins
from workbench.engines.vllm.layers import VllmLayers
from workbench.engines.vllm.steps import Steps
from workbench.recorder.sink import Sink
from workbench.trace.spool import Spool

_OWN = os.environ.get(internals.OWN_WORKER)
_Base: Any = pkgutil.resolve_name(_OWN) if _OWN else internals.platform_worker()


class Worker(_Base):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        self._workbench = internals.Settings.received()
        self._steps: Steps | None = None
        self._undo = ExitStack()
        self._drafted = 0
        if self._workbench.standins:
            standins.install(vllm_config)
        if self._workbench.layers:
            internals.skip_later_layers(self._workbench.layers)
        super().__init__(vllm_config, *args, **kwargs)

    def _failed(
        self, error: Exception, loaded: bool, module: str | None = None, step: int | None = None
    ) -> None:
        size, replica = (
            self.vllm_config.parallel_config.world_size,
            os.environ.get(internals.REPLICA),
        )
        rank = int(replica or 0) * size + self.rank if size > 1 or replica else None
        save_failure(Path(self._workbench.folder), error, rank, loaded, module, step)

    def load_model(self, *args: object, **kwargs: Any) -> Any:
        try:
            return super().load_model(*args, **kwargs)
        except Exception as error:
            self._failed(error, loaded=False)
            raise

    def execute_model(self, scheduled: Any, *args: object, **kwargs: Any) -> Any:
        steps = self._steps
        self._drafted += sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
        try:
            if steps:
                steps.expect(scheduled)
            return super().execute_model(scheduled, *args, **kwargs)
        except Exception as error:
            module, step = (steps.capture.running, steps.step) if steps else (None, None)
            self._failed(error, loaded=True, module=module, step=step)
            self._detach()
            raise
        finally:
            if steps:
                steps.expect(None)

    def workbench_call(self, message: str) -> str:
        name, arguments = json.loads(message)
        try:
            value = call_with_json(getattr(self, f"_{name}"), arguments)
            return json.dumps({"value": value}, default=vars)
        except Exception as error:
            self._failed(error, loaded=True)
            return json.dumps({"error": one_line(error)})

    def _describe(self, names: Names) -> Loaded:
        model = self.get_model()
        layers = self._layers = VllmLayers(model)
        with lora.unwrapped(model) as wrappers:
            self._counterparts = names.counterparts or own_counterparts(layers)
            matches = match_modules(layers, self._counterparts, names.prefix)
        self._matches = [replace(match, wrapper=wrappers.get(match.module)) for match in matches]
        modules = describe_matches(layers, self._matches, self._counterparts)
        return Loaded(modules, self._settings(), list(getattr(model, "workbench_labels", ())))

    def _attach(self, names: Names, hooks: Hooks) -> Loaded:
        model, loaded, layers = self.get_model(), self._describe(names), self._layers
        sink = Sink(Spool(Path(hooks.folder), layers.place.in_trace), hooks.level, hooks.filters)
        overrides, is_compiled = {}, any(map(compiling.is_compiled, model.modules()))
        why = is_compiled and (EVERY_MODULE if hooks.eagerly else self._why_not_recorded_compiled())
        if why:
            compiling.run_eagerly(model, self._undo)
            overrides["compilation"], is_compiled = f"off, since {why}", False
        if quantisation.unfuse_input_rounding(model, self._undo):
            overrides["input rounding"] = "not fused with activations"
        capture = RankCapture(layers, self._matches, self._counterparts, sink, is_compiled)
        self._steps = Steps(layers, capture, self.vllm_config.speculative_config is not None)
        mixes_rows = quantisation.mixes_rows(model)
        return replace(loaded, overrides=overrides, mixes_rows=mixes_rows, compiled=is_compiled)

    def _why_not_recorded_compiled(self) -> str | None:
        """Between two matmuls there must be nothing that the reference could not redo by itself."""
        for match in self._matches:
            if self._counterparts[match.names[0]].sees_images:
                return "only a text decoder is recorded compiled"
            if match.kind == "experts" and not self._layers.shows_routes(match.module):
                return "the experts' routes cannot be seen in compiled code"
            if match.wrapper or not quantisation.is_one_matmul(match.module):
                return "compiled code hides an adapter, or how a kernel rounds its inputs"
        return None

    def _weights(self) -> list[Piece]:
        """Ask after the passes, which show what this stage of a pipeline uses."""
        assert self._steps is not None
        matches = self._matches
        if self._layers.place.stages > 1:
            matches = in_use(matches, self._steps.capture.called)
        with torch.no_grad():
            return list(sketch_pieces(self._layers, matches, self._counterparts))

    def _drafts(self) -> int:
        """How many tokens were drafted since this was last asked."""
        drafted, self._drafted = self._drafted, 0
        return drafted

    def _settings(self) -> dict[str, str]:
        model, config = self.get_model(), self.vllm_config
        device, dtype = next(model.parameters()).device.type, dtype_name(config.model_config.dtype)
        tf32 = (device, dtype) == ("cuda", "float32") and quantisation.rounds_to_tf32(model)
        held = dtype_name(config.lora_config.lora_dtype) if self._workbench.lora else dtype
        effective = {
            "engine": "vllm",
            "dtype": dtype,
            "attention": ", ".join(quantisation.attention_backends(model)),
            "kernel": ", ".join(quantisation.linear_kernels(model)),
            "quantization": quantisation.on_loading(model, config),
            "device": device,
            "tp": str(config.parallel_config.tensor_parallel_size),
            "kv_cache_dtype": ", ".join(quantisation.cache_dtypes(model, config)),
            "compile": compiling.backend(model, config.compilation_config),
            "lora_dtype": None if held == dtype else held,
            "tf32": "on" if tf32 else None,
        }
        return {key: value for key, value in effective.items() if value}

    def _runs_backend(self, backend: str) -> bool:
        kernels = quantisation.linear_kernels(self.get_model())
        return any(quantisation.belongs_to(kernel, backend) for kernel in kernels)

    def _start(
        self, requests: list[Request], first_step: int, run: int | None, images: str | None
    ) -> None:
        assert self._steps is not None
        self._steps.start(requests, first_step, run, images)

    def _finish(self) -> Finished:
        steps = self._steps
        assert steps is not None
        steps.capture.spool.wait()
        if any(request.position < len(request.fed) for request in steps.requests.values()):
            raise RuntimeError("vLLM ran this model where hooks do not fire.")
        return Finished(steps.step, list(steps.requests.values()))

    def _detach(self) -> None:
        steps, self._steps = self._steps, None
        self._undo.close()
        if steps is not None:
            steps.remove()
            steps.capture.spool.close()
