"""A trained policy with no environment."""
