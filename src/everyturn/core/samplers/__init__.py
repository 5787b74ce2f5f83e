"""From new steps to batches: a source (rollouts, replay or a dataset) times a shape."""
