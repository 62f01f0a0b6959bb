"""Passes that turn torch ops into `kiln` ops, one file for each family of operators."""
