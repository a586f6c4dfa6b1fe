"""Name the expert of an MoE whose tokens, and no others, are wrong."""

from __future__ import annotations

from itertools import compress

import torch

from workbench.base.text import count, listing
from workbench.checkpoint.architecture import dimension
from workbench.explain.cases import like_the_first_fault
from workbench.explain.patterns import Explanation
from workbench.metrics import tolerances as t
from workbench.metrics.align import as_rows
from workbench.replay.module_errors import ModuleErrors
from workbench.replay.replay import Replay


def bad_expert(replay: Replay, errors: ModuleErrors) -> Explanation | None:
    """Where the experts have no output of their own, the MoE around them is what is judged."""
    trace, routes, wrong, groups = replay.trace, [], [], list[object]()
    names = (errors.module, f"{errors.module}.experts")
    given = (r for r in trace.records() if r.module in names and r.io == "in")
    choices = {record.step: record for record in given if record.is_choice}
    if not choices or errors.first_fault()[0].record.io != "out":
        return None
    holders = trace.modules[next(iter(choices.values())).module].expert_ranks
    for m in like_the_first_fault(errors):
        if choice := choices.get(m.record.step):
            counted = replay.measure.counted(m.record)
            routes.append(as_rows(trace.whole(choice), choice)[counted])
            wrong.append((m.errors > errors.allowed(m.measure))[counted])
            rows = trace.rows(choice)
            assert rows is not None
            groups += compress(zip(rows.prompt, rows.phase), counted.tolist())
    if not routes:
        return None
    chosen, is_wrong = torch.cat(routes), torch.cat(wrong)
    wanted = dimension(trace.manifest.model.config, "chosen_experts")
    if wanted and chosen.shape[1] != wanted:
        sent = count(chosen.shape[1], "expert")
        return Explanation(
            "arithmetic",
            f"The router sent each token to {sent}, not {wanted}",
            ("experts_chosen", chosen.shape[1]),
        )
    if int(is_wrong.sum()) < 2 or bool(is_wrong.all()):
        return None
    spoiled = set(compress(groups, is_wrong.tolist()))
    is_peer = torch.tensor([group in spoiled for group in groups])
    if found := _only_through(chosen, is_wrong, is_peer):
        experts, extent = found
        ranks = {holders[expert] if expert < len(holders) else None for expert in experts}
        rank = ranks.pop() if len(ranks) == 1 else None
        where = "" if rank is None else f", on rank {rank},"
        sentence = f"Only tokens that were sent to {_named(experts)}{where} are wrong: {extent}"
        return Explanation("arithmetic", sentence, ("experts", *experts), rank)
    is_held = int(chosen.max()) < len(holders)
    if is_held and (found := _only_through(torch.tensor(holders)[chosen], is_wrong, is_peer)):
        (rank, *others), extent = found
        sentence = f"Only tokens that were sent to an expert on rank {rank} are wrong: {extent}"
        return (
            None if others else Explanation("sharding", sentence, ("experts_of_rank", rank), rank)
        )
    return None


def _named(experts: list[int]) -> str:
    return f"expert {experts[0]}" if len(experts) == 1 else f"all of experts {listing(experts)}"


def _only_through(
    chosen: torch.Tensor, is_wrong: torch.Tensor, is_peer: torch.Tensor
) -> tuple[list[int], str] | None:
    """The expert, or rank, that every wrong token went to; several if these tokens cannot tell them
    apart. `chosen` is `[tokens, k]`.

    The tokens of one prompt and phase often share experts, and a fault may be of that prompt or
    phase. So only the peers of wrong tokens, which have both in common with one, can clear others.
    """
    visits = {int(e): (chosen == e).any(1) for e in chosen[is_wrong].unique()}
    # A token that gives the expert little weight can stay within rounding. Then it is still the
    # one, if so many wrong tokens would hardly all have gone there by chance.
    chance = {
        e: float(its[is_peer].double().mean()) ** int(is_wrong.sum()) for e, its in visits.items()
    }
    suspects = [e for e, its in visits.items() if is_wrong[its].double().mean() >= t.EXPERT_SHARE]
    named = [
        expert
        for expert, its in visits.items()
        if bool(its[is_wrong].all()) and not bool(its[is_peer].all())
        if expert in suspects or chance[expert] * len(visits) < t.BY_CHANCE
    ]
    if not named:
        return None
    sent = int(torch.stack([visits[expert] for expert in named]).all(0).sum())
    others = [e for e in suspects if e not in named]
    caveat = (
        f"; it shared those with {listing(others)}, which this does not clear" if others else ""
    )
    extent = f"{int(is_wrong.sum())} of its {sent}, and none of the other {len(chosen) - sent}"
    return named, extent + caveat
