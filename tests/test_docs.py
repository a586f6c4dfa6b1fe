import doctest
import re

import pytest

import workbench as wb
from tests.conftest import ROOT

PAGES = [*sorted(ROOT.glob("docs/*.md")), *(ROOT / n for n in ("README.md", "CHANGELOG.md"))]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        other = page.parent / target if target else page
        assert other.exists() and (not anchor or anchor in anchors(other)), (target, anchor)


def test_the_source_names_only_pages_that_exist():
    files = [*ROOT.glob("workbench/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_paste_gives_what_its_page_shows():
    (example,) = re.findall(
        r"(?s)```pycon\n(.*?)```", (ROOT / "docs/paste-a-command.md").read_text()
    )
    test = doctest.DocTestParser().get_doctest(example, {"wb": wb}, "paste", None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0
