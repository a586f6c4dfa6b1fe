"""Send requests through vLLM as a server would: alone, or under serving conditions.

As a program, it is a process of its own with no hook, so that the GPU is wholly free afterwards for
the engine that captures.
"""

from __future__ import annotations

import json
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from workbench.config.conditions import (
    BATCHING,
    CHUNKED_PREFILL,
    PREEMPTION,
    PREFIX_CACHE,
    in_order,
    wave,
)
from workbench.engines import images
from workbench.engines.common.failures import first_failure, save_failure
from workbench.engines.common.serving import (
    CANDIDATES,
    Answer,
    Asked,
    chunk_size,
    prefixes,
    serve_in_groups,
)
from workbench.engines.vllm import internals, lora, standins, states

TAG = "workbench"  # among a request's extra arguments: the number of its prompt


def start(arguments: dict[str, Any], is_offline: bool) -> Any:
    """A server has other defaults than `LLM()`, such as a smaller budget of tokens for a step."""
    from vllm.entrypoints import llm

    usage = llm.UsageContext.LLM_CLASS if is_offline else llm.UsageContext.OPENAI_API_SERVER
    with patch.object(llm, "UsageContext", SimpleNamespace(LLM_CLASS=usage)):
        return llm.LLM(**arguments)


@contextmanager
def _budget(llm: Any, group: list[Asked], chunked: bool) -> Iterator[int]:
    """The tokens of one step. A server's budget is far more than a short prompt needs."""
    config, scheduler = llm.llm_engine.vllm_config, internals.scheduler(llm)
    own = config.scheduler_config.max_num_batched_tokens
    if not (chunked and scheduler and config.scheduler_config.enable_chunked_prefill):
        yield own
        return
    drafts = getattr(config.speculative_config, "num_speculative_tokens", 0)
    chunk = chunk_size(group, drafts)
    if getattr(scheduler, "need_mamba_block_aligned_split", False):
        chunk += config.cache_config.block_size
    with patch.object(scheduler, "max_num_scheduled_tokens", min(chunk, own)):
        yield min(chunk, own)


def _run(
    llm: Any,
    group: list[Asked],
    salt: str,
    tokens: int,
    scored: int | None,
    on_step: Callable[[int], object] = lambda step: None,
) -> list[Any]:
    """vLLM's outputs. Only a request with the same salt and prompt can hit what another cached."""
    from vllm import SamplingParams

    engine, most, done = llm.llm_engine, llm.model_config.max_logprobs, dict[int, Any]()
    width = CANDIDATES if most < 0 else min(CANDIDATES, most)
    waiting = [(wave(n, len(group)), asked) for n, asked in enumerate(group)]
    for step in count():
        on_step(step)
        for asked in (asked for arrival, asked in waiting if arrival == step):
            greedy = SamplingParams(
                logprobs=None if scored is None else width,
                prompt_logprobs=width if scored else None,
                temperature=0,
                max_tokens=tokens,
                ignore_eos=True,
                detokenize=False,
                extra_args={TAG: asked.prompt},
            )
            request: dict[str, Any] = {"prompt_token_ids": asked.ids}
            request["cache_salt"] = f"{salt}-{asked.prompt}"
            request |= {"multi_modal_data": {"image": images.of(asked.chat)}} if asked.chat else {}
            name = f"{uuid.uuid4().hex}-{asked.prompt}"
            engine.add_request(name, request, greedy, lora_request=lora.request())
        if engine.has_unfinished_requests():
            finished = (output for output in engine.step() if output.finished)
            done |= {int(output.request_id.rpartition("-")[2]): output for output in finished}
        elif all(arrival <= step for arrival, _ in waiting):
            break
    return [done[asked.prompt] for asked in group]


def serve_group(
    llm: Any, group: list[Asked], new_tokens: int, conditions: Sequence[str], scored: int | None = 0
) -> list[Answer]:
    """For each prompt, the greedy tokens and the best candidates for each. So many of its own last
    tokens are `scored` too. With None, no token is.
    """
    config, salt = llm.llm_engine.vllm_config, uuid.uuid4().hex
    caches = PREFIX_CACHE in conditions and config.cache_config.enable_prefix_caching
    reached = states.before_requests(llm, conditions)

    def on_step(step: int) -> None:
        if step == states.PREEMPTED_AT and PREEMPTION in conditions:
            reached.update(states.preempt(llm))

    with _budget(llm, group, CHUNKED_PREFILL in conditions and not group[0].chat) as budget:
        _run(llm, prefixes(group, config.cache_config.block_size) if caches else [], salt, 1, None)
        outputs = _run(llm, group, salt, max(new_tokens, 1), scored, on_step)
    met = {
        BATCHING: min(len(group), config.scheduler_config.max_num_seqs) > 1,
        PREFIX_CACHE: any(output.num_cached_tokens for output in outputs),
        CHUNKED_PREFILL: any(len(output.prompt_token_ids) > budget for output in outputs),
    }
    answers, names = [], in_order([*reached, *(name for name in met if met[name])])
    for output in outputs:
        text, ids = output.outputs[0], list(output.prompt_token_ids)
        tops = [*list(output.prompt_logprobs)[1:][-scored:]] if scored else []
        tops += text.logprobs or ()
        best = [[(token, p.logprob) for token, p in top.items()] for top in tops]
        cached = output.num_cached_tokens or 0
        answers.append(Answer(ids, list(text.token_ids)[:new_tokens], best, cached, names))
    return answers


def limits(llm: Any) -> dict[str, int]:
    config = llm.llm_engine.vllm_config
    return {
        "context": config.model_config.max_model_len,
        "block": config.cache_config.block_size,
        "step": config.scheduler_config.max_num_batched_tokens,
    }


def serve(
    llm: Any, prompts: list[Asked], new_tokens: int, conditions: Sequence[str], scored: int = 0
) -> list[Answer]:
    return serve_in_groups(
        prompts, conditions, lambda group: serve_group(llm, group, new_tokens, conditions, scored)
    )


def main(answer: Path) -> None:
    if internals.Settings.received().standins:
        standins.prepare()
    request, llm = json.loads(sys.stdin.read()), None
    try:
        llm = start(request["arguments"], request["is_offline"])
        prompts = [Asked(*each) for each in request["prompts"]]
        served = serve(llm, prompts, request["new_tokens"], request["conditions"])
        answer.write_text(json.dumps(served))
    except Exception as error:
        if first_failure(answer.parent) is None:
            save_failure(answer.parent, error, None, loaded=llm is not None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
