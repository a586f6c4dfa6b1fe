"""Record a model whose graphs are already compiled: by hooks where Python still runs, and by its
matmuls where it does not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from workbench.recorder.compiled import Matmuls, Spans, Watched
from workbench.recorder.hooks import Hook, Recorder
from workbench.recorder.sink import Sink
from workbench.trace.schema import ROOT, is_within


class CompiledRecorder(Recorder):
    """Call the model through `around`, since its own root's hooks may be in compiled code."""

    def __init__(self, model: nn.Module, sink: Sink, linears: Mapping[nn.Module, Watched]) -> None:
        super().__init__(model, sink.spool, sink=sink)
        # A graph is guarded on the hooks that it traced. With one more, it would run as Python.
        for name, module in [*self._modules.items()]:
            if name == ROOT or module._forward_hooks or module._forward_pre_hooks:
                del self._modules[name]
        self._names = {module: name for name, module in self._modules.items()}
        self._matmuls, self._spans = Matmuls(linears, self._matmul), Spans()
        self.may_buffer = False

    def around(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            self._enter(Hook(ROOT, self._model, "in"), self._model, args, kwargs)
            with self._matmuls:
                output = call(*args, **kwargs)
            self._leave(Hook(ROOT, self._model, "out"), self._model, args, output)
            return output

        return recorded

    def _matmul(self, linear: nn.Module, x: torch.Tensor, y: torch.Tensor | None) -> None:
        name, running, grid = self._names[linear], self.running or ROOT, self._grids["decoder"]
        if running == name or len(x) != grid[0] * grid[1]:  # its hooks fire, or these are no tokens
            return
        x, owner = x.unflatten(0, grid), self._spans.owner(name, x)
        hook = Hook(name, linear, "in", owner if is_within(owner, running) else running)
        self._enter(hook, linear, (x,), {})
        self._leave(Hook(name, linear, "out"), linear, (), y if y is None else y.unflatten(0, grid))
