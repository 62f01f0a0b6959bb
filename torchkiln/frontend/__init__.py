"""From PyTorch to MLIR. The only package that imports torch."""
