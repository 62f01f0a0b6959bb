"""MLIR with Python manners: programs, tensors, sizes, constants and rewrites."""
