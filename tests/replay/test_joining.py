"""Short steps are judged as one, with the result that each step alone gives."""

import pandas as pd
import pytest
import torch

import workbench as wb
from benchmarks.honest import sharp_model
from benchmarks.kinds import ATTENTION, BF16, build, twin
from benchmarks.models import TINY, base, prompts, variant
from benchmarks.parts import change_output
from benchmarks.tiny import tiny_model
from tests.conftest import IDS
from workbench.replay import joining, judge
from workbench.trace import joined
from workbench.trace.joined import JoinedTrace

pytestmark = pytest.mark.slow


@pytest.fixture
def steps_judged(monkeypatch):
    counts = []

    def counting(replay):
        own = joining.with_joined_steps(replay)
        counts.append(len(own.trace.manifest.steps))
        return own

    monkeypatch.setattr(judge, "with_joined_steps", counting)
    return counts


def test_a_joined_trace_has_each_tokens_values_in_its_own_place(monkeypatch):
    monkeypatch.setattr(joined, "_MOST_COLUMNS", 4)
    trace = wb.capture(base("mixtral"), prompts=IDS, new_tokens=7)
    view = JoinedTrace(trace)
    assert [len(group) for group in view.groups] == [1, 4, 2]

    def by_token(own):
        found = {}
        for record in (r for r in own.records() if r.module and r.stream):
            rows = own.rows(record)
            values = own.read_rows(record, 0, len(rows.token)).tolist()
            cells = zip(rows.prompt, rows.position, rows.padding, values)
            found |= {(record.place, n, at): row for n, at, pad, row in cells if not pad}
        return found

    assert by_token(view) == by_token(trace) != {}


@pytest.mark.parametrize("family", TINY)
def test_joined_steps_give_what_single_ones_do(family, monkeypatch, steps_judged):
    sides, ask = (base(family), variant(family, "bfloat16")), {"prompts": prompts(family)}
    together = wb.compare(*sides, **ask)
    # T5 and OPT hand a module what is no step's own tokens. A gate of one output has other axes.
    assert steps_judged == [{"t5": 8, "opt": 8, "qwen2_moe": 2}.get(family, 1)] * 2
    monkeypatch.setattr(judge, "with_joined_steps", lambda replay: replay)
    apart = wb.compare(*sides, **ask)
    assert together.verdict.status == apart.verdict.status == "agree"
    columns = ["state_a", "state_b", "added_b"]
    pd.testing.assert_frame_equal(together.table[columns], apart.table[columns], atol=1e-4)


@pytest.mark.parametrize("module", [ATTENTION, "model.layers.1.mlp.up_proj"])
def test_a_fault_in_one_token_is_laid_on_its_own_prompt_and_step(module, steps_judged):
    a, calls = build(), iter(range(100))
    gains = torch.tensor([1, 1.5], dtype=BF16)[:, None, None]
    change_output(
        (b := twin(a, BF16)).get_submodule(module), lambda y: y * gains ** (next(calls) == 5)
    )
    first = wb.capture(a, prompts=IDS)
    (finding,) = wb.compare(a, wb.capture(b, follow=first)).findings
    assert steps_judged == [1, 1]
    assert (finding.module, finding.step, finding.phase) == (module, 5, "decode")
    assert (finding.prompt, finding.position) == (1, len(IDS[1]) + 4)


def test_a_model_that_decodes_otherwise_than_it_prefills_is_run_step_by_step(steps_judged):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    a = tiny_model("llama", rope_parameters=rope, max_position_embeddings=14)
    assert wb.compare(a, twin(a, BF16), prompts=IDS).verdict.status == "agree"
    assert steps_judged == [8, 8]


def test_each_kind_of_layer_is_tried_both_ways(monkeypatch, steps_judged):
    a = build("gemma2")
    kind = type(a.get_submodule(ATTENTION))
    forward = kind.forward

    def other_in_decode(self, hidden_states, **named):
        output, weights = forward(self, hidden_states, **named)
        return output * (1 + (not self.sliding_window and output.shape[1] == 1) / 1000), weights

    monkeypatch.setattr(kind, "forward", other_in_decode)
    assert a.config.layer_types[:2] == ["sliding_attention", "full_attention"]
    assert not wb.compare(a, twin(a, torch.float32), prompts=IDS).findings
    assert steps_judged == [8, 8]


def test_a_narrow_decision_is_made_on_the_real_steps(monkeypatch):
    a, calls = sharp_model("llama", num_hidden_layers=2), iter(range(100))
    first, ask = wb.capture(a, prompts=IDS), {"prompts": IDS}
    healthy = wb.compare(a, twin(a, BF16), **ask)._case.evidence.results["b"][ATTENTION]
    gain = 1 + 1.3 * healthy.allowed
    attention = (b := twin(a, BF16)).get_submodule(ATTENTION)
    change_output(attention, lambda y: y * gain ** (next(calls) == 5))
    trace = wb.capture(b, follow=first)
    together = wb.compare(a, trace)._case.evidence.results["b"][ATTENTION]
    monkeypatch.setattr(judge, "with_joined_steps", lambda replay: replay)
    assert together == wb.compare(a, trace)._case.evidence.results["b"][ATTENTION]
    assert 0.5 < together.excess < 2
