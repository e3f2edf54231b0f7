"""Runs the Python examples of the docs. A page's examples share one scope, in order."""

import re
from pathlib import Path

import pytest

import lorawave as lw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANY_KERNELS = [
    "attention",
    "experts",
    "lora",
    "loss",
    "models",
    "projections",
    "quantize",
    "tutorial",
]


def examples(page):
    """Blocks fenced as `python`, on their own line numbers. Fence a fragment as `py`."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def run(page):
    """The examples make their own assertions."""
    scope = {"__name__": "__main__"}
    for source in examples(page):
        exec(compile(source, str(page), "exec"), scope)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.full] * (page.stem in MANY_KERNELS))
        for page in PAGES
        if examples(page)
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


@pytest.mark.parametrize("name", MANY_KERNELS)
def test_examples_run_in_the_interpreter(name):
    with lw.emulate("interpreter") as launched:
        run(ROOT / "docs" / f"{name}.md")
    assert launched


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "language.md").read_text()
    classes = {"Kernel", "CompiledKernel"}  # What lw.kernel and lw.compile give.
    assert [name for name in {*lw.__all__} - classes if not re.search(rf"\b{name}\b", text)] == []


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"(?s)`.*?`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme, *docs = PAGES
    assert [page.name for page in docs if f"(docs/{page.name})" not in readme.read_text()] == []
