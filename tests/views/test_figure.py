import dataclasses

import numpy as np
import pytest
from matplotlib.text import Text

import workbench as wb
from benchmarks.models import base, variant
from tests.browser import OVERFLOWS, overflowing
from tests.conftest import IDS, planted
from workbench.views.detail import ranks
from workbench.views.drawing import as_png
from workbench.views.figure import draw
from workbench.views.report import page

pytestmark = pytest.mark.slow
LABEL = r"planted: costs $5, or $\notacommand{"


@pytest.fixture(scope="module")
def collapse():
    broken = overflowing("float16")
    broken.workbench_labels = [LABEL]
    return wb.compare(overflowing(), broken, prompts=IDS, new_tokens=2)


def marks(axes):
    return [patch for patch in axes.patches if patch.get_gid() == "culprit"]


def test_the_culprits_layer_is_marked_in_every_panel(collapse):
    *panels, harm = collapse.plot().axes
    assert len(panels) == 4 and "Output quality" in harm.get_title("left")
    for axes in panels:
        (mark,) = marks(axes)
        box = mark.get_window_extent().transformed(axes.transData.inverted())
        assert (box.x0, box.x1) == pytest.approx((1.5, 2.5))  # after the embedding and layer 0


def test_an_agreement_marks_nothing():
    result = wb.compare(base("llama"), variant("llama"), prompts=IDS, new_tokens=1)
    assert not any(marks(axes) for axes in result.plot().axes)


def test_nan_never_leaves_a_gap(collapse):
    *curves, heatmap, _ = collapse.plot().axes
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


def test_the_colour_scale_is_that_of_the_dtype_whatever_the_errors(collapse):
    calm = wb.compare(base("llama"), variant("llama", "float16"), prompts=IDS, new_tokens=1)
    images = [result.plot().axes[3].images[0] for result in (collapse, calm)]
    assert [(image.norm.vmin, image.norm.vmax) for image in images] == [(4 * 2**-11, 1)] * 2
    assert images[1].to_rgba(images[1].get_array())[..., :3].min() > 0.85


def test_no_cross_is_drawn_before_the_culprit(collapse):
    for axes in collapse.plot().axes[:3]:
        (lane,) = (line for line in axes.lines if line.get_label().startswith("inf or NaN"))
        assert lane.get_xdata()[0] == collapse.verdict.layer + 1


def test_an_origin_in_padding_is_marked_in_its_own_layer():
    result, _ = planted("nan_from_left_padding")
    (lane,) = (line for line in result.plot().axes[0].lines if line.get_label() == "inf or NaN")
    assert result.verdict.position is None and lane.get_xdata()[0] == result.verdict.layer + 1


@pytest.mark.parametrize("kept", [{"level": "fingerprint"}, {"only_tokens": "2-5"}])
def test_a_reduced_trace_can_be_drawn(kept):
    result = wb.compare(overflowing(), overflowing("float16"), prompts=IDS, new_tokens=2, **kept)
    assert ranks(result._case.seen, OVERFLOWS)[1].extent.nonfinite
    for figure in (result.plot(), result.site(OVERFLOWS).plot()):
        assert as_png(figure, 40).startswith(b"\x89PNG")
