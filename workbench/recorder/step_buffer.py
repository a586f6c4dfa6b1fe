"""What the hooks of one decode step saw, undescribed.

Between two kernels the processor's caches are cold, and Python is at its slowest. So a hook only
notes which one it is and copies its tensors. A step nearly always has the same marks as the one
before it, and then the same description holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

from workbench.recorder.slots import is_activation
from workbench.recorder.stacks import Copy, as_tensor, copy_of
from workbench.trace.schema import PRIMARY

_MOST_BYTES = 2**27  # of copies; the originals are held too
_MARKS = 4  # for each tensor
Hook = TypeVar("Hook")


class StepBuffer(Generic[Hook]):
    def __init__(self) -> None:
        self.hooks: list[tuple[Hook, int]] = []  # each as it fired, with how many tensors it had
        self.marks: list[Any] = []  # each tensor's slot, shape and dtype, and where it was last
        self.copies: list[Copy] = []
        self._originals: list[torch.Tensor] = []  # so that no id is used twice
        self._last: dict[int, int] = {}
        self._room = _MOST_BYTES

    def add_one(self, hook: Hook, tensor: object) -> bool:
        """The short way for most hooks, which see one small tensor. False for anything else."""
        if type(tensor) is not torch.Tensor or not 0 < (size := tensor.nbytes) < self._room:
            return False
        self._room -= size
        self.marks += (PRIMARY, tensor.shape, tensor.dtype, self._last.get(id(tensor)))
        self._last[id(tensor)] = len(self.copies)
        self.copies.append(copy_of(tensor))
        self._originals.append(tensor)
        self.hooks.append((hook, 1))
        return True

    def add(self, hook: Hook, tensors: list[tuple[str, torch.Tensor]]) -> bool:
        """False if there is no room for these tensors, or they are not plain ones."""
        wanted = [pair for pair in tensors if is_activation(*pair)]
        size = sum([t.nbytes if type(t) is torch.Tensor else self._room for _, t in wanted])
        if size >= self._room:
            return False
        for slot, tensor in wanted:
            self.add_one(hook, tensor)
            self.marks[-_MARKS] = slot
            self.hooks.pop()
        self.hooks.append((hook, len(wanted)))
        return True

    @property
    def earlier(self) -> list[int | None]:
        """For each tensor, where the same one was last."""
        return self.marks[3::_MARKS]

    def values(self, index: int) -> torch.Tensor:
        """A tensor as it was then, in the original's memory order."""
        _, shape, dtype, _ = self.marks[index * _MARKS : (index + 1) * _MARKS]
        values, original = as_tensor(self.copies[index], shape, dtype), self._originals[index]
        if original.is_contiguous() or (original.shape, original.dtype) != (shape, dtype):
            return values
        return torch.empty_like(original).copy_(values)

    def events(self) -> Iterator[tuple[Hook, list[tuple[str, torch.Tensor, torch.Tensor]]]]:
        """Each hook with its tensors: the slot, the original, and its values at the time."""
        start = 0
        for hook, count in self.hooks:
            own = range(start, start := start + count)
            yield hook, [(self.marks[n * _MARKS], self._originals[n], self.values(n)) for n in own]
