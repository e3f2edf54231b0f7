"""The lane emulator: runs the MLIR emitted for a GPU, all lanes at once, in NumPy.

A kernel is translated once into a Python generator. `ops` holds a rule for each MLIR op and `ptx`
one for each inline instruction; the code they write calls `machine`, which models memory, threads
and barriers and makes the checks.
"""

from lorawave.emulators.lanes.machine.memory import Region
from lorawave.emulators.lanes.program import LaneProgram

__all__ = ["LaneProgram", "Region"]
