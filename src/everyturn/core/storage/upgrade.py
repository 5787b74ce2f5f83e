"""Turns the sections of a checkpoint of format 1 or 2 into today's.

A run keeps the behaviour that it was trained with, so a setting that came later gets the value
that stands for that behaviour.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from everyturn.core.spaces.codec import decode_space
from everyturn.core.spaces.layout import Array, Layout, leaf_name, objects
from everyturn.core.storage.codec import INHERITED, USER_CODE, UserCode

# Of the trainer.
_LATER_SETTINGS: dict[str, Any] = {
    "anchor_steps": None,
    "budget": None,
    "constraints": {},
    "teams": None,
    "stochastic": False,
    "best_by": None,
    "eval_simulations": None,
    "eval_env": None,
    "eval_env_args": {},
    "eval_seed": None,
}
_LATER_OF_POLICIES = dict.fromkeys(("observe_id", "ordered_obs", "pointer", "action_order"), False)
# Of the built-in algorithms, by their stored names.
_LATER_OF_ALGORITHMS: dict[str, dict[str, Any]] = {
    "bc": {"held_out": 0.0},
    "dqn": {"cut_traces": False},
    "sac": {"recency": 0.0, "actor_every": 1, "weight_decay": 0.0}
    | {"critic_width": 0, "layer_norm": False, "weigh_errors": False},
    "alphazero": {"tie_gamma": 1.0, "soap": False},
}
# Of format 1: its tags, and the numbers that its replay buffers had for each row.
_BUILDERS: dict[str, Any] = {"dict": dict, "graph": GraphInstance._make, "tuple": tuple}
_NUMBERS = ("status", "prev", "next", "t", "tick", "order", "rank", "rewards")


def upgraded(sections: dict[str, Any]) -> dict[str, Any]:
    """Some sections of one checkpoint. `replay` comes only with `policies`."""
    upgrades: dict[str, Any] = {"run": _run, "policies": _policy_set, "training": _training}
    upgrades["replay"] = lambda buffers: {
        name: _buffer(each, sections["policies"]["policies"][name])
        for name, each in buffers.items()
    }
    return {name: upgrades[name](section) for name, section in sections.items()}


def _buffer(state: dict[str, Any], policy: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored the columns of the log by position."""
    if "columns" not in (ring := state.get("ring", {})):
        return state
    obs, actions = (Layout(decode_space(each)) for each in policy["spaces"])
    return state | {"ring": ring | {"log": _log_state(ring, obs, actions)}}


def _run(run: dict[str, Any]) -> dict[str, Any]:
    settings, algorithm = _LATER_SETTINGS | run["settings"], run["algorithm"]
    if settings["eval_every"] and settings["eval_seed"] is None and settings["seed"]:
        settings["eval_seed"] = settings["seed"]
    if settings["league"]:
        settings["league"] |= {"players": {}, "exploiters": (), "weights": {}}
    by_name = not _is_algorithm(algorithm)
    return {
        "env": _marked(run["env"]),
        "algorithm": (
            {name: _algorithm(each) for name, each in algorithm.items()}
            if by_name
            else _algorithm(algorithm)
        ),
        "settings": {
            name: _each_marked(each) if name.endswith("env_args") else _marked(each)
            for name, each in settings.items()
        },
    }


def _is_algorithm(form: dict[str, Any]) -> bool:
    """In a dict by policy, the only text is "frozen"."""
    names = form.get("algo"), form.get(USER_CODE)
    return any(isinstance(each, str) and each != "frozen" for each in names)


def _algorithm(form: Any) -> Any:
    if not isinstance(form, dict):
        return form
    form = {name: _schedule(each) for name, each in form.items()}
    if USER_CODE in form:
        return UserCode(_each_marked(form) | {INHERITED: _LATER_OF_ALGORITHMS})
    return _LATER_OF_ALGORITHMS.get(form["algo"], {}) | form


def _schedule(value: Any) -> Any:
    """One that ends at step 1 is refused now, as most likely meant to span the run."""
    match value:
        case ((0, _), (1, last)):
            return (*value, (2, last))
    return value


def _policy_set(record: Any, frozen: bool = False) -> Any:
    """A frozen player is such a record too, unless it is "random" or code. It always sampled."""
    if not (isinstance(record, dict) and "policies" in record):
        return _marked(record)
    found = record | {
        "policies": {name: _policy(each, frozen) for name, each in record["policies"].items()},
        "frozen": {name: _policy_set(each, True) for name, each in record["frozen"].items()},
    }
    return found | {"teams": _marked(record["teams"])} if "teams" in record else found


def _policy(record: dict[str, Any], stochastic: bool) -> dict[str, Any]:
    recipe = _each_marked(record["recipe"]) | {
        "algorithm": _algorithm(record["recipe"]["algorithm"])
    }
    renewed = {"recipe": _LATER_OF_POLICIES | recipe, "state": _policy_state(record["state"])}
    return {"model_version": 1} | record | renewed | {"stochastic": stochastic}


