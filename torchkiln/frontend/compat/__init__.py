"""All that depends on PyTorch's internals. Nothing outside this package imports a private name.

Each workaround says what it works around. `tests/frontend/compat` turns each one off, and fails if
PyTorch no longer needs it or no longer runs the code that it replaces.
"""
