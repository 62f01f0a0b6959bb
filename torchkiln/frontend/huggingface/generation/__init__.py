"""`task="generate"`: a transformers model as entry points that share a KV cache."""
