import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import workbench as wb
from benchmarks.models import variant
from tests.conftest import IDS

pytestmark = pytest.mark.slow

BLOCKS = [f"model.layers.{n}" for n in range(3)]
USUAL = ["model.embed_tokens", *BLOCKS, "model.norm", "lm_head"]


def dumped(names=USUAL, dtype="float32", plant=None, prompts=IDS[:1]):
    model, dump = variant("llama", dtype, "eager"), {}
    if plant:
        plant(model)
    for name, module in model.named_modules():
        if name and (names is None or name in names):
            module.register_forward_hook(lambda _, __, out, name=name: dump.update({name: out}))
    with torch.no_grad():
        model(torch.tensor(prompts))
    kept = {n: x[0] if isinstance(x, tuple) else x for n, x in dump.items() if n != "model"}
    return {name: x.float().clone() for name, x in kept.items()}


def relu(model):
    model.model.layers[1].mlp.act_fn = nn.ReLU()


@pytest.fixture
def audited(checkpoint):
    def run(dump, prompts=IDS[:1], **options):
        return wb.audit(wb.import_trace(dump, model=checkpoint, prompts=prompts, **options))

    return run


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_dump_is_judged_in_the_dtype_that_it_came_from(audited, dtype):
    result = audited(dumped(dtype=dtype))
    assert (result.verdict.status, result.trace_b.manifest.effective["dtype"]) == ("agree", dtype)
    assert [f.module for f in audited(dumped(dtype=dtype, plant=relu)).findings] == [BLOCKS[1]]


def test_blocks_alone_name_the_block_and_prove_no_agreement(audited):
    result = audited(dumped(BLOCKS, plant=relu))
    assert (result.verdict.status, result.verdict.module) == ("diverge", BLOCKS[1])
    assert audited(dumped(BLOCKS)).verdict.status == "inconclusive"


def test_a_module_with_no_input_is_not_blamed_for_the_work_before_it(audited):
    def unscaled(model):
        model.model.layers[1].self_attn.scaling = 1.0

    def doubled(model):
        model.model.norm.weight.data *= 2

    assert audited(dumped(None)).verdict.status == "agree"
    assert audited(dumped(None, plant=unscaled)).verdict.module == f"{BLOCKS[1]}.self_attn"
    assert audited(dumped([*BLOCKS, "lm_head"], plant=doubled)).verdict.module == ""


def test_every_form_gives_the_same_trace(tmp_path, checkpoint):
    dump = dumped(prompts=[IDS[0], IDS[0][::-1]])
    save_file(dump, tmp_path / "d.safetensors")
    np.savez_compressed(tmp_path / "d.npz", **{n.upper(): x.flatten(0, 1) for n, x in dump.items()})
    (folder := tmp_path / "npy").mkdir()
    (folder / "notes.txt").write_text("from the CUDA build")
    for name, x in dump.items():
        np.save(folder / f"{name.removeprefix('model.')}.output.npy", x.numpy().astype(">f4"))
    hooked = {name: (x, None) for name, x in dump.items()} | {"mask": torch.ones(12).long()}
    for form in (hooked, tmp_path / "d.safetensors", str(tmp_path / "d.npz"), folder):
        trace = wb.import_trace(form, model=checkpoint, prompts=[IDS[0], IDS[0][::-1]])
        assert all(torch.equal(trace.output(name, 1)[0], x[1]) for name, x in dump.items())


def test_the_command_imports_another_tool_s_names(tmp_path, checkpoint, cli):
    dump = dumped(plant=relu)
    own = {f"l_out-{n}": dump[name] for n, name in enumerate(BLOCKS)}
    np.savez(tmp_path / "d.npz", **own, result=dump["lm_head"], scratch=np.ones(3))
    words = ["import", tmp_path / "d.npz", "--model", checkpoint, "--prompt-json", IDS[0]]
    words += ["--out", tmp_path / "t.zip"]
    status, _, error = cli(*words)
    assert status == 2 and "l_out-0, l_out-1, l_out-2, result and scratch" in error
    names = ["--name", "l_out-*=model.layers.*", "--name", "result=logits", "--name", "scratch="]
    assert cli(*words, *names)[0] == 0
    status, text, _ = cli("audit", "--config", tmp_path / "t.zip")
    assert status == 1 and "In the dump, that is l_out-1." in " ".join(text.split())


def hidden_states(dump):
    dump[BLOCKS[2]] = dump.pop("model.norm")
    return dump


def test_transformers_hidden_states_and_padded_logits_are_enough(audited):
    for plant, status in ((None, "agree"), (relu, "diverge")):
        dump = dumped(plant=plant)
        del dump[BLOCKS[2]]
        result = audited(dump | {"lm_head": nn.functional.pad(dump["lm_head"], (0, 8))})
        assert result.verdict.status == status and BLOCKS[2] in result.verdict.labels[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda d: {n: x for n, x in d.items() if n != BLOCKS[1]},
            "lacks the output of model.layers.1",
        ),
        (
            lambda d: d | {"layers.1": d[BLOCKS[1]]},
            "repeats model.layers.1: model.layers.1 and layers.1",
        ),
        (
            lambda d: d | {BLOCKS[1]: d[BLOCKS[0]]},
            "model.layers.1 repeats the values of model.layers.0",
        ),
        (lambda d: d | {"lm_head": d["lm_head"][:, -1]}, r"lm_head is \[1, 256\], not \[12, 256\]"),
        (lambda d: d | {BLOCKS[0]: d[BLOCKS[0]].mT}, r"model.layers.0 is \[1, 64, 12\]"),
        (lambda d: d | {BLOCKS[0]: "text"}, "model.layers.0 is no array"),
        (hidden_states, "holds the output of model.norm"),
        (lambda d: d | {"input_ids": torch.arange(12)}, "input_ids are 0, 1, 2"),
        (lambda d: d | {BLOCKS[0]: d[BLOCKS[0]].short()}, "model.layers.0 holds integers"),
        (lambda d: {}, "empty"),
    ],
)
def test_a_slip_in_the_dump_is_named(audited, change, message):
    with pytest.raises(wb.UsageError, match=message):
        audited(change(dumped()))


@pytest.mark.parametrize("name", ["d.pt", "d.pkl", "d.npy"])
def test_a_pickle_is_refused_with_a_line_that_converts_it(tmp_path, audited, name):
    path, dump = tmp_path / name, dumped(plant=relu)
    writers = {"d.pt": torch.save, "d.pkl": pickle.dump, "d.npy": lambda x, f: np.save(f, x)}
    with path.open("wb") as file:
        writers[name](dump, file)
    with pytest.raises(wb.UsageError, match="pickle") as caught:
        audited(path)
    exec(str(caught.value).splitlines()[-1].strip(), {})
    assert audited(tmp_path / "d.converted.npz").verdict.module == BLOCKS[1]


def test_a_damaged_or_repeating_archive_is_refused(tmp_path, audited):
    np.savez(path := tmp_path / "d.npz", **dumped())
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("lm_head.npy", archive.read("lm_head.npy"))
    with pytest.raises(wb.UsageError, match="repeats lm_head"):
        audited(path)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(wb.UsageError, match="Cannot read"):
        audited(path)
