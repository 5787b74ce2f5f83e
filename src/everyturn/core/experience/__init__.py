"""The log of steps, its rules, and what reads it: views, batches and returns."""
