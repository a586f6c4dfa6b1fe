"""Which quantised modules do the harm, and which to leave dense."""

import copy
import json
import re
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

import workbench as wb
from benchmarks.formats import write
from benchmarks.kinds import build
from benchmarks.rtn import write_gptq
from benchmarks.tiny import byte_tokenizer
from tests.conftest import IDS, save
from workbench.checkpoint.lazy import LazyModel, is_linear
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights, LiveWeights
from workbench.engines.devices import require_device
from workbench.engines.locations import engine_python
from workbench.engines.spec import fused_with
from workbench.search import blend, keep_lists
from workbench.search.passages import Passage, within
from workbench.search.quantised import Quantised, quantised_copy
from workbench.search.selection import Selector
from workbench.widgets.actions import CurePanel
from workbench.widgets.jobs import Jobs

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
UP, DOWN = "model.layers.1.mlp.up_proj", "model.layers.2.mlp.down_proj"
LONG = [(37 * n * n + 11 * n) % 250 + 3 for n in range(40)]


def fragile():
    """Two linears have huge weights on inputs that are always zero. Those change nothing in the
    dense model, and take all the precision of a quantised one.
    """
    model = build(num_hidden_layers=4)
    model.model.layers[1].post_attention_layernorm.weight[::32] = 0
    model.get_submodule(UP).weight[:, ::32] = 12
    model.model.layers[2].mlp.up_proj.weight[::32] = 0
    model.get_submodule(DOWN).weight[:, ::32] = 12
    model.lm_head.weight.mul_(3)
    for weight in model.parameters():
        weight.copy_(weight.half())
    return model


def dequantised(model, folder, names=None):
    files, twin = CheckpointWeights(folder, model), copy.deepcopy(model)
    for name, module in twin.named_modules():
        if files.is_packed(f"{name}.weight") and (names is None or name in names):
            module.weight.copy_(files.read(f"{name}.weight"))
    return twin


def traced(folder, prompts):
    """The workbench's own reader stands in for a faithful kernel."""
    config = load_config(folder)
    empty = empty_model(config)
    model = LazyModel(empty, CheckpointWeights(folder, empty), torch.float32, CPU).model
    model.config.quantization_config, model.name_or_path = config.quantization_config, str(folder)
    return wb.capture(model, prompts=prompts, new_tokens=1)


