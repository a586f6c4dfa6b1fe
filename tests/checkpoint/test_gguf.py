"""GGUF files as checkpoints, and `check` on them. No program of llama.cpp's runs here."""

import struct

import gguf
import numpy as np
import pytest
import torch

import workbench as wb
from benchmarks.gguf_file import write_gguf
from benchmarks.tiny import tiny_model
from tests.conftest import save
from workbench.checkpoint.gguf.view import view_of
from workbench.checkpoint.skeleton import empty_model, load_config
from workbench.checkpoint.weights import CheckpointWeights

DOWN = "blk.1.ffn_down.weight"


def edited(file, out, edit=lambda name, data, kind: data, metadata=None):
    """A copy. `edit` gives a tensor's new data, or None to leave it out."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    changes = dict(metadata or {})
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in changes:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in changes.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        data = edit(tensor.name, np.array(tensor.data), tensor.tensor_type)
        if data is not None:
            writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    for write in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{write}_to_file")()
    writer.close()
    return out


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    save(model, folder / "original")
    return write_gguf(folder / "original", folder / "m.gguf", "Q8_0")


def test_it_gives_the_originals_config_and_weights(model, file):
    config = load_config(view_of(file))
    for key in ("rms_norm_eps", "rope_parameters", "head_dim", "num_key_value_heads"):
        assert getattr(config, key) == getattr(model.config, key)
    weights = CheckpointWeights(view_of(file), empty_model(config))
    for name, weight in model.state_dict().items():
        assert (weights.read(name) - weight).norm() <= 0.007 * weight.norm(), name
    name = "model.layers.0.self_attn.k_proj.weight"
    assert torch.equal(weights.read(name, slice(3, 21)), weights.read(name)[3:21])


def test_a_sound_file_has_no_finding(file):
    report = wb.check(file)
    assert report.findings == () and report.tensors == 30


def with_scale(value):
    def edit(name, data, kind):
        if name == DOWN:
            data[3, 34:36] = np.frombuffer(np.float16(value).tobytes(), np.uint8)
        return data

    return edit


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        (with_scale(np.nan), "32 non-finite values"),
        (with_scale(6e4), "Training seldom"),
        (with_scale(0), "1 block of zeros"),
        (lambda name, data, kind: None if name == DOWN else data, "no tensor"),
        (lambda name, data, kind: data[:32] if name == DOWN else data, "has shape [32, 128]"),
    ],
)
def test_a_damaged_tensor_is_named(file, tmp_path, edit, says):
    (finding,) = wb.check(edited(file, tmp_path / "m.gguf", edit)).findings
    assert finding.module == "model.layers.1.mlp.down_proj" and says in finding.message


@pytest.mark.parametrize(
    ("key", "value", "says"),
    [
        ("llama.attention.head_count_kv", 3, "cannot share"),
        ("llama.rope.freq_base", float("nan"), "rope.freq_base is nan"),
        ("llama.block_count", 2**31, "past its tensors"),
        ("llama.attention.head_count", "four", "head_count is four"),
        ("llama.rope.dimension_count", 64, "64 of a head's 16"),
        ("tokenizer.ggml.eos_token_id", 300, "past the 256 tokens"),
    ],
)
def test_metadata_that_cannot_be_right_is_an_error(file, tmp_path, key, value, says):
    report = wb.check(edited(file, tmp_path / "m.gguf", metadata={key: value}))
    assert not report.ok and says in repr(report)


ENDLESS = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + struct.pack("<IIQ", 9, 4, 2**60)


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:300], "cut short"),
        (lambda data: b"", "Cannot read"),
        (lambda data: b"<html>" + data, "Cannot read"),
        (lambda data: ENDLESS, "cut short"),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_clear_error(file, tmp_path, damage, says):
    (bad := tmp_path / "bad.GGUF").write_bytes(damage(file.read_bytes()))
    with pytest.raises(wb.UsageError, match=says):
        wb.check(bad)


def test_what_is_not_there_is_named(file, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    for name in ("m-00001-of-00002.gguf", "other.gguf"):
        (tmp_path / name).write_bytes(file.read_bytes())
    for name, says in (
        (tmp_path / "m-00001-of-00002.gguf", "m-00002-of-00002.gguf.* is missing"),
        (tmp_path, "2 GGUF models"),
        ("ollama:none", "Ollama's store has no"),
        ("someone/model-GGUF:Q4_K_M", "no GGUF file"),
    ):
        with pytest.raises(wb.UsageError, match=says):
            wb.check(name)


def test_a_file_that_changes_is_read_anew(file, tmp_path):
    copy = edited(file, tmp_path / "m.gguf")
    assert wb.check(copy).ok
    assert not wb.check(edited(file, copy, with_scale(np.nan))).ok
