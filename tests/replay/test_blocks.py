"""The replay takes a block, an expert and a tile of queries at a time, and gives the same."""

import threading
from functools import partial

import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import workbench as wb
from benchmarks.kinds import ATTENTION, MLP, build, long_prompt, pair
from benchmarks.models import TINY, base, prompts, variant
from benchmarks.parts import change_output
from tests.conftest import IDS, save
from workbench.checkpoint import attention, lazy
from workbench.checkpoint.arithmetic import plain_arithmetic
from workbench.engines.devices import require_device
from workbench.replay import blocks, errors, judge

pytestmark = pytest.mark.slow


class Largest(TorchDispatchMode):
    """Of any one operation's result: the most bytes, and the largest square in its last axes."""

    size = square = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_mapped = func.is_view or func.__name__.startswith("set_")  # a file, in the second case
        if torch.is_tensor(result) and not (is_mapped or result.is_meta):
            self.size = max(self.size, result.nbytes)
            self.square = max(self.square, min((0, 0, *result.shape)[-2:]))
        return result


def alone(result):
    return result._case.replays["b"].blocks.names


@pytest.mark.parametrize("family", TINY)
def test_blocks_run_alone_give_what_the_whole_model_does(family, monkeypatch):
    sides = base(family), variant(family, "bfloat16", "eager")
    apart = wb.compare(*sides, prompts=prompts(family), new_tokens=3)
    monkeypatch.setattr(blocks, "separable_blocks", lambda *_: [])
    whole = wb.compare(*sides, prompts=prompts(family), new_tokens=3)
    assert bool(alone(apart)) == (family != "t5")  # T5's blocks hand on a position bias
    assert apart.verdict.status == whole.verdict.status == "agree"
    pd.testing.assert_frame_equal(apart.table, whole.table, atol=1e-6)


def test_a_block_that_reads_another_layers_cache_is_not_run_alone(monkeypatch):
    kind = type(build().get_submodule(ATTENTION))
    forward = kind.forward

    def by_length(self, hidden_states, **named):
        cache = named.get("cache", named.get("past_key_values"))
        output, weights = forward(self, hidden_states, **named)
        return output * (1 + cache.get_seq_length(0) / 100), weights

    monkeypatch.setattr(kind, "forward", by_length)
    result = wb.compare(*pair(torch.float32), prompts=IDS, new_tokens=3)
    assert (result.verdict.status, alone(result)) == ("agree", [])
    assert set(result.table.state_b) == {"clean"}


@pytest.mark.parametrize(
    ("family", "settings", "backend"),
    [
        ("llama", {}, "sdpa"),
        ("mistral", {"sliding_window": 20}, "sdpa"),
        ("gemma2", {"sliding_window": 20, "attn_logit_softcapping": 1.0}, "eager"),
        ("gpt_oss", {"sliding_window": 20}, "eager"),
    ],
)
def test_attention_in_tiles_is_the_models_own(monkeypatch, family, settings, backend):
    model, ids = build(family, **settings), torch.tensor(long_prompt(300) * 2)
    model.config._attn_implementation, mask = backend, torch.ones_like(ids)
    mask[1, :70] = 0
    whole = model(ids, attention_mask=mask).logits
    monkeypatch.setattr(attention, "_SCORES", 1)
    with plain_arithmetic(torch.device("cpu")):
        tiled = model(ids, attention_mask=mask).logits
    assert torch.allclose(tiled[mask.bool()], whole[mask.bool()], atol=2e-5)
    assert "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_long_faulty_run_makes_nothing_square_in_its_tokens(tmp_path, monkeypatch, family):
    tokens, (a, b) = 800, pair(torch.bfloat16, family, max_position_embeddings=2048)
    b.get_submodule(ATTENTION).scaling *= 1.5
    trace = wb.capture(b, prompts=long_prompt(tokens), new_tokens=2)
    monkeypatch.setattr(attention, "_SCORES", 2**17)
    folder = save(a, tmp_path)
    with Largest() as largest:
        verdict = wb.audit(trace, model=folder).verdict
    assert verdict.module == ATTENTION and largest.square < tokens / 2


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_experts_are_held_one_at_a_time(tmp_path, monkeypatch, family):
    sizes = {"num_local_experts": 16, "intermediate_size": 256, "intermediate_size_mlp": 64}
    a, b = pair(torch.float32, family, num_hidden_layers=2, **sizes)
    experts = next(name for name, _ in b.named_modules() if name.endswith(".experts"))
    change_output(b.get_submodule(experts), lambda y: 1.2 * y)
    trace, folder = wb.capture(b, prompts=IDS[1:], new_tokens=2), save(a, tmp_path)
    monkeypatch.setattr(lazy, "_TILE", 2**16)
    monkeypatch.setattr("workbench.crosschecks.weights.tiles", partial(lazy.tiles, elements=2**15))
    with Largest() as largest:
        verdict = wb.audit(trace, model=folder).verdict
    assert verdict.module == experts
    assert largest.size < b.get_submodule(experts).gate_up_proj.nbytes / 4


def test_errors_are_reduced_on_the_replays_device(monkeypatch):
    require_device("lazy")
    devices, measure = set(), errors.token_errors
    monkeypatch.setattr(
        errors, "token_errors", lambda *a: devices.add(a[0].device.type) or measure(*a)
    )
    sides = pair(torch.float32, num_hidden_layers=1)
    result = wb.compare(*sides, prompts=IDS[1:], new_tokens=1, replay_device="lazy")
    assert (result.verdict.status, devices) == ("agree", {"lazy"})


def test_blocks_are_spread_over_the_devices(monkeypatch):
    require_device("lazy")
    a, b = pair(torch.float32, num_hidden_layers=2)
    change_output(b.get_submodule(MLP).up_proj, lambda y: 1.2 * y)
    ask = {"prompts": IDS[1:], "new_tokens": 1}
    here, places, run = wb.compare(a, b, **ask), {}, judge._judged

    def noting(replay, unit):
        places[unit] = replay.reference.device.type
        return run(replay, unit)

    monkeypatch.setattr(judge, "other_gpus", lambda device: [torch.device("lazy")])
    monkeypatch.setattr(judge, "_judged", noting)
    spread = wb.compare(a, b, **ask)
    assert places == {"model.layers.0": "cpu", "model.layers.1": "lazy", "": "cpu"}
    assert spread.verdict == here.verdict
    pd.testing.assert_frame_equal(spread.table, here.table, atol=1e-5)


def test_a_cancelled_replay_leaves_no_thread_and_no_patch(monkeypatch):
    before, run = set(threading.enumerate()), judge._judged

    def interrupted(replay, unit):
        if unit == "model.layers.2":
            raise KeyboardInterrupt
        return run(replay, unit)

    monkeypatch.setattr(judge, "_judged", interrupted)
    a, b = pair(torch.bfloat16)
    change_output(b.get_submodule(MLP), lambda y: 2 * y)
    with pytest.raises(KeyboardInterrupt):
        wb.compare(a, b, prompts=IDS, new_tokens=1)
    assert set(threading.enumerate()) <= before
    assert "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)
