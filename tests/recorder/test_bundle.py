import ast
import runpy
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import workbench as wb
from benchmarks.models import base, variant
from tests.conftest import IDS, save
from workbench.recorder.bundle import bundled_sources, write_bundle

PADDED = torch.tensor([IDS[0], [0] * 9 + IDS[1]])
GREEDY = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
ALONE = """
import importlib.abc, sys

class OnlyTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name in "workbench safetensors numpy msgspec transformers huggingface_hub".split():
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, OnlyTorch())
sys.path.insert(0, ".")
import torch
from recorder import record

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Embedding(50, 16), torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 50)
)
for name in ("good", "bad"):
    with record(model, name + ".zip"):
        model(torch.tensor([[1, 2, 3, 4]]))
    model[1].register_forward_hook(lambda module, args, output: -output)
"""


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return runpy.run_path(write_bundle(tmp_path_factory.mktemp("bundle") / "r.py"))["record"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "trace.zip"


def generate(model, **options):
    return model.generate(PADDED, attention_mask=PADDED.ne(0).long(), **{**GREEDY, **options})


def assert_agrees(result):
    assert result.verdict.status == "agree", result.verdict.summary


@pytest.mark.slow
def test_it_needs_only_torch(tmp_path):
    loader = write_bundle(tmp_path / "recorder.py").read_text()
    for source in (loader, *bundled_sources().values()):
        ast.parse(source, feature_version=(3, 9))
    run = subprocess.run([sys.executable, "-I", "-c", ALONE], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    good, bad = tmp_path / "good.zip", tmp_path / "bad.zip"
    assert_agrees(wb.compare(good, good))
    assert wb.compare(good, bad).verdict.module == "1"


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "gpt_bigcode", "t5"])
@pytest.mark.slow
def test_generate_leaves_an_ordinary_trace(record, out, family):
    model = variant(family)
    ids = PADDED.flip(1) if family == "t5" else PADDED
    options = {"attention_mask": ids.ne(0).long(), **GREEDY}
    with record(model, out):
        text = model.generate(ids, **options)
    assert torch.equal(text, model.generate(ids, **options))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    manifest = wb.Trace(out).manifest
    assert [s.prompt_ids for s in manifest.sequences] == [tuple(r[r > 0].tolist()) for r in ids]
    assert [list(s.fed_ids) for s in manifest.sequences] == text[:, -3:].tolist()
    assert (manifest.detail.new_tokens, manifest.effective["dtype"]) == (3, "float32")
    result = wb.compare(base(family), out)
    assert_agrees(result)
    assert "identical" in result.verdict.summary or "no module" in result.verdict.summary


def by_hand(model):
    output = model(torch.tensor([IDS[0][:5]]))
    name = next(key for key in output if key in ("cache", "past_key_values"))
    for tokens in (IDS[0][5:], [7], [9]):
        model(torch.tensor([tokens]), **{name: output[name]})


@pytest.mark.parametrize(
    "drive",
    [
        lambda model: model(torch.tensor([IDS[0]]), labels=torch.tensor([IDS[0]])),
        lambda model: model(PADDED, attention_mask=PADDED.ne(0), return_dict=False),
        lambda model: model(PADDED.flip(1), attention_mask=PADDED.flip(1).ne(0)),
        lambda model: generate(model, do_sample=True),
        lambda model: generate(model, use_cache=False),
        lambda model: generate(model, cache_implementation="static"),
        lambda model: (generate(model), generate(model, max_new_tokens=5)),
        by_hand,
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_a_healthy_model_agrees_however_it_is_driven(record, out, checkpoint, drive, dtype):
    torch.manual_seed(0)
    model = variant("llama", dtype)
    with record(model, out, name=checkpoint):
        drive(model)
    assert_agrees(wb.audit(out))


def test_beam_search_is_cut_short_and_says_so(record, out):
    model = variant("llama")
    with pytest.warns(UserWarning, match="beam search"), record(model, out):
        generate(model, num_beams=2)
    result = wb.compare(base("llama"), out)
    assert_agrees(result)
    assert "beam search" in " ".join(result.verdict.labels)


def test_a_fault_is_named(record, out, tmp_path):
    model = variant("llama")
    folder = save(model, tmp_path / "model")
    model.model.layers[1].mlp.up_proj.register_forward_hook(
        lambda module, args, output: output * 1.5 if output.shape[1] == 1 else output
    )
    with record(model, out, name=folder):
        generate(model)
    verdict = wb.audit(out).verdict
    assert (verdict.module, verdict.phase) == ("model.layers.1.mlp.up_proj", "decode")


def test_a_crash_leaves_a_failed_trace(record, out):
    model = variant("llama")
    model.model.layers[1].mlp.forward = lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError), record(model, out):
        generate(model)
    verdict = wb.compare(base("llama"), out).verdict
    assert (verdict.status, verdict.module) == ("failed", "model.layers.1.mlp")
    assert "model.layers.0" in wb.Trace(out).sites


def test_an_empty_recording_is_refused(record, out):
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="without token ids"), record(model, out):
        model(torch.ones(2))
    assert not out.exists()


