"""Runs each file under `lit/`. To run them all directly: `lit -v tests/lit`."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lit.main")
pytest.importorskip("filecheck")

ROOT = Path(__file__).parent / "lit"
FILES = [path for path in sorted(ROOT.rglob("*.py")) if "# RUN:" in path.read_text()]


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_lit(path):
    command = [sys.executable, "-c", "import lit.main; lit.main.main()", "-v", "-j1", path]
    done = subprocess.run([*command, "--skip-test-time-recording"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
