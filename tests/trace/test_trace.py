import json
import os
import struct
import sys
import time
import zipfile
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load

import workbench as wb
from benchmarks.models import base
from tests.conftest import IDS, ROOT
from workbench.base import files
from workbench.base.text import dtype_name
from workbench.trace import chunks, reader, shards, spool
from workbench.trace.archive import seal
from workbench.trace.schema import ITEM_BYTES, Module, Outcome, Record, Rows, Sequence, Shard, Step

STEP = Step(0, 0, {"decoder": Rows((1, 1), (0,), (0,), (7,), (False,), ("prefill",))})


def write(folder, tensors, prompt="x", close=True):
    writer = spool.Spool(folder)
    writer.begin(STEP)
    writer.note(modules=[Module("", "M", "")], sequences=[Sequence(prompt, (7,), (7,))])
    for n, tensor in enumerate(tensors):
        content = (dtype_name(tensor.dtype), tuple(tensor.shape), 0, ())
        template = writer.template(Record("", n, "out", "0", 0, 0, None, *content))
        writer.add((template, 0, 0, n, writer.store(tensor)))
    writer.flush()
    writer.close() if close else writer.wait()
    seal(folder, folder / "trace", {}, Outcome())
    return wb.Trace(folder / "trace")


@st.composite
def tensors(draw):
    """Any bit pattern, NaN and subnormals included, in any dtype and memory order."""
    name = draw(st.sampled_from(sorted(set(ITEM_BYTES) - {"bool"})))
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    size = torch.Size(shape).numel() * ITEM_BYTES[name]
    raw = bytearray(draw(st.binary(min_size=size, max_size=size)))
    tensor = torch.frombuffer(raw, dtype=getattr(torch, name)).reshape(shape)
    return tensor.transpose(0, -1) if draw(st.booleans()) else tensor


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).tolist()


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(tensors(), max_size=5), st.text(), st.booleans())
@pytest.mark.slow
def test_a_trace_reads_back_bit_for_bit(tmp_path_factory, values, prompt, closed):
    trace = write(tmp_path_factory.mktemp("spool"), values, prompt, closed)
    assert trace.manifest.sequences[0].prompt == prompt
    read = [trace.read(record) for record in trace.records()]
    assert [(t.dtype, t.shape, bits(t)) for t in read] == [
        (t.dtype, t.shape, bits(t)) for t in values
    ]


