"""CPU kernels for the ops in which each step depends on the one before."""
