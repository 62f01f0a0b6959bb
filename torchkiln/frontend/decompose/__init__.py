"""Reducing an exported program to the functional ops that the passes convert."""
