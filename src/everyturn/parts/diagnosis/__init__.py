"""What held a run back, and what to try."""
