"""Generate under the user's own settings, with no hook. As a program, it is a process of its own,
so that the GPU is wholly free afterwards for the engine that captures.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from workbench.engines.vllm.failures import first_failure, save_failure

Best = list[tuple[int, float]]  # the likeliest tokens at one position, with their logprobs
_COMPARED = 5  # of them


def generate(
    llm: Any, prompts: list[list[int]], new_tokens: int, scored: bool = True
) -> list[tuple[list[int], list[Best]]]:
    """For each prompt, the greedy tokens and the best candidates for each."""
    from vllm import SamplingParams

    most = llm.model_config.max_logprobs
    greedy = SamplingParams(
        logprobs=(_COMPARED if most < 0 else min(_COMPARED, most)) if scored else None,
        temperature=0,
        max_tokens=max(new_tokens, 1),
        ignore_eos=True,
        detokenize=False,
    )
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    outputs = llm.generate(requests, greedy, use_tqdm=False)
    return [
        (
            list(answer.token_ids)[:new_tokens],
            [[(token, p.logprob) for token, p in best.items()] for best in answer.logprobs or ()],
        )
        for answer in (output.outputs[0] for output in outputs)
    ]


def main(answer: Path) -> None:
    from vllm import LLM

    request, llm = json.loads(sys.stdin.read()), None
    try:
        llm = LLM(**request["arguments"])
        answer.write_text(json.dumps(generate(llm, request["prompts"], request["new_tokens"])))
    except Exception as error:
        if first_failure(answer.parent) is None:
            save_failure(answer.parent, error, None, loaded=llm is not None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
