"""Small environments and helpers that several tests share."""

import copy

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import everyturn as et

LINE = spaces.Box(-np.inf, np.inf, (1,))
QUICK = {"rollout_steps": 16, "epochs": 1, "hidden": (8,)}
TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))  # v3 or v4


class Toy(gymnasium.Env):
    """Observes `observe(t)` or random samples, pays `pay(obs, action)`, and checks actions."""

    def __init__(
        self, obs=LINE, actions=None, length=5, observe=None, pay=None, info=None, end="terminated"
    ):
        self.observation_space = copy.deepcopy(obs)
        self.action_space = spaces.Discrete(3) if actions is None else actions
        self.length, self.observe, self.pay, self.info, self.end = length, observe, pay, info, end
        self.got = []

    def _see(self):
        self.obs = self.observe(self.t) if self.observe else self.observation_space.sample()
        return self.obs, self.info(self.t) if self.info else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self._see()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.got.append(action)
        reward = self.pay(self.obs, action) if self.pay else 1.0
        self.t += 1
        (obs, info), over = self._see(), self.t == self.length
        return (
            obs,
            reward,
            over and self.end == "terminated",
            over and self.end == "truncated",
            info,
        )


class Numbered(Toy):
    """Takes one config, and pays its worker_index, vector_index and num_workers as digits."""

    def __init__(self, config):
        digits = 100 * config.worker_index + 10 * config.vector_index + config.num_workers
        super().__init__(length=config.get("length", 1), pay=lambda *_: digits)


class Crowd:
    """All agents act at once, and each is paid its action if that is a number."""

    def __init__(self, agents="ab", obs=LINE, actions=None, length=4):
        self.possible_agents, self.length = list(agents), length
        self.obs = copy.deepcopy(obs)
        self.observation_spaces = dict.fromkeys(agents, self.obs)
        self.action_spaces = dict.fromkeys(
            agents, spaces.Discrete(2) if actions is None else actions
        )

    def _see(self):
        return {agent: self.obs.sample() for agent in self.possible_agents}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.obs.seed(seed)
        self.t = 0
        return self._see(), {}

    def step(self, actions):
        self.t += 1
        rewards = {agent: float(each) for agent, each in actions.items() if np.isscalar(each)}
        return self._see(), rewards, {"__all__": self.t == self.length}, {}, {}


def counting(t):
    return np.float32([t])


class Keep(list):
    """A connector that keeps a copy of each batch that passes."""

    def __call__(self, batch):
        self.append(copy.deepcopy(batch))
        return batch

    def column(self, name):
        return np.concatenate([batch[name] for batch in self])


def keeper():
    """A `Keep`, and the connector that fills it. A plain function is shared between policies."""
    kept = Keep()
    return kept, lambda batch: kept(batch)


def network_of(trainer, name="policy"):
    return trainer._policy_set.policies[name].network


def target_of(trainer, name="policy"):
    return trainer._learners[name].updater.target.network


def fix_outputs(head, outputs):
    """Make an MLP give `outputs` whatever it reads."""
    with torch.no_grad():
        weight, bias = head.tensors()[-2:]
        weight.zero_()
        bias.copy_(torch.tensor(outputs))


def weights_of(trainer, name="policy"):
    return b"".join(
        each.cpu().numpy().tobytes() for each in network_of(trainer, name).state_dict().values()
    )


def loaded(trainer, folder, **code):
    trainer.save(folder)
    return et.load_policy(folder, **code)


class Levelled(Toy):
    """Its info has its level."""

    broken = False

    def __init__(self):
        super().__init__(length=2, info=lambda t: {"level": self.level})
        self.level = 0

    def raise_level(self, by):
        self.level += by
        return self.level

    def step(self, action):
        if self.broken:
            raise RuntimeError("It is broken.")
        return super().step(action)
