"""Send prompts to the server under serving conditions, and read back the node log."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.base.errors import UsageError
from workbench.config.conditions import BATCHING, PREFIX_CACHE, in_order
from workbench.engines.common.serving import Answer, Asked
from workbench.engines.llama_cpp.node_log import NodeLog
from workbench.engines.llama_cpp.server import RefusedError, Server

_NEVER = 2**31 - 1  # a position
# The tap chooses the tokens. These settings only keep the server going, at the least cost.
_SAMPLING = {"temperature": 0, "top_k": 1, "ignore_eos": True}


@dataclass(frozen=True)
class Group:
    """Prompts that are sent together. Of a lone one, a `prefix` of its tokens may go first."""

    asked: list[Asked]
    prefix: int = 0


def groups_of(
    server: Server, prompts: list[Asked], new_tokens: int, conditions: Sequence[str]
) -> list[Group]:
    """Slots may share one context, so a group fits into that of one. The server's choice of a slot
    decides what a prompt can reuse, so the prompt that is to hit the cache goes alone.
    """
    longest = max(prompts, key=lambda asked: len(asked.ids))
    if len(longest.ids) + new_tokens >= server.context:
        raise UsageError(
            f"Prompt {longest.prompt} has {len(longest.ids):,} tokens, which with {new_tokens} new "
            f"ones fills the {server.context:,} of a slot. Shorten it, or raise arg.ctx_size."
        )
    cached = [Group([longest], len(longest.ids) * 3 // 4)] if PREFIX_CACHE in conditions else []
    groups: list[Group] = []

    def has_room(group: Group, asked: Asked) -> bool:
        every = [*group.asked, asked]
        are_told_apart = len({(len(one.ids), one.ids[-1]) for one in every}) == len(every)
        fits = sum(len(one.ids) + new_tokens for one in every) < server.context
        return BATCHING in conditions and len(every) <= server.slots and are_told_apart and fits

    for asked in (asked for asked in prompts if not cached or asked is not longest):
        if not groups or not has_room(groups[-1], asked):
            groups.append(Group([]))
        groups[-1].asked.append(asked)
    return [*groups, *cached]


def run(
    server: Server,
    group: Group,
    new_tokens: int,
    forced: Sequence[Sequence[int]] | None = None,
    scored: int = 0,
) -> NodeLog:
    """With `forced` tokens, the graph is recorded. The last `scored` tokens of each prompt get
    logprobs too.
    """
    server.node_log.unlink(missing_ok=True)
    prompts, new_tokens = [asked.ids for asked in group.asked], max(new_tokens, 1)
    first = max(min(map(len, prompts)) - 1 - scored, 0) if scored else _NEVER

    def send(texts: list[list[int]], tokens: int, reuses: bool) -> RefusedError | None:
        plan = [forced is not None, first if forced is None else 0, len(texts)]
        for ids, own in zip(texts, forced or [()] * len(texts)):
            plan += [len(ids), ids[-1], len(own), *own]
        body = {**_SAMPLING, "n_predict": tokens, "cache_prompt": reuses}
        alone = {"prompt": texts[0], "id_slot": 0}
        return server.complete(plan, body | ({"prompt": texts} if texts[1:] else alone))

    if group.prefix:
        send([prompts[0][: group.prefix]], 1, False)
    refusal, node_log = send(prompts, new_tokens, bool(group.prefix)), NodeLog(server.node_log)
    ran = node_log.latest()
    for number, ids in enumerate(prompts):
        if any((number, position) not in ran for position in range(len(ids) + new_tokens - 1)):
            raise refusal or RuntimeError(f"llama-server left out tokens of prompt {number}.")
    return node_log


def answers_of(node_log: NodeLog, group: Group, new_tokens: int, scored: int = 0) -> list[Answer]:
    ran, answers = node_log.latest(), []
    has_reused = bool(group.prefix) and sum(row.position == 0 for row in node_log.rows) == 1
    met = in_order([BATCHING] * node_log.together + [PREFIX_CACHE] * has_reused)
    for number, asked in enumerate(group.asked):
        last = len(asked.ids) - 1
        positions = range(max(last - scored, 0), last + max(new_tokens, 1))
        best = [ran[number, position].best or [] for position in positions]
        ids = [own[0][0] for own in best[-max(new_tokens, 1) :]][:new_tokens]
        answers.append(Answer(asked.ids, ids, best, group.prefix * has_reused, met))
    return answers
