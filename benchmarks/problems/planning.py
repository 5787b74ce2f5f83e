"""What the references' dynamic programmes share."""

import numpy as np


def poisson(rate, size):
    """The chances of 0 to `size - 1` events, [..., size]. The last includes all greater numbers."""
    rate = np.asarray(rate, float)[..., None]
    factors = np.concatenate([np.exp(-rate), rate / np.arange(1, size)], -1)
    chances = np.cumprod(factors, -1)
    chances[..., -1] += 1 - chances.sum(-1)
    return chances


def growth(rate, size):
    """The transition matrix of a count that grows by a Poisson number, up to `size - 1`."""
    return np.array([np.pad(poisson(rate, size - count), (count, 0)) for count in range(size)])


def along(axis, matrix, values):
    """The expected values after the index of one axis has moved by a transition matrix."""
    return np.moveaxis(np.tensordot(matrix, values, (1, axis)), 0, axis)


def best_actions(backup, shape, tolerance):
    """Each state's best action in the long run, and the mean reward of a step.

    This is relative value iteration, and `backup(values)` gives [actions, *shape]. The mean reward
    is within `tolerance` of the optimum.
    """
    values = np.zeros(shape)
    while True:
        worths = backup(values)
        change = worths.max(0) - values
        if np.ptp(change) < tolerance:
            return worths.argmax(0), change.mean()
        values += 0.9 * (change - change.mean())  # less than all, so that no cycle lasts
