"""What a kernel can take of a GPTQ checkpoint, as data, so that no engine or GPU is needed."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.base.text import listing
from workbench.formats.gptq import Scheme

_WORD_BITS = 32


@dataclass(frozen=True)
class Limits:
    title: str
    bits: tuple[int, ...]
    group_sizes: tuple[int, ...] | None  # None: any
    asymmetric: bool = True
    act_order: bool = True
    v2: bool = True
    dtypes: tuple[str, ...] = ("float16", "bfloat16")
    computes_in: str | None = None  # where it casts its input without a word
    device: str | None = None
    multiples: tuple[int, int] = (1, 1)  # of inputs and outputs
    act_order_tiles: tuple[tuple[int, int], ...] = ()  # the same; one of them must fit
    whole_groups: bool = True  # the inputs must be a multiple of the group size
    whole_words: bool = False  # and both sides a multiple of the codes in a word
    channelwise: bool = True  # takes a group size of -1


def scheme_problems(limits: Limits, scheme: Scheme, inputs: int) -> list[str]:
    """Each as the rest of a sentence that starts with the kernel. `inputs` is before any split."""
    size, problems = scheme.group_size, []
    if scheme.bits not in limits.bits:
        problems.append(f"takes weights of {listing(limits.bits, 8)} bits, not {scheme.bits}")
    if limits.group_sizes and size not in (*limits.group_sizes, inputs):
        problems.append(f"takes the group sizes {listing(limits.group_sizes, 8)}, not {size}")
    if size == -1 and not limits.channelwise:
        problems.append("cannot take a group size of -1")
    if size > 0 and inputs % size and limits.whole_groups:
        problems.append(f"needs whole groups, and {inputs} inputs are no multiple of {size}")
    if not scheme.sym and not limits.asymmetric:
        problems.append("takes only symmetric weights, and these have sym=false")
    if reorders(scheme, inputs) and not limits.act_order:
        problems.append("refuses act-order weights (desc_act=true)")
    if scheme.format == "gptq_v2" and not limits.v2:
        problems.append("cannot take the gptq_v2 format")
    return problems


def shape_problems(limits: Limits, scheme: Scheme, inputs: int, outputs: int) -> list[str]:
    """The same for the piece of a linear that one rank holds."""
    rules: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", (limits.multiples,))]
    if limits.whole_words and _WORD_BITS % scheme.bits == 0:
        rules.append(("", ((_WORD_BITS // scheme.bits, _WORD_BITS // scheme.bits),)))
    if limits.act_order_tiles and reorders(scheme, inputs):
        rules.append((" with act-order", limits.act_order_tiles))
    problems = []
    for when, tiles in rules:
        if not any(inputs % k == 0 and outputs % n == 0 for k, n in tiles):
            sizes = ", or of ".join(f"{k} and {n}" for k, n in tiles)
            problems.append(
                f"needs inputs and outputs in multiples of {sizes}{when}, "
                f"and gets {inputs} and {outputs}"
            )
    return problems


def reorders(scheme: Scheme, inputs: int) -> bool:
    """With a single group, act-order changes nothing."""
    return scheme.desc_act and 0 < scheme.group_size < inputs
