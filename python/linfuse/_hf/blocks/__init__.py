"""Decoder blocks whose norms and residuals join their linear layers."""
