"""The report in headless Chromium, with the network off."""

from contextlib import contextmanager

import pytest

import workbench as wb
from tests import browser
from tests.conftest import byte_tokenizer

pytestmark = pytest.mark.slow
MARKUP = "</dd><script>document.title='ran'</script><img src=x onerror=alert(1)> &amp; " + "w" * 90


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    sides = browser.overflowing(), browser.overflowing("float16")
    result = wb.compare(*sides, prompts=[MARKUP], new_tokens=3, tokenizer=byte_tokenizer())
    return result.to_html(tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture(scope="module")
def opened(report):
    with browser.chromium() as chromium:

        @contextmanager
        def open_page(viewport=browser.LAPTOP, **options):
            with chromium.new_context(offline=True, viewport=viewport, **options) as context:
                page, problems = context.new_page(), []
                page.set_default_timeout(browser.PATIENCE)
                for event in ("console", "pageerror", "dialog", "requestfailed"):
                    page.on(event, lambda problem: problems.append(problem))
                page.goto(report.as_uri())
                yield page
                assert problems == []

        yield open_page


def test_it_is_small(report):
    assert report.stat().st_size < 2**20


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_first_screen_has_the_verdict_the_texts_and_the_figure(opened, scheme):
    with opened(color_scheme=scheme) as page:
        assert browser.OVERFLOWS in page.locator("h1").inner_text()
        for selector in ("h1", ".wb-b + dd", "img"):
            box = page.locator(selector).bounding_box()
            assert box["y"] + box["height"] <= browser.LAPTOP["height"]
        assert page.evaluate("document.images[0].naturalWidth") > 0


def test_markup_in_the_prompt_stays_text(opened):
    with opened() as page:
        assert page.locator(".wb-prompt").text_content() == MARKUP
        assert (page.locator("script").count(), page.locator("img").count()) == (0, 1)


def test_layers_open_with_javascript_off(opened):
    with opened(java_script_enabled=False) as page:
        module = page.locator(".wb-layers").get_by_text("model.layers.2.mlp.up_proj")
        assert not module.is_visible()
        page.locator(".wb-layers summary", has_text="layer 2").click()
        assert module.is_visible()


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("print", 720)])
def test_nothing_runs_off_a_phone_or_a_sheet(opened, media, width):
    with opened({"width": width, "height": 800}) as page:
        page.emulate_media(media=media)
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
