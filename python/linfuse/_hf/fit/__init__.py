"""An adapter's tensors matched with a model."""