def test_a_large_tensor_spans_chunks(tmp_path):
    value = torch.arange(reader.CHUNK_BYTES // 4 + 10, dtype=torch.int32)
    trace = write(tmp_path, [torch.ones(3), value, torch.ones(2)])
    record = trace.records()[1]
    assert len(record.chunks) == 2
    assert torch.equal(trace.read(record), value)
    assert torch.equal(trace.read_flat(record, len(value) - 20, len(value)), value[-20:])


def test_chunks_are_what_zipfile_and_safetensors_read(tmp_path):
    values = [torch.arange(3).to(getattr(torch, name)) for name in ITEM_BYTES]
    values += [torch.rand(3 * 2**20), torch.rand(5, 2**15).T]  # past where space is reserved
    read = {}
    with zipfile.ZipFile(write(tmp_path, values).path) as archive:
        assert archive.testzip() is None
        for name in set(archive.namelist()) - {"manifest.json"}:
            read |= load(archive.read(name))
    assert (tmp_path / "trace").stat().st_size < sum(v.nbytes for v in values) + 5000
    for key, value in enumerate(values):
        assert read[str(key)].dtype == value.dtype
        assert torch.equal(read[str(key)].float(), value.flatten().float())


@pytest.mark.parametrize("packing", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_writing_to_what_was_read_changes_nothing_however_it_was_zipped(tmp_path, packing):
    values = [torch.rand(2**17), torch.rand(7)]
    trace = write(tmp_path, values)
    if packing is not None:
        trace = wb.Trace(edited(trace.path, lambda manifest: None, packing))
    for record, value in zip(trace.records(), values):
        trace.read(record).zero_()
        assert torch.equal(trace.read(record), value)
        assert torch.equal(wb.Trace(trace.path).read_flat(record, 3, len(value)), value[3:])


def test_a_large_tensor_with_no_memory_of_its_own_is_stored(tmp_path):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    value = torch.rand(2**17)
    trace = write(tmp_path, [AsyncCollectiveTensor(value)])
    assert torch.equal(trace.read(trace.records()[0]), value)


def test_a_worker_without_zlib_ng_writes_the_same_checksums(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "zlib_ng.zlib_ng", None)
        patch.setattr(chunks, "fastest_crc32", chunks.fastest_crc32.__wrapped__)
        assert chunks.fastest_crc32() is zlib.crc32
        trace = write(tmp_path, [torch.ones(2**17)])
    assert chunks.fastest_crc32() is not zlib.crc32
    assert trace.read(trace.records()[0]).sum() == 2**17


@pytest.mark.parametrize(
    "header",
    [
        {"0": {"dtype": "F32", "shape": [4], "data_offsets": [8, 24]}},
        {"0": {"dtype": "F32", "shape": [4], "data_offsets": [-8, 8]}},
        {"0": {"dtype": "I32", "shape": [4], "data_offsets": [0, 16]}},
        {"0": {"dtype": "F32", "shape": [4], "data_offsets": [0, 8]}},
        {"0": 3},
        2**60,
    ],
)
def test_a_chunk_cannot_point_outside_itself(tmp_path, header):
    text = json.dumps(header).encode()
    chunk = struct.pack("<Q", header if header == 2**60 else len(text)) + text + bytes(16)
    good = write(tmp_path, [torch.ones(4)])
    with zipfile.ZipFile(good.path) as source, zipfile.ZipFile(tmp_path / "bad", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name) if name.endswith("json") else chunk)
    with pytest.raises(wb.UsageError, match="damaged"):
        wb.Trace(tmp_path / "bad").read(good.records()[0])


def test_a_trace_that_is_cut_while_open_is_an_error(tmp_path):
    trace = write(tmp_path, [torch.ones(2**18)])
    trace.read(trace.records()[0])
    os.truncate(trace.path, 2**19)
    with pytest.raises(wb.UsageError, match="truncated"):
        trace.read(trace.records()[0])


def test_only_its_owner_can_read_a_temporary_trace():
    trace = wb.capture(base("llama"), prompts=IDS)
    assert trace.path.stat().st_mode & 0o077 == 0


def test_fused_shards_join_part_by_part():
    whole = torch.arange(24).reshape(2, 12)
    pieces = [shards.cut(whole, Shard(1, index, 2, (4, 1, 1))) for index in range(2)]
    assert pieces[1][0].tolist() == [4, 5, 6, 7, 9, 11]
    assert torch.equal(shards.join(pieces, Shard(1, 0, 2, (4, 1, 1))), whole)


@pytest.fixture
def saved(tmp_path):
    return wb.capture(base("llama"), prompts=IDS, new_tokens=2, out=tmp_path / "a.any").path


def edited(path, change, packing=zipfile.ZIP_STORED):
    out = path.with_name("edited")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(out, "w", packing) as target:
        manifest = json.loads(source.read("manifest.json"))
        change(manifest)
        for name in source.namelist():
            target.writestr(
                name, json.dumps(manifest) if name.endswith("json") else source.read(name)
            )
    return out


def table(manifest):
    return manifest["tables"][0]


def test_unknown_keys_are_ignored(saved):
    def extend(manifest):
        for holder in (
            manifest,
            manifest["model"],
            *manifest["tables"],
            *table(manifest)["templates"],
        ):
            holder["from_the_future"] = [1]

    assert wb.compare(saved, edited(saved, extend)).table.error.max() == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(version=3), "newer"),
        (lambda m: m.update(format="other"), "not a workbench trace"),
        (lambda m: m.update(tables=3), "damaged"),
        (lambda m: table(m)["templates"][5].update(shape=[2**20, 2**20]), "size limit"),
        (lambda m: table(m).update(pieces=[[*p[:2], 999] for p in table(m)["pieces"]]), "missing"),
        (lambda m: table(m).update(pieces=[[0, 2**40, 0]]), "damaged"),
        (lambda m: table(m)["template"].__setitem__(5, 10**6), "damaged"),
        (lambda m: table(m)["run"].pop(), "damaged"),
        (lambda m: table(m).update(data=[0] * (2**22 + 1)), "size limit"),
        (lambda m: table(m)["step"].__setitem__(5, 99), "damaged"),
        (lambda m: table(m)["templates"][5].update(axes=[7]), "damaged"),
        (lambda m: table(m)["data"].__setitem__(5, 10**6), "damaged"),
        (lambda m: table(m)["templates"][5].update(dtype="float16"), "damaged"),
    ],
)
@pytest.mark.slow
def test_a_bad_manifest_is_refused(saved, change, words):
    with pytest.raises(wb.UsageError, match=words):
        wb.compare(saved, edited(saved, change))


