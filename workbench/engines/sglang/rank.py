"""What SGLang runs on each rank: its own scheduler, with our calls added.

A call comes by SGLang's RPC, which carries no answer back, so each rank leaves its own in a file.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from workbench.base.text import dtype_name
from workbench.engines.common.batches import Request
from workbench.engines.common.calls import Finished, Hooks, Loaded, Names, call_with_json
from workbench.engines.common.capture import RankCapture
from workbench.engines.common.counterparts import own_counterparts
from workbench.engines.common.failures import save_failure
from workbench.engines.common.matching import describe_matches, match_modules
from workbench.engines.common.sketches import Piece, sketch_pieces
from workbench.engines.sglang import standins
from workbench.recorder.facts import tf32_is_on
from workbench.recorder.sink import Sink
from workbench.trace.spool import Spool

if TYPE_CHECKING:  # it imports SGLang
    from workbench.engines.sglang.steps import Steps

FOLDER = "SGLANG_WORKBENCH_FOLDER"  # where a rank leaves its answers and its failure
METHOD = "workbench"
_GRAPHS = ("decode_cuda_graph_runner", "prefill_cuda_graph_runner")


class Rank:
    def __init__(self, scheduler: Any) -> None:
        from workbench.engines.sglang.layers import SglangLayers

        self._scheduler, self._runner = scheduler, scheduler.tp_worker.model_runner
        runner, self._undo = self._runner, ExitStack()
        sides = (runner.prefill_attention_backend_str, runner.decode_attention_backend_str)
        self._attention = ", ".join(dict.fromkeys(map(str, sides)))
        self._cache = dtype_name(runner.kv_cache_dtype)
        self._layers = SglangLayers(runner.model, self._attention, "float8" in self._cache)
        self.steps: Steps | None = None
        self._own_chunk, self._most_together = scheduler.chunked_prefill_size, 0
        forward = runner.forward

        def counting(batch: Any, *args: Any, **kwargs: Any) -> Any:
            self._most_together = max(self._most_together, batch.batch_size)
            return forward(batch, *args, **kwargs)

        runner.forward = counting

    def _graphs(self) -> list[str]:
        held = {name: getattr(self._runner, name, None) for name in _GRAPHS}
        return [n for n, own in held.items() if own and type(own).__name__ != "EagerRunner"]

    def limits(self) -> dict[str, int]:
        scheduler = self._scheduler
        step = self._own_chunk or scheduler.max_prefill_tokens
        # It cuts a text short that would come within a few tokens of its longest request.
        return {
            "context": scheduler.max_req_input_len - 2,
            "block": scheduler.page_size,
            "step": step,
        }

    def chunk(self, tokens: int | None) -> int | None:
        """Prefill so many tokens at once, or as many as the side says. Gives the size chosen."""
        page, own = self._scheduler.page_size, self._own_chunk
        size = min(-(-tokens // page) * page, own) if tokens and own else own
        self._scheduler.chunked_prefill_size = size
        return size

    def most_together(self) -> int:
        """The most requests in one pass, since this was last asked."""
        most, self._most_together = self._most_together, 0
        return most

    def describe(self, names: Names) -> Loaded:
        layers = self._layers
        self._counterparts = names.counterparts or own_counterparts(layers)
        self._matches = match_modules(layers, self._counterparts, names.prefix)
        modules = describe_matches(layers, self._matches, self._counterparts)
        each = (getattr(module, "workbench_labels", ()) for module in layers.model.modules())
        labels = dict.fromkeys(label for own in each for label in own)
        return Loaded(modules, self.settings(), [*labels])

    def settings(self) -> dict[str, str]:
        from workbench.engines.sglang.layers import kernel_of, role

        runner, modules = self._runner, [*self._runner.model.modules()]
        dtype, config = dtype_name(runner.model_config.dtype), runner.model_config
        has_triton = "triton" in self._attention or "experts" in map(role, modules)
        tf32 = (runner.device, dtype) == ("cuda", "float32") and (has_triton or tf32_is_on())
        is_stored = getattr(config.hf_config, "quantization_config", None)
        effective = {
            "engine": "sglang",
            "dtype": dtype,
            "attention": self._attention,
            "kernel": ", ".join(sorted({*filter(None, map(kernel_of, modules))})),
            "quantization": None if is_stored else config.quantization,
            "device": runner.device,
            "tp": str(self._layers.place.ranks),
            "kv_cache_dtype": {
                "float8_e4m3fn": "fp8_e4m3",
                "float8_e5m2": "fp8_e5m2",
                dtype: "auto",
            }.get(self._cache, self._cache),
            "tf32": "on" if tf32 else None,
        }
        return {key: value for key, value in effective.items() if value}

    def attach(self, names: Names, hooks: Hooks) -> Loaded:
        """Hooks do not fire in a CUDA graph, so the graphs are set aside until `detach`."""
        from workbench.engines.sglang.steps import Steps

        loaded, layers, graphs = self.describe(names), self._layers, self._graphs()
        for name in graphs:
            self._undo.enter_context(patch.object(self._runner, name, None))
        sink = Sink(Spool(Path(hooks.folder), layers.place.in_trace), hooks.level, hooks.filters)
        self._undo.callback(sink.spool.close)
        layers.watch_sums(self._undo)
        capture = RankCapture(layers, self._matches, self._counterparts, sink)
        self._undo.callback(capture.remove)
        self.steps = Steps(layers.model, capture, self._undo)
        return replace(loaded, overrides={"cuda_graphs": "off"} if graphs else {})

    def start(
        self, requests: list[Request], first_step: int, run: int | None, images: str | None
    ) -> None:
        assert self.steps is not None
        self.steps.start(requests, first_step, run)

    def finish(self) -> Finished:
        assert self.steps is not None
        requests, self.steps.requests = [*self.steps.requests.values()], {}
        self.steps.capture.spool.wait()
        if any(request.position < len(request.fed) or not request.gaps for request in requests):
            raise RuntimeError("SGLang ran this model where hooks do not fire.")
        return Finished(self.steps.step, requests)

    def weights(self) -> list[Piece]:
        with torch.no_grad():
            return [*sketch_pieces(self._layers, self._matches, self._counterparts)]

    def detach(self) -> None:
        self.steps = None
        self._undo.close()


def run_scheduler(*args: Any, **kwargs: Any) -> None:
    """In place of SGLang's own entry to a rank's process."""
    if standins.are_needed():
        standins.install()
    from sglang.srt.managers import scheduler as theirs

    folder, kind, ranks = Path(os.environ[FOLDER]), theirs.Scheduler, list[Rank]()
    number, handle = args[3], kind.handle_rpc_request  # it is handed its rank fourth

    def reported(method: Callable[..., Any], loaded: bool) -> Callable[..., Any]:
        @wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except Exception as error:
                steps = ranks[0].steps if ranks else None
                where = (steps.capture.running, steps.step) if steps else (None, None)
                for rank in ranks:
                    rank.detach()
                save_failure(folder, error, number, loaded, *where)
                threading.Event().wait()  # SGLang would now kill the process that is to report it

        return run

    def handled(scheduler: Any, request: Any) -> Any:
        if request.method != METHOD:
            return handle(scheduler, request)
        ranks[:] = ranks or [Rank(scheduler)]
        name, arguments = json.loads(request.parameters["message"])
        answer = json.dumps(call_with_json(getattr(ranks[0], name), arguments), default=vars)
        (folder / f"answer{number}.json").write_text(answer)
        scheduler.tp_group.barrier()
        return theirs.RpcReqOutput(success=True, message="")

    kind.__init__, kind.handle_rpc_request = reported(kind.__init__, False), handled
    kind.run_event_loop = reported(kind.run_event_loop, True)
    theirs.run_scheduler_process(*args, **kwargs)
