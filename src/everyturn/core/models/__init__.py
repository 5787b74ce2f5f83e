"""Encoders, distributions and policies. Torch is imported from this layer on."""
