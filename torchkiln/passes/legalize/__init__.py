"""Passes that bring a program into the form that the lowerings require."""
