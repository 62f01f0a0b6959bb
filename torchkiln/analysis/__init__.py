"""Analyses of `kiln` ops, which both the passes and the lowerings use."""
