"""Checking a quantized or 16-bit module, layer by layer and as a whole."""
