"""Users' problems in their natural units, each with a tuned rule or an optimum as its reference.

They are frozen, since defaults are judged by them. `python -m benchmarks.suite` trains on them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.problems import (
    battery,
    dispatching,
    inventory,
    machines,
    pricing,
    sourcing,
    thermal,
)


@dataclass(frozen=True)
class Problem:
    """`rule` is the reference, and `episodes` is how many a score takes."""

    env: type
    env_args: dict
    rule: Callable
    episodes: int
    constraints: dict = field(default_factory=dict)


PROBLEMS = {
    "inventory": Problem(inventory.Inventory, {}, inventory.rule, 200),
    "inventory-discrete": Problem(
        inventory.Inventory, {"discrete": True}, inventory.discrete_rule, 200
    ),
    "inventory-bounded": Problem(
        inventory.Inventory, {}, inventory.bounded_rule, 400, {"stockout": inventory.BOUND}
    ),
    "battery": Problem(battery.Battery, {}, battery.rule, 200),
    "thermal": Problem(thermal.Thermal, {}, thermal.rule, 200),
    "dispatching": Problem(dispatching.Dispatching, {}, dispatching.rule, 400),
    "pricing": Problem(pricing.Pricing, {}, pricing.rule, 400),
    "sourcing": Problem(sourcing.Sourcing, {}, sourcing.rule, 300),
    "machines": Problem(machines.Machines, {}, machines.rule, 100),
}


def gap(problem, score, reference, random):
    """How far a mean return falls short of the reference's, as a share. Below 0 it is better.

    It is a share of the reference's cost where that is positive, and otherwise of the reference's
    lead over random play.
    """
    return (reference - score) / (-reference if reference < 0 else reference - random)
