"""Pair the parent modules of two implementations of one model, by the leaves that they hold.

How the leaves are paired differs: a serving engine's by where its loader puts each tensor, and a
port's by the values of its weights. From there on, both are matched here.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

Leaves = Iterable[tuple[Hashable, str]]  # a key that both sides share, and the module's name


def parent_name(name: str) -> str:
    return name.rpartition(".")[0]


def last_name(name: str) -> str:
    return name.rpartition(".")[2]


def _held(leaves: Leaves) -> dict[str, frozenset[Hashable]]:
    held: dict[str, set[Hashable]] = {}
    for key, name in leaves:
        while name:
            held.setdefault(name, set()).add(key)
            name = parent_name(name)
    return {name: frozenset(keys) for name, keys in held.items()}


def same_holders(ours: Leaves, theirs: Leaves) -> dict[str, list[str]]:
    """For each of our modules that is or holds a leaf, theirs that hold just the same leaves. The
    outermost comes first. The root, which holds everything, is left out.
    """
    holders: dict[frozenset[Hashable], list[str]] = {}
    for name, keys in _held(theirs).items():
        holders.setdefault(keys, []).append(name)
    return {name: sorted(holders.get(keys, []), key=len) for name, keys in _held(ours).items()}
