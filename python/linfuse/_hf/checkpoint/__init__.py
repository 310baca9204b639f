"""A checkpoint's tensors matched with its Transformers model."""
