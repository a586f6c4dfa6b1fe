"""Hold the stored tensors of the block in use, so that all who need them share one read."""

from __future__ import annotations

import math
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import torch

from workbench.base.files import stamp
from workbench.checkpoint.files import TensorFiles
from workbench.trace.schema import block_of

_SMALL = 2**18  # elements. Such a tensor is read alone: a pass may want only a layer's norms.
_LARGEST_LAYER = 2**31  # elements. Two layers are held at once; a larger one goes tile by tile.
_HELD = 2**25  # elements, on the host. The rest of a larger block stays in the system's file cache.
Block = tuple[str | None, int | None]
Index = slice | tuple[slice, ...] | None


class HeldFiles:
    """In place of `TensorFiles`, on the host. It holds what was read of the latest two blocks, and
    of the tensors that are in no block, such as the embedding and the head.
    """

    def __init__(self, files: TensorFiles) -> None:
        self.entries, self._files = files.entries, files
        self._held: dict[Block, dict[str, tuple[object, torch.Tensor]]] = {}

    def read(self, name: str, index: Index = None) -> torch.Tensor:
        block, entry = block_of(name), self.entries[name]
        if len(entry.shape) < 2:  # a pass may want only the norms of some other block
            return self._files.read(name, index)
        order, held = dict(self._held), self._held.get(block, {})
        order.pop(block, None)
        order[block] = held
        older = [other for other in order if other[1] is not None][:-2]
        self._held = {other: own for other, own in order.items() if other not in older}
        assert entry.file is not None
        version = stamp(entry.file)
        if name not in held or held[name][0] != version:
            if sum(x.numel() for _, x in list(held.values())) + math.prod(entry.shape) > _HELD:
                return self._files.read(name, index)
            held[name] = (version, self._files.read(name))
        return held[name][1] if index is None else held[name][1][index]


class StagedFiles:
    """In place of `TensorFiles`, on a device, where the next layer is read ahead. What is in no
    layer, such as the embedding, stays on the host.
    """

    def __init__(self, files: TensorFiles, device: torch.device, unwanted: Container[str]) -> None:
        self.entries, self._files, self._device = files.entries, files, device
        layers: dict[Block, dict[str, int]] = {}
        for name, entry in files.entries.items():
            if math.prod(entry.shape) > _SMALL and name not in unwanted:
                layers.setdefault(block_of(name), {})[name] = math.prod(entry.shape)
        self._layers = {b: n for b, n in layers.items() if sum(n.values()) <= _LARGEST_LAYER}
        self._held: dict[Block, Future[dict[str, torch.Tensor]]] = {}
        self._reader = ThreadPoolExecutor(1)

    def read(self, name: str, index: Index = None) -> torch.Tensor:
        stack, layer = block_of(name)
        if layer is None:
            return self._files.read(name, index)
        if name not in self._layers.get((stack, layer), ()):
            return self._files.read(name, index).to(self._device)
        wanted = [block for block in ((stack, layer), (stack, layer + 1)) if block in self._layers]
        self._held = {block: self._held[block] for block in wanted if block in self._held}
        for block in wanted:
            if block not in self._held:
                self._held[block] = self._reader.submit(self._load, block)
        tensor = self._held[stack, layer].result()[name].to(self._device)
        if tensor.is_cuda:  # it was made on the reader's stream
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor if index is None else tensor[index]

    def _load(self, block: Block) -> dict[str, torch.Tensor]:
        if self._device.type != "cuda":
            return {name: self._files.read(name).clone() for name in self._layers[block]}
        with torch.cuda.stream(self._stream):  # so that the copies run beside the arithmetic
            return {name: self._files.read(name).to(self._device) for name in self._layers[block]}

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)
