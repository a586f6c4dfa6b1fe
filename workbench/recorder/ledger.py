"""Work out, from the ids and positions of each call, which prompt every token belongs to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from workbench.recorder.tokenizers import Tokenizer, decode, with_pieces
from workbench.trace.schema import Phase, Rows, Sequence

_Cell = tuple[int, int, int, bool, Phase]  # prompt, position, token, padding, phase


@dataclass
class _Prompt:
    source: list[int] | None = None  # what an encoder read
    tokens: list[int] = field(default_factory=list)
    prefilled: int = 0
    best: list[int] = field(default_factory=list)  # the top token after the prompt, and so on
    last_call: int = 0


def _rows(shape: tuple[int, ...], cells: list[_Cell]) -> Rows:
    return Rows(shape, *(tuple(column) for column in zip(*cells)))


class Ledger:
    def __init__(self) -> None:
        self.prompts: list[_Prompt] = []
        self.strays = 0  # tokens that continue a history which was never seen
        self._calls = 0

    def open(self, count: int) -> list[int]:
        self.prompts += [_Prompt() for _ in range(count)]
        return list(range(len(self.prompts) - count, len(self.prompts)))

    def _feed(self, index: int, token: int, several: bool) -> _Cell:
        """Tokens that arrive several at once, with none decoded yet, are part of the prompt."""
        prompt = self.prompts[index]
        position, prompt.last_call = len(prompt.tokens), self._calls
        prefill = position == prompt.prefilled and (several or position == 0)
        prompt.tokens.append(token)
        prompt.prefilled += prefill
        return (index, position, token, False, "prefill" if prefill else "decode")

    def grid(self, prompts: list[int], ids: list[list[int]], real: list[list[bool]]) -> Rows:
        """A `[batch, tokens]` call, with one prompt to a row."""
        cells: list[_Cell] = []
        for index, tokens, flags in zip(prompts, ids, real):
            cells += [
                self._feed(index, token, len(tokens) > 1) if flag else _filler(index, token)
                for token, flag in zip(tokens, flags)
            ]
        return _rows((len(ids), len(ids[0])), cells)

    def encoder(self, prompts: list[int], ids: list[list[int]], real: list[list[bool]]) -> Rows:
        cells: list[_Cell] = []
        for index, tokens, flags in zip(prompts, ids, real):
            source = self.prompts[index].source = []
            for token, flag in zip(tokens, flags):
                cells.append((index, len(source) if flag else 0, token, not flag, "prefill"))
                source += [token] * flag
        return _rows((len(ids), len(ids[0])), cells)

    def flat(self, ids: list[int], positions: list[int]) -> Rows | None:
        """A call that packs the tokens of several prompts in one row. None if none has an owner."""
        self._calls += 1
        owners: list[int | None] = []
        ends: dict[int, int] = {}  # of the prompts met in this call, the next position
        for token, position, following in zip(ids, positions, [*positions[1:], None]):
            previous = owners[-1] if owners else None
            if position == 0:  # engines pad with token 0 at position 0
                owner = self.open(1)[0] if token or following == 1 else None
            else:
                owner = self._owner(token, position, previous, ends)
                self.strays += owner is None
            owners.append(owner)
            if owner is not None:
                ends[owner] = position + 1
        if not ends:
            return None
        sizes = Counter(owners)
        cells = [
            _filler(0, token) if owner is None else self._feed(owner, token, sizes[owner] > 1)
            for owner, token in zip(owners, ids)
        ]
        return _rows((len(cells),), cells)

    def _owner(
        self, token: int, position: int, previous: int | None, ends: dict[int, int]
    ) -> int | None:
        runs_on = previous is not None and ends[previous] == position
        if previous is not None and runs_on and not self.prompts[previous].tokens:
            return previous
        waiting = {
            index: (p.last_call, p.best[-1:] == [token])
            for index, p in enumerate(self.prompts)
            if len(p.tokens) == position and index not in ends
        }
        # Of several with this length: the latest to run, then one that predicted this token.
        return max(waiting, key=waiting.__getitem__, default=previous if runs_on else None)

    def predicted(self, rows: Rows, best: list[int]) -> None:
        """Take note of each row's top token."""
        for index, position, padding, token in zip(rows.prompt, rows.position, rows.padding, best):
            prompt = self.prompts[index]
            if not padding:
                prompt.best[max(position + 1 - _given(prompt), 0) :] = [token]

    def sequences(self, tokenizer: Tokenizer | None) -> list[Sequence]:
        return [_sequence(prompt, tokenizer) for prompt in self.prompts]


def _filler(prompt: int, token: int) -> _Cell:
    return (prompt, 0, token, True, "prefill")


def _given(prompt: _Prompt) -> int:
    """How many of the decoder's tokens precede the continuation."""
    return prompt.prefilled if prompt.source is None else 1


def _sequence(prompt: _Prompt, tokenizer: Tokenizer | None) -> Sequence:
    ids = prompt.tokens[: prompt.prefilled] if prompt.source is None else prompt.source
    # The last token of a continuation is never fed, so the model's own choice stands for it.
    fed = [*prompt.tokens[_given(prompt) :], *(prompt.best[-1:] or [0])]
    # Past a token that was sampled, or that pads a finished row, the text is not the model's own.
    same = next((n for n, (x, y) in enumerate(zip(fed, prompt.best)) if x != y), len(fed))
    free = prompt.best[: same + 1]
    text = decode(free, tokenizer)
    return with_pieces(
        Sequence(ids, tuple(ids), tuple(ids), tuple(fed), tuple(free), text), tokenizer
    )
