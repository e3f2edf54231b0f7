"""Runs the Python examples of the docs. A page's examples share one scope, in order."""

import re
from pathlib import Path

import pytest

import lorawave as lw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Blocks fenced as `python`, on their own line numbers. Fence a fragment as `py`."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda x: x.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """They make their own assertions."""
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for source in examples(page):
        exec(compile(source, str(page), "exec"), scope)


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "language.md").read_text()
    classes = {"Kernel", "CompiledKernel"}  # What lw.kernel and lw.compile give.
    assert [name for name in {*lw.__all__} - classes if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_to_files(page):
    links = re.findall(
        r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", re.sub(r"(?s)`+.*?`+", "", page.read_text())
    )
    assert [link for link in links if not (page.parent / link).exists()] == []
