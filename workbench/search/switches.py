"""The changes of settings that may cure a side: those that its verdict implicates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from workbench.config.conditions import CONDITIONS, in_order
from workbench.config.settings import Config
from workbench.engines.spec import spec_of
from workbench.explain.investigation import Investigation
from workbench.metrics.findings import SideName, other_side
from workbench.metrics.question import cache_dtype
from workbench.runner.capabilities import capabilities
from workbench.search.changes import Change, bare_name, removable, removal, switching_off
from workbench.search.compiled import COMPILE
from workbench.trace.reader import Trace

NUMERICAL = ("overflow", "underflow", "precision")
_WIDER = {"float16": ["bfloat16", "float32"], "bfloat16": ["float16", "float32"]}
_EXACT_CACHES = ("auto", "float16", "bfloat16")
_RELEASES = ("transformers", "build")
_MOST_KERNELS = 2  # that are tried in place of the one that ran


def _each_then_all(changes: list[Change]) -> list[Change]:
    """Where either of two things is enough for the fault, only both changes together cure it."""
    together = {key: value for change in changes for key, value in change.items()}
    return [*changes, together] if len(changes) > 1 else changes


def _conditions(trace: Trace) -> set[str]:
    return {name for sequence in trace.manifest.sequences for name in sequence.conditions}


class Switches:
    """Of the side `name`. The other side may be any engine, a saved trace or the reference."""

    def __init__(self, case: Investigation, name: SideName) -> None:
        self._case, self._config = case, case.sides[name].config
        self._trace, self._other = case.seen.traces[name], case.seen.traces[other_side(name)]
        self._ours, self._theirs = self._trace.manifest.effective, self._other.manifest.effective
        self._same_engine = self._ours.get("engine") == self._theirs.get("engine")
        self._their_config = case.sides[other_side(name)].config
        culprit = next((f for f in case.evidence.findings if f.side == name), None)
        self._kind = culprit.kind if culprit else "precision"
        self._causes = [f"arg.{key}" for key in culprit.causes] if culprit else []
        self._module = self._trace.modules.get(str(culprit and culprit.module))

    def all(self) -> list[Change]:
        """The likeliest first."""
        changes = self._trigger() + self._taken_over(self._causes)
        if not self._trace.is_logprobs:
            is_of_cache = self._kind == "quantization" and self._module and not self._module.leaf
            changes += self._ranks() if self._kind == "sharding" else []
            changes += self.cache() if is_of_cache else []
            changes += [*self._kernels("kernel"), *self._kernels("attention")]
            changes += [*self.cache(), *self._ranks(), *self._wider(), *self._serving()]
            changes += self._taken_over(_RELEASES)
        distinct: dict[Config, Change] = {}
        for change in changes:
            distinct.setdefault(self._config.changed(change), change)
        return [change for config, change in distinct.items() if config != self._config]

    def cache(self) -> list[Change]:
        ours, theirs = cache_dtype(self._trace), cache_dtype(self._other)
        if ours in (theirs, *_EXACT_CACHES):
            return []
        # A checkpoint can turn `auto` into fp8. Then only a dtype's own name gives an exact cache.
        is_asked_for = self._config.kv_cache_dtype not in (None, "auto")
        return [{"kv_cache_dtype": "auto" if is_asked_for else self._ours["dtype"]}]

    def _trigger(self) -> list[Change]:
        config, names = self._config, self._case.evidence.trigger
        changes = [removal(config, [key]) for key in removable(config) if bare_name(key) in names]
        changes += [switching_off(config, [name]) for name in names if name in CONDITIONS]
        # Tracing with no code generation keeps more than switching the compiler off does.
        milder = [{COMPILE: "eager"}] * (COMPILE in names and config.compile != "eager")
        return [*milder, *_each_then_all(changes)]

    def _taken_over(self, keys: Iterable[str]) -> list[Change]:
        ours, theirs = self._config.pairs(), self._their_config.pairs()
        differing = (key for key in keys if ours.get(key) != theirs.get(key))
        return [{key: theirs.get(key)} for key in differing if self._same_engine]

    def _ranks(self) -> list[Change]:
        theirs = self._theirs.get("tp", "1")
        if str(self._config.tp) == theirs or not (self._same_engine or self._config.tp > 1):
            return []
        return [{"tp": theirs if self._same_engine else "1"}]

    def _kernels(self, key: str) -> Iterator[Change]:
        """`key` is `kernel` or `attention`. The other side's choice comes first, if this engine has
        it. A kernel that runs in the module at fault is also swapped for the engine's others.
        """
        ours, theirs = self._ours.get(key), self._theirs.get(key)
        choices, module = spec_of(self._config).choices.get(key, ()), self._module
        wanted = self._their_config.kernel if key == "kernel" else theirs
        if wanted and ours != theirs and (self._same_engine or wanted in choices):
            yield {key: wanted}
        elif module and module.kernel and module.leaf == (key == "kernel"):
            if self._same_engine and ours == theirs:
                return  # the same kernel is right in the other side
            asked, ran = self._config.pairs().get(key), module.kernel.lower().replace("_", "")
            others = [
                value
                for value in choices
                if value != asked and value.replace("_", "") not in ran
                if not capabilities().unavailable(key, value, self._config)
            ]
            yield from ({key: value} for value in [None, *others[:_MOST_KERNELS]])

    def _wider(self) -> list[Change]:
        if self._kind not in NUMERICAL:
            return []
        both_eager = self._ours.get("attention") == self._theirs.get("attention") == "eager"
        dtypes = _WIDER.get(self._ours.get("dtype", ""), [])
        return [*[{"attention": "sdpa"}] * both_eager, *({"dtype": dtype} for dtype in dtypes)]

    def _serving(self) -> list[Change]:
        """The conditions that this side's requests met, unless the same engine is right in them."""
        cleared = _conditions(self._other) if self._same_engine else set()
        met = in_order(_conditions(self._trace) - cleared)
        return _each_then_all([switching_off(self._config, [name]) for name in met])
