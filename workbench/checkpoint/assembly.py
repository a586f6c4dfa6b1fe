"""Weights that transformers builds from other tensors on loading, such as stacked experts.

Its own rule is run for one weight at a time, so that the model is never loaded.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.experts import stacked
from workbench.formats.interface import ALL, Entry

Read = Callable[[str], torch.Tensor]


@dataclass
class _Recipe:
    rule: Any
    target: str  # the first weight that it makes
    sources: list[tuple[str, str]] = field(default_factory=list)  # a pattern, and the file's key
    made: list[str] = field(default_factory=list)  # all its weights, once it has been followed

    @cached_property
    def by_pattern(self) -> dict[str, list[str]]:
        """Each pattern's keys, with the experts in order."""
        from transformers.core_model_loading import dot_natural_key

        keys: dict[str, list[str]] = {}
        for pattern, key in sorted(self.sources, key=lambda pair: dot_natural_key(pair[1])):
            keys.setdefault(pattern, []).append(key)
        return keys


class Assembler:
    def __init__(self, entries: Mapping[str, Entry], skeleton: nn.Module, rules: list[Any]) -> None:
        self._entries, self._skeleton, self._rules = entries, skeleton, rules
        self._recipes: dict[str, _Recipe] = {}
        self._latest: tuple[Read | None, dict[str, torch.Tensor]] = (None, {})

    def offer(self, key: str, name: str) -> None:
        """Note a stored tensor, if a rule takes it. `name` is its key after all renamings."""
        for rule in self._rules:
            target, pattern = rule.rename_source_key(name)
            if pattern is not None:
                recipe = self._recipes.setdefault(target, _Recipe(rule, target))
                return recipe.sources.append((pattern, key))

    def _follow(self, recipe: _Recipe, read: Read, some: slice = ALL) -> dict[str, torch.Tensor]:
        rule = copy.deepcopy(recipe.rule)
        for pattern, keys in recipe.by_pattern.items():
            for key in keys[some]:
                rule.add_tensor(recipe.target, key, pattern, read(key))
        made = rule.convert(recipe.target, model=self._skeleton, config=self._skeleton.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    @cached_property
    def _products(self) -> dict[str, tuple[_Recipe, str, tuple[int, ...]]]:
        """Under each spelling of a weight's name: its recipe, its name there, and its shape."""

        def empty(key: str) -> torch.Tensor:
            return torch.empty(self._entries[key].shape, device="meta")

        products, prefix = {}, f"{getattr(self._skeleton, 'base_model_prefix', '')}."
        for recipe in self._recipes.values():
            with suppress(Exception):  # pieces that don't fit make no weight: `check` says why
                for name, tensor in self._follow(recipe, empty).items():
                    recipe.made.append(name)
                    for spelling in (prefix + name, name.removeprefix(prefix), name):
                        products[spelling] = (recipe, name, tuple(tensor.shape))
        return products

    @cached_property
    def taken(self) -> set[str]:
        """The keys that are ingredients, and so no weights by themselves."""
        return {key for recipe in self._recipes.values() for _, key in recipe.sources}

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if no rule makes this weight."""
        return self._products[name][2] if name in self._products else None

    def pieces(self, name: str) -> list[str]:
        """The keys that a weight is made from; none if no rule makes it."""
        recipe = self._products[name][0] if name in self._products else None
        return [key for keys in recipe.by_pattern.values() for key in keys] if recipe else []

    def part(self, name: str) -> int:
        """A weight's place among those that its rule cuts from the same tensors."""
        if name not in self._products:
            return 0
        recipe, own_name, _ = self._products[name]
        return recipe.made.index(own_name)

    def read(self, name: str, rows: slice, read: Read) -> torch.Tensor:
        """Stacked experts are made one at a time. Any other weight is made whole and kept, since
        it may be asked for tile by tile.
        """
        recipe, own_name, shape = self._products[name]
        if len(shape) == 3 and all(len(keys) == shape[0] for keys in recipe.by_pattern.values()):
            return stacked(
                range(shape[0])[rows],
                lambda expert: self._follow(recipe, read, slice(expert, expert + 1))[own_name][0],
            )
        if self._latest[0] != read or own_name not in self._latest[1]:
            self._latest = (None, {})
            self._latest = (read, self._follow(recipe, read))
        return self._latest[1][own_name][rows]
