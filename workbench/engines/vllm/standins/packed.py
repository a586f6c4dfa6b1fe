"""The matmul of vLLM's `CPUWNA16LinearKernel`, for integer weights packed into 32-bit words.

GPTQ, AWQ and compressed-tensors all reach it in one layout, to which vLLM's own code converts them.
"""

from __future__ import annotations

import torch

_BLOCK = 16  # outputs


def _codes(words: torch.Tensor, per_word: int) -> torch.Tensor:
    """`[..., words]` to `[..., words * per_word]`, lowest bits first."""
    bits = 32 // per_word
    return ((words[..., None] >> torch.arange(0, 32, bits).int()) & (2**bits - 1)).flatten(-2)


@torch.library.custom_op("workbench::cpu_gemm_wna16", mutates_args=["out"])
def _matmul(
    x: torch.Tensor,
    words: torch.Tensor,
    out: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    bias: torch.Tensor | None,
    per_word: int,
    isa: str,
) -> None:
    """`words` has a row for each block of outputs, which holds `[inputs, 16]` codes. `scales` and
    the packed `zeros` are `[groups, outputs]`. Without zeros, the middle code stands for 0.
    """
    inputs = x.shape[-1]
    codes = _codes(words, per_word).view(-1, inputs, _BLOCK).transpose(0, 1).flatten(1)
    if zeros is None or not zeros.numel():
        zero = torch.tensor(2 ** (32 // per_word - 1))
    else:
        zero = _codes(zeros, per_word)[:, None]
    steps = codes.unflatten(0, (len(scales), -1)) - zero  # [groups, group size, outputs]
    weight = (steps * scales.float()[:, None]).flatten(0, 1).to(x.dtype)
    out.copy_(torch.nn.functional.linear(x, weight.T.contiguous(), bias))


OPERATIONS = {"cpu_gemm_wna16": _matmul}
