"""Hooks on a model's root that turn each call, whoever makes it, into a recorded step."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import nn

from workbench.recorder.calls import Calls, UnreadableCallError, token_ids
from workbench.recorder.facts import vocabulary
from workbench.recorder.hooks import Recorder
from workbench.recorder.layout import token_axes
from workbench.recorder.sink import Plan
from workbench.recorder.slots import map_tensors, tensors_of
from workbench.trace.schema import ROOT, Rows, Step
from workbench.trace.spool import Spool

Head = Callable[[torch.Tensor], torch.Tensor]
KEEP_NAMES = ("logits_to_keep", "num_logits_to_keep")
_OWN_HEAD = "emulation: the recorder made the logits from lm_head's weight, with no scale or cap"


def _is_not_ids(argument: tuple[str, object]) -> bool:
    return argument[0] != "input_ids"


class _Outer(nn.Module):
    """The root of an engine's trace. The engine's own root stops short of the logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if hasattr(getattr(model, "config", None), "model_type"):
            # Its modules have transformers' names and other meanings, so keep the two apart.
            self.engine = model
        else:
            self._modules.update(model._modules)
            self._parameters.update(model._parameters)

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits


class _Recorder(Recorder):
    """Idle between steps. In a flat step it leaves out the engine's KV cache, which is vast."""

    grid: tuple[int, ...] | None = None
    flat = False
    has_logits = True

    def _record(
        self, io: Literal["in", "out"], slot: str, tensor: torch.Tensor, values: torch.Tensor
    ) -> Plan | None:
        kept_of_root = slot in self._image_slots if io == "in" else self.has_logits
        if self.grid is None or (self.running == ROOT and not kept_of_root):
            return None
        if self.flat:
            axes = token_axes(tensor, self.grid)
            if not axes or tensor.ndim > len(axes) + 1:
                return None
        return super()._record(io, slot, tensor, values)


