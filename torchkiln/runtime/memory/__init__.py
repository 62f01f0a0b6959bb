"""The memory that calls and weights use, on the host and on a GPU."""
