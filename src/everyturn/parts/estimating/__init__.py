"""The value of a player, estimated from logs alone."""
