"""Self-play against earlier snapshots."""
