"""Token sequences for the passes of a search: the user's, and a few of our own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.base.errors import UsageError
from workbench.config.prompts import Prompt
from workbench.engines.task import Task
from workbench.engines.tokens import load_tokenizer, prepare, tokenizer_in
from workbench.explain.investigation import Investigation
from workbench.trace.reader import Trace

_FEWEST_TOKENS, _MOST_TOKENS = 32, 256  # that a search learns from
_HELD_OUT = 3  # one prompt in this many
# A first token is an attention sink, and what harms it harms all others: each starts differently.
_TO_SEARCH = (
    "In the spring the river rose above the old bridge, and the farmers moved their sheep to",
    "A prime number has exactly two divisors. The first five of them are 2, 3, 5, 7 and",
)
_TO_TEST = (
    "When the museum opened again after the fire, the first visitors went straight to the room of",
    "Plants take in carbon dioxide through their leaves, and with the energy of sunlight they make",
    "She asked the driver whether the last bus to the airport had already left, and he said that",
)
PASSAGES = (*_TO_SEARCH, *_TO_TEST)


@dataclass(frozen=True)
class Passage:
    """A prompt's tokens, and those that were fed after it."""

    ids: tuple[int, ...]
    fed: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.ids) + len(self.fed)

    def cut(self, tokens: int) -> Passage:
        return Passage(self.ids[:tokens], self.fed[: max(0, tokens - len(self.ids))])


@dataclass(frozen=True)
class Split:
    searched: list[Passage]
    unseen: list[Passage]
    held_out: list[int]  # which of the user's prompts `unseen` is; empty if it is our own


def recorded(trace: Trace) -> list[Passage]:
    return [Passage(s.prompt_ids, s.fed_ids[:-1]) for s in trace.manifest.sequences]


def within(passages: Sequence[Passage], tokens: int) -> list[Passage]:
    """At most about this many tokens, from the starts of as many passages as is worth while."""
    if sum(map(len, passages)) <= tokens:
        return list(passages)
    some = passages[:: -(-len(passages) * _FEWEST_TOKENS // tokens)]
    each = max(n for n in range(tokens + 1) if sum(min(n, len(p)) for p in some) <= tokens)
    return [passage.cut(each) for passage in some]


def split(case: Investigation, trace: Trace) -> Split:
    """Of several prompts, some are held out. A lone one is tested against our own."""
    passages = recorded(trace)
    distinct = list(dict.fromkeys(passage.ids for passage in passages))
    spared = set(distinct[:0:-_HELD_OUT])
    held_out = [n for n, passage in enumerate(passages) if passage.ids in spared]
    searched = within([p for p in passages if p.ids not in spared], _MOST_TOKENS)
    if sum(map(len, searched)) < _FEWEST_TOKENS:
        for passage in _built_in(case, trace, _TO_SEARCH):
            wanted = sum(map(len, searched)) < _FEWEST_TOKENS and passage.ids not in distinct
            searched += [passage] * wanted
    unseen = [passages[n] for n in held_out] or [
        passage for passage in _built_in(case, trace, _TO_TEST) if passage.ids not in distinct
    ]
    return Split(searched, within(unseen, _MOST_TOKENS), held_out)


def _built_in(case: Investigation, trace: Trace, texts: Sequence[str]) -> list[Passage]:
    """As chats, if the user's first prompt is one. None without a tokenizer that suits."""
    first = trace.manifest.sequences[0].prompt
    is_chat = isinstance(first, list) and isinstance(first[0], dict)
    prompts: list[Prompt] = [[{"role": "user", "content": t}] if is_chat else t for t in texts]
    for side in case.sides.values():
        own = load_tokenizer(side.tokenizer) if isinstance(side.tokenizer, str) else side.tokenizer
        tokenizer = own or (tokenizer_in(side.checkpoint.folder) if side.checkpoint else None)
        try:
            sequences = prepare(Task(prompts, 0), tokenizer, trace.manifest.model.config)
        except UsageError:
            continue
        return [Passage(sequence.prompt_ids) for sequence in sequences]
    return []
