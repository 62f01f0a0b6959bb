"""CPU convolution and pooling kernels."""
