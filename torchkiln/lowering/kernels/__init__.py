"""What hand-scheduled kernels are written with, for CPUs and GPUs alike."""
