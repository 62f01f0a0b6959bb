"""CPU matrix multiplication, and the register tile that other kernels share with it."""
