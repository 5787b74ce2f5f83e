import pytest


def first_in_ci(values, count=1):
    """Parameters of which CI takes the first `count`, and `make slow` the rest."""
    values = list(values)
    return [*values[:count], *(pytest.param(x, marks=pytest.mark.slow) for x in values[count:])]
