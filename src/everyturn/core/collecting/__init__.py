"""The collector, which plays environments into logs; the runner; and rollouts."""
