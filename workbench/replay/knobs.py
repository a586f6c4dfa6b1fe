"""The numbers that a module keeps for its own arithmetic, such as the scale of its scores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

from workbench.checkpoint.lazy import is_tokenwise


def knobs_of(module: nn.Module) -> list[str]:
    """Its float attributes, and its own vectors if it has children too: sinks, or decay rates."""
    if is_tokenwise(module):  # to run it again would read its weights again
        return []
    floats = [n for n, x in vars(module).items() if type(x) is float and 0 < abs(x) < math.inf]
    vectors = [n for n, x in module._parameters.items() if x is not None and x.ndim == 1]
    return [name for name in floats if "drop" not in name] + (vectors if module._modules else [])


@contextmanager
def turned(module: nn.Module, knob: str, by: float) -> Iterator[None]:
    """For now, a float is multiplied by `exp(by)`. A vector is taken for logarithms already."""
    own: Any = getattr(module, knob)
    with patch.dict(vars(module), {knob: own * math.exp(by) if type(own) is float else own + by}):
        yield
