"""Transformations of whole batches, one per class."""
