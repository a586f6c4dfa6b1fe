"""Serving conditions: what a server does to a request beyond running it alone."""

from __future__ import annotations

from collections.abc import Iterable

BATCHING, PREFIX_CACHE, CHUNKED_PREFILL = "batching", "prefix_cache", "chunked_prefill"
CONDITIONS = (BATCHING, PREFIX_CACHE, CHUNKED_PREFILL)
# What an engine has been through. No setting switches these off.
UPTIME, PREEMPTION, SLEEP = STATES = ("uptime", "preemption", "sleep")
Conditions = tuple[str, ...]  # in the order of those two. With none, a request runs alone.

_LONG = (
    "The harbour town kept its records in a stone house above the quay. Each morning a clerk "
    "wrote down which ships had come in, what they carried and how deep they lay in the water. "
    "In a good year there were barley, wool and salted fish going out, and timber, iron and wine "
    "coming back. In a bad year the pages were nearly empty, and the clerk filled them with notes "
    "on the weather. It is from those notes that we know of the great storm of the third winter, "
    "which took the roof off the church and drove eleven boats onto the rocks. The town met in the "
    "market hall and agreed to build a wall across the mouth of the bay. Every household was to "
    "give one day of work in seven, or pay for a man to go in its place. The stone came from a "
    "quarry two miles inland, on carts drawn by oxen, and the work took nine summers. When it was "
    "done, the water inside lay so still that the children learned to swim there. Merchants who "
    "had always sailed past began to stop for the night, and then to unload, and then to build "
    "houses of their own along the hill. Within thirty years the town had doubled in size, and the "
    "clerk had three assistants. The last entry in his hand says only that the wind was from the"
)
# Of unequal lengths, so that a batch is mixed. The last one fills a block of the KV cache.
PROMPTS = (
    "The capital of France is Paris, and the capital of Italy is",
    "def add(a, b):\n    return",
    "Count on: one, two, three, four, one, two, three, four, one, two, three, four, one,",
    _LONG,
)


def in_order(names: Iterable[str]) -> Conditions:
    given = set(names)
    return tuple(name for name in (*CONDITIONS, *STATES) if name in given)


def wave(index: int, requests: int) -> int:
    """The engine step at which a request of a batch arrives. Later ones meet others' decoding."""
    return 0 if index < max(2, requests // 2) else 1 + index % 2
