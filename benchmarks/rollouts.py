"""Audit healthy rollouts, and time that: `python -m benchmarks.rollouts`.

transformers samples them in bfloat16, with a KV cache and in batches. The time is held against one
float32 forward pass over the same tokens, with the model already loaded.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from benchmarks.models import TRAINED
from benchmarks.tiny import tiny_model
from workbench.checkpoint.skeleton import quiet_transformers
from workbench.runner.progress import listener

_PROMPT, _NEW, _BATCH, _PASS = 16, 128, 128, 16


def sample(model: Any, prompts: torch.Tensor, new_tokens: int, **settings: Any) -> Iterator[Any]:
    """A record for each prompt. Its logprobs are taken after the `settings`."""
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, **settings}
    made = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=new_tokens,
        eos_token_id=None,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    logprobs = model.compute_transition_scores(made.sequences, made.scores, normalize_logits=True)
    for prompt, ids, own in zip(prompts.tolist(), made.sequences.tolist(), logprobs.tolist()):
        yield {
            "prompt_token_ids": prompt,
            "response_token_ids": ids[len(prompt) :],
            "logprobs": own,
        }


def _measure(name: str, folder: str, tokens: int, file: Path) -> bool:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    torch.manual_seed(0)
    prompts = torch.randint(3, 256, (-(-tokens // _NEW), _PROMPT))
    size = _BATCH if name != "smollm2" else _PASS
    lines = [line for some in prompts.split(size) for line in sample(model, some, _NEW)]
    file.write_text("\n".join(map(json.dumps, lines)))
    ids = torch.tensor([line["prompt_token_ids"] + line["response_token_ids"] for line in lines])
    model, began = model.float(), time.perf_counter()
    with torch.no_grad():
        for some in ids.split(_PASS):
            model(some[:, :-1]).logits.log_softmax(-1).gather(2, some[:, 1:, None])
    bare, began = time.perf_counter() - began, time.perf_counter()
    result = wb.audit(file, model=folder)
    seconds, status = time.perf_counter() - began, result.verdict.status
    print(
        f"{name:<10} {len(lines) * _NEW:>7,} tokens: {status}, in {seconds:.1f} s, or "
        f"{seconds / bare:.2f} times a pass.\n    {result.verdict.summary}",
        flush=True,
    )
    return status == "agree"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["llama", "gemma2", "qwen3_moe", "smollm2"])
    parser.add_argument("--tokens", type=int, default=100_000)
    given, passed = parser.parse_args(), []
    listener.set(lambda *progress: None)
    for name in given.names:
        with tempfile.TemporaryDirectory() as folder, quiet_transformers():
            if name not in TRAINED:
                tiny_model(name).save_pretrained(folder)
            file = Path(folder) / "rollouts.jsonl"
            passed.append(_measure(name, TRAINED.get(name, folder), given.tokens, file))
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
