"""The report in headless Chromium, with the network off."""

import shlex
from contextlib import contextmanager

import pytest
import torch
from playwright.sync_api import expect

import workbench as wb
from benchmarks.explorer import long_result
from benchmarks.models import base, variant
from tests import browser
from tests.browser import says
from tests.conftest import IDS, byte_tokenizer, save

pytestmark = pytest.mark.slow
CULPRIT = "model.layers.1.self_attn.q_proj"
MARKUP = "</dd><script>document.title='ran'</script><img src=x onerror=alert(1)> &amp; " + "w" * 90


@pytest.fixture(scope="module")
def result():
    broken = variant("llama")
    broken.get_submodule(CULPRIT).weight.data[32:48] *= 3  # planted: head 2
    broken.workbench_labels = ["planted fault"]
    ask = {"prompts": ["Hi", MARKUP], "new_tokens": 3, "tokenizer": byte_tokenizer()}
    return wb.compare(base("llama"), broken, **ask)


@pytest.fixture(scope="module")
def opened(result, tmp_path_factory):
    report = result.to_html(tmp_path_factory.mktemp("report") / "report.html")
    with browser.chromium() as chromium:

        @contextmanager
        def open_page(viewport=browser.LAPTOP, path=report, **options):
            with chromium.new_context(offline=True, viewport=viewport, **options) as context:
                page, problems = context.new_page(), []
                page.set_default_timeout(browser.PATIENCE)
                for event in ("console", "pageerror", "dialog", "requestfailed"):
                    page.on(event, lambda problem: problems.append(problem))
                page.goto(path.as_uri())
                yield page
                assert problems == []

        yield open_page


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_first_screen_has_the_verdict_the_texts_the_command_and_a_chart(opened, scheme):
    with opened(color_scheme=scheme) as page:
        assert CULPRIT in page.locator("h1").inner_text()
        for selector in ("h1", ".wb-b + dd", "#repeat", ".wb-x-divergence"):
            box = page.locator(selector).first.bounding_box()
            assert box["y"] + box["height"] <= browser.LAPTOP["height"]


def test_from_the_verdict_to_one_head_of_one_module_at_one_token(opened, result):
    tokens = len(result.tokens)
    with opened() as page:
        title, readout = page.locator(".wb-x-module h3"), page.locator(".wb-x-readout")
        says(title, CULPRIT)
        says(readout, f"prompt {result.verdict.prompt}, position {result.verdict.position}")
        says(readout, "head 2: 2.")

        browser.point(page, "map", 3, 5, 20, tokens)  # layer 2
        says(page.get_by_role("tooltip"), "layer 2")
        browser.point(page, "divergence", 3, 5, click=True)
        assert title.inner_text() == "model.layers.2"
        page.locator(".wb-x-table").get_by_text("model.layers.2.self_attn", exact=True).click()
        page.locator("[data-token='9']").click()
        browser.point(page, "heads", 1, 4, click=True)
        says(readout, f"position {result.tokens.position[9]}, prefill")
        shown = float(readout.inner_text().rpartition("head 1: ")[2].rstrip("."))
        expected = result.site("model.layers.2.self_attn").by_head(token=9).error[1]
        assert shown == pytest.approx(expected, rel=0.01)

        page.locator(".wb-x-mark").click()
        says(title, CULPRIT)
        page.get_by_label("Head", exact=True).press("ArrowUp")
        says(readout, "head 1: ")
        page.locator(".wb-x-mark").click()
        says(readout, "head 2: 2.")
        says(page.locator(".wb-x-lens"), "A's top token")


def test_the_table_sorts_and_filters(opened, result):
    with opened() as page:
        names = page.locator(".wb-x-table tbody td:first-child")
        page.get_by_role("button", name="Added, B").click()
        assert names.first.inner_text() == CULPRIT
        page.get_by_role("button", name="Largest, A").click()
        largest = result.table.set_index("module").max_abs_a
        assert largest[names.first.inner_text()] == largest.max()
        page.get_by_label("Filter modules").fill("K_PROJ")
        assert names.count() == 3
        names.last.click()
        expect(page.locator(".wb-x-module h3")).to_be_in_viewport()
        page.get_by_label("Filter modules").fill("no such module")
        says(names, "No module has such a name")


def test_a_tap_shows_a_tooltip(opened):
    with opened(has_touch=True) as page:
        page.locator("[data-token='1']").tap()
        says(page.get_by_role("tooltip"), "position 1")
        page.locator(".wb-x-table b").tap()
        expect(page.get_by_role("tooltip")).to_be_hidden()


def test_print_has_the_folded_tables(opened):
    with opened() as page:
        folded = page.locator("details", has_text="All settings").locator("table")
        for event in ("beforeprint", "afterprint"):
            page.evaluate(f"dispatchEvent(new Event('{event}'))")
            assert folded.is_visible() == (event == "beforeprint")


