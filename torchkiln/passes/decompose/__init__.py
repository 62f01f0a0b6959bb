"""Passes that restate one `kiln` op as several simpler ones."""
