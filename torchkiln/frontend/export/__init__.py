"""Tracing a model with `torch.export`, and recording what the trace assumed."""