def test_markup_in_the_prompt_stays_text(opened):
    with opened() as page:
        assert MARKUP in page.locator(".wb-prompt").all_text_contents()
        assert MARKUP in page.locator(".wb-x-text").text_content()
        assert (page.locator("script").count(), page.locator("img").count()) == (2, 1)


def test_a_cure_is_copied_and_applied(opened, tmp_path, cli):
    model = save(browser.overflowing(), tmp_path / "model")
    result = wb.compare("dtype=fp32", "dtype=fp16", model=model, prompts=["Hello"], new_tokens=2)
    result.find_cure(budget=1)
    path = result.to_html(tmp_path / "r.html")
    with opened(path=path, permissions=["clipboard-read", "clipboard-write"]) as page:
        says(page.locator(".wb-x-operations .wb-nonfinite").first, "mm")
        assert page.locator("#cure pre").evaluate("box => box.scrollHeight <= box.clientHeight")
        page.locator("#cure").get_by_role("button", name="Copy").click()
        says(page.locator("#cure"), "Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        expect(page.locator("#cure .wb-copy").first).to_have_text("Copy")
    assert cli(*shlex.split(command)[1:])[0] == 0


def open_module(page, name):
    page.get_by_label("Filter modules").fill(name)
    page.locator(".wb-x-table").get_by_text(name, exact=True).click()


def test_an_moe_shows_its_experts_and_the_routes_that_changed(opened, tmp_path):
    result = browser.rerouted()
    first = result.site("model.layers.1.mlp").routes().iloc[0]
    with opened(path=result.to_html(tmp_path / "r.html")) as page:
        open_module(page, "model.layers.1.mlp.experts")
        says(page.locator(".wb-x-experts"), "Highest: expert 2 (rank 1 in B)")
        cells = page.locator(".wb-x-routes tr").nth(1).locator("td")
        assert cells.all_inner_texts()[1:3] == [
            ", ".join(map(str, own)) for own in (first.experts_a, first.experts_b)
        ]
        cells.locator("button").click()
        says(page.locator(".wb-x-readout"), f"prompt {first.prompt}, position {first.position}")
        facts = page.locator(".wb-x-module .wb-x-scroll")
        says(facts, browser.LONG_KERNEL)
        assert facts.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_nan_in_a_padded_row_is_counted(opened, tmp_path):
    def in_padding(module, args, kwargs, output):
        is_padding = (kwargs["attention_mask"] < 0).all(-1)[:, 0, :, None]
        return output[0].masked_fill(is_padding, torch.nan), *output[1:]

    broken = variant("llama", attention="eager")
    broken.model.layers[1].self_attn.register_forward_hook(in_padding, with_kwargs=True)
    result = wb.compare(base("llama"), broken, prompts=IDS, new_tokens=1)
    with opened(path=result.to_html(tmp_path / "r.html")) as page:
        says(page.locator(".wb-x-module"), "0, and in 9 padded rows")
        says(page.locator(".wb-x-readout"), "Padded rows hold inf or NaN")


def test_a_report_of_fingerprints_advises_no_call_that_needs_values(opened, tmp_path):
    ask = {"prompts": IDS, "new_tokens": 1, "level": "fingerprint"}
    result = wb.compare(base("llama"), variant("llama", "bfloat16"), **ask)
    with opened(path=result.to_html(tmp_path / "r.html")) as page:
        says(page.locator(".wb-x-module"), "Fingerprints hold no")
        assert "result." not in page.locator(".wb-x").inner_text()


def test_a_redacted_report_shows_the_figure_and_the_culprits_layer(opened, result, tmp_path):
    with opened(path=result.to_html(tmp_path / "r.html", redact=True)) as page:
        assert page.locator("img").is_visible() and page.locator("canvas").count() == 0
        assert page.locator(".wb-marked .wb-differs").get_by_text(CULPRIT).is_visible()
        assert "onerror" not in page.locator(".wb-report").text_content()


def test_eighty_layers_of_a_thousand_tokens_fit_and_open(opened, tmp_path):
    result = long_result()
    assert result.verdict.layer == 57 and len(result.to_markdown()) < 65536
    path = result.to_html(tmp_path / "r.html")
    assert path.stat().st_size < 10e6
    with opened(path=path) as page:
        page.get_by_label("Module", exact=True).select_option(label="model.layers.57.self_attn")
        says(page.locator(".wb-x-head-map"), "By head and token")
        browser.point(page, "divergence", 3, 82, click=True)
        says(page.locator(".wb-x-module"), "model.layers.2Side")


def test_the_figure_and_the_layers_show_with_javascript_off(opened):
    with opened(java_script_enabled=False) as page:
        module = page.locator(".wb-layers").get_by_text("model.layers.2.mlp.up_proj")
        assert page.locator("img").is_visible() and not module.is_visible()
        page.locator(".wb-layers summary", has_text="layer 2").click()
        assert module.is_visible()


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("print", 720)])
def test_nothing_runs_off_a_phone_or_a_sheet(opened, media, width):
    with opened({"width": width, "height": 800}) as page:
        page.emulate_media(media=media)
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("img").is_visible() == (media == "print")
