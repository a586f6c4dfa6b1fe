"""The usual slips that no key of a config expresses. Each is made in the reference, and tested."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.base.text import dtype_name
from workbench.checkpoint.attention import Attend, mask_like, mask_rows
from workbench.checkpoint.lazy import weight_shape
from workbench.explain.trials import Patch, Trials
from workbench.replay.pinning import around_forward
from workbench.replay.recurrence import is_recurrent
from workbench.trace.schema import block_of, is_within

_ROTATE = "apply_rotary_pos_emb"  # in transformers, takes q, k, cos and sin
_FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"
_INTERLEAVED = (
    "Interleaved RoPE reproduces it: it rotates neighbouring channels together, where these "
    "weights need half-split pairs, i with i + d/2"
)
_HALF_SPLIT = (
    "Half-split RoPE reproduces it: it rotates channel i with i + d/2, where the weights are laid "
    "out for interleaved pairs, of neighbouring channels"
)
_IN_TURN = "reproduces it: 0, 1, 0, 1 where the reference has 0, 0, 1, 1"


@dataclass(frozen=True)
class Slip:
    name: str
    patch: Patch
    sentence: str
    kind: str = "arithmetic"
    is_never_meant: bool = False  # no model is defined so, whatever the reference's code does


def slips_of(trials: Trials, onset: int | None) -> Iterator[Slip]:
    """`onset` is the position at which the error begins."""
    skeleton = trials.replay.reference.skeleton
    module = skeleton.get_submodule(trials.module)
    names = inspect.unwrap(type(module).forward).__code__.co_names
    if _ROTATE in names:
        for pairs, sentence in (((-1, 2), _INTERLEAVED), ((2, -1), _HALF_SPLIT)):
            yield Slip("rope_style", partial(_rotating, partial(_paired, pairs)), sentence)
        unrotated = partial(_rotating, lambda _, q, k, *__, **___: (q, k))
        yield Slip("no_rope", unrotated, "Leaving RoPE out reproduces it")
    if _FUNCTIONS in names:
        yield from _of_attention(module, onset)
    if isinstance(getattr(module, "scaling", None), float):
        unscaled = partial(_with_attribute, "scaling", lambda _: 1.0)
        yield Slip("unscaled", unscaled, "Scores that are not scaled reproduce it")
    if is_recurrent(module):
        yield Slip("groups", _tiling, f"Pairing heads with groups in turn {_IN_TURN}")
    if is_recurrent(module) and onset:
        sentence = f"A state that is lost after every {onset} tokens reproduces it"
        yield Slip("lost_state", partial(_forgetting, onset), sentence, is_never_meant=True)
    if isinstance(getattr(module, "group_size", None), int) and "weight" in module._parameters:
        whole = partial(_with_attribute, "group_size", lambda _: weight_shape(module)[-1])
        yield Slip("one_group", whole, "A norm over all channels, not in groups, reproduces it")
    steps = trials.replay.trace.manifest.steps
    if module._modules and any(any(step.streams["decoder"].padding) for step in steps):
        yield Slip(
            "padding", _unmasked, "Letting the padding in reproduces it", is_never_meant=True
        )
    yield from _of_rope_angles(trials, skeleton)


def _unmasked(model: nn.Module, at: str) -> AbstractContextManager[object]:
    def ones(_: nn.Module, args: object, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"attention_mask": torch.ones_like(kwargs["attention_mask"])}

    return model.register_forward_pre_hook(ones, with_kwargs=True)


def _with_attribute(
    name: str, change: Callable[[Any], object], model: nn.Module, at: str
) -> AbstractContextManager[object]:
    module = model.get_submodule(at)
    return patch.dict(vars(module), {name: change(getattr(module, name))})


def _with_global(
    name: str, change: Callable[[Any], object], model: nn.Module, at: str
) -> AbstractContextManager[object]:
    """Only this module's code sees the change."""
    module = model.get_submodule(at)
    forward = inspect.unwrap(getattr(module.forward, "__func__", type(module).forward))
    names = {**forward.__globals__, name: change(forward.__globals__[name])}
    own = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    own.__kwdefaults__ = forward.__kwdefaults__
    return patch.dict(vars(module), forward=MethodType(own, module))


