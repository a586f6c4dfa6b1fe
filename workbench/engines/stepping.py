"""Drive a torch model through the steps of a trace. Capture and replay share this path."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.base.errors import UsageError, suggest
from workbench.checkpoint.outputs import output_of
from workbench.formats.kv_cache import KV_DTYPES, KvCache
from workbench.recorder.facts import main_dtype
from workbench.recorder.slots import map_tensors, tensors_of
from workbench.trace.images import Images, no_images
from workbench.trace.schema import PRIMARY, Phase, Rows, Step

_PREFILL: tuple[Phase, ...] = ("prefill",)
_DECODE: tuple[Phase, ...] = ("decode",)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_SEES_IMAGES = "cross_attention_mask"  # where text attends to an image, every step needs it


def prefill_rows(
    prompts: Sequence[int], ids: Sequence[Sequence[int]], pad: int, left: bool
) -> Rows:
    width = max(len(tokens) for tokens in ids)
    cells = []
    for prompt, tokens in zip(prompts, ids):
        real = [(prompt, position, token, False) for position, token in enumerate(tokens)]
        filler = [(prompt, 0, pad, True)] * (width - len(tokens))
        cells += filler + real if left else real + filler
    prompt_of, position, token, padding = zip(*cells)
    return Rows((len(ids), width), prompt_of, position, token, padding, _PREFILL * len(cells))


def decode_rows(previous: Rows, tokens: Sequence[int]) -> Rows:
    batch, width = previous.shape
    last = slice(width - 1, None, width)
    positions = tuple(position + 1 for position in previous.position[last])
    return Rows(
        (batch, 1),
        previous.prompt[last],
        positions,
        tuple(tokens),
        (False,) * batch,
        _DECODE * batch,
    )


def kv_storage_dtype(name: str | None) -> torch.dtype | None:
    if name is None or name.lower() == "auto":
        return None
    if name.lower() not in KV_DTYPES:
        raise UsageError(f"Unknown kv_cache_dtype {name!r}. {suggest(name, ['auto', *KV_DTYPES])}")
    return getattr(torch, KV_DTYPES[name.lower()])


def _rounding_cache(config: Any, cache: KvCache) -> Any:
    """A cache that stores what a saturating fp8 cache would."""
    from transformers import DynamicCache

    if getattr(config, "is_encoder_decoder", False):
        raise NotImplementedError("An fp8 KV cache is available for decoder-only models.")

    class RoundingCache(DynamicCache):  # type: ignore[misc]
        def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            keys, values = cache.stored(keys, layer_idx, "k"), cache.stored(values, layer_idx, "v")
            return super().update(keys, values, layer_idx, *args, **kwargs)

    return RoundingCache(config=config)


def text_config(model: nn.Module) -> object:
    """The language model's own config, which a model with a vision tower nests."""
    config = getattr(model, "config", None)
    return getattr(config, "text_config", None) or config


def takes_cache(model: nn.Module) -> bool:
    """Whether this is a transformers-style model, as opposed to a plain ids-to-logits module."""
    parameters = inspect.signature(type(model).forward).parameters
    return (
        hasattr(model, "config")
        and "input_ids" in parameters
        and (any(name in parameters for name in _CACHE_NAMES) or "kwargs" in parameters)
    )


def takes_batches(model: nn.Module) -> bool:
    """A classifier finds each prompt's end by its padding token, and so needs one."""
    output = output_of(model)
    if output in ("tokens", "example"):
        return output == "example" or takes_cache(model)
    return output == "vectors" or getattr(text_config(model), "pad_token_id", None) is not None


def depends_on_pass_length(model: nn.Module) -> bool:
    """These kinds of RoPE rescale with the last position of a pass, so decoding differs from one
    pass over the same tokens.
    """
    kinds = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
    return "dynamic" in kinds or "longrope" in kinds


def has_capacity(model: nn.Module) -> bool:
    """An MoE's experts may take only so many tokens, which depends on the size of the pass."""
    return any("capacity" in key for key in vars(text_config(model) or model))


