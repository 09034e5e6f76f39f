"""Every Python block of the manual runs, and every docstring example prints what it shows."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import scanflow

pytestmark = pytest.mark.every_case

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Compile each block so that tracebacks give its lines in the page."""
    text = page.read_text(encoding="utf-8")
    for block in PYTHON_BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(2))
        source = re.sub(f"^{block[1]}", "", block[2], flags=re.MULTILINE)
        yield compile(padding + source, page, "exec")


def docstrings_with_examples():
    submodules = pkgutil.walk_packages(scanflow.__path__, "scanflow.")
    for name in ["scanflow", *(module.name for module in submodules)]:
        docstrings = doctest.DocTestFinder().find(importlib.import_module(name))
        yield from (docstring for docstring in docstrings if docstring.examples)


PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
    and page.name != "tutorial.md"  # Its blocks run as the cells of its notebook.
]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = PYTHON_BLOCK.sub("", page.read_text(encoding="utf-8"))
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


@pytest.mark.slow_after(1)  # the README comes first
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch, optimised):
    monkeypatch.chdir(tmp_path)
    blocks = list(python_blocks(page))
    assert len(blocks) == page.read_text(encoding="utf-8").count("```python")
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(block, namespace)
    plt.close("all")


@pytest.mark.parametrize("docstring", list(docstrings_with_examples()), ids=lambda test: test.name)
def test_docstring_example(docstring):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(docstring).failed == 0
