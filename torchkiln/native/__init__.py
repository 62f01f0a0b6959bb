"""From a CPU module to a shared library that needs only the C library.

The library holds the module's kernels and weights unchanged. IREE's virtual machine is replaced by
the host program compiled to machine code, and IREE's runtime by `host_runtime`.
"""
