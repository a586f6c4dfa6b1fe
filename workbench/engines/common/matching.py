"""Match a serving engine's modules with the transformers model's.

A module with weights is found where the engine's loader sends its tensors, or else near there by
its shape. A parent is the module that holds the same children. A shared name is not enough: vLLM's
`act_fn` also multiplies by the gate. What stays unmatched is judged with the module around it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from torch import nn

from workbench.engines.common.counterparts import Counterpart, Kind
from workbench.engines.common.layers import Layers
from workbench.engines.common.names import last_name, parent_name, same_holders
from workbench.trace.schema import ROOT, Module, block_of, is_within

_WEIGHTED = ("linear", "router", "embedding", "norm", "experts", "other")


@dataclass(frozen=True)
class Match:
    own: str  # the engine's name
    module: nn.Module
    names: tuple[str, ...]  # of its counterparts: several, for a fused projection
    kind: Kind
    wrapper: nn.Module | None = None  # the engine calls this in the module's place, as for LoRA


def _fits(layers: Layers, module: nn.Module, counterparts: list[Counterpart]) -> bool:
    """Whether a module is of their kind and size. Only a fused linear can stand for several."""
    counterpart, role = counterparts[0], layers.role(module)
    if role == "linear":
        linear = layers.linear(module)
        parts = [(width * shards, linear.inputs) for width, shards in linear.parts]
        sizes = [c.size for c in counterparts if c.kind in ("linear", "router")]
        return sizes == ([linear.size] if len(counterparts) == 1 else parts)
    if len(counterparts) > 1 or counterpart.kind == "linear" or role in ("head", "absent"):
        return False
    if counterpart.kind in ("experts", "embedding") or role == "experts":
        return counterpart.kind == role
    if (
        counterpart.kind == "router"
        and getattr(getattr(module, "weight", None), "shape", 0) != counterpart.size
    ):
        return False
    return not module._modules and ("Norm" in type(module).__name__) == (counterpart.kind == "norm")


class _Matcher:
    def __init__(self, layers: Layers, counterparts: dict[str, Counterpart], prefix: str) -> None:
        self.layers, self.model, self.counterparts, self.prefix = (
            layers,
            layers.model,
            counterparts,
            prefix,
        )
        self.names = {id(module): name for name, module in self.model.named_modules()}
        self.found: dict[int, Match] = {}
        self.packed = layers.fused_parts()

    def add(self, module: nn.Module, names: list[str]) -> None:
        kind = self.counterparts[names[0]].kind
        self.found[id(module)] = Match(self.names[id(module)], module, tuple(names), kind)

    def home(self, name: str) -> tuple[nn.Module, int]:
        """The engine's `destination` for a counterpart's tensor, under the likeliest key."""
        counterpart = self.counterparts[name]
        keys = [counterpart.key] if counterpart.key else []
        keys += [f"{name}.{next(iter(counterpart.shapes), 'weight')}"]
        keys += [f"{self.prefix}.{keys[0]}", "model" + keys[-1].removeprefix(self.prefix)]
        reached = [self.layers.destination(key) for key in keys]
        return min(reached, key=lambda place: place[1] * (self.layers.role(place[0]) != "experts"))

    def weighted(self) -> None:
        """Match the modules with weights. `strays` are those still to match, each with the module
        where the loader's search for its tensor ended.
        """
        strays: dict[str, nn.Module] = {}
        hits: dict[nn.Module, list[str]] = {}
        for name, counterpart in self.counterparts.items():
            if (
                counterpart.kind in _WEIGHTED
                and not counterpart.is_parent
                and (counterpart.shapes or counterpart.kind != "other")
            ):
                strays[name], left = self.home(name)
                if left <= 1 or self.layers.role(strays[name]) == "experts":
                    hits.setdefault(strays[name], []).append(name)
        for module, names in hits.items():
            self.take(module, self.in_packed_order(module, names), strays)
        for by_name in (True, False):
            for name in list(strays):
                if name in strays and self.counterparts[name].kind != "other":
                    self.near(name, strays, by_name)

    def take(self, module: nn.Module, names: list[str], strays: dict[str, nn.Module]) -> None:
        if id(module) not in self.found and _fits(
            self.layers, module, [self.counterparts[n] for n in names]
        ):
            self.add(module, names)
            for name in names:
                del strays[name]

    def in_packed_order(self, module: nn.Module, names: list[str]) -> list[str]:
        order = self.packed.get(last_name(self.names[id(module)]), [])

        def place(name: str) -> tuple[int, int]:
            own = self.counterparts[name]
            spellings = (last_name(name), *(own.key or name).split("."))
            return next((n for n, part in enumerate(order) if part in spellings), 0), own.part

        return sorted(names, key=place)

    def near(self, name: str, strays: dict[str, nn.Module], by_name: bool) -> None:
        """Look among the unmatched modules around a stray, and take one only if it has no rival."""
        counterpart, scope = self.counterparts[name], self.scope(strays[name])
        beside = [
            other
            for other in strays
            if (parent_name(other), self.counterparts[other].kind)
            == (parent_name(name), counterpart.kind)
        ]
        options = []
        for module in scope.modules():
            own = self.names[id(module)]
            if id(module) in self.found or block_of(own)[1] != block_of(name)[1]:
                continue
            parts = [n for n in beside if last_name(n) in self.packed.get(last_name(own), ())]
            if by_name:
                groups = [[name]] if last_name(own) == last_name(name) else []
                groups += [self.in_packed_order(module, parts)] if name in parts else []
            else:
                after = beside[beside.index(name) :]
                groups = [self.in_packed_order(module, after[: n + 1]) for n in range(len(after))]
            options += [
                (module, g)
                for g in groups
                if _fits(self.layers, module, [self.counterparts[n] for n in g])
            ]
        rivals = [
            other
            for other in strays
            if other != name and strays[other] is strays[name]
            if (self.counterparts[other].kind, self.counterparts[other].size)
            == (counterpart.kind, counterpart.size)
        ]
        if len(options) == 1 and (by_name or set(rivals) <= set(options[0][1])):
            self.take(*options[0], strays)

    def scope(self, home: nn.Module) -> nn.Module:
        """Where to look: inside `home`, or if that is a leaf that does not fit, beside it."""
        own = self.names[id(home)]
        return home if home._modules or not own else self.model.get_submodule(parent_name(own))

    def parents(self) -> None:
        """A module can be held under several names, as MLA's linears are by their wrapper."""
        everywhere = dict(self.model.named_modules(remove_duplicate=False))
        holders = same_holders(
            ((key, name) for key, match in self.found.items() for name in match.names),
            ((id(module), own) for own, module in everywhere.items() if id(module) in self.found),
        )
        order = {key: n for n, key in enumerate(self.names)}
        for name in sorted(holders, key=len, reverse=True):
            counterpart = self.counterparts.get(name)
            options = [
                module
                for module in sorted(
                    map(everywhere.__getitem__, holders[name]), key=lambda m: order[id(m)]
                )
                if id(module) not in self.found and type(module).forward is not nn.Module.forward
            ]
            in_block = block_of(name)[1] is not None
            # An image tower returns another of its layers' outputs in each engine.
            is_tower = (
                counterpart and counterpart.sees_images and not in_block and self.has_blocks(name)
            )
            if counterpart and counterpart.is_parent and options and not is_tower:
                named = (m for m in options if last_name(self.names[id(m)]) == last_name(name))
                self.add(next(named, options[0 if in_block else -1]), [name])

    def has_blocks(self, name: str) -> bool:
        inside = (other for other in self.counterparts if is_within(other, name))
        return any(
            block_of(other)[1] is not None and self.counterparts[other].kind == "parent"
            for other in inside
        )

    def functions(self) -> None:
        """Match stateless modules by name. One that layers share is left out: a hook could not
        tell whose call it sees.
        """
        parents = {m.names[0]: m.module for m in self.found.values() if m.kind == "parent"}
        uses = Counter(id(m) for _, m in self.model.named_modules(remove_duplicate=False))
        for name, counterpart in self.counterparts.items():
            module = getattr(parents.get(parent_name(name)), last_name(name), None)
            if (
                counterpart.kind == "function"
                and uses[id(module)] == 1
                and isinstance(module, nn.Module)
            ):
                self.add(module, [name])