def _rotating(slip: Callable[..., Any], model: nn.Module, at: str) -> AbstractContextManager[Any]:
    return _with_global(_ROTATE, lambda rotate: partial(slip, rotate), model, at)


def _paired(
    pairs: tuple[int, int], rotate: Any, q: Any, k: Any, cos: Any, *rest: Any, **more: Any
) -> Any:
    """The same order in q and in k changes no score, only which channels are rotated together."""
    width = min(cos.shape[-1], q.shape[-1])
    order = torch.arange(q.shape[-1], device=q.device)
    order[:width] = order[:width].view(pairs).T.flatten()
    return rotate(q[..., order], k[..., order], cos, *rest, **more)


def _attending(slip: Attend, model: nn.Module, at: str) -> AbstractContextManager[object]:
    """`slip` gets the attention function, and then its arguments, with the mask by position."""

    def call(attend: Attend, *args: Any, **more: Any) -> Any:
        mask = [more.pop("attention_mask")] if "attention_mask" in more else []
        return slip(attend, *args, *mask, **more)

    def table(functions: Any) -> object:
        return SimpleNamespace(get_interface=lambda *x: partial(call, functions.get_interface(*x)))

    return _with_global(_FUNCTIONS, table, model, at)


def _of_attention(module: nn.Module, onset: int | None) -> Iterator[Slip]:
    for ahead, seen in ((sys.maxsize, "later tokens"), (1, "the next token")):
        sentence = f"A mask that lets {seen} in reproduces it"
        slip = partial(_attending, partial(_looking_ahead, ahead))
        yield Slip("later_tokens", slip, sentence, is_never_meant=True)
    if onset:
        sentence = f"A sliding window of {onset} tokens reproduces it"
        yield Slip("window", partial(_attending, partial(_windowed, onset)), sentence)
    if getattr(module, "num_key_value_groups", 1) > 1:
        sentence = f"Pairing query heads with KV heads in turn {_IN_TURN}"
        yield Slip("kv_heads", partial(_attending, _heads_in_turn), sentence)
    if "sinks" in module._parameters:
        without = partial(_with_attribute, "sinks", lambda x: torch.full_like(x, -math.inf))
        yield Slip("no_sinks", without, "Leaving its sinks out reproduces it", is_never_meant=True)


def _looking_ahead(ahead: int, attend: Attend, module: nn.Module, *args: Any, **more: Any) -> Any:
    """Each query gets the mask of a later one."""
    *qkv, mask = args
    last = mask.shape[-2] - 1

    def rows(start: int, stop: int) -> torch.Tensor:
        low, high = (min(at + ahead, last) for at in (start, stop - 1))
        picked = torch.arange(stop - start).clamp(max=high - low)
        return mask_rows(mask, low, high + 1)[..., picked.to(mask.device), :]

    return attend(module, *qkv, mask_like(mask, rows), **more)


def _windowed(size: int, attend: Attend, module: nn.Module, *args: Any, **more: Any) -> Any:
    *qkv, mask = args
    past = mask.shape[-1] - mask.shape[-2]

    def rows(start: int, stop: int) -> torch.Tensor:
        own = mask_rows(mask, start, stop)
        is_old = torch.ones_like(own, dtype=torch.bool).tril(past + start - size)
        return own.masked_fill(is_old, torch.finfo(own.dtype).min)

    return attend(module, *qkv, mask_like(mask, rows), **more)


def _heads_in_turn(
    attend: Attend, module: nn.Module, q: Any, k: Any, *args: Any, **more: Any
) -> Any:
    order = torch.arange(q.shape[1], device=q.device).view(-1, k.shape[1]).T.flatten()
    return attend(module, q[:, order], k, *args, **more)[0][:, :, order.argsort()], None


