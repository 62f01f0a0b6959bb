"""Passes that merge several `kiln` ops into one, so that they run as one kernel."""
