"""CPU kernels for `kiln.map` and for copies."""
