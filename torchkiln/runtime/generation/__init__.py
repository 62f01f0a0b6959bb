"""Generating text with a module that was compiled with `task="generate"`."""