def kl(dense, other, ids=LONG):
    p, q = (model(torch.tensor([ids])).logits[0].log_softmax(-1) for model in (dense, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.fixture(scope="module")
def dense():
    return fragile()


@pytest.fixture(scope="module")
def folder(dense, tmp_path_factory):
    return write_gptq(dense, tmp_path_factory.mktemp("copy"), tokenizer=byte_tokenizer())


@pytest.fixture(scope="module")
def result(dense, folder):
    return wb.compare(dense, traced(folder, [LONG]))


@pytest.fixture(scope="module")
def truth(dense, folder, result):
    names = quantised_copy(result._case).modules
    return {name: kl(dense, dequantised(dense, folder, [name])) for name in names}


@pytest.fixture(scope="module")
def search(result):
    return result.find_cure()


def test_the_costliest_modules_come_first_and_are_measured(result, truth):
    table = result.sensitivity()
    assert len(table) == 28 and table.kl.is_monotonic_decreasing
    assert list(table.module[:5]) == sorted(truth, key=truth.get, reverse=True)[:5]
    assert set(table.module[:2]) == {UP, DOWN} and set(table.basis) == {"measured", "estimated"}
    for row in table.itertuples():
        close = 1e-2 if row.basis == "measured" else 0.7
        assert row.kl == pytest.approx(truth[row.module], rel=close)


def test_how_many_are_measured_can_be_chosen(result):
    assert set(result.sensitivity(measure=0).basis) == {"estimated"}
    assert set(result.sensitivity(measure=99).basis) == {"measured"}
    with pytest.raises(wb.UsageError, match="whole number"):
        result.sensitivity(measure=-1)


def test_a_model_that_does_not_fit_gives_the_same_and_is_not_kept(result, monkeypatch):
    held = result.sensitivity(measure=2)
    monkeypatch.setattr(blend, "free_bytes", lambda device: 0)
    monkeypatch.setattr(blend, "_FEWEST_TOKENS", 128)
    saved = []

    def note(tensor):
        saved.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        streamed = result.sensitivity(measure=2)
    assert list(streamed.kl) == pytest.approx(list(held.kl), rel=1e-2)
    assert saved and not {(64, 128), (128, 64), (64, 256), (256, 64), (64, 64)} & set(saved)


def test_either_side_may_be_the_copy(dense, folder):
    result = wb.compare(traced(folder, [LONG]), dense)
    with torch.inference_mode():
        assert set(result.sensitivity(measure=0).module[:2]) == {UP, DOWN}
    search = result.find_cure()
    assert {UP, DOWN} <= set(search.keep_dense) and search.trials[0].side == "a"


def test_what_has_no_sensitivity_says_why(dense, folder, result):
    trace = result.trace_b
    for words, refused in {
        "Neither side has quantised": wb.compare(dense, dense, prompts=IDS[1:], new_tokens=0),
        "dense original": wb.compare(trace, trace),
        "no replay": wb.compare(dense, trace, replay=False),
    }.items():
        with pytest.raises(wb.UsageError, match=words):
            refused.sensitivity()
        assert refused.find_cure().keep_dense == []


def test_a_small_set_cures_and_its_figures_are_true(dense, folder, result, search, truth):
    assert (result.verdict.kind, result.cure_loads, search.loads) == ("quantization", 0, 0)
    assert {UP, DOWN} <= set(search.keep_dense) and len(search.keep_dense) <= 4
    (trial,) = search.cures
    rest = dequantised(dense, folder, set(truth) - set(search.keep_dense))
    assert trial.kept.own.after == pytest.approx(kl(dense, rest), rel=1e-2)
    assert trial.kept.built_in and trial.kept.unseen.after < trial.kept.unseen.before / 3
    stored = load_file(folder / "model.safetensors")
    now = sum(t.nbytes for k, t in stored.items() if k.rpartition(".")[0] in search.keep_dense)
    then = sum(2 * dense.get_submodule(name).weight.numel() for name in search.keep_dense)
    assert trial.kept.extra_bytes == then - now


def test_the_set_shows_everywhere_as_an_emulation(result, search, tmp_path):
    panel = CurePanel(Jobs(), print, print)
    panel.show(result)
    page = result.to_html(tmp_path / "report.html", redact=True).read_text()
    widget = panel._found.children[0].children[0].value
    for text in (str(search), result.to_markdown(), page, widget):
        assert "An emulation on the float32 reference, since B is a saved trace" in text
        assert "dynamic = {" in text and "ignore = [" in text
        assert "vllm fuses some of these with model.layers.1.mlp.gate_proj" in text
    cure = json.loads(result.to_json(tmp_path / "result.json").read_text())["cure"]
    assert cure["trials"][0]["kept"]["modules"] == search.keep_dense


def test_some_of_several_prompts_are_held_out(dense, folder):
    search = wb.compare(dense, traced(folder, [LONG, IDS[0]])).find_cure()
    kept = search.trials[0].kept
    assert not kept.built_in and "the 1 of them that the search did not see" in str(search)
    assert kept.unseen.before == pytest.approx(kl(dense, dequantised(dense, folder), IDS[0]), 1e-2)


def test_one_short_prompt_and_no_tokenizer(dense, tmp_path):
    search = wb.compare(dense, traced(write_gptq(dense, tmp_path), IDS[:1])).find_cure()
    assert {UP, DOWN} <= set(search.keep_dense) and "No prompt was held out" in str(search)


def test_harm_that_is_spread_thin_has_no_cure(tmp_path):
    model = build()
    result = wb.compare(model, traced(write_gptq(model, tmp_path), [LONG, LONG[::-1]]))
    search = result.find_cure(most_dense=3)
    assert result.verdict.status == "agree" and len(search.keep_dense) == 3 and not search.cures
    assert search.trials[0].outcome == "improvement" and "with 12 modules" in str(search)


def test_a_damaged_file_is_not_cured_by_a_keep_list(dense, tmp_path):
    tensors = load_file(write_gptq(dense, tmp_path) / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.scales"] *= 2
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    search = wb.compare(dense, traced(tmp_path, IDS[:1])).find_cure()
    assert search.keep_dense == [] and "quantise that module again" in search.obstacle


def test_quantised_experts_are_one_module(tmp_path):
    model = build("mixtral", num_hidden_layers=2)
    write(model, tmp_path, "awq")
    result = wb.compare(model, traced(tmp_path, [LONG]))
    table = result.sensitivity()
    assert len(table) == 10 and table.module.str.endswith("mlp.experts").sum() == 2
    kept = result.find_cure().trials[0].kept
    assert kept.own.before == pytest.approx(result.harm.kl, rel=1e-2)
    assert any(name.endswith("mlp.experts") for name in kept.modules)


def test_factors_that_were_folded_in_stay_with_the_dense_module(tmp_path):
    model = build(num_hidden_layers=2)
    smoothed, factors = copy.deepcopy(model), torch.linspace(0.5, 2, 64)
    for layer in smoothed.model.layers:
        layer.post_attention_layernorm.weight.div_(factors)
        layer.mlp.up_proj.weight.mul_(factors)
        layer.mlp.gate_proj.weight.mul_(factors)
    write(smoothed, tmp_path, "awq")
    result = wb.compare(model, traced(tmp_path, [LONG]))
    assert result.sensitivity().kl.sum() == pytest.approx(result.harm.kl, rel=0.4)
    assert result.find_cure().keep_dense


def test_a_live_copy_runs_the_set_itself_and_is_left_as_it_was(dense, tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    live = type(dense).from_pretrained(
        save(dense, tmp_path), quantization_config=settings, device_map="cpu"
    )
    modules = list(live.modules())
    search = wb.compare(dense, live, prompts=[LONG], new_tokens=1).find_cure(0)
    assert {UP, DOWN} <= set(search.keep_dense) and not search.cures[0].kept.own.emulated
    assert list(live.modules()) == modules


def test_fused_parts_are_chosen_together(result):
    mixed = blend.Blend(quantised_copy(result._case), CPU)
    fuses = [("gate_proj", "up_proj")]
    units = dict.fromkeys(fused_with(m, fuses, mixed.modules) for m in mixed.modules)
    selector = Selector(mixed, mixed.batches([Passage(tuple(LONG))]), list(units))
    kept = selector.select(3, lambda *_: None).kept
    assert set(kept) == {UP, DOWN, UP.replace("up", "gate")}


@pytest.mark.parametrize("family", ["mixtral", "t5", "gpt2"])
def test_other_architectures_side_by_side(family, monkeypatch):
    """Stacked experts are one module, and several choices share a pass without mixing."""
    model = build(family, **({"decoder_start_token_id": 0} if family == "t5" else {}))
    rounded, modules = copy.deepcopy(model), {}
    for name, module in rounded.named_modules():
        if name.endswith("experts") or (is_linear(module) and re.search(r"\.[01]\.", name)):
            modules[name] = tuple(f"{name}.{part}" for part, _ in module.named_parameters())
            for weight in module.parameters():
                weight.mul_(16).round_().div_(16)
    reference = wb.compare(model, model, prompts=IDS[1:], new_tokens=0)._case.reference
    reference.weights["b"] = LiveWeights(rounded)
    monkeypatch.setattr(Quantised, "dense", LiveWeights(model))
    mixed = blend.Blend(Quantised(reference, "b", modules), CPU)
    batches = mixed.batches([Passage(tuple(LONG[:12]), (5, 6)), Passage(tuple(IDS[0][:11]), (7,))])
    choices = [{name} for name in list(modules)[-4:]]
    alone = [mixed.kl(batches, [choice])[0] for choice in choices]
    assert min(alone) > 0 and mixed.kl(batches, choices) == pytest.approx(alone, 1e-2, 1e-6)
    slopes = next(mixed.slopes(batches[0], {}, lambda truth, _: iter([torch.ones_like(truth)])))
    assert set(slopes) == set(modules) and all(s.abs().sum() > 0 for s in slopes.values())


def test_long_prompts_are_cut_evenly():
    passages = [Passage(tuple(range(n)), (1, 2)) for n in (1000, 8, 1000)]
    assert [len(passage) for passage in within(passages, 256)] == [123, 10, 123]
    assert sum(map(len, within(passages * 500, 256))) <= 256


def test_the_tools_match_exactly_those_modules(tmp_path):
    from compressed_tensors.utils.match import match_name

    model = build("mixtral", num_hidden_layers=12)
    kept = ["model.layers.1.self_attn.q_proj", "model.layers.1.mlp.experts"]
    names = [name for name, module in model.named_modules() if is_linear(module)]
    names += [f"{kept[0]}_b", f"vision.{kept[0]}", "model.layers.1.mlp.shared_experts.up_proj"]
    tails = ("mlp.experts.3.up_proj", "block_sparse_moe.experts.0.w1")
    names += [f"model.layers.{n}.{tail}" for n in (11, 1) for tail in tails]
    wanted, pasted = [kept[0], *names[-2:]], {}
    lists = keep_lists.dynamic_rules(kept, model), keep_lists.ignore_list(kept, model)
    exec(keep_lists.as_python(*lists), pasted)
    assert [n for n in names if any(match_name(n, entry) for entry in pasted["ignore"])] == wanted
    script = (
        "from gptqmodel.quantization.config import dynamic_get\n"
        f"left = [name for name in {names} if dynamic_get({pasted['dynamic']}, name) is False]\n"
        f"assert left == {wanted}, left"
    )
    command = ["env", "GPTQMODEL_CPU_WORKERS=2", engine_python("gptqmodel"), "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_set_runs_in_the_engine_and_a_checkpoint_made_so_agrees(dense, folder, tmp_path):
    original = f"model={save(dense, tmp_path / 'dense')},dtype=fp32"
    ask = {"prompts": [LONG, IDS[0]], "new_tokens": 2}
    result = wb.compare(original, f"model={folder},kernel=gptq_torch,dtype=fp16", **ask)
    assert "the budget allowed no model load" in str(result.find_cure(0))
    search = result.find_cure(1)
    (trial,) = search.cures
    assert (result.cure_loads, search.loads) == (1, 1) and "emulat" not in str(search)

    remade = write_gptq(dense, tmp_path / "remade", tokenizer=byte_tokenizer())
    tensors = load_file(remade / "model.safetensors")
    tensors = {k: t for k, t in tensors.items() if k.rpartition(".")[0] not in search.keep_dense}
    tensors |= {f"{n}.weight": dense.get_submodule(n).weight.half() for n in search.keep_dense}
    save_file(tensors, remade / "model.safetensors", {"format": "pt"})
    pasted = {}
    exec(trial.recipe, pasted)
    for file in (remade / "config.json", remade / "quantize_config.json"):
        settings = json.loads(file.read_text())
        settings.get("quantization_config", settings)["dynamic"] = pasted["dynamic"]
        file.write_text(json.dumps(settings))
    again = wb.compare(original, f"model={remade},kernel=gptq_torch,dtype=fp16", **ask)
    assert again.harm.kl == pytest.approx(trial.harm.kl, rel=0.05), again


def test_on_the_second_device(result):
    require_device("lazy")
    passages, found = [Passage(tuple(IDS[0]))], []
    for device in (CPU, torch.device("lazy")):
        mixed = blend.Blend(quantised_copy(result._case), device)
        (batch,) = mixed.batches(passages)
        slopes = next(mixed.slopes(batch, {UP: 1.0}, lambda truth, _: iter([-truth.exp()])))
        found.append([*mixed.kl([batch], [{UP}, {DOWN}]), float(slopes[UP].sum())])
    assert found[1] == pytest.approx(found[0], rel=1e-2)
