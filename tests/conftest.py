"""Numeric tests run on `place`: the CPU, the GPU if there is one, and emulated targets.

LORAWAVE_TEST_PLACES overrides the list, as in `cuda,cuda:sm_80` or `interpreter,gfx942`.
"""

import contextlib
import os
from typing import NamedTuple

import pytest
import torch

import lorawave as lw
from lorawave import jit
from lorawave.runtime import progress

os.environ["NNCF_CI"] = "1"  # Turns NNCF's telemetry off.
# Keeps bitsandbytes, which PEFT imports, from asking a hub for native code.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"


class Place(NamedTuple):
    name: str

    @property
    def device(self):
        return "cuda" if self.name.startswith("cuda") else "cpu"

    @contextlib.contextmanager
    def active(self):
        target = self.name.removeprefix("cuda").removeprefix(":")
        with lw.emulate(target) if target not in ("", "cpu") else contextlib.nullcontext():
            yield self


def places():
    if listed := os.environ.get("LORAWAVE_TEST_PLACES"):
        return listed.split(",")
    return ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=places())
def place(request):
    with Place(request.param).active() as chosen:
        yield chosen


def pytest_terminal_summary(terminalreporter):
    reports = [r for outcome in ("passed", "skipped") for r in terminalreporter.getreports(outcome)]
    ran = [r for r in reports if "test_differential" in r.nodeid and "agrees" in r.nodeid]
    if ran:
        skipped = sum(r.skipped for r in ran)
        terminalreporter.line(f"Differential test: {skipped} of {len(ran)} kernels did not fit.")


@pytest.fixture(autouse=True)
def _no_progress():
    """What a test finds on stderr must not depend on the machine's speed."""
    with progress.hidden():
        yield


@pytest.fixture(autouse=True)
def processors(monkeypatch):
    """Tiles are chosen as for one multiprocessor, so small tests run what large problems do.

    Call it with another count, or with None for the target's.
    """

    def pretend(count):
        monkeypatch.setattr(jit, "processors", lambda device, target: count)

    pretend(1)
    return pretend


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
