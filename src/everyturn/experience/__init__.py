"""The log of steps, and what reads it: views, batches, returns, episodes and replay."""
