"""The stored records of a set of policies, in which a shared weight stands once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.errors import UsageError
from everyturn.models.policy import Policy
from everyturn.storage.format1 import policy_state

SAME_AS = "same_as"


def sharing_in(policies: Mapping[str, Policy]) -> dict[tuple[str, str], tuple[str, str]]:
    """For each weight that has appeared before, by policy and key, where it first did."""
    firsts, found = dict[Any, tuple[str, str]](), {}
    for name, policy in policies.items():
        for key, tensor in policy.network.state_dict(keep_vars=True).items():
            if (first := firsts.setdefault(tensor, (name, key))) != (name, key):
                found[name, key] = first
    return found


def stored_once(records: dict[str, Any], policies: Mapping[str, Policy]) -> dict[str, Any]:
    for (name, key), first in sharing_in(policies).items():
        records[name]["state"]["weights"][key] = {SAME_AS: list(first)}
    return records


def read_records(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Each record in today's form, with all of its weights. `shared` lists those of another."""
    records = {}
    for name, record in stored.items():
        state, shared = policy_state(record["state"]), {}
        weights = dict(state["weights"])
        for key, each in weights.items():
            if isinstance(each, Mapping):
                shared[key] = owner, first = tuple(each[SAME_AS])
                weights[key] = stored[owner]["state"]["weights"][first]
        records[name] = {**record, "state": {**state, "weights": weights}, "shared": shared}
    return records


def require_distinct(records: Mapping[str, Any], policies: Mapping[str, Policy]) -> None:
    """One module cannot take on two sets of stored weights."""
    for (name, key), (owner, first) in sharing_in(policies).items():
        mine, theirs = records[name]["state"]["weights"], records[owner]["state"]["weights"]
        if not np.array_equal(mine[key], theirs[first]):
            raise UsageError(
                f"The weights {first!r} of policy {owner!r} and {key!r} of policy {name!r} were "
                "trained apart, but are now one module. Pass the model as it was in training."
            )


def require_shared(records: Mapping[str, Any], policies: Mapping[str, Policy]) -> None:
    """What was trained as one module must go on as one."""
    live = sharing_in(policies)
    for name, record in records.items():
        for key, first in record["shared"].items():
            if live.get((name, key)) != live.get(first, first):
                raise UsageError(
                    f"The weights {first[1]!r} of policy {first[0]!r} and {key!r} of policy "
                    f"{name!r} were trained as one module. Pass one module for both again, as in "
                    "model=trunk."
                )


def are_separate(records: Mapping[str, Any]) -> bool:
    """Whether there are several policies, of which no two share a weight."""
    owners = ((name, owner) for name, x in records.items() for owner, _ in x["shared"].values())
    return len(records) > 1 and all(name == owner for name, owner in owners)
