"""Runs a `.vmfb` in IREE's own Python runtime, in a process that imports no lorawave."""

import pickle
import subprocess
import sys

import pytest
import torch

RUNNER = """
import pickle, sys
import iree.runtime as rt
import numpy

path, name, driver = sys.argv[1:]
function, results = rt.load_vm_flatbuffer_file(path, driver=driver)[name], []
for arguments in pickle.load(sys.stdin.buffer):
    found = function(*arguments)
    found = found if isinstance(found, tuple) else (found,)
    results.append([numpy.array(x.to_host()) for x in found])
assert not {"lorawave", "torch", "iree.compiler"} & set(sys.modules)
with open(path + ".results", "wb") as file:
    pickle.dump(results, file)
"""


def driver_of(target):
    """IREE's name for what runs the target's code. Skips the test where there is no such card."""
    if target == "cpu":
        return "local-task"
    nvidia = torch.cuda.is_available() and not torch.version.hip
    major = torch.cuda.get_device_capability()[0] if nvidia else 0
    if major < 8 or (target == "sm_90a" and major != 9):
        pytest.skip(f"needs a card that runs {target}")
    return "cuda"


def run(path, function, calls, driver):
    """A list of tensors for each call. A call is a sequence of CPU tensors and numbers."""
    given = [[x.numpy() if torch.is_tensor(x) else x for x in call] for call in calls]
    command = [sys.executable, "-c", RUNNER, path, function, driver]
    done = subprocess.run(command, input=pickle.dumps(given), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    results = pickle.loads(path.with_name(f"{path.name}.results").read_bytes())
    return [[torch.from_numpy(x) for x in found] for found in results]
