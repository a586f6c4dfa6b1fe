"""The text of the tokens that were compared."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.base.privacy import Scrubber
from workbench.metrics.observation import Observation


def _readable(ids: Sequence[int], pieces: Sequence[str]) -> list[str]:
    """A character that takes several tokens is in the last, and the others are empty. Bytes that
    make no character are shown as their ids.
    """
    texts, is_broken = list(pieces), False
    for n in reversed(range(min(len(ids), len(texts)))):
        is_broken = "\ufffd" in texts[n] or (is_broken and not texts[n])
        texts[n] = (texts[n].replace("\ufffd", "") or f"<{ids[n]}>") if is_broken else texts[n]
    return texts


def token_texts(seen: Observation, scrubber: Scrubber | None = None) -> list[str]:
    """One for each aligned token. Where no side had a tokenizer, it is the id, as in `<17>`."""
    tokens = seen.alignment.tokens
    encoded = {token.prompt for token in tokens if token.stream == "encoder"}
    known: dict[tuple[str, int, int, int], str] = {}
    for trace in (seen.b, seen.a):
        for prompt, sequence in enumerate(trace.manifest.sequences):
            given = len(sequence.prompt_ids) if prompt in encoded else 0
            ids = (*sequence.prompt_ids, *sequence.fed_ids)
            pieces = scrubber.pieces(sequence.pieces) if scrubber else sequence.pieces
            skipped = max(given - 1, 0)  # after an encoder, the decoder begins with a start token
            for n, (token, text) in enumerate(zip(ids, _readable(ids, pieces))):
                stream, position = ("encoder", n) if n < given else ("decoder", n - skipped)
                known[stream, prompt, position, token] = text
    return [known.get((t.stream, t.prompt, t.position, t.id), f"<{t.id}>") for t in tokens]
