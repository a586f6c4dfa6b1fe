"""Weights that transformers builds from other tensors on loading, such as stacked experts.

Its own rule is run for one weight at a time, so that the model is never loaded.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.files import TensorFiles


@dataclass
class _Recipe:
    rule: Any
    target: str  # the first weight that it makes
    sources: list[tuple[str, str]] = field(default_factory=list)  # a pattern, and the file's key


class Assembler:
    def __init__(self, files: TensorFiles, skeleton: nn.Module, rules: list[Any]) -> None:
        self._files, self._skeleton, self._rules = files, skeleton, rules
        self._recipes: dict[str, _Recipe] = {}
        self._latest: dict[str, torch.Tensor] = {}

    def offer(self, key: str, name: str) -> None:
        """Note a stored tensor, if a rule takes it. `name` is its key after all renamings."""
        for rule in self._rules:
            target, pattern = rule.rename_source_key(name)
            if pattern is not None:
                recipe = self._recipes.setdefault(target, _Recipe(rule, target))
                return recipe.sources.append((pattern, key))

    def _follow(self, recipe: _Recipe, read: Any) -> dict[str, torch.Tensor]:
        from transformers.core_model_loading import dot_natural_key

        rule = copy.deepcopy(recipe.rule)
        for pattern, key in sorted(recipe.sources, key=lambda pair: dot_natural_key(pair[1])):
            rule.add_tensor(recipe.target, key, pattern, read(key))
        made = rule.convert(recipe.target, model=self._skeleton, config=self._skeleton.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    @cached_property
    def _products(self) -> dict[str, tuple[_Recipe, str, tuple[int, ...]]]:
        """Under each spelling of a weight's name: its recipe, its name there, and its shape."""

        def empty(key: str) -> torch.Tensor:
            return torch.empty(self._files.entries[key].shape, device="meta")

        products, prefix = {}, f"{getattr(self._skeleton, 'base_model_prefix', '')}."
        for recipe in self._recipes.values():
            with suppress(Exception):  # pieces that don't fit make no weight: `check` says why
                for name, tensor in self._follow(recipe, empty).items():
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

    def read(self, name: str) -> torch.Tensor:
        """The latest weight is kept, since it may be asked for tile by tile."""
        recipe, own_name, _ = self._products[name]
        if own_name not in self._latest:
            self._latest = {}
            self._latest = self._follow(recipe, self._files.read)
        return self._latest[own_name]
