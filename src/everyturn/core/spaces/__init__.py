"""Trees of arrays for nested spaces, and action masks."""
