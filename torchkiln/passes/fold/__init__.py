"""Passes that remove work at compile time."""
