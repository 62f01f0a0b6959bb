"""The stages of a compile. `compiling.py` has them in order."""
