"""Inline PTX. Importing a module registers its instructions."""

from lorawave.emulators.lanes.ptx import cluster, matrices, memory, scalar, sync, tma
from lorawave.emulators.lanes.ptx.inline_asm import InlineAsm

__all__ = ["InlineAsm", "cluster", "matrices", "memory", "scalar", "sync", "tma"]
