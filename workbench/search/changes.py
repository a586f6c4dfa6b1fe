"""Changes to a side's settings, as a triage and a search for a cure make them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from workbench.config.conditions import CONDITIONS, Conditions
from workbench.config.pairs import decoded
from workbench.config.settings import OFF, Config
from workbench.engines.spec import spec_of

Change = Mapping[str, str | None]  # the new value of each key; None leaves the key out
_OF_ANY_ENGINE = (
    *("compile", "tp", "kernel", "kv_cache_dtype", "attention", "cache", "batch", "dtype"),
)


def bare_name(key: str) -> str:
    """A setting as `verdict.trigger` names it."""
    return key.removeprefix("arg.").removeprefix("env.")


def removable(config: Config) -> list[str]:
    """The keys that can be taken away from a side, the likeliest cause of a fault first."""
    serving = spec_of(config).serving
    if serving is None:
        pairs = {**config.pairs(), "compile": config.compiles}
        return [key for key in _OF_ANY_ENGINE if pairs.get(key)]
    return serving.reducible(config)


def removal(config: Config, keys: Iterable[str]) -> Change:
    """Take these settings away, along with any that mean nothing without them."""
    serving = spec_of(config).serving
    plain = serving.plain if serving else {"compile": OFF}
    bound = serving.bound if serving else {"compile": ("uncompiled",)}
    return {key: plain.get(key) for first in keys for key in (first, *bound.get(first, ()))}


def switching_off(config: Config, conditions: Iterable[str]) -> Change:
    """The settings under which no request can meet these serving conditions."""
    serving = spec_of(config).serving
    switches = [serving.switched_off[name] for name in conditions] if serving else []
    return {key: value for switch in switches for key, value in switch.items()}


def allowed_conditions(config: Config) -> Conditions:
    """The serving conditions that a side's own settings do not switch off."""
    pairs = config.pairs()

    def is_off(name: str) -> bool:
        switch = switching_off(config, [name]).items()
        return all(key in pairs and decoded(pairs[key]) == decoded(str(off)) for key, off in switch)

    return tuple(name for name in CONDITIONS if not is_off(name))


def hookable(config: Config) -> Config:
    """The nearest configuration whose modules can be captured."""
    serving = spec_of(config).serving
    return serving.hookable(config) if serving else config
