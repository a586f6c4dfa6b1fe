"""Traces of several ranks, written by hand: reading rows, and keeping fingerprints once."""

import math

import pytest
import torch

import workbench as wb
from workbench.trace import shards
from workbench.trace.archive import seal
from workbench.trace.condense import condense
from workbench.trace.fingerprint import fingerprint
from workbench.trace.schema import Detail, Module, Outcome, Record, Rows, Sequence, Shard, Step
from workbench.trace.spool import Spool

STEP = Step(
    0,
    0,
    {"decoder": Rows((1, 5), (0,) * 5, (*range(5),), (7,) * 5, (False,) * 5, ("prefill",) * 5)},
)
WHOLE = torch.randn(1, 5, 12, generator=torch.Generator().manual_seed(0))
HALVES = [Shard(2, index, 2, (4, 1, 1)) for index in range(2)]


def written(folder, runs, level="fingerprint"):
    """`runs` holds, for each run, each rank's values and shard."""
    for rank in range(len(runs[0])):
        spool = Spool(folder, rank)
        spool.begin(STEP)
        spool.note(modules=[Module("", "M", "")], sequences=[Sequence("", (7,), (7,))])
        spool.note(detail=Detail(level, repeats=len(runs)))
        for run, (values, shard) in enumerate(ranks[rank] for ranks in runs):
            facts = {"stream": "decoder", "axes": (0, 1), "shard": shard, "rank": rank}
            if level == "fingerprint":
                facts |= {"axes": (0,), "form": level, "features": values.shape[-1]}
                values = fingerprint(values[0], shard)
            content = ("float32", tuple(values.shape), 0, ())
            template = spool.template(Record("", 0, "out", "0", 0, 0, None, *content, **facts))
            spool.add((template, 0, run, run, spool.store(values)))
        spool.close()
    seal(folder, folder / "trace", {}, Outcome(), len(runs[0]))
    return wb.Trace(folder / "trace")


def condensed(folder, *runs):
    condense(written(folder, runs), folder / "again", folder / "small")
    return wb.Trace(folder / "small")


def split(whole, pieces=HALVES):
    return [(shards.cut(whole, shard), shard) for shard in pieces]


def with_inf(*columns):
    return WHOLE.index_fill(2, torch.tensor(columns), math.inf)


def test_rows_of_a_sharded_tensor_are_read_without_the_rest(tmp_path, monkeypatch):
    trace = written(tmp_path, [split(WHOLE)], "full")
    monkeypatch.delattr(wb.Trace, "read")
    assert torch.equal(trace.read_rows(trace.records()[0], 1, 4), WHOLE[0, 1:4])
    own = trace.read_rows(trace.records()[0], 1, 4, joined=False)
    assert torch.equal(own, split(WHOLE)[0][0][0, 1:4])


@pytest.mark.parametrize(
    "ranks", [split(WHOLE), split(WHOLE, sorted(HALVES * 2, key=str)), [(WHOLE, None)] * 2]
)
def test_ranks_that_agree_are_kept_once(tmp_path, ranks):
    trace = condensed(tmp_path, ranks)
    (record,) = trace.manifest.tensors
    assert (record.shard, record.features, trace.manifest.ranks) == (None, 12, len(ranks))
    torch.testing.assert_close(trace.read(record), fingerprint(WHOLE[0]))


def test_an_overflow_on_every_rank_is_kept_once(tmp_path):
    trace = condensed(tmp_path, split(with_inf(0, 4)))
    (record,) = trace.manifest.tensors
    assert trace.read(record)[:, 2].isinf().all()


@pytest.mark.parametrize(
    "runs",
    [
        [[(WHOLE, None), (WHOLE * 1.001, None)]],
        [split(with_inf(4))],
        [split(WHOLE), split(with_inf(4))],
    ],
    ids=["copies differ", "one rank overflows", "in the second run only"],
)
def test_ranks_that_disagree_are_all_kept(tmp_path, runs):
    trace = condensed(tmp_path, *runs)
    assert len(trace.manifest.tensors) == 2 * len(runs)
    for record in trace.manifest.tensors:
        values, shard = runs[record.run][record.rank]
        expected = fingerprint(values[0], shard)
        torch.testing.assert_close(trace.read(record), expected, equal_nan=True)
