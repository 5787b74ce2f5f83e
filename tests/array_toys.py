"""Array environments for the tests."""

import numpy as np
import optree
from gymnasium import spaces

import everyturn as et
from tests.schedules import ACTIONS, Schedule

SLOTS = 24


class NamedBySlot(Schedule):
    def _name(self, index):
        return f"agent_{index}"

    def _answer(self, actions, observers, *rest):
        """Arrays have no order but that of their slots."""
        return super()._answer(actions, sorted(observers, key=slot_of), *rest)


def slot_of(agent):
    return int(agent.rpartition("_")[2])


class ScheduleArrays(et.ArrayEnv):
    """The random schedules, behind one set of arrays that it spoils wherever nothing is read."""

    possible_agents = tuple(f"agent_{slot}" for slot in range(SLOTS))
    action_space = spaces.Discrete(ACTIONS)

    def __init__(self, schedules):
        self.schedules = schedules
        self.observation_space = Schedule(**schedules.options).get_observation_space(None)

    def start(self, num_envs, seed):
        self.games = [self.schedules() for _ in range(num_envs)]
        self.shape = num_envs, SLOTS
        self.obs = optree.tree_map(
            lambda leaf: np.zeros((*self.shape, *np.shape(leaf)), leaf.dtype),
            self.observation_space.sample(),
        )
        self.masks = np.zeros((*self.shape, ACTIONS), bool)

    def reset(self, envs):
        answers = {env: self.games[env].reset() for env in envs}
        return self.tick({env: (obs, {}, {}, {}, infos) for env, (obs, infos) in answers.items()})

    def step(self, actions):
        answers = {}
        for env, game in enumerate(self.games):
            answers[env] = game.step({agent: actions[env, slot_of(agent)] for agent in game.due})
        return self.tick(answers)

    def tick(self, answers):
        rewards = np.zeros(self.shape, np.float32)
        observes, terminated, truncated = np.zeros((3, *self.shape), bool)
        leaves = optree.tree_leaves(self.obs)
        for leaf in [*leaves, self.masks]:
            leaf[:] = 99
        for env, (obs, paid, terminateds, truncateds, infos) in answers.items():
            for slot, agent in enumerate(self.possible_agents):
                key = agent if terminateds.get(agent) or truncateds.get(agent) else "__all__"
                terminated[env, slot] = terminateds.get(key, False)
                truncated[env, slot] = truncateds.get(key, False)
                rewards[env, slot], observes[env, slot] = paid.get(agent, 0), agent in obs
                if agent in obs:
                    for leaf, value in zip(leaves, optree.tree_leaves(obs[agent]), strict=True):
                        leaf[env, slot] = value
                    self.masks[env, slot] = infos[agent].get("action_mask", 1)
        infos = {"action_mask": self.masks} if self.games[0].masks == "info" else None
        return et.ArrayTick(
            self.obs, rewards, terminated, truncated, observes=observes, infos=infos
        )


class Echo(et.ArrayEnv):
    """Two agents are paid for repeating a random bit, for three steps. `spoil` changes a tick."""

    possible_agents = ("a", "b")
    observation_space = spaces.Dict(
        bit=spaces.Discrete(2), clock=spaces.Box(0, 3, (1,)), action_mask=spaces.MultiBinary(2)
    )
    action_space = spaces.Discrete(2)

    def __init__(self, spoil=None):
        self.spoil = spoil

    def start(self, num_envs, seed):
        self.rng = np.random.default_rng(seed)
        self.bits, self.clock = np.zeros((2, num_envs, 2), int)

    def reset(self, envs):
        self.clock[envs], self.bits[envs] = 0, self.rng.integers(2, size=(len(envs), 2))
        return et.ArrayTick(self.observe())

    def step(self, actions):
        rewards = (actions == self.bits).astype(float)
        self.clock += 1
        self.bits = self.rng.integers(2, size=self.bits.shape)
        tick = et.ArrayTick(self.observe(), rewards, self.clock[:, 0] == 3)
        if self.spoil and self.clock[0, 0] == 2:
            self.spoil(tick)
        return tick

    def observe(self):
        masks = np.ones((*self.bits.shape, 2), np.int8)
        return {"bit": self.bits, "clock": self.clock[..., None] * 1.0, "action_mask": masks}

    def state(self):
        return self.bits


class Herd(et.ArrayEnv):
    """In torch: two groups with equal spaces and one with others. Each is paid its own action."""

    possible_agents = {"left": ["l0", "l1"], "dog": ["dog"], "right": ["r0"]}  # noqa: RUF012
    device = "cpu"

    def __init__(self):
        sheep, dog = spaces.Box(0, 99, (2,)), spaces.Tuple([spaces.Discrete(9)])
        self.observation_space = {"left": sheep, "dog": dog, "right": sheep}
        moves, barks = spaces.Discrete(3), spaces.Dict(volume=spaces.Box(0, 1, ()))
        self.action_space = {"left": moves, "dog": barks, "right": moves}

    def start(self, num_envs, seed):
        import torch

        self.clock = torch.zeros(num_envs, 1, dtype=torch.int64)

    def reset(self, envs):
        self.clock[envs] = 0
        return self.tick(None)

    def step(self, actions):
        import torch

        self.clock += 1
        paid = torch.cat([actions["left"], actions["dog"]["volume"], actions["right"]], dim=1)
        return self.tick(paid.requires_grad_())

    def tick(self, rewards):
        import torch

        def sheep(*slots):
            return torch.stack(torch.broadcast_tensors(self.clock, torch.tensor([slots])), dim=2)

        obs = {"left": sheep(0, 1), "dog": (self.clock,), "right": sheep(3)}
        only_two = torch.tensor([0, 0, 1]).expand(len(self.clock), 1, 3)
        infos = {"left": {}, "dog": {"time": self.clock}, "right": {"action_mask": only_two}}
        return et.ArrayTick(obs, rewards, truncated=self.clock[:, 0] == 4, infos=infos)
