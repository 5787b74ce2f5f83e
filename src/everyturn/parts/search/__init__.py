"""Tree search over a batch of games, and the simulators that it looks ahead with."""
