"""One adapter per environment protocol."""
