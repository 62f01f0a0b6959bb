"""Complex numbers inside a model, as pairs of real tensors."""
