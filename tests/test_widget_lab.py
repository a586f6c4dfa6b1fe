"""The widget in a real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect as playwright_expect

from tests import browser
from tests.conftest import save

PROMPT = "<img src=x onerror=alert(1)> $x^2$"


def visible(locator):
    playwright_expect(locator).to_be_visible(timeout=browser.PATIENCE)


def says(locator, text):
    playwright_expect(locator).to_contain_text(text, timeout=browser.PATIENCE)


@pytest.mark.slow
def test_flip_drill_cancel_and_export(tmp_path):
    save(browser.overflowing(), tmp_path / "tiny")
    cell = f"import workbench as wb\nwb.Workbench('tiny', b='dtype=bf16', prompts=[{PROMPT!r}])"
    browser.write_notebook(tmp_path / "bench.ipynb", cell, "print(6 * 7000 + 42)")
    with browser.jupyterlab(tmp_path) as address, browser.chromium() as chromium:
        context = chromium.new_context(
            viewport={"width": 1366, "height": 1400},
            permissions=["clipboard-read", "clipboard-write"],
        )
        page = context.new_page()
        browser.run_notebook(page, address("bench.ipynb"))
        bench = page.locator(".wb-bench")
        status, b = bench.locator(".wb-verdict .wb-status"), bench.locator(".wb-side-b")

        def press(name, within=bench):
            within.get_by_role("button", name=name, exact=True).click()

        def tab(name):
            bench.locator(".lm-TabBar-tab", has_text=name).click()

        press("Run")
        says(status, "agree")
        says(bench.locator(".wb-prompt"), PROMPT)
        assert b.get_by_role("button", name="marlin").is_disabled()

        press("fp16", b)
        says(status, "collapse")
        says(bench.locator(".wb-verdict h1"), browser.OVERFLOWS)
        assert b.locator(".wb-changed .wb-on").all_inner_texts() == ["fp16"]

        tab("Layers")
        says(bench.locator(".wb-detail h3"), browser.OVERFLOWS)
        bench.locator(".wb-layer-list select").select_option(index=1)
        says(bench.locator(".wb-module-list"), "model.layers.0.self_attn.q_proj")
        bench.locator(".wb-module-list option", has_text="0.self_attn.q_proj").click()
        says(bench.locator(".wb-detail h3"), "model.layers.0.self_attn.q_proj")
        visible(bench.get_by_alt_text(re.compile("error by head")))

        tab("Export")
        press("Save report")
        with page.expect_download() as download:
            bench.get_by_text("Download it").click()
        report = (tmp_path / "report.html").read_bytes()
        assert browser.OVERFLOWS.encode() in report
        assert download.value.path().read_bytes() == report
        press("Ticket text")
        press("Copy", bench.locator(".wb-exported"))
        visible(bench.get_by_text("Copied"))
        assert "comparison: collapse" in page.evaluate("navigator.clipboard.readText()")

        press("eager", b)
        says(bench.locator(".wb-bar .wb-stage"), "B: ")
        press("Cancel")
        says(bench.locator(".wb-bar .wb-message"), "Cancelled")
        says(bench.locator(".wb-stale"), "earlier settings")

        tab("History")
        assert bench.locator(".wb-entry .wb-status").all_inner_texts() == ["collapse", "agree"]
        bench.get_by_role("button", name="Show").last.click()
        says(status, "agree")
        says(b.locator(".wb-dtype .wb-on"), "bf16")
        says(page.locator(".jp-OutputArea").last, "42042")
