"""The whole-model commands: compile, explain and opt. Start reading at `compile.py`."""
