"""Each test is a Python script that prints stages of the compiler, which filecheck reads."""

import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
here = Path(__file__).resolve().parent

config.name = "lorawave"
config.test_format = lit.formats.ShTest()
config.suffixes = [".py"]
config.excludes = ["lit.cfg.py", "printing.py"]
config.test_source_root = str(here)
config.test_exec_root = str(here.parent.parent / "build" / "lit")
config.substitutions += [("%python", sys.executable)]
config.environment = os.environ | {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    "PYTHONPATH": os.pathsep.join(map(str, [here, here.parent, here.parent.parent])),
}
