"""A tensor as one row for each token."""

from __future__ import annotations

import math

import torch


def token_rows(tensor: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """`[tokens, features]`, where `axes` hold the tokens. With no axes, it is one row."""
    tokens, leading = math.prod([tensor.shape[axis] for axis in axes]), tuple(range(len(axes)))
    return (tensor if axes == leading else tensor.movedim(axes, leading)).reshape(tokens, -1)


def row_blocks(rows: torch.Tensor, elements: int) -> list[torch.Tensor]:
    """So that a long prompt's logits are never upcast whole."""
    size = max(1, elements // rows.shape[1])
    return [rows] if rows.shape[0] <= size else list(rows.split(size))
