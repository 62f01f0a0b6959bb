"""Loading transformers checkpoints, and fitting them to a task."""
