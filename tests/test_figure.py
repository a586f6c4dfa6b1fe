import dataclasses

import numpy as np
import pytest
from matplotlib.text import Text

import workbench as wb
from benchmarks.models import base, variant
from tests.browser import OVERFLOWS, overflowing
from tests.conftest import IDS, planted
from workbench.views.detail import EXPONENTS, detail, ranks
from workbench.views.detail_figure import draw_detail
from workbench.views.figure import as_png, draw
from workbench.views.report import page

LABEL = r"planted: costs $5, or $\notacommand{"


@pytest.fixture(scope="module")
def collapse():
    broken = overflowing("float16")
    broken.workbench_labels = [LABEL]
    return wb.compare(overflowing(), broken, prompts=IDS, new_tokens=2)


def marks(axes):
    return [patch for patch in axes.patches if patch.get_gid() == "culprit"]


@pytest.mark.parametrize("wide", [True, False])
def test_the_culprits_layer_is_marked_in_every_panel(collapse, wide):
    panels = draw(collapse._comparison, wide).axes
    assert len(panels) == 4
    for axes in panels:
        (mark,) = marks(axes)
        box = mark.get_window_extent().transformed(axes.transData.inverted())
        assert (box.x0, box.x1) == pytest.approx((1.5, 2.5))  # after the embedding and layer 0


def test_an_agreement_marks_nothing():
    result = wb.compare(base("llama"), variant("llama"), prompts=IDS, new_tokens=1)
    assert not any(marks(axes) for axes in result.plot().axes)


def test_nan_never_leaves_a_gap(collapse):
    *curves, heatmap = collapse.plot().axes
    for axes in curves:
        lines = {line.get_label(): line for line in axes.lines}
        (lane,) = (line for label, line in lines.items() if label.startswith("inf or NaN"))
        ours = next(line for label, line in lines.items() if label.startswith(("B", "worst")))
        drawn = {*np.flatnonzero(np.isfinite(ours.get_ydata())), *lane.get_xdata()}
        assert drawn == set(range(5))
    assert not np.ma.getmaskarray(heatmap.images[1].get_array())[:, -1].any()


def test_a_dollar_in_a_label_stays_text(collapse):
    figure = collapse.plot()
    assert as_png(figure).startswith(b"\x89PNG")
    assert [t.get_parse_math() for t in figure.findobj(Text) if LABEL in t.get_text()] == [False]


def test_the_cost_of_quantising_gets_a_panel_and_a_table(collapse):
    plain = collapse._comparison
    cost = {OVERFLOWS: 0.125, "model.layers.0.mlp.up_proj": 0.03}
    costly = dataclasses.replace(plain, evidence=dataclasses.replace(plain.evidence, cost=cost))
    (panel,) = (axes for axes in draw(costly).axes if "quantising" in axes.get_title("left"))
    assert panel.lines[0].get_xydata().tolist() == [[1, 0.03], [2, 0.125]]
    assert marks(panel) and "12.5%" in page(costly)


def test_a_modules_detail_finds_the_bad_head_and_the_bad_channels():
    result, culprit = planted("three_bad_rows")
    heads = detail(result._case.seen, culprit)
    assert (heads.unit, (heads.errors > 0.01).tolist()) == ("head", [True, True, True, False])
    attention = detail(result._case.seen, culprit.rpartition(".")[0])
    assert (attention.errors > 1e-4).tolist() == [True, True, True, False]
    channels = detail(result._case.seen, "model.layers.0.mlp")
    assert (channels.unit, len(channels.errors)) == ("channel", 64)


def test_a_modules_detail_shows_values_past_the_range(collapse):
    seen = collapse._case.seen
    found = detail(seen, OVERFLOWS)
    past = EXPONENTS >= 16
    assert found.counts["a"][past].sum() > 0 == found.counts["b"][past].sum()
    assert [(r.side, r.extent.nonfinite > 0) for r in ranks(seen, OVERFLOWS)] == [
        ("a", False),
        ("b", True),
    ]
    assert 65504 in [
        line.get_xdata()[0] for line in draw_detail(seen, OVERFLOWS, found).axes[2].lines
    ]


@pytest.mark.parametrize("module", ["", "model.rotary_emb", "model.embed_tokens", "lm_head"])
def test_any_module_can_be_drawn(collapse, module):
    seen = collapse._case.seen
    assert as_png(draw_detail(seen, module, detail(seen, module)), 40).startswith(b"\x89PNG")


@pytest.mark.parametrize("kept", [{"level": "fingerprint"}, {"only_tokens": "2-5"}])
def test_a_reduced_trace_can_be_drawn(kept):
    result = wb.compare(overflowing(), overflowing("float16"), prompts=IDS, new_tokens=2, **kept)
    seen = result._case.seen
    found = detail(seen, OVERFLOWS)
    assert len(found.errors) == (0 if "level" in kept else 64)
    assert ranks(seen, OVERFLOWS)[1].extent.nonfinite
    for figure in (result.plot(), draw_detail(seen, OVERFLOWS, found)):
        assert as_png(figure, 40).startswith(b"\x89PNG")
