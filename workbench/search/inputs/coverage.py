"""What the reference saw on the search's inputs: the largest values, and the experts in use."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.recorder.modules import hookable
from workbench.recorder.slots import tensors_of
from workbench.replay.moe import Selections
from workbench.runner.progress import check_time
from workbench.search.inputs.corpus import Ids
from workbench.trace.schema import block_of, is_block

_KEPT = 8  # inputs with the largest values


@dataclass
class Coverage:
    # The largest magnitudes in any module's output, each with the text up to its token.
    peaks: list[tuple[float, Ids]] = field(default_factory=list)
    # For each layer and expert, the shortest text whose last token goes there.
    experts: dict[tuple[str, int], Ids] = field(default_factory=dict)
    all_experts: int = 0
    # For each, how close its score came to being chosen, and the token for which it did.
    nearest: dict[tuple[str, int], tuple[float, int]] = field(default_factory=dict)

    def add(self, other: Coverage) -> None:
        by_token = {ids[-1]: (size, ids) for size, ids in sorted([*self.peaks, *other.peaks])}
        self.peaks = heapq.nlargest(_KEPT, by_token.values())
        for key, ids in other.experts.items():
            self.experts[key] = min(self.experts.get(key, ids), ids, key=len)
        self.all_experts = max(self.all_experts, other.all_experts)
        for key, near in other.nearest.items():
            self.nearest[key] = max(self.nearest.get(key, near), near)

    def near_misses(self) -> list[int]:
        """For each expert that has had no token, the one that came closest."""
        return [token for key, (_, token) in self.nearest.items() if key not in self.experts]

    def texts_for_experts(self) -> list[Ids]:
        """Few texts that together reach all of those experts."""
        texts = sorted({*self.experts.values()}, reverse=True)
        return [ids for ids, after in zip(texts, [(), *texts]) if after[: len(ids)] != ids]


class Watcher:
    """Fills a `Coverage` from the passes of a reference."""

    def __init__(self) -> None:
        self.coverage = Coverage()
        self._texts: list[Ids] = []
        self._peaks = self._ids = torch.zeros(0, 0)
        self._selections = Selections()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        modules = {n: m for n, m in hookable(model).items() if block_of(n)[1] is not None}
        stacks = {n: m for n, m in modules.items() if n.endswith(".experts")}
        self.coverage.all_experts = sum(getattr(m, "num_experts", 0) for m in stacks.values())
        with ExitStack() as hooks:
            enter = hooks.enter_context
            enter(model.register_forward_pre_hook(self._begin, with_kwargs=True))
            enter(model.register_forward_hook(self._end))
            for name, module in modules.items():
                enter(module.register_forward_hook(partial(self._output, is_block(name))))
            for name, module in stacks.items():
                enter(module.register_forward_pre_hook(partial(self._routes, name)))
            enter(self._selections if stacks else nullcontext())
            yield

    def _begin(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        ids = kwargs.get("input_ids", *args[:1])
        lengths = kwargs.get("attention_mask", torch.ones_like(ids)).sum(1).tolist()
        self._texts = [tuple(row[:length]) for row, length in zip(ids.tolist(), lengths)]
        self._peaks, self._ids = torch.zeros(ids.shape, device=ids.device), ids.flatten().cpu()

    def _output(self, ends_a_block: bool, module: nn.Module, args: object, output: object) -> None:
        for _, tensor in tensors_of(output)[:1]:
            if tensor.is_floating_point() and tensor.shape[:2] == self._peaks.shape:
                own = tensor.reshape(*self._peaks.shape, -1).norm(torch.inf, -1)
                self._peaks = self._peaks.maximum(own.float())
        if ends_a_block:
            check_time()

    def _routes(self, name: str, module: nn.Module, args: Any) -> None:
        chosen = next((x for x in args if torch.is_tensor(x) and not x.is_floating_point()), None)
        if chosen is None or chosen.shape[:-1].numel() != self._peaks.numel():
            return
        self._selections.choices.clear()
        for scores, picked in ((s.scores, s.chosen) for s in self._selections.latest[-1:]):
            if len(scores) == len(self._ids):
                short, where = (scores - scores.gather(1, picked).amin(1, True)).max(0)
                pairs = enumerate(zip(short.tolist(), self._ids[where].tolist()))
                self.coverage.add(Coverage(nearest={(name, n): near for n, near in pairs}))
        rows = chosen.reshape(*self._peaks.shape, -1).cpu()
        for position in range(rows.shape[1]):
            for text, experts in zip(self._texts, rows[:, position].tolist()):
                for expert in experts if position < len(text) else ():
                    if (name, expert) not in self.coverage.experts:
                        self.coverage.experts[name, expert] = text[: position + 1]

    def _end(self, *unused: object) -> None:
        """Any first token is an attention sink with massive values, so a later one is kept too."""
        found = []
        for text, own in zip(self._texts, self._peaks.cpu()):
            later = 1 + int(own[1 : len(text)].argmax()) if len(text) > 1 else 0
            found += [(float(own[at]), text[: at + 1]) for at in (0, later) if own[at] > 0]
        firsts = [one for one in found if len(one[1]) == 1]
        found = [one for one in found if len(one[1]) > 1] + heapq.nlargest(1, firsts)
        self.coverage.add(Coverage(found))
