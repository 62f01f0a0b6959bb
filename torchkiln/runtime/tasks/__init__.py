"""Embedding and classifying raw texts and images."""
