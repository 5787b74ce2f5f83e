"""One file per algorithm, with its settings and its loss."""
