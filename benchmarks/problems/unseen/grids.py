"""Tables over numbers that vary continuously."""

import numpy as np


def interpolated(table, *places):
    """Read a table at one place for each axis. All places broadcast together.

    A place is an index, or a pair of an evenly spaced grid and numbers on it. The table is linear
    between a grid's points, and constant beyond its ends.
    """
    flat, corners = table.ravel(), [(0, 1.0)]
    for size, place in zip(table.shape, places, strict=True):
        sides = [(place, 1.0)]
        if isinstance(place, tuple):
            grid, numbers = place
            position = np.interp(numbers, grid[[0, -1]], (0, size - 1))
            low = np.minimum(position.astype(int), size - 2)
            sides = [(low, low + 1 - position), (low + 1, position - low)]
        corners = [(at * size + to, share * part) for at, share in corners for to, part in sides]
    return sum(flat[at] * share for at, share in corners)
