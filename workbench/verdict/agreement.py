"""Say why `agree` holds, beside divergences that may look large."""

from __future__ import annotations

import numpy as np

from workbench.base.text import count, listing, module_name, number, percent
from workbench.metrics.observation import Observation
from workbench.metrics.question import is_lossy_by_choice
from workbench.metrics.routes import moe_of
from workbench.metrics.tolerances import COLLAPSE_ERROR
from workbench.replay.results import Reason
from workbench.verdict.evidence import Evidence


def why_it_agrees(seen: Observation, evidence: Evidence) -> list[str]:
    if evidence.scored:
        side, scored = list(evidence.scored.items())[-1]
        return [
            f"Only {seen.name(side)}'s logprobs were seen, and no module.",
            f"They are within {number(scored.worst)} nats of {scored.against}, where "
            f"{scored.rounding} allows {number(scored.allowed)}.",
        ]
    module, worst = max(seen.matched, key=lambda pair: pair[1].worst)
    both, modules = listing(map(seen.name, seen.traces)), count(len(seen.matched), "module")
    if worst.worst == 0:
        return [f"{both} are identical at all {modules}."]
    size = f"{'about ' * seen.estimated}{percent(worst.worst)}"
    largest = f"The largest divergence is {size}, for one token at {module_name(module.name)}"
    if not evidence.complete:
        close = f"{both} stay within rounding of each other at all {modules}"
        return [f"{close}, so a fault could be no larger than that.", f"{largest}."]
    causes = ["Rounding"]
    causes += ["the declared quantisation"] * is_lossy_by_choice(seen.a, seen.b)
    causes += ["a convention"] * evidence.has_convention
    verb = "explain" if len(causes) > 1 else "explains"
    return [
        f"{listing(causes)} {verb} every difference: on its own input, no module is wrong.",
        f"{largest}: {_origin(seen, evidence, module.name)}.",
    ]


def _origin(seen: Observation, evidence: Evidence, module: str) -> str:
    """Of the divergence at a module that is right on its own input."""
    divergence = seen.divergences[module]
    if any(own[module].reason is Reason.CONVENTION for own in evidence.results.values()) or (
        evidence.has_convention and divergence.median > COLLAPSE_ERROR
    ):
        return "the sides arrange or scale those values differently, and a later module undoes that"
    is_lossy = is_lossy_by_choice(seen.a, seen.b)
    cause = "the quantisation" if is_lossy else "rounding"
    if _follows_other_routes(seen, module):
        return f"{cause} sent it to other experts"
    return f"{cause} has added up by then, and the median token is {percent(divergence.median)} off"


def _follows_other_routes(seen: Observation, module: str) -> bool:
    """Whether the module's worst token went to other experts, in its layer or an earlier one."""
    token = int(np.nanargmax(seen.divergences[module].errors))
    layers = {name: facts.layer for name, facts in seen.b.modules.items()}
    last = layers.get(module)
    routed = {record.module for record in seen.b.records() if record.is_choice}
    earlier = (name for name in routed if last is None or (layers[name] or 0) <= last)
    return any(
        moe and token in moe.numbers[moe.changed] for moe in (moe_of(seen, n) for n in earlier)
    )
