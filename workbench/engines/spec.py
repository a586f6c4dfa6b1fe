"""What is known of an engine without importing it. Each engine's folder has one, in `spec.py`."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from operator import attrgetter
from pathlib import Path

from workbench.config.engines import ENGINES, FOLDERS
from workbench.config.settings import Config
from workbench.formats.limits import Limits, Loader


@dataclass(frozen=True)
class Serving:
    """Of an engine that can run a task's serving conditions, and give logprobs without hooks."""

    switched_off: Mapping[str, dict[str, str]]  # the pairs that rule out each condition
    # The keys that a triage may take away, the likeliest cause first. Like `hookable`, this is
    # decided from the settings alone, and so is the same with a GPU and without one.
    reducible: Callable[[Config], list[str]]
    hookable: Callable[[Config], Config]  # the nearest configuration that can be captured
    plain: Mapping[str, str]  # the value of each that is not simply left out
    command: Callable[[Config], str]  # that starts its server
    bound: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # keys that go with another
    can_sleep: Callable[[Config], bool] = lambda config: False


@dataclass(frozen=True)
class Spec:
    name: str  # of its folder, and of the package that it imports
    engine: str  # its class, in the folder's `engine.py`
    choices: Mapping[str, tuple[str, ...]]  # the usual values of `kernel` and `attention`
    kernels: Mapping[str, Limits]  # for GPTQ weights
    # Why `key=value` cannot run, given whether there is a GPU; None if it may.
    refuses: Callable[[str, str, bool], str | None]
    any_kernel: Limits | None = None  # what its loader demands, whichever kernel follows
    # It runs transformers' modules. So it shares its code with the replay, and its modules can be
    # watched, kept in float32 or replaced.
    transformers_modules: bool = True
    own_environment: bool = True  # `make engines` builds one for it
    quantised_by: str | None = None  # the engine that runs quantised checkpoints in its place
    replicates_kv_heads: bool = False
    fuses: tuple[tuple[str, ...], ...] = ()  # the linears that it runs as one
    fused_names: Mapping[str, str] = field(default_factory=dict)  # of those, by their first part
    loaders: Mapping[str, Loader] = field(default_factory=dict)  # by the name of a format's file
    ranks: Callable[[Config], int] = attrgetter("tp")  # that record
    replicas: Callable[[Config], int] = lambda config: 1  # of data parallelism
    processes: Callable[[Config], int] = attrgetter("tp")  # that the workbench starts for them
    # The variables for each of several such processes.
    rank_environment: Callable[[Config, int, Path], dict[str, str]] | None = None
    start_environment: Callable[[Config], dict[str, str]] = lambda config: {}  # of every one
    presets: Mapping[str, tuple[str, dict[str, str], dict[str, str]]] = field(default_factory=dict)
    serving: Serving | None = None
    applies_adapters: bool = False  # it takes `lora=`
    compiles: bool = False  # it takes `compile=`
    # The same side in the engine's own arguments, as a pasted command can hold them.
    spelled: Callable[[Config], Config] = lambda config: config
    checked: Callable[[Config], Config] = lambda config: config  # raises if a side cannot start
    programs: Callable[[Config], list[Path]] = lambda config: []  # that it runs, outside Python
    # Given a checkpoint and some modules, how its own quantiser leaves those dense. An engine that
    # has this can also run them dense.
    keep_list: Callable[[Path, Sequence[str]], str] | None = None

    def loader(self, family: str) -> Loader:
        return self.loaders.get(family, Loader())


@cache
def specs() -> dict[str, Spec]:
    return {name: import_module(f"workbench.engines.{FOLDERS[name]}.spec").SPEC for name in ENGINES}


def spec_of(config: Config) -> Spec:
    return specs()[config.engine]


def fused_with(
    name: str, fuses: Iterable[tuple[str, ...]], among: Container[str]
) -> tuple[str, ...]:
    """The modules that an engine runs as one with this one, itself included."""
    parent, dot, own = name.rpartition(".")
    parts = next((parts for parts in fuses if own in parts), (own,))
    return tuple(full for part in parts if (full := f"{parent}{dot}{part}") in among)
