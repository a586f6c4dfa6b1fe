"""Put each prompt to a server under each serving condition."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from workbench.base.text import listing
from workbench.config.conditions import BATCHING, PREFIX_CACHE, Conditions, in_order
from workbench.engines.endpoint import client
from workbench.engines.endpoint.client import Client, ServerError
from workbench.engines.endpoint.completions import Completions, new_salt
from workbench.engines.endpoint.replies import Reply
from workbench.engines.task import Progress

Ids = tuple[int, ...]
_ROOM = 32  # tokens: a shorter prompt may grow by its random start, and a longer one is cut


@dataclass(frozen=True)
class Answer:
    prompt: int  # its number
    sent: Ids
    meant: Conditions
    reply: Reply
    may_be_cached: bool = False  # though that was not meant
    shared: int = 0  # leading tokens that every prompt has, so that a hit on them is no repeat

    @property
    def met(self) -> Conditions:
        """Where the server counts its cache hits, its word stands."""
        cached, is_repeat = self.reply.cached, PREFIX_CACHE in self.meant or self.may_be_cached
        is_hit = is_repeat if cached is None else cached > self.shared
        return in_order([*{*self.meant} - {PREFIX_CACHE}, *[PREFIX_CACHE] * is_hit])


class Asking:
    def __init__(
        self, client: Client, completions: Completions, tokens: int, progress: Progress
    ) -> None:
        self._client, self._completions, self._tokens = client, completions, tokens
        self._progress, self._done, self._total = progress, 0, 0
        self.turned_away = 0  # concurrent requests that had to be sent again

    def _one(self, prompt: int, ids: Ids, meant: Conditions, salt: str) -> Answer:
        try:
            reply = self._completions.generate(ids, self._tokens, salt, PREFIX_CACHE in meant)
        except ServerError as error:
            under = f" That was under {listing(meant)}, and alone it had answered."
            raise type(error)(f"{error}{under * bool(meant)}") from None
        return Answer(prompt, ids, meant, reply)

    def _step(self) -> None:
        self._progress("asking", self._done, self._total)
        self._done += 1

    def _in_turn(self, prompts: list[Ids]) -> list[Answer]:
        """Each is repeated at once, since llama.cpp keeps only a slot's last prompt."""
        alone, again = [], []
        for index, ids in enumerate(prompts):
            self._step()
            salt = new_salt()
            alone.append(self._one(index, ids, (), salt))
            again.append(self._one(index, ids, (PREFIX_CACHE,), salt))
        return alone + again

    def _together(
        self, prompts: list[Ids], rounds: list[Conditions], vary: Callable[[Ids], Ids] = tuple
    ) -> list[Answer]:
        pool, before = ThreadPoolExecutor(client.AT_ONCE), self._client.turned_away
        answers: list[list[Answer]] = [[] for _ in rounds]
        try:
            for group in _groups(len(prompts)):
                self._step()
                ids, salts = [vary(prompts[n]) for n in group], [new_salt() for _ in group]
                for own, meant in zip(answers, rounds):
                    self._client.rest()
                    own += pool.map(self._one, group, ids, [meant] * len(group), salts)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.turned_away += self._client.turned_away - before
        return [answer for own in answers for answer in own]

    def once(self, prompts: list[Ids], together: bool) -> list[Answer]:
        self._total += len(prompts)
        if together and len(prompts) > 1:
            return self._together(prompts, [(BATCHING,)])[: len(prompts)]
        answers = []
        for index, ids in enumerate(prompts):
            self._step()
            answers.append(self._one(index, ids, (), new_salt()))
        return answers

    def as_given(self, prompts: list[Ids]) -> list[Answer]:
        self._total += len(prompts) + len([*_groups(len(prompts))])
        answers = self._in_turn(prompts)
        answers += self._together(prompts, [(BATCHING,), (BATCHING, PREFIX_CACHE)])
        # The first batch repeats each prompt under a new salt, so it shows whether that is kept.
        hits = [a.reply.cached for a in answers if PREFIX_CACHE not in a.meant]
        if not any(hits) and (None not in hits or self._completions.reads_salt(prompts[0])):
            return answers
        return [replace(answer, may_be_cached=True) for answer in answers]

    def anew(self, prompts: list[Ids], tokenizer: Any, vocabulary: int) -> list[Answer]:
        """For a cache that cannot be kept out: behind a random start, no prompt is in it yet."""
        added = tuple(tokenizer("")["input_ids"]) if tokenizer else ()

        def fresh(ids: Ids) -> Ids:
            start = added if ids[: len(added)] == added else ()
            rest, numbers = ids[len(start) :], [secrets.randbelow(10**6) for _ in range(3)]
            if tokenizer:  # as text, which a server that takes no ids will read in the same way
                own = tokenizer(f"{numbers[0]:06}\n{tokenizer.decode(rest)}")["input_ids"]
            else:
                own = [*(number % vocabulary for number in numbers), *rest]
            return tuple(own[: max(len(ids), _ROOM)])

        self._total += len(prompts) + len([*_groups(len(prompts))])
        answers = self._in_turn([*map(fresh, prompts)])
        batched = self._together(prompts, [(BATCHING,)], fresh)
        # The same tokens outside a batch show whether the batch is needed.
        again = [self._one(a.prompt, a.sent, (PREFIX_CACHE,), new_salt()) for a in batched]
        return [replace(answer, shared=len(added)) for answer in (*answers, *batched, *again)]


def _groups(total: int) -> Iterator[list[int]]:
    for start in range(0, total, client.AT_ONCE):
        group = [*range(start, min(start + client.AT_ONCE, total))]
        yield group + [0] * (len(group) == 1)  # one request is no batch