class _Changing(TorchFunctionMode):
    """Calls `change(function, ...)` in place of each torch function of these names."""

    def __init__(self, names: tuple[str, ...], change: Callable[..., Any]) -> None:
        super().__init__()
        self._names, self._change = names, change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        changed = partial(self._change, func) if func.__name__ in self._names else func
        return changed(*args, **kwargs or {})

    def within(self, module: nn.Module) -> AbstractContextManager[None]:
        def forward(_: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self:
                return own(*args, **kwargs)

        return around_forward(module, forward)


def _tiling(model: nn.Module, at: str) -> AbstractContextManager[object]:
    def tiled(_: object, x: torch.Tensor, times: int, dim: int, **__: object) -> torch.Tensor:
        return torch.cat([x] * times, dim)

    return _Changing(("repeat_interleave",), tiled).within(model.get_submodule(at))


def _forgetting(every: int, model: nn.Module, at: str) -> AbstractContextManager[object]:
    """A chunked scan takes `[batch, tokens, ...]`, and gives its output and its last state."""

    def in_parts(scan: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def part(x: Any, start: int) -> Any:
            has_tokens = torch.is_tensor(x) and x.ndim > 2 and x.shape[1] == args[0].shape[1]
            return x[:, start : start + every] if has_tokens else x

        parts = [
            scan(*(part(x, n) for x in args), **{k: part(x, n) for k, x in kwargs.items()})
            for n in range(0, args[0].shape[1], every)
        ]
        return torch.cat([output for output, _ in parts], 1), parts[-1][1]

    home = vars(sys.modules[type(model.get_submodule(at)).__module__])
    scans = {
        name: partial(in_parts, scan)
        for name, scan in home.items()
        if inspect.isfunction(scan) and "chunk" in name
        if any(p.startswith("initial_state") for p in inspect.signature(scan).parameters)
    }
    return patch.dict(home, scans)


def _of_rope_angles(trials: Trials, skeleton: nn.Module) -> Iterator[Slip]:
    """For a RoPE table, and for a module that used one which the side did not record."""
    sites, at = trials.replay.trace.sites, trials.module
    is_attention = hasattr(skeleton.get_submodule(at), "scaling")
    tables = [
        name
        for name, module in skeleton.named_modules()
        if any(buffer.endswith("inv_freq") for buffer in module._buffers)
        if name == at
        or (name not in sites and (is_within(name, at) or (is_attention and not block_of(name)[0])))
    ]
    parts = {"angles": (0, 0, 1), "frequencies": (1, 0, 0), "positions": (0, 1, 0)}
    parts["frequencies, positions and angles"] = (1, 1, 1)
    for dtype, what in product((torch.bfloat16, torch.float16) if tables else (), parts):
        sentence = f"Rounding RoPE's {what} to {dtype_name(dtype)} reproduces it"
        slip = partial(_rounding_angles, tables, dtype, parts[what])
        yield Slip("rope_precision", slip, sentence, "precision", is_never_meant=True)


@contextmanager
def _rounding_angles(
    tables: list[str], dtype: torch.dtype, parts: tuple[int, int, int], model: nn.Module, at: str
) -> Iterator[None]:
    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype).to(x.dtype)

    def with_positions(_: object, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def one(x: Any) -> Any:
            return rounded(x) if torch.is_tensor(x) and x.dtype == torch.long else x

        return forward(*map(one, args), **{name: one(x) for name, x in kwargs.items()})

    frequencies, positions, angles = parts
    with ExitStack() as undo:
        for table in map(model.get_submodule, tables):
            buffers = {n: rounded(x) for n, x in table.named_buffers() if n.endswith("inv_freq")}
            undo.enter_context(patch.dict(table._buffers, buffers if frequencies else {}))
            if positions:
                undo.enter_context(around_forward(table, with_positions))
            if angles:
                mode = _Changing(("cos", "sin"), lambda turn, x: turn(rounded(x)))
                undo.enter_context(mode.within(table))
        yield
