"""The rules that translate MLIR ops. Importing a module registers its rules."""

from lorawave.emulators.lanes.ops import arithmetic, control, hardware, vectors
from lorawave.emulators.lanes.ops.translator import Translator

__all__ = ["Translator", "arithmetic", "control", "hardware", "vectors"]
