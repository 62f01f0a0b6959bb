"""Torch-to-kiln conversion, with one file for each family of operators."""
