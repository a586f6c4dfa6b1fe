"""Generate under the user's own settings, with no hook. As a program, it is a process of its own,
so that the GPU is wholly free afterwards for the engine that captures.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from workbench.engines.vllm.failures import first_failure, save_failure


def generate(llm: Any, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=max(new_tokens, 1), ignore_eos=True, detokenize=False
    )
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    outputs = llm.generate(requests, greedy, use_tqdm=False)
    return [list(output.outputs[0].token_ids)[:new_tokens] for output in outputs]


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
