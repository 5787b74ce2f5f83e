"""Files: atomic writes, the codec for values, and checkpoints."""
