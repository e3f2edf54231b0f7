"""The emulated GPU: memory, threads, barriers and matrix units, and the checks on their use."""
