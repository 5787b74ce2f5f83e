"""A small task for any algorithm class, with only the core dependencies."""

import functools

import numpy as np
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from tests.toys import Toy

SMALL = {"hidden": (8,), "lr": 0.01, "rollout_steps": 12, "epochs": 2, "minibatch_size": 16}
SMALL |= {"batch_size": 16, "learning_starts": 12, "train_every": 3, "target_every": 5}
SMALL |= {"updates": 1, "width": 8, "blocks": 1, "simulations": 2}
GAME = "openspiel:tic_tac_toe"
OBS = spaces.Dict(cue=spaces.Discrete(2), more=spaces.Tuple([spaces.Box(-1, 1, (2,))]))
BOXES = spaces.Dict(push=spaces.Box(0, 4, (1,)), turn=spaces.Tuple([spaces.Box(-1, 1, (2,))]))
# An algorithm gets the first of these that it takes.
ACTIONS = [
    spaces.Dict(pick=spaces.MultiDiscrete([3, 2]), push=spaces.Box(0, 4, (1,))),
    spaces.Dict(pick=spaces.MultiDiscrete([3, 2])),
    spaces.Discrete(3),
    BOXES,
]
VIEWS = {"before": et.View("obs", "cue", shift=[-2, -1]), "paid": et.View("rewards", shift=-1)}


def small(kind, **settings):
    return kind(**{k: v for k, v in SMALL.items() if k in kind.model_fields} | settings)


def is_offline(kind):
    return isinstance(kind().data(), tk.Offline)


def searches(kind):
    return getattr(kind().data(), "search", False)


def env_for(kind):
    return GAME if searches(kind) else functools.partial(Cued, actions_for(kind))


@functools.cache
def actions_for(kind):
    if is_offline(kind):
        return ACTIONS[0]
    for actions in ACTIONS:
        try:
            et.Trainer(functools.partial(Toy, OBS, actions), small(kind)).close()
        except et.UsageError:
            continue
        return actions
    raise AssertionError(f"{kind.__name__} takes none of the action spaces")


class Cued(Toy):
    """It pays for the action that the cue names. Its mask forbids the choice 2 in odd steps."""

    def __init__(self, actions):
        masked = actions != BOXES
        super().__init__(OBS, actions, 4, pay=self._pay, info=self._mask if masked else None)

    def _mask(self, t):
        legal = np.int8([1, 1, 1 - t % 2])
        if isinstance(self.action_space, spaces.Discrete):
            return {"action_mask": legal}
        return {
            "action_mask": dict.fromkeys(self.action_space) | {"pick": (legal, np.int8([1, 1]))}
        }

    def _pay(self, obs, action):
        if isinstance(action, dict) and "pick" not in action:
            return float((action["push"][0] > 2) == obs["cue"])
        choice = action["pick"][0] if isinstance(action, dict) else action
        assert not (choice == 2 and self.t % 2), "an illegal action"
        return float(choice == obs["cue"])


def expert(agent, obs):
    return {"pick": np.array([obs["cue"], 0]), "push": np.float32([1])}


def trainer_for(kind, folder, algorithm=None, env=None, **settings):
    """An offline algorithm gets an expert's episodes, which are kept in `folder`."""
    env = env or env_for(kind)
    if not is_offline(kind):
        return et.Trainer(env, algorithm or small(kind), **{"num_envs": 3} | settings)
    if not (folder / "data").exists():
        et.record(env, folder / "data", 30, policy=expert)
    return et.Trainer(env, algorithm or small(kind), dataset=folder / "data", **settings)


def state_of(trainer):
    """The weights of every policy and of its target, on the CPU."""
    found = {}
    for name, learner in trainer._learners.items():
        found[name] = learner.policy.network.state_dict()
        if target := learner.updater.target:
            found[f"{name} target"] = target.network.state_dict()
    return {name: {k: v.cpu().clone() for k, v in each.items()} for name, each in found.items()}


def assert_learned_alike(first, second):
    torch.testing.assert_close(state_of(first), state_of(second), atol=2e-4, rtol=1e-3)
    expected, found = (each.train(0)["policies"]["policy"] for each in (first, second))
    assert found.pop("return") == expected.pop("return")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
