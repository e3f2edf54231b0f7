"""A strict NumPy simulator for AWS NKI source, modelled on trn2's cores.

It follows AWS's documentation and has not been compared with hardware. Where the documentation
forbids something, the simulator refuses it; where it leaves a value undefined, the value is NaN.
"""

from lorawave.emulators.nki.core import Counts
from lorawave.emulators.nki.module import Module, simulate

__all__ = ["Counts", "Module", "simulate"]
