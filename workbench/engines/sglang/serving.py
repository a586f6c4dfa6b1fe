"""Start SGLang, talk to its ranks, and send requests through it as a server would."""

from __future__ import annotations

import json
import os
import signal
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from workbench.config.conditions import BATCHING, CHUNKED_PREFILL, PREFIX_CACHE, in_order
from workbench.engines.common.failures import first_failure
from workbench.engines.common.serving import CANDIDATES, Answer, Asked, chunk_size, prefixes
from workbench.engines.sglang import rank

_POLL_SECONDS = 0.1
T = TypeVar("T")


def prompt_of(request_id: str) -> int:
    return int(request_id.rpartition("-")[2])


class Launch:
    """SGLang runs in a thread of its own. In the main one, it would answer a rank's failure by
    killing this process, which is to report it.
    """

    replica = 0
    changes: Mapping[str, str | None] = {}

    def __init__(self, scratch: Path) -> None:
        self.scratch, self._thread, self._has_lost_a_rank = scratch, ThreadPoolExecutor(1), False
        self.engine: Any = None

    def _wait_for(self, work: Callable[[], T]) -> T:
        future = self._thread.submit(work)
        while not wait([future], _POLL_SECONDS).done:
            if self._has_lost_a_rank or first_failure(self.scratch):
                raise RuntimeError("One of SGLang's processes ended without a word.")
        return future.result()

    def start(self, arguments: dict[str, Any]) -> None:
        from sglang.srt.entrypoints.engine import Engine

        class WithOurCalls(Engine):  # type: ignore[misc]
            run_scheduler_process_func = staticmethod(rank.run_scheduler)

        os.environ[rank.FOLDER] = str(self.scratch)
        # The ranks meet in a file, since torch's TCP store listens on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (self.scratch / "store").as_uri()
        signal.signal(signal.SIGQUIT, lambda *_: setattr(self, "_has_lost_a_rank", True))
        self._ranks = int(arguments["tp_size"])
        self.engine = self._wait_for(lambda: WithOurCalls(**arguments))
        self._limits: dict[str, int] = self.call("limits")[0]

    def limits(self) -> dict[str, int]:
        return self._limits

    def call(self, name: str, **arguments: object) -> list[Any]:
        message = json.dumps([name, arguments], default=vars)
        self._wait_for(lambda: self.engine.collective_rpc(rank.METHOD, message=message))
        files = (self.scratch / f"answer{number}.json" for number in range(self._ranks))
        return [json.loads(file.read_text()) for file in files]

    def _run(self, group: list[Asked], salt: str, tokens: int, scored: int | None) -> list[Any]:
        """Only a request with the same salt and prompt can hit what another cached."""
        if not group:
            return []
        starts = [max(len(asked.ids) - 1 - scored, 0) if scored else -1 for asked in group]
        request: dict[str, object] = {
            "input_ids": [asked.ids for asked in group],
            "sampling_params": {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True},
            "rid": [f"{uuid.uuid4().hex}-{asked.prompt}" for asked in group],
            "cache_salt": [f"{salt}-{asked.prompt}" for asked in group],
        }
        if scored is not None:
            request |= {"return_logprob": True, "top_logprobs_num": CANDIDATES}
            request |= {"logprob_start_len": starts}
        outputs = self._wait_for(lambda: self.engine.generate(**request))
        for output in (output for output in outputs if len(output["output_ids"]) != tokens):
            raise RuntimeError(
                f"SGLang ended a request early: {output['meta_info']['finish_reason']}"
            )
        return list(outputs)

    def serve_group(
        self, group: list[Asked], new_tokens: int, conditions: Sequence[str], scored: int | None = 0
    ) -> list[Answer]:
        salt = uuid.uuid4().hex
        asked_chunk = chunk_size(group, 0) if CHUNKED_PREFILL in conditions else None
        chunk = self.call("chunk", tokens=asked_chunk)[0]
        if PREFIX_CACHE in conditions and not self.engine.server_args.disable_radix_cache:
            # Its blocks may be single tokens, and some of a prompt should be left to prefill.
            block = self._limits["block"]
            block *= max(min(len(asked.ids) for asked in group) // 2 // block, 1)
            self._run(prefixes(group, block), salt, 1, None)
        self.call("most_together")
        outputs = self._run(group, salt, max(new_tokens, 1), scored)
        abouts = [output["meta_info"] for output in outputs]
        met = {
            BATCHING: self.call("most_together")[0] > 1,
            PREFIX_CACHE: any(about["cached_tokens"] for about in abouts),
            CHUNKED_PREFILL: bool(chunk) and any(len(asked.ids) > chunk for asked in group),
        }
        answers, names = [], in_order(name for name in met if met[name])
        for asked, output, about in zip(group, outputs, abouts):
            tops = [top for top in about["input_top_logprobs"] if top][-scored:] if scored else []
            tops += about.get("output_top_logprobs") or ()
            best = [[(token, logprob) for logprob, token, _ in top] for top in tops]
            ids = list(output["output_ids"])[:new_tokens]
            answers.append(Answer(asked.ids, ids, best, about["cached_tokens"], names))
        return answers
