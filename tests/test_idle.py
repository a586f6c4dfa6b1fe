from contextlib import nullcontext

import pytest
import torch

import workbench as wb
from benchmarks.models import TINY, base, prompts, variant
from workbench.replay import idle, replay
from workbench.trace.schema import block_of


@pytest.mark.parametrize("family", TINY)
@pytest.mark.slow
def test_leaving_out_other_blocks_attention_changes_no_bit(family, monkeypatch):
    b = variant(family, "bfloat16", "eager")
    result = wb.compare(base(family), b, prompts=prompts(family), new_tokens=3)
    side = result._case.replays["b"]
    names = [name for name in side.judgements if block_of(name)[1] in (1, None)]
    skipped, zeros = [], idle._zeros
    monkeypatch.setattr(idle, "_zeros", lambda *a, **k: skipped.append(1) or zeros(*a, **k))
    fast = [pair for call in side.expected(names) for pair in call]
    count = len(skipped)
    monkeypatch.setattr(replay, "idle_attention", lambda *_: nullcontext())
    whole = [pair for call in side.expected(names) for pair in call]
    assert count == len(skipped)
    assert (count > 0) == (family != "t5")  # T5 does not declare that it takes any backend
    assert 0 < len(fast) == len(whole)
    assert all(torch.equal(x.computed, y.computed) for x, y in zip(fast, whole))
