"""The trainer, leagues, evaluation, checkpoints and metrics."""
