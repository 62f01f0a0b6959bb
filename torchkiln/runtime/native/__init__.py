"""Shared libraries from Python's side: their interface, their header, and calling them."""
