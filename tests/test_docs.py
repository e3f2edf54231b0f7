"""Runs the Python examples of the docs. A page's examples share one scope, in order."""

import os
import re
import subprocess
import sys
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
    "qlora",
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


def shell(command, folder):
    """As a user would, with the environment's programs on the path."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True}
    return subprocess.run(command, shell=True, capture_output=True, **options)


@pytest.mark.full
def test_iree_runs_the_saved_file_as_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page := ROOT / "docs" / "language.md")
    shown = re.search(r"(?s)```sh\n(iree-run-module.*?)```\s*It prints `(.*?)`", page.read_text())
    done = shell(shown[1], tmp_path)
    assert shown[2] in done.stdout, done.stderr


@pytest.mark.full
def test_a_lit_test_works_outside_the_repository(tmp_path):
    pytest.importorskip("lit.main")
    text = (ROOT / "docs" / "debugging.md").read_text()
    for name, source in re.findall(r"(?s)```py\n# (\S+\.py)\n(.*?)```", text):
        (tmp_path / name).write_text(source)
    done = shell("lit -v .", tmp_path)
    assert "PASS: kernels :: double.py" in done.stdout, done.stdout + done.stderr
    (tmp_path / "double.py").write_text(source.replace("st.global.v4", "wgmma"))
    assert "FAIL: kernels :: double.py" in shell("lit .", tmp_path).stdout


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
