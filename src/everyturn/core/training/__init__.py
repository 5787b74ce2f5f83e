"""The trainer, its settings, its run folder, metrics and signals."""