@pytest.mark.parametrize("damage", ["cut", "empty", "text", "flipped"])
def test_a_damaged_file_gets_status_2(saved, cli, damage):
    data = bytearray(saved.read_bytes())
    data[len(data) // 3] ^= 0xFF
    contents = {"cut": data[: len(data) // 2], "empty": b"", "text": b"hello", "flipped": data}
    (bad := saved.with_name("bad")).write_bytes(contents[damage])
    status, _, err = cli("compare", "--a", saved, "--b", bad)
    assert (status, len(err.splitlines())) == (2, 1)
    assert "damaged" in err


def test_a_huge_claim_is_refused_at_once(saved, monkeypatch):
    data = bytearray(saved.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 2**32 - 2)
    (bomb := saved.with_name("bomb")).write_bytes(data)
    start = time.process_time()
    with pytest.raises(wb.UsageError, match="size limit"):
        wb.Trace(bomb)
    assert time.process_time() - start < 1
    monkeypatch.setenv("WORKBENCH_MAX_TRACE_GIB", "0.00001")
    with pytest.raises(wb.UsageError, match="WORKBENCH_MAX_TRACE_GIB"):
        wb.Trace(saved)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(28, "No space left on device"), wb.UsageError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_write_leaves_the_old_file(saved, monkeypatch, failure, raised):
    def fail(descriptor):
        raise failure

    result, before = wb.compare(saved, saved), saved.read_bytes()
    monkeypatch.setattr(files.os, "fsync", fail)
    for writer in (result.to_json, lambda out: wb.capture(base("llama"), prompts=IDS, out=out)):
        with pytest.raises(raised):
            writer(saved)
        assert saved.read_bytes() == before
        assert [path.name for path in saved.parent.iterdir()] == [saved.name]


@pytest.mark.parametrize(
    "name", [f"v{n}-{kind}.zip" for n in (1, 2) for kind in ("full", "fingerprint", "two-ranks")]
)
def test_a_released_trace_still_opens_whole(name):
    fixtures = ROOT / "tests" / "fixtures"
    trace = wb.Trace(fixtures / name)
    assert all(trace.read(r).shape == r.shape for r in trace.manifest.tensors)
    result = wb.compare(fixtures / "v1-full.zip", trace)
    assert result.verdict.status == "agree"
    assert result.table.error.notna().all()
    assert trace.manifest.sequences[0].prompt_ids == (5, 17, 33, 9)


def test_the_shipped_pair_needs_no_download():
    a, b = (ROOT / "data" / f"pythia-{dtype}.zip" for dtype in ("fp32", "fp16"))
    verdict = wb.compare(a, b, replay=False).verdict
    assert (verdict.status, verdict.kind, verdict.side) == ("collapse", "overflow", "b")
    assert verdict.module.endswith(".attention")


def test_a_safetensors_file_is_called_what_it_is(checkpoint):
    with pytest.raises(wb.UsageError, match="is a safetensors file") as refusal:
        wb.Trace(f"{checkpoint}/model.safetensors")
    assert "truncated" not in str(refusal.value)