def match_modules(layers: Layers, counterparts: dict[str, Counterpart], prefix: str) -> list[Match]:
    """`prefix` is the name of the transformers base model, such as `model` or `gpt_neox`."""
    matcher = _Matcher(layers, counterparts, prefix)
    matcher.weighted()
    matcher.parents()
    matcher.functions()
    heads = [name for name, counterpart in counterparts.items() if counterpart.kind == "head"]
    head = next((m for m in layers.model.modules() if layers.role(m) == "head"), None)
    matches = list(matcher.found.values())
    if heads and layers.head_is_plain() and layers.place.has_logits:
        own = matcher.names[id(head)] if head else heads[0]
        matches.append(Match(own, head or nn.Identity(), (heads[0],), "head"))
    return matches


def describe_matches(
    layers: Layers, matches: list[Match], counterparts: dict[str, Counterpart]
) -> list[Module]:
    """The trace's modules, under their transformers names."""
    device = str(next(layers.model.parameters()).device)
    routed = {
        parent_name(match.names[0])
        for match in matches
        if match.kind == "experts" and layers.shows_routes(match.module)
    }
    described = [counterparts[ROOT].module]
    for match in (match for match in matches if match.kind != "other"):
        for name in match.names:
            facts = layers.annotated(match.module, counterparts[name].module)
            hides_routes = f"{name}.experts" in counterparts and name not in routed
            replayable = facts.replayable and not hides_routes
            described.append(replace(facts, engine_name=match.own, replayable=replayable))
    # A router's choices are recorded even where it has no module of its own.
    matched = {module.name for module in described}
    for name, counterpart in counterparts.items():
        if counterpart.kind == "router" and parent_name(name) in routed and name not in matched:
            described.append(counterpart.module)
    return [replace(module, device=device) for module in described]
