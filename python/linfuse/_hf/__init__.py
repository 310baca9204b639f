"""Transformers language models on linfuse's layers, with a LoRA adapter for each row."""

from linfuse._hf.loading import load_model

__all__ = ["load_model"]
