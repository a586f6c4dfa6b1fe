"""The usual questions, as states of the two sides."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from workbench.config.settings import Config
from workbench.engines.spec import specs
from workbench.runner.capabilities import capabilities
from workbench.widgets.side import SET, TRACE, SideState


@dataclass(frozen=True)
class Preset:
    name: str
    about: str
    a: dict[str, str] = field(default_factory=dict)
    b: dict[str, str] = field(default_factory=dict)
    source: str = SET

    def unavailable(self) -> str | None:
        for pairs in (self.a, {**self.a, **self.b}):
            config = Config.from_pairs(list(pairs.items()))
            for key, value in pairs.items():
                if reason := capabilities().unavailable(key, value, config):
                    return f"{key}={value}: {reason}"
        return None

    def applied(self, a: SideState, b: SideState) -> tuple[SideState, SideState]:
        """A keeps its other settings, and B differs from it in this one alone."""
        chosen = tuple({**dict(a.chosen), **self.a}.items())
        return (
            replace(a, source=self.source, chosen=chosen),
            replace(b, source=self.source, chosen=tuple(self.b.items()), more=""),
        )


PRESETS = (
    Preset("fp16 vs bf16", "bf16 is the reference", {"dtype": "bfloat16"}, {"dtype": "float16"}),
    Preset("TP1 vs TP2", "One rank is the reference", {"tp": "1"}, {"tp": "2"}),
    *(Preset(name, *rest) for spec in specs().values() for name, rest in spec.presets.items()),
    Preset(
        "Two machines", "Compare the traces that `workbench capture` made on each", source=TRACE
    ),
)