def _policy_state(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one number for all exploring."""
    if "scheduled" in state:
        return state
    renamed = {"return_moments": "critic.moments"}
    weights = {renamed.get(name, name): each for name, each in state["weights"].items()}
    scheduled = dict.fromkeys(("epsilon", "warm_up"), state["epsilon"])
    return state | {"weights": weights, "scheduled": scheduled}


def _marked(value: Any) -> Any:
    """The user's code was a plain dict, which a policy or a team of the same name looked like."""
    if isinstance(value, dict):
        is_code = value.keys() == {USER_CODE} and isinstance(value[USER_CODE], str)
        return UserCode(value) if is_code else _each_marked(value)
    return type(value)(map(_marked, value)) if isinstance(value, list | tuple) else value


def _each_marked(values: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _marked(each) for key, each in values.items()}


def _training(training: dict[str, Any]) -> dict[str, Any]:
    old = training["metrics"]
    step = old["totals"][0]  # when each episode ended is not known

    def stamped(values: Any) -> list[list[Any]]:
        return [[step, each] for each in values]

    metrics = {name: old[name] for name in ("totals", "faults", "steps")} | {
        "returns": stamped(old["returns"]),
        "lengths": stamped(old["lengths"]),
        "numbers": stamped(old.get("numbers", ())),
        "returns_of": {name: stamped(each) for name, each in old["returns_of"].items()},
        "has_rivals": None,  # not known
        "changed_at": None,
        "mixed_until": -1,
    }
    learners = {name: _learner(each) for name, each in training["learners"].items()}
    if league := training["league"]:
        standings = {name: league[name] for name in ("rating", "standings")}
        snapshots = {
            step: {name: _policy_state(each) for name, each in states.items()}
            for step, states in league["snapshots"].items()
        }
        league = {"matchmaker": standings, "snapshots": snapshots}
    renewed = {"metrics": metrics, "learners": learners, "league": league}
    return {"env_calls": {}, "behind": {}} | training | renewed


def _learner(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one Adam. The sampler's state is that of replay, and the others ignore it."""
    if isinstance(old := state["optimizer"], list):  # teams, which needed no declaration
        state = state | {"optimizer": [team | {"assumed": True} for team in old]}
    elif "moments" in old:
        adam = {"kind": "Adam", "steps": old["updates"], "moments": old["moments"]}
        state = state | {"optimizer": old | {"optimizers": [adam]}}
    replay = {name: state[name] for name in ("prepared", "refilled_at") if name in state}
    return state | {"sampler": {"prepared": [], "refilled_at": 0, "preloaded": 0} | replay}


def untagged(data: Any) -> Any:
    """A value of format 1, in a dataset or in a replay buffer. Each list begins with a tag."""
    if isinstance(data, dict):
        return {key: untagged(item) for key, item in data.items()}
    if not isinstance(data, list):
        return data
    kind, *parts = data
    if kind in ("array", "scalar"):
        array = np.array(parts[0], parts[1]).reshape(parts[2])
        return array if kind == "array" else array[()]
    return _BUILDERS.get(kind, list)(map(untagged, parts))


def _log_state(ring: Mapping[str, Any], obs: Layout, actions: Layout) -> dict[str, Any]:
    """The state of a replay buffer's log, from columns that were stored by position.

    They are eight numbers and three objects for each row, the leaves, and the extra columns.
    """
    stored = [ring["columns"][str(i)] for i in range(len(ring["columns"]))]
    numbers, texts, *values = (_objects(x) if isinstance(x, dict) else x for x in stored)
    names = [leaf_name("obs", leaf.path) for leaf in obs.leaves]
    names += [leaf_name("actions", leaf.path) for leaf in actions.leaves]
    columns = dict(zip([*names, *(f"extras/{x}" for x in ring["extras"])], values, strict=True))
    rows = dict(zip(_NUMBERS, np.asarray(numbers).T, strict=True))
    rows["rewards"] = rows["rewards"].view(np.float64)
    codes: dict[Any, int] = {None: 0}
    for name, ids in (("episode", texts[:, 0]), ("agent", texts[:, 1])):
        rows[name] = np.array([codes.setdefault(each, len(codes)) for each in ids])
    rows["payment"], payments = _payments(texts[:, 2], rows["rewards"])
    state = columns.pop("extras/global_state", None)  # each row had a copy
    rows["joint"] = np.arange(len(texts)) * (state is not None)
    for name in ("status", "rank", "episode", "agent", "payment", "joint"):
        rows[name] = rows[name].astype(np.int32)
    return {
        "columns": columns | {f"rows/{name}": column for name, column in rows.items()},
        "payments": payments,
        "ids": list(codes),
        "ticks": None if state is None else (state[1:], np.zeros((len(texts) - 1, 0), bool)),
    }


def _objects(packed: Mapping[str, Any]) -> Array:
    table = objects([untagged(value) for value in json.loads(packed["table"].tobytes())])
    return table[np.asarray(packed["codes"])]


def _payments(delayed: Array, rewards: Array) -> tuple[Array, dict[str, Array]]:
    """`delayed` has each row's list of (delay, amount), or None."""
    latest, entries = np.zeros(len(delayed), np.int64), [(0, 0, 0.0, 0.0)]
    for row in delayed.nonzero()[0]:
        before = rewards[row] - sum(amount for _, amount in delayed[row])
        for delay, amount in delayed[row]:
            entries.append((latest[row], delay, amount, before))
            latest[row], before = len(entries) - 1, before + amount
    entries[0] = len(entries) - 1, 0, 0.0, 0.0
    columns = map(np.array, zip(*entries, strict=True))
    return latest, dict(zip(("earlier", "delay", "amount", "before"), columns, strict=True))