def test_the_caller_gets_the_logits_it_asked_for(record, out):
    model = variant("llama")
    with record(model, out):
        logits = model(PADDED, logits_to_keep=2).logits
    torch.testing.assert_close(logits, model(PADDED).logits[:, -2:])


class OldEngine(nn.Module):
    """Flat tokens in, hidden states out, and transformers' names with other meanings."""

    def __init__(self):
        super().__init__()
        llama = variant("llama")
        self.config, self.model, self.lm_head = llama.config, llama.model, llama.lm_head
        self.model.layers[0].mlp.act_fn.register_forward_hook(lambda m, args, y: y * 8)
        self.model.layers[0].mlp.up_proj.register_forward_hook(lambda m, args, y: y / 8)
        self.model.forward = types.MethodType(self._without_attention, self.model)

    @staticmethod
    def _without_attention(model, input_ids, kv_cache):
        hidden = model.embed_tokens(input_ids)
        for layer in model.layers:
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return model.norm(hidden)

    def forward(self, input_ids, positions, kv_cache):
        return self.model(input_ids, kv_cache)


def serve(engine, calls):
    for ids, positions in calls:
        engine(torch.tensor(ids), torch.tensor(positions), torch.zeros(2, 99, 8))


def test_an_engine_with_flat_inputs(record, tmp_path, checkpoint):
    together = [([5, 6, 7, 8, 9, 0], [0, 1, 0, 1, 2, 0]), ([20, 30], [2, 3]), ([31, 21], [4, 3])]
    apart = [([5, 6], [0, 1]), ([20], [2]), ([21], [3]), ([7, 8, 9], [0, 1, 2])]
    apart += [([30], [3]), ([31], [4])]
    engine, paths = OldEngine(), [tmp_path / name for name in "abc"]
    for path, calls in zip(paths, [together, apart, apart]):
        if path == paths[2]:
            engine.model.layers[1].mlp.up_proj.register_forward_hook(lambda m, args, y: -y)
        with record(engine, path, name=checkpoint):
            serve(engine, calls)
    trace = wb.Trace(paths[0])
    sequences = [(s.prompt_ids, s.fed_ids[:-1]) for s in trace.manifest.sequences]
    assert sequences == [((5, 6), (20, 21)), ((7, 8, 9), (30, 31))]
    assert all(r.shape != (2, 99, 8) for r in trace.records())
    assert_agrees(wb.compare(paths[0], paths[1]))
    assert wb.compare(paths[0], paths[2]).verdict.module == "engine.model.layers.1.mlp.up_proj"


def test_an_engine_is_not_blamed_for_the_meaning_of_its_names(record, out):
    engine, llama = OldEngine(), variant("llama")
    for layer in llama.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    with record(engine, out):
        serve(engine, [([5, 6, 7, 8, 9], [0, 1, 0, 1, 2]), ([20, 30], [2, 3])])
    assert wb.compare(llama, out).verdict.status == "inconclusive"
