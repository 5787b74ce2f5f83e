"""Experience as episode objects, with the interface of RLlib's."""
