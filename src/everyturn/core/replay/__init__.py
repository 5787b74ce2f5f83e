"""The replay buffer: its ring of steps, its sum tree, and n-step samples."""
