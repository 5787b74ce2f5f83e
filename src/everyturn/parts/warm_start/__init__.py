"""A new run that starts from the weights of another."""
