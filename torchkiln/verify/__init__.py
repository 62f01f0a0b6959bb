"""Checking a compiled module against eager PyTorch.

`tolerance` and `samples` import neither torch nor the compiler, since `kiln check` uses them.
"""
