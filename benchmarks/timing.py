"""Rates of work that comes in small pieces."""

import time

ROUNDS = 3


def timed(work, seconds, clock=time.process_time):
    """Works for at least `seconds`. Returns the amount done and the time spent."""
    done, began = 0, clock()
    while (spent := clock() - began) < seconds:
        done += next(work)
    return done, spent


def rate(work, seconds, clock=time.process_time):
    done, spent = timed(work, seconds, clock)
    return done / spent
