"""Send requests through vLLM as a server would: alone, or under serving conditions.

As a program, it is a process of its own with no hook, so that the GPU is wholly free afterwards for
the engine that captures.
"""

from __future__ import annotations

import json
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from workbench.config.conditions import BATCHING, CHUNKED_PREFILL, PREFIX_CACHE, in_order, wave
from workbench.engines import images
from workbench.engines.common.serving import (
    CANDIDATES,
    Answer,
    Asked,
    chunk_size,
    prefixes,
    serve_in_groups,
)
from workbench.engines.vllm import internals, lora, standins
from workbench.engines.vllm.failures import first_failure, save_failure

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


def _run(llm: Any, group: list[Asked], salt: str, tokens: int, scored: bool) -> list[Any]:
    """vLLM's outputs. Only a request with the same salt and prompt can hit what another cached."""
    from vllm import SamplingParams

    engine, most, done = llm.llm_engine, llm.model_config.max_logprobs, dict[int, Any]()
    waiting = [(wave(n, len(group)), asked) for n, asked in enumerate(group)]
    for step in count():
        for asked in (asked for arrival, asked in waiting if arrival == step):
            greedy = SamplingParams(
                logprobs=(CANDIDATES if most < 0 else min(CANDIDATES, most)) if scored else None,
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
    llm: Any, group: list[Asked], new_tokens: int, conditions: Sequence[str], scored: bool = True
) -> list[Answer]:
    """For each prompt, the greedy tokens and the best candidates for each."""
    config, salt = llm.llm_engine.vllm_config, uuid.uuid4().hex
    caches = PREFIX_CACHE in conditions and config.cache_config.enable_prefix_caching
    with _budget(llm, group, CHUNKED_PREFILL in conditions and not group[0].chat) as budget:
        _run(
            llm,
            prefixes(group, config.cache_config.block_size) if caches else [],
            salt,
            1,
            scored=False,
        )
        outputs = _run(llm, group, salt, max(new_tokens, 1), scored)
    answers = []
    for output in outputs:
        text, ids, cached = (
            output.outputs[0],
            output.prompt_token_ids,
            output.num_cached_tokens or 0,
        )
        best = [[(token, p.logprob) for token, p in top.items()] for top in text.logprobs or ()]
        met = {
            BATCHING: min(len(group), config.scheduler_config.max_num_seqs) > 1,
            PREFIX_CACHE: any(other.num_cached_tokens for other in outputs),
            CHUNKED_PREFILL: any(len(other.prompt_token_ids) > budget for other in outputs),
        }
        names = in_order([name for name in met if met[name]])
        answers.append(Answer(list(ids), list(text.token_ids)[:new_tokens], best, cached, names))
    return answers


def serve(
    llm: Any, prompts: list[Asked], new_tokens: int, conditions: Sequence[str]
) -> list[Answer]:
    return serve_in_groups(
        prompts, conditions, lambda group: serve_group(llm, group, new_tokens, conditions)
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
