"""From a traced model to a module. `iree_backend.py` has the stages in order."""