class Tap:
    def __init__(self, model: nn.Module, spool: Spool, head: Head | None) -> None:
        self._model, self._spool, self._head = model, spool, head
        self._parameters = list(inspect.signature(model.forward).parameters)
        self._seq2seq = bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
        self._vocabulary = vocabulary(model)
        self.root = _Outer(model) if "positions" in self._parameters else model
        self.recorder, self.calls = _Recorder(self.root, spool), Calls(self._seq2seq)
        self.recorder.may_buffer = False  # what it leaves out is decided as each hook fires
        self.steps = 0
        self.skipped: dict[str, int] = {}
        self.labels: set[str] = set()
        self._source: dict[str, Any] = {}
        self._mask: object = None  # that `generate` was given

    def attach(self, undo: ExitStack) -> None:
        """The recorder's own hooks run inside `_before` and `_after`, and after `_inspect`."""
        model = self._model
        undo.callback(model.register_forward_hook(self._inspect).remove)
        undo.enter_context(self.recorder)
        before = model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True)
        undo.callback(before.remove)
        undo.callback(model.register_forward_hook(self._after).remove)
        if self._seq2seq:
            encoder = model.get_encoder()  # type: ignore[operator]
            undo.callback(
                encoder.register_forward_pre_hook(self._encoding, with_kwargs=True).remove
            )
        elif hasattr(type(model), "generate"):
            undo.enter_context(patch.object(model, "generate", self._noting_mask(model.generate)))

    def _noting_mask(self, generate: Any) -> Callable[..., Any]:
        """Padding is what the user said it was, even if `generate` does not tell the model."""

        @wraps(generate)
        def noting(*args: Any, **kwargs: Any) -> Any:
            with patch.object(self, "_mask", kwargs.get("attention_mask")):
                return generate(*args, **kwargs)

        return noting

    def _encoding(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        ids = args[0] if args else kwargs.get("input_ids")
        self._source = {"input_ids": ids, "attention_mask": kwargs.get("attention_mask")}

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        # The first tensor loses its keyword in a trace, so that must not be an image's.
        self.recorder.grid, kwargs = None, dict(sorted(kwargs.items(), key=_is_not_ids))
        encoded_earlier = self._seq2seq and not args and kwargs.get("input_ids") is None
        if encoded_earlier and self.calls.starts(kwargs) and self._source_fits(kwargs):
            # `generate` runs the encoder outside the root. Run it again, inside this step.
            kwargs.update(self._source, encoder_outputs=None)
        self._arguments = {**dict(zip(self._parameters, args)), **kwargs}
        if self._mask is not None and self._arguments.get("attention_mask") is None:
            self._arguments["attention_mask"] = self._mask
        self._mask = None  # it covers the first step alone
        try:
            streams = self.calls.streams(self._arguments)
        except UnreadableCallError as error:
            self.skipped[str(error)] = self.skipped.get(str(error), 0) + 1
            return None
        self._begin(streams)
        # `generate` asks for the last token's logits only. Make them all, and cut them afterwards.
        self._keep = None
        for name in KEEP_NAMES:
            if kwargs.get(name) is not None:
                self._keep, kwargs[name] = kwargs[name], 0
        return args, kwargs

    def _source_fits(self, kwargs: dict[str, Any]) -> bool:
        source, ids = self._source.get("input_ids"), kwargs.get("decoder_input_ids")
        return source is not None and ids is not None and len(source) == len(ids)

    def _begin(self, streams: dict[str, Rows]) -> None:
        step = Step(self.steps, self.calls.batch, streams)
        self._spool.begin(step)
        self.steps += 1
        self._rows = rows = streams["decoder"]
        self.recorder.flat = len(rows.shape) == 1
        if self.recorder.flat:
            ids = token_ids(self._arguments)
            rows = dataclasses.replace(rows, shape=(1, *ids.shape)[-2:])
        self.recorder.begin(dataclasses.replace(step, streams={**streams, "decoder": rows}))
        self.recorder.grid = rows.shape

    def _per_token(self, output: object) -> torch.Tensor | None:
        """The first tensor of the output, if it has a row for each token."""
        found = tensors_of(output.get("logits", output) if isinstance(output, dict) else output)
        tensor = next((t for _, t in found if t.ndim > 1 and t.is_floating_point()), None)
        fits = tensor is not None and tensor.shape[:-1].numel() == len(self._rows.token)
        return tensor if fits else None

    def _inspect(self, module: nn.Module, args: object, output: object) -> Any:
        if self.recorder.grid is None:
            return None
        self._output = output
        with torch.no_grad():
            self._logits = self._logits_of(self._per_token(output))
        self.recorder.has_logits = self._logits is not None
        # The recorder sees only the logits, whatever comes before them, such as a loss.
        return self._logits if self.root is module else None

    def _logits_of(self, value: torch.Tensor | None) -> torch.Tensor | None:
        if value is None:
            return None
        if self._head is not None:
            return self._head(value)
        weight: Any = getattr(getattr(self._model, "lm_head", None), "weight", None)
        size, width = self._vocabulary, value.shape[-1]
        whole = isinstance(weight, torch.Tensor) and weight.ndim == 2 and len(weight) >= size
        if self.root is not self._model and whole and weight.shape[1] == width != size:
            self.labels.add(_OWN_HEAD)
            return nn.functional.linear(value.to(weight.dtype), weight[:size])
        return value if width >= size else None

    def _after(self, module: nn.Module, args: object, seen: object) -> Any:
        if self.recorder.grid is None:
            return None
        output, logits, self._output, self._logits = self._output, self._logits, None, None
        if logits is not None:
            if self.root is not module:
                self.root(logits)
            self.calls.ledger.predicted(self._rows, logits.argmax(-1).flatten().tolist())
        self._spool.flush()
        self.calls.returned(self._arguments, output)
        self.recorder.grid, self._arguments = None, {}
        keep = self._keep
        if keep is None:
            return output
        kept = slice(-keep, None) if isinstance(keep, int) else keep
        return map_tensors(output, lambda slot, t: t[:, kept] if t is logits else t)
