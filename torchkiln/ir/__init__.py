"""A Python layer over MLIR: programs, tensors, sizes, constants and rewrites."""
