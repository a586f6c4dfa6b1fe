"""A float32 model in which each quantised module can be switched to its dense original.

Modules are black boxes here, so every format and an MoE's experts are served alike. The weights
are held only if they fit with room to spare. Otherwise each pass reads them again, and a backward
pass keeps those of one module at a time.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.checkpoint.lazy import is_linear
from workbench.checkpoint.weights import Weights
from workbench.engines.memory import host_bytes
from workbench.engines.stepping import takes_cache
from workbench.formats.interface import ALL
from workbench.metrics.harm import kl_divergence
from workbench.recorder.slots import argument_tensors, map_arguments
from workbench.search.passages import Passage
from workbench.search.quantised import Quantised

_ROOM = 4  # weights and activations each take at most one part in this of the free memory
_MOST_TOKENS, _FEWEST_TOKENS = 512, 32  # in one pass
_KEPT_PER_FEATURE = 12  # bytes that a backward pass keeps, for each value into or out of a linear
_PADDED = 1.25  # a batch's rows, over its real tokens

Route = Callable[..., torch.Tensor]  # given a module's name and arguments, its output


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError, ValueError):  # this counts the page cache too
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return min(free, host_bytes() // 2)


class _Held:
    """Weights that are read and dequantised once."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.has = weights.has

        @cache
        def whole(name: str) -> torch.Tensor:
            weight = weights.read(name).to(device)
            return weight.float() if weight.is_floating_point() else weight

        self._whole = whole

    def read(self, name: str, rows: slice = ALL) -> torch.Tensor:
        return self._whole(name) if rows == ALL else self._whole(name)[rows]


@dataclass
class Batch:
    """Passages padded on the right, where a causal model cannot see it."""

    inputs: dict[str, torch.Tensor]  # each `[passages, tokens]`
    real: torch.Tensor  # `[passages, tokens]`: which logits count
    truth: torch.Tensor | None = None  # the dense model's log-probabilities, `[real, vocabulary]`

    @property
    def tokens(self) -> int:
        return int(self.real.sum())


