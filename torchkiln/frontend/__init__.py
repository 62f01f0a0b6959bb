"""From a PyTorch model to MLIR in the torch dialect."""
