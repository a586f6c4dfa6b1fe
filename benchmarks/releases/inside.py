"""What runs under an old release: it writes each checkpoint, and keeps its own logits on it.

Each line of standard input is a `Run` with a folder. A run that raises leaves `error.txt` there.
"""

from __future__ import annotations

import copy
import json
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, logging

from benchmarks.releases.runs import Run
from benchmarks.releases.variants import settings_of
from workbench.recorder.record import record

_NEW_TOKENS = 8


def write_checkpoint(variant: str, folder: Path) -> None:
    """Seeded by name, with values that bfloat16 holds, and attention that is not flat."""
    family, settings = settings_of(variant)
    config = CONFIG_MAPPING[family](**copy.deepcopy(settings))
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=seeded)
        scale = 0.1 if "embed" in name or weight.ndim == 1 else weight.shape[-1] ** -0.5
        slow = -3.0 if name.endswith("dt_bias") else 0.0  # a state that outlasts a chunk
        weight.data.copy_((scale * noise + bool((weight == 1).all()) + slow).bfloat16())
    model.save_pretrained(folder)


def _batches(length: int) -> list[list[list[int]]]:
    """One long prompt; then two short ones, padded, whose decode passes a window of 16."""
    ids = [(37 * n * n + 11 * n) % 250 + 3 for n in range(length)]
    return [[ids], [ids[20:32], [0] * 5 + ids[10:17]]]


def _logits(model: Any, run: Run) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each prompt: its tokens with those generated, and the logits that chose the latter."""
    found = []
    for batch in _batches(run.length):
        ids = torch.tensor(batch)
        output = model.generate(
            ids,
            attention_mask=(ids != 0).long(),
            max_new_tokens=_NEW_TOKENS,
            eos_token_id=model.config.vocab_size,
            output_scores=True,
            return_dict_in_generate=True,
        )
        for row, text, scores in zip(ids, output.sequences, torch.stack(output.scores, 1)):
            found.append((text[int((row == 0).sum()) : -1], scores.float()))
    return found


def perform(run: Run, folder: Path, traced: bool) -> None:
    if not (checkpoint := folder.parent / "model").exists():
        write_checkpoint(run.variant, checkpoint)
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint, torch_dtype=getattr(torch, run.dtype), attn_implementation=run.attention
    )
    with torch.autocast("cpu", torch.bfloat16, enabled=run.autocast):
        torch.save(_logits(model, run), folder / "logits.pt")
        with record(model, folder / "trace.zip") if traced else nullcontext():
            _logits(model, run) if traced else None


def main() -> None:
    logging.set_verbosity_error()
    for line in sys.stdin:
        fields, folder, traced = json.loads(line)
        try:
            perform(Run(**fields), Path(folder), traced)
        except Exception as error:
            Path(folder, "error.txt").write_text(repr(error))


if __name__ == "__main__":
    main()
