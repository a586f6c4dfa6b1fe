"""Put a running vLLM into the states that hours of traffic would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from workbench.config.conditions import PREEMPTION, SLEEP, UPTIME
from workbench.engines.vllm import internals

PREEMPTED_AT = 3  # the engine's step


def _wear_the_cache(scheduler: Any) -> None:
    """Every block is taken and freed, as by a full cache. The last blocks then come first, where
    an offset may overflow, and they hold what the requests before wrote there.
    """
    pool = scheduler.kv_cache_manager.block_pool
    blocks = pool.get_new_blocks(pool.get_num_free_blocks())
    pool.free_blocks(sorted(blocks, key=lambda block: -block.block_id))


def before_requests(llm: Any, conditions: Sequence[str]) -> set[str]:
    """Gives the states that it brought about."""
    met, scheduler = set(), internals.scheduler(llm)
    if UPTIME in conditions and scheduler:
        _wear_the_cache(scheduler)
        met.add(UPTIME)
    if SLEEP in conditions and llm.model_config.enable_sleep_mode:
        llm.sleep(level=1)
        llm.wake_up()
        met.add(SLEEP)
    return met


def preempt(llm: Any) -> set[str]:
    """Each running request loses its blocks, and is computed again from its tokens."""
    scheduler = internals.scheduler(llm)
    if not (scheduler and scheduler.running):
        return set()
    scheduler.reset_prefix_cache(reset_running_requests=True)
    return {PREEMPTION}
