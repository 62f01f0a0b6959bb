"""One call of an entry point: its arguments, its state and its results."""
