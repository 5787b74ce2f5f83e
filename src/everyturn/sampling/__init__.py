"""The runner, which plays environments into the log, and its rollouts."""
