"""Checkpoints' files and quantised layers, whatever the model."""
