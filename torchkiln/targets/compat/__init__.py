"""Edits of IREE's text and binaries that work around its faults and gaps.

Each edit counts what it should have changed by a second, looser test, and raises if the two differ.
`tests/targets/compat` turns each one off, and fails if IREE no longer needs it.
"""
