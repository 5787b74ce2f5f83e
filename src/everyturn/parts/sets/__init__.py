"""Encoders of sets, graphs, cases and text, and actions that point at their items."""
