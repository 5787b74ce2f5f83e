"""Training under bounds on numbers from `info`."""
