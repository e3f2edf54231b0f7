"""The last stage: prints one thread's program as MLIR."""