@contextmanager
def restoring_rope(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A dynamic RoPE grows its tables as it runs. That is undone afterwards."""
    ropes = [(m, dict(vars(m)), dict(m._buffers)) for m in modules if "rope_type" in vars(m)]
    try:
        yield
    finally:
        for module, attributes, buffers in ropes:
            vars(module).update(attributes)
            module._buffers.update(buffers)


def input_device(model: nn.Module) -> torch.device:
    """Where token ids go. A model spread over several GPUs moves values on by itself."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((t.device for t in tensors if not t.is_meta), torch.device("cpu"))


def image_arguments(
    model: nn.Module, inputs: Mapping[str, torch.Tensor], device: torch.device
) -> dict[str, torch.Tensor]:
    """A processor's tensors, on the model's device and in its dtype."""
    parameters = inspect.signature(type(model).forward).parameters
    floats = [name for name, tensor in inputs.items() if tensor.is_floating_point()]
    if inputs and not (takes_cache(model) and any(name in parameters for name in floats)):
        raise UsageError(
            f"A prompt has an image, and {type(model).__name__} takes none, so it would be "
            "dropped. Leave it out, or load the model with AutoModelForImageTextToText."
        )
    dtype = main_dtype(model) if floats else None
    return {n: t.to(device, dtype if n in floats else None) for n, t in inputs.items()}


def _over(tokens: int, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """An input that has a value for each token, cut to fit, or carried on over later text."""
    if not (name.endswith("token_type_ids") or name == _SEES_IMAGES):
        return tensor
    last = tensor[:, -1:] if name == _SEES_IMAGES else torch.zeros_like(tensor[:, -1:])
    return torch.cat([tensor[:, :tokens], *[last] * (tokens - tensor.shape[1])], dim=1)


class Stepper:
    """Runs steps in order. A step of a new batch starts a new cache, and takes its `images`.

    `through` is a wrapper around the model, such as torch.compile's, to call in its place. With
    `last`, it gives the logits of only so many positions.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        kv_cache: KvCache | None = None,
        through: Callable[..., Any] | None = None,
        images: Images = no_images,
        last: int = 0,
    ) -> None:
        self._images, self._last = images, last
        self._pictured: dict[str, torch.Tensor] = {}  # this batch's
        self._positions: torch.Tensor | None = None
        self._call = model if through is None else through
        self._model, self._device, self._kv_cache = model, device, kv_cache
        self._parameters = inspect.signature(type(model).forward).parameters
        self._plain = not takes_cache(model)
        self._encodes = output_of(model) not in ("tokens", "example")
        self._batch: int | None = None
        self._carried: dict[str, Any] = {}
        self._seen: torch.Tensor | None = None

    def _grid(self, rows: Rows, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long).reshape(rows.shape).to(self._device)

    def _mask(self, rows: Rows) -> torch.Tensor:
        return self._grid(rows, [int(not padding) for padding in rows.padding])

    def __call__(self, step: Step) -> torch.Tensor:
        """Logits, `[batch, tokens, vocabulary]`."""
        rows = step.streams["decoder"]
        with torch.no_grad():
            if step.batch != self._batch:
                self._start(step)
            if self._encodes:
                return self._encoded(rows)
            if self._plain:
                return _logits(self._call(self._grid(rows, rows.token)), rows, self._last)
            output = self._call(**self._arguments(step), use_cache=True, return_dict=True)
        self._carried.update({name: item for name, item in output.items() if name in _CACHE_NAMES})
        if "encoder_last_hidden_state" in list(output):
            self._carried["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        if rows.phase[0] == "decode" and not any(n in self._carried for n in _CACHE_NAMES):
            raise RuntimeError("The model returned no KV cache. Run it with cache=off.")
        return _logits(output, rows, self._last)

    def _encoded(self, rows: Rows) -> torch.Tensor:
        """The model places the tokens itself: some count positions from their padding's id."""
        arguments = {"input_ids": self._grid(rows, rows.token), "attention_mask": self._mask(rows)}
        if rows.segment:
            arguments["token_type_ids"] = self._grid(rows, rows.segment)
        with self._model.register_forward_hook(partial(_by_token, rows.shape[1]), prepend=True):
            output = self._call(**arguments, return_dict=True)
        return _logits(tensors_of(output)[0][1], rows, self._last)

    def _start(self, step: Step) -> None:
        self._batch, self._carried, self._seen = step.batch, {}, None
        inputs = self._images(step.streams["decoder"].prompt[0])
        self._pictured, self._positions = image_arguments(self._model, inputs, self._device), None
        if self._plain:
            return
        if self._kv_cache is not None:
            name = next(name for name in _CACHE_NAMES if name in self._parameters)
            self._carried[name] = _rounding_cache(self._model.config, self._kv_cache)
        if "encoder" in step.streams:
            self._carried["attention_mask"] = self._mask(step.streams["encoder"])

    def _arguments(self, step: Step) -> dict[str, Any]:
        rows, encoder = step.streams["decoder"], step.streams.get("encoder")
        ids = self._grid(rows, rows.token)
        if "attention_mask" in self._carried:
            source = {"input_ids": self._grid(encoder, encoder.token)} if encoder else {}
            source |= self._pictured if encoder else {}
            return {**source, "decoder_input_ids": ids, **self._carried}
        mask = self._mask(rows)
        self._seen = mask if self._seen is None else torch.cat([self._seen, mask], dim=1)
        # A recurrent model's mask covers the new tokens only.
        recurrent = "cache_params" in self._parameters or not hasattr(
            text_config(self._model), "num_attention_heads"
        )
        arguments: dict[str, Any] = {"input_ids": ids}
        arguments["attention_mask"] = mask if recurrent else self._seen
        if "position_ids" in self._parameters:
            arguments["position_ids"] = self._grid(rows, rows.position)
        if self._last and "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = self._last
        if self._pictured:
            arguments |= self._with_images(ids, self._seen)
        return {**arguments, **self._carried}

    def _with_images(self, ids: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        """An image may take other positions than its tokens count, as under M-RoPE. So they are
        found as `generate` finds them: the model places the prompt, and the rest follows on.
        """
        given = {name: _over(mask.shape[1], name, t) for name, t in self._pictured.items()}
        place = getattr(self._model, "_prepare_position_ids_for_generation", None)
        if mask.shape != ids.shape:
            given = {name: tensor for name, tensor in given.items() if name == _SEES_IMAGES}
            if self._positions is not None:
                ahead = torch.arange(1, ids.shape[1] + 1, device=ids.device)
                self._positions = self._positions[..., -1:] + ahead
        elif place is not None and "position_ids" in self._parameters:
            self._positions = place(ids, {**given, "attention_mask": mask})
        return given if self._positions is None else {**given, "position_ids": self._positions}


def _by_token(tokens: int, model: nn.Module, args: object, output: Any) -> Any:
    """With its first tensor as `[batch, tokens, features]`. Each token of a prompt stands for what
    the model says of the whole prompt.
    """

    def spread(slot: str, tensor: torch.Tensor) -> torch.Tensor:
        if slot != PRIMARY or tensor.ndim != 2:
            return tensor
        if "end_logits" in output:
            return torch.stack([tensor, output["end_logits"]], -1)
        return tensor[:, None].repeat(1, tokens, 1)

    return map_tensors(output, spread)


def _logits(output: object, rows: Rows, last: int) -> torch.Tensor:
    if isinstance(output, dict):
        output = output.get("logits")
    elif isinstance(output, (tuple, list)):
        output = output[0]
    if not isinstance(output, torch.Tensor) or output.ndim != 3:
        raise UsageError(
            "The model gives no logits of shape [batch, tokens, vocabulary]. "
            "Pass one with its language-model head, or give it example tensors with inputs=."
        )
    if last:
        return output[:, -last:]
    if output.shape[:2] != rows.shape:
        raise RuntimeError(
            f"The model gave logits for {output.shape[:2]} tokens, not {rows.shape}."
        )
    return output
