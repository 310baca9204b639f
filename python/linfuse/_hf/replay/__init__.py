"""Replaying the decode step of `generate` as a CUDA graph."""
