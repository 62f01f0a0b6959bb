"""Timing schedules on this machine, and keeping the winners in a file."""
