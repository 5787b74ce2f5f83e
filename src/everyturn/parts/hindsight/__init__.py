"""Replay with goals that were reached later."""
