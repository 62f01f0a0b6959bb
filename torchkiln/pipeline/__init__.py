"""The stages of a compile. `compiling.py` and `building.py` have them in order."""
