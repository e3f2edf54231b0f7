"""The rules that translate MLIR ops. Importing a module registers its rules."""

from lorawave.emulators.lanes.ops import arithmetic, buffers, control, hardware, vectors
from lorawave.emulators.lanes.ops.translator import Translator

__all__ = ["Translator", "arithmetic", "buffers", "control", "hardware", "vectors"]
