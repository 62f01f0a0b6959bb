"""What NVIDIA cards from sm_80 on add to the GPU kernels: tensor cores, and their attention."""
