"""Lowering what runs on the host, between kernels: sizes, checks, globals and control flow."""
