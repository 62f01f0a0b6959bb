"""Importing exported programs as MLIR functions in the torch dialect."""