class Blend:
    def __init__(self, quantised: Quantised, device: torch.device) -> None:
        reference, side = quantised.reference, quantised.side
        self.modules, self.device = list(quantised.modules), device
        shapes, room = reference.sources.shapes, free_bytes(device) // _ROOM
        twice = [name for names in quantised.modules.values() for name in names]
        self.holds = 4 * sum(math.prod(shapes[name]) for name in [*shapes, *twice]) <= room
        dense: Weights = quantised.dense
        rounded = reference.weights_on(side, device)
        if self.holds:
            dense, rounded = _Held(dense, device), _Held(rounded, device)
        build = partial(reference.model, side, torch.float32, "sdpa", device)
        self._model, self._dense = (build(weights=dense, exact=True).model for _ in range(2))
        copy = build(weights=rounded)
        self._rounded = copy.model
        features = sum(sum(shape[-2:]) for shape in map(shapes.get, twice) if shape)
        affordable = room // (_KEPT_PER_FEATURE * features)
        self.most_tokens = max(_FEWEST_TOKENS, min(_MOST_TOKENS, affordable))
        # Whether each module's rows can be told apart by passage, and leave each other alone.
        self._side_by_side = not copy.mixes_rows
        self._real = torch.empty(0)

    def batches(self, passages: Sequence[Passage]) -> list[Batch]:
        groups: list[list[Passage]] = []
        for passage in sorted((p.cut(self.most_tokens) for p in passages), key=len, reverse=True):
            group = [*groups[-1], passage] if groups else []
            rows = len(group) * len(group[0]) if group else math.inf
            waste = self.holds and rows > _PADDED * sum(map(len, group))
            if rows > self.most_tokens or waste or not self._side_by_side:
                groups.append([passage])
            else:
                groups[-1] = group
        return [self._batch(group) for group in groups]

    def _batch(self, passages: Sequence[Passage]) -> Batch:
        def padded(rows: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
            ids = [torch.tensor(row) for row in rows]
            grid = nn.utils.rnn.pad_sequence(ids, True, -1).to(self.device)
            return grid.clamp(min=0), grid >= 0

        config = getattr(self._model, "config", None)
        if not getattr(config, "is_encoder_decoder", False):
            ids, real = padded([p.ids + p.fed for p in passages])
            return Batch({"input_ids": ids}, real)
        starts = (getattr(config, f"{n}_token_id", None) for n in ("decoder_start", "bos"))
        start = next((token for token in starts if token is not None), 0)
        source, mask = padded([p.ids for p in passages])
        ids, real = padded([(start, *p.fed) for p in passages])
        inputs = {"input_ids": source, "attention_mask": mask.long(), "decoder_input_ids": ids}
        return Batch(inputs, real)

    def _run(self, batch: Batch, route: Route, copies: int = 1) -> torch.Tensor:
        """Log-probabilities, `[copies, real tokens, vocabulary]`."""
        inputs = {name: grid.repeat(copies, 1) for name, grid in batch.inputs.items()}
        self._real = real = batch.real.repeat(copies, 1)
        switched = {name: partial(self._noted, route, name) for name in self.modules}
        for name, module in self._model.named_modules():
            if name in switched:
                module.forward = switched[name]
            elif not self.holds and _is_heavy(module):
                module.forward = partial(self._original, name)
        try:
            if takes_cache(self._model):
                output = self._model(**inputs, use_cache=False, return_dict=True)
            else:
                output = self._model(inputs["input_ids"])
        finally:  # the cycle through `self` would keep the weights until the next collection
            for name, module in self._model.named_modules():
                if name in switched or (not self.holds and _is_heavy(module)):
                    vars(module).pop("forward", None)
        if not isinstance(output, torch.Tensor):
            output = output["logits"] if isinstance(output, dict) else output[0]
        return output[real].float().log_softmax(-1).unflatten(0, (copies, -1))

    def _noted(self, route: Route, name: str, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        for _, tensor in argument_tensors(args, kwargs):
            by_passage = tensor.ndim > 2 and len(tensor) == len(self._real)
            self._side_by_side &= by_passage or tensor.shape[:1] == (self._real.numel(),)
        return route(name, *args, **kwargs)

    def _original(self, name: str, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        module = self._dense.get_submodule(name)
        if self.holds or not torch.is_grad_enabled():
            return module(*args, **kwargs)
        return checkpoint(partial(module, **kwargs), *args, use_reentrant=False)

    def _copy(self, name: str, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        with torch.no_grad():
            return self._rounded.get_submodule(name)(*args, **kwargs)

    def _truth(self, batch: Batch) -> torch.Tensor:
        if batch.truth is None:
            with plain_arithmetic(self.device):
                batch.truth = self._run(batch, self._original)[0]
        return batch.truth

    def kl(self, batches: Sequence[Batch], choices: Sequence[Collection[str]]) -> list[float]:
        """For each choice of modules to quantise: the mean KL from the dense model."""
        sums = torch.zeros(len(choices), dtype=torch.float64)
        for batch in batches if choices else ():
            truth = self._truth(batch)
            size = max(1, self.most_tokens // batch.real.numel()) if self._side_by_side else 1
            for start in range(0, len(choices), size):
                some = choices[start : start + size]
                with plain_arithmetic(self.device):
                    logs = self._run(batch, partial(self._chosen, some), len(some))
                    for n in range(len(some)):
                        sums[start + n] += float(kl_divergence(truth, logs[n]).sum())
        return (
            (sums / sum(batch.tokens for batch in batches)).nan_to_num(math.inf, math.inf).tolist()
        )

    def _chosen(
        self, choices: Sequence[Collection[str]], name: str, /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Each choice has its own share of the rows, and those that agree on a module share its
        call.
        """
        wanted = [name in choice for choice in choices]
        if len(set(wanted)) == 1:
            return (self._copy if wanted[0] else self._original)(name, *args, **kwargs)
        outputs: dict[int, torch.Tensor] = {}
        for rounded, call in ((True, self._copy), (False, self._original)):
            own = [n for n, flag in enumerate(wanted) if flag == rounded]
            some, named = map_arguments(args, kwargs, partial(_parts, own, len(choices)))
            outputs |= dict(zip(own, _split(call(name, *some, **named), len(own))))
        return torch.cat([outputs[n] for n in range(len(choices))])

    def slopes(
        self,
        batch: Batch,
        shares: dict[str, float],
        directions: Callable[[torch.Tensor, torch.Tensor], Iterator[torch.Tensor]],
    ) -> Iterator[dict[str, torch.Tensor]]:
        """How fast the log-probabilities move along each direction, as a module's output goes from
        dense to quantised. There is a value for each of the module's rows.

        `shares` names the modules to ask about, and how far each has gone already; with none, it is
        all of them, from dense. `directions` gets the dense model's log-probabilities and these.
        Rounding has no gradient, so the dense module's stands in.
        """
        gates: list[tuple[str, torch.Tensor]] = []

        def gated(name: str, /, *args: Any, **kwargs: Any) -> torch.Tensor:
            dense = self._original(name, *args, **kwargs)
            if shares and name not in shares:
                return dense
            change = self._copy(name, *args, **kwargs) - dense.detach()
            gate = dense.new_full((*dense.shape[:-1], 1), shares.get(name, 0.0)).requires_grad_()
            gates.append((name, gate))
            return torch.addcmul(dense, gate, change)

        truth = self._truth(batch) if any(shares.values()) else None
        with plain_arithmetic(self.device), torch.enable_grad():
            log = self._run(batch, gated)[0]
        batch.truth = truth = log.detach() if truth is None else truth
        for direction in directions(truth, log.detach()):
            inputs = [gate for _, gate in gates]
            found = torch.autograd.grad(log, inputs, direction, True, materialize_grads=True)
            parts: dict[str, list[torch.Tensor]] = {}
            for (name, _), slope in zip(gates, found):
                parts.setdefault(name, []).append(slope.flatten())
            yield {name: torch.cat(slopes).cpu() for name, slopes in parts.items()}


def _split(x: torch.Tensor, parts: int) -> list[torch.Tensor]:
    size = len(x) // parts
    return [x[n * size : (n + 1) * size] for n in range(parts)]


def _parts(wanted: Sequence[int], parts: int, slot: str, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([part for n, part in enumerate(_split(x, parts)) if n in wanted])


def _is_heavy(module: nn.Module) -> bool:
    stacked = any(p is not None and p.ndim > 2 for p in module._parameters.values())
    return is_linear(module) or stacked
