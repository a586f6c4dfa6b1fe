"""The widget in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests import browser
from tests.browser import says
from tests.conftest import save

pytestmark = pytest.mark.slow
PROMPT = "<img src=x onerror=alert(1)> $x^2$"
ATTENTION = "model.layers.0.self_attn"


class Lab:
    def __init__(self, page):
        self.page, self.bench = page, page.locator(".wb-bench").first
        self.status = self.bench.locator(".wb-headline .wb-status")
        self.b = self.bench.locator(".wb-side-b")

    def press(self, name, within=None):
        button = (within or self.bench).get_by_role("button", name=name, exact=True).first
        button.evaluate("button => button.scrollIntoView({block: 'center'})")
        button.click()

    def tab(self, name):
        self.bench.locator(".lm-TabBar-tab", has_text=name).click()

    def go_to_a_head(self):
        """Gives the error that it shows for head 1 of the first attention, at token 3."""
        self.page.get_by_label("Layer", exact=True).select_option(label="layer 0")
        self.page.get_by_label("Module", exact=True).select_option(label=ATTENTION)
        says(self.page.locator(".wb-x-module h3"), ATTENTION)
        self.page.locator("[data-token='3']").click()
        browser.point(self.page, "heads", 1, 4, click=True)
        readout = self.page.locator(".wb-x-readout")
        says(readout, "position 3, prefill")
        says(readout, "head 1: ")
        return float(readout.inner_text().rpartition("head 1: ")[2].rstrip("."))

    def execute(self, source):
        """In a new last cell. Gives its outputs."""
        self.page.evaluate(
            """async (source) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = notebook.widgets.length - 1;
                await jupyterapp.commands.execute('notebook:insert-cell-below');
                notebook.activeCell.model.sharedModel.setSource(source);
                await jupyterapp.commands.execute('notebook:run-cell');
            }""",
            source,
        )
        return self.page.locator(".jp-Cell").last.locator(".jp-OutputArea")


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    save(browser.overflowing(), folder / "tiny")
    with browser.jupyterlab(folder) as address, browser.chromium() as chromium:

        def open_notebook(name, arguments):
            cell = f"import workbench as wb\n(bench := wb.Workbench('tiny', {arguments}))"
            browser.write_notebook(folder / name, cell)
            permissions = ["clipboard-read", "clipboard-write"]
            page = chromium.new_context(viewport=browser.LAPTOP, permissions=permissions).new_page()
            browser.run_notebook(
                page, address(name).replace("/tree/", f"/workspaces/{name[0]}/tree/")
            )
            return Lab(page), folder

        yield open_notebook


def test_flip_explore_cure_export_and_cancel(notebook):
    lab, folder = notebook("flip.ipynb", f"b='dtype=bf16', prompts=[{PROMPT!r}]")
    page, bench, b = lab.page, lab.bench, lab.b
    lab.press("Run")
    says(lab.status, "agree")
    says(bench.locator(".wb-prompt"), PROMPT)
    says(bench.locator(".wb-x-text"), PROMPT)
    assert b.get_by_role("button", name="marlin").is_disabled()

    lab.press("fp16", b)
    says(lab.status, "collapse")
    expect(lab.status).to_be_in_viewport()
    says(bench.locator(".wb-x-module h3"), browser.OVERFLOWS)
    assert b.locator(".wb-changed .wb-on").all_inner_texts() == ["fp16"]
    says(bench.locator(".wb-x-operations .wb-nonfinite").first, "mm")

    shown = lab.go_to_a_head()
    expect(lab.status).to_be_in_viewport()
    page.get_by_label("Head", exact=True).press("m")
    expect(page.get_by_label("Head", exact=True)).to_be_focused()
    assert page.locator(".jp-MarkdownCell").count() == 0
    assert bench.locator(".wb-x-operations table").count() == 0
    theme = "'apputils:change-theme', {theme: 'JupyterLab Dark'}"
    page.evaluate(f"void jupyterapp.commands.execute({theme})")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false", timeout=30_000)
    expect(page.locator("#jupyterlab-splash")).to_have_count(0, timeout=30_000)
    page.locator(".wb-x-table").scroll_into_view_if_needed()
    expect(page.locator(".wb-x-table td", has_text=ATTENTION).first).to_be_visible()
    facts = bench.locator(".wb-x-module .wb-x-scroll").first
    assert facts.evaluate("box => box.scrollWidth <= box.clientWidth")
    lab.press("Operations in B")
    says(bench.locator(".wb-x-operations"), "as B ran them")
    lab.press("Show the logit lens")
    says(bench.locator(".wb-x-lens"), "B's top token")
    printed = lab.execute(f"print(bench.result.site({ATTENTION!r}).by_head(3).error[1], 'is it')")
    says(printed, "is it")
    assert shown == pytest.approx(float(printed.inner_text().split()[0]), rel=0.01)

    lab.tab("Export")
    lab.press("Save report")
    with page.expect_download() as download:
        bench.get_by_text("Download it").click()
    report = (folder / "report.html").read_bytes()
    assert browser.OVERFLOWS.encode() in report
    assert download.value.path().read_bytes() == report
    lab.press("Ticket text")
    lab.press("Copy", bench.locator(".wb-exported"))
    says(bench.locator(".wb-exported"), "Copied")
    assert "comparison: collapse" in page.evaluate("navigator.clipboard.readText()")

    lab.tab("Verdict")
    lab.press("Try the cure")
    says(bench.locator(".wb-cures"), "keep_fp32=model.layers.1")
    says(bench.locator(".wb-summary"), "That was run, and the fault is gone")
    lab.press("Apply")
    says(lab.status, "agree")
    says(b.locator(".wb-dtype .wb-on"), "bf16")

    height = bench.locator(".wb-bar").bounding_box()["height"]
    lab.press("eager", b)
    says(bench.locator(".wb-bar .wb-stage"), "so far")
    assert bench.locator(".wb-bar").bounding_box()["height"] == height
    bench.get_by_role("button", name="Cancel").first.click()
    says(bench.locator(".wb-bar .wb-message"), "Cancelled")
    says(bench.locator(".wb-stale"), "earlier settings")

    lab.tab("History")
    assert bench.locator(".wb-entry .wb-status").all_inner_texts() == ["collapse", "agree"]
    says(bench.locator(".wb-entry").first, "B: dtype=float16")
    lab.press("Show")
    says(lab.status, "collapse")

    lab.tab("Python")
    code = bench.locator(".wb-python pre").inner_text().replace("=8", "=3")  # nothing is cached
    output = lab.execute(code)
    says(output.locator("h1"), "collapse")
    assert output.locator(".progress-bar:visible").count() == 0
    says(lab.execute("result.explore()").locator(".wb-x-module h3"), browser.OVERFLOWS)


def test_a_pasted_vllm_command_at_tp2(notebook):
    lab, _ = notebook("paste.ipynb", "prompts=['Hello there'], new_tokens=2")
    lab.b.locator("select").select_option(label="Pasted command")
    lab.b.locator("textarea").fill(
        "vllm serve org/theirs \\\n  --tensor-parallel-size 2 --dtype float32 --max-model-len 256 "
        "--enforce-eager"
    )
    lab.b.locator("textarea").blur()
    says(lab.b, "the Model box overrules it with tiny")
    says(lab.status, "agree")
    says(lab.bench.locator(".wb-headline"), "stand-ins")
    assert lab.go_to_a_head() < 1e-5
    lab.page.get_by_label("Module", exact=True).select_option(label=f"{ATTENTION}.q_proj")
    says(lab.bench.locator(".wb-x-inside"), "shard 2 of 2")
