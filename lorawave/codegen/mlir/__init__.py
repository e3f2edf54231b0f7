"""What the MLIR back ends share: a text builder, elementwise ops, the module, and IREE."""
