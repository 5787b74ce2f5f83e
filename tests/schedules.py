"""Environments with random schedules, and a naive ledger of the steps that they give.

Nothing here imports everyturn: the ledger is the oracle that the library is compared with.

    envs = Schedules(seed=3, nested=True, masks="info")
    batch = et.Runner(envs, num_envs=2).sample(20).batch()
    ledger = envs.ledger()
    assert sorted(keys_of(batch)) == sorted(ledger)
    for row, key in enumerate(keys_of(batch)):
        check_row(batch, row, ledger[key])
"""

import copy
import math
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

ACTIONS = 5


@dataclass
class Tick:
    """One call of `reset` or `step`, copied before anything could change it."""

    actions: dict
    obs: dict
    rewards: dict
    terminateds: dict
    truncateds: dict
    infos: dict


class Schedule:
    """A multi-agent environment in the dict protocol, in which anything allowed happens at random.

    Agents wait, join late under new ids, and leave early by either flag or both, with or without a
    final observation. They are paid out of turn, before they appear and after their end. Some only
    observe. Each agent's observation is one set of arrays, changed in place.

    Every observation is unique: it begins with the environment's `number` and a serial number.
    `masks` is None, "info" or "obs". `transcripts` holds the ticks of each episode so far.
    With `mixed_flags`, agents also leave by their own flags on a tick that terminates "__all__".
    Nobody is paid more than `grace` ticks after its end.
    """

    def __init__(
        self,
        seed=0,
        number=0,
        nested=False,
        masks=None,
        longest=25,
        crowd=5,
        mixed_flags=False,
        grace=math.inf,
    ):
        self.seed, self.number, self.nested, self.masks = seed, number, nested, masks
        self.longest, self.crowd, self.mixed_flags = longest, crowd, mixed_flags
        self.grace = grace
        self.rng = np.random.default_rng([seed, number])
        self.transcripts = []
        self.serial = 0
        parts = {"id": spaces.Box(0, 2**24, (2,), np.float32)}
        if nested:
            parts["seen"] = spaces.Tuple(
                [spaces.Box(0, 255, (2, 2), np.uint8), spaces.Discrete(7, start=-3)]
            )
        if masks == "obs":
            parts["action_mask"] = spaces.Box(0, 1, (ACTIONS,), np.int8)
        self._space = spaces.Dict(parts) if len(parts) > 1 else parts["id"]

    def get_observation_space(self, agent):
        return self._space

    def get_action_space(self, agent):
        return spaces.Discrete(ACTIONS)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng([self.seed, self.number, seed])
        self.transcripts.append([])
        self.ticks_left = self.rng.integers(1, self.longest + 1)
        self.eagerness = self.rng.choice([0.2, 0.5, 1.0])
        self.names, self.arrays, self.left_at = [], {}, {}
        self.live = [self._newcomer() for _ in range(self.rng.integers(1, 4))]
        obs, _, _, _, infos = self._answer({}, self.live, {}, {}, {})
        return obs, infos

    def step(self, actions):
        assert set(actions) == set(self.due), f"{list(actions)} acted, but {self.due} were due"
        for agent, action in actions.items():
            assert self.arrays[agent]["action_mask"][action], f"{agent} made an illegal move"
        chance = self._chance
        payees = [*self.names, self._name(len(self.names))]  # the last has not appeared yet
        rewards = {agent: int(self.rng.integers(-8, 9)) / 4 for agent in payees if chance(0.35)}
        now = len(self.transcripts[-1])
        rewards = {a: x for a, x in rewards.items() if now - self.left_at.get(a, now) <= self.grace}
        terminateds, truncateds = {"__all__": False}, {}
        self.ticks_left -= 1
        over = not self.ticks_left

        leaving = [agent for agent in self.live if chance(0.08)]
        if over and chance(0.3):  # the episode ends because nobody is left
            leaving, terminateds["__all__"] = list(self.live), self.mixed_flags
        elif over and chance(0.5):
            truncateds["__all__"] = True
        elif over:
            terminateds["__all__"], leaving = True, leaving if self.mixed_flags else []
        observers = [agent for agent in leaving if chance(0.5)]
        if chance(0.07) and not over:  # appears and ends at once
            observers.append(self._newcomer())
            leaving.append(observers[-1])
        for agent in leaving:
            flags = [(True, False), (False, True), (True, True)][self.rng.integers(3)]
            terminateds[agent], truncateds[agent] = flags
            self.left_at[agent] = now

        self.live = [agent for agent in self.live if agent not in leaving]
        due = [agent for agent in self.live if chance(self.eagerness)]
        if (len(self.live) < self.crowd and chance(0.15)) if self.live else not over:
            due.append(self._newcomer())
            self.live.append(due[-1])
        if not due and not over:
            due.append(self.live[self.rng.integers(len(self.live))])
        observers += due
        self.rng.shuffle(observers)
        return self._answer(actions, observers, rewards, terminateds, truncateds)

    def close(self):
        pass

    def _chance(self, probability):
        return self.rng.random() < probability

    def _name(self, index):
        return f"agent_{index}_{len(self.transcripts) % 3}"

    def _newcomer(self):
        self.names.append(self._name(len(self.names)))
        self.arrays[self.names[-1]] = {
            "id": np.zeros(2, np.float32),
            "image": np.zeros((2, 2), np.uint8),
            "action_mask": np.ones(ACTIONS, np.int8),
        }
        return self.names[-1]

    def _answer(self, actions, observers, rewards, terminateds, truncateds):
        for arrays in self.arrays.values():  # spoils whatever was kept without a copy
            arrays["id"][:] = arrays["image"][:] = 0
        obs, infos = {}, {}
        for agent in observers:
            obs[agent], infos[agent] = self._observe(agent)
        self.due = [agent for agent in observers if agent in self.live]
        answer = obs, rewards, terminateds, truncateds, infos
        self.transcripts[-1].append(Tick(*copy.deepcopy((actions, *answer))))
        return answer

    def _observe(self, agent):
        self.serial += 1
        arrays = self.arrays[agent]
        arrays["id"][:] = self.number, self.serial
        obs, info = {"id": arrays["id"]}, {}
        if self.nested:
            arrays["image"][:] = self.rng.integers(256, size=(2, 2))
            obs["seen"] = arrays["image"], int(self.rng.integers(-3, 4))
        if self.masks:
            mask = arrays["action_mask"]
            mask[:] = self.rng.random(ACTIONS) < 0.4
            if agent in self.live:  # a final mask may be empty
                mask[self.rng.integers(ACTIONS)] = 1
            (obs if self.masks == "obs" else info)["action_mask"] = mask
        return obs if len(obs) > 1 else obs["id"], info


def time_at(tick):
    """The clock of a `TimedSchedule`. Its gaps are uneven, and every fourth is 0."""
    return 50 + sum((0.3, 0, 2.5, 1.1)[i % 4] for i in range(tick))


class TimedSchedule(Schedule):
    def clock_time(self):
        return time_at(len(self.transcripts[-1]) - 1)


class Schedules:
    """A function that makes `Schedule` environments, numbers them and remembers them."""

    def __init__(self, seed=0, kind=Schedule, **options):
        self.seed, self.kind, self.options, self.envs = seed, kind, options, []

    def __call__(self):
        self.envs.append(self.kind(self.seed, len(self.envs), **self.options))
        return self.envs[-1]

    def ledger(self, late_rewards=1000):
        """The steps that have closed so far, by the `key_of` their observation."""
        return {
            key_of(step.obs): step
            for env in self.envs
            for episode, ticks in enumerate(env.transcripts)
            for step in steps_of(ticks, late_rewards, (env.number, episode))
            if step.closed
        }


@dataclass(eq=False, repr=False)
class Step:
    """One decision of one agent."""

    episode: object
    agent: str
    tick: int  # when `obs` was given: 0 at the reset
    obs: object
    mask: object
    action: object
    history: list  # the agent's earlier steps, oldest first
    payments: list = field(default_factory=list)  # (k, reward) for the step's k-th tick, from 0
    new_obs: object = None
    new_mask: object = None
    duration: int = 0
    terminated: bool = False
    truncated: bool = False
    closed: bool = False
    successor: "Step | None" = None

    @property
    def t(self):
        return len(self.history)

    def reward(self, tick_discount=1.0):
        return sum(reward * tick_discount**k for k, reward in self.payments)

    def __repr__(self):
        return f"step {self.t} of {self.agent} in episode {self.episode}"


def steps_of(ticks, late_rewards=1000, episode=None):
    """Every step, closed or not, of one episode's transcript."""
    patience = math.inf if late_rewards is True else int(late_rewards)
    steps, seen, latest, ended = [], {}, {}, set()
    for now, tick in enumerate(ticks):
        for agent, action in tick.actions.items():
            before = latest.get(agent)
            history = [*before.history, before] if before else []
            latest[agent] = step = Step(episode, agent, *seen[agent], action, history)
            steps.append(step)
            if before:
                before.successor = step
        for agent, reward in tick.rewards.items():
            if agent in latest and not latest[agent].closed:
                latest[agent].payments.append((now - latest[agent].tick - 1, reward))
        for agent, obs in tick.obs.items():
            holder = obs if isinstance(obs, dict) and "action_mask" in obs else tick.infos[agent]
            seen[agent] = now, obs, holder.get("action_mask")
        for agent in seen.keys() - ended:
            key = agent if tick.terminateds.get(agent) or tick.truncateds.get(agent) else "__all__"
            terminated, truncated = bool(tick.terminateds.get(key)), bool(tick.truncateds.get(key))
            ends = terminated or truncated
            if ends:
                ended.add(agent)
            if agent in latest and (ends or agent in tick.obs):
                step = latest[agent]
                _, step.new_obs, step.new_mask = seen[agent]
                step.duration = now - step.tick
                step.terminated, step.truncated = terminated, truncated and not terminated
                step.closed = not ends
        for agent in ended & latest.keys():
            step = latest[agent]
            step.closed = ended == seen.keys() or now - step.tick - step.duration >= patience
    return steps


def key_of(obs):
    """What identifies one observation: (environment, serial number)."""
    return tuple(int(part) for part in (obs["id"] if isinstance(obs, dict) else obs))


def keys_of(batch, column="obs"):
    obs = batch[column]
    return [key_of(row) for row in (obs["id"] if isinstance(obs, dict) else obs)]


def row_of(tree, row):
    if isinstance(tree, dict):
        return {key: row_of(part, row) for key, part in tree.items()}
    return tuple(row_of(part, row) for part in tree) if isinstance(tree, tuple) else tree[row]


def plain(tree):
    """Arrays as lists, so that `==` compares whole observations."""
    if isinstance(tree, dict):
        return {key: plain(part) for key, part in tree.items()}
    return tuple(map(plain, tree)) if isinstance(tree, tuple) else np.asarray(tree).tolist()


def check_row(batch, row, step, last=None, reward=None):
    """Assert that a row holds `step`. A row that spans several steps runs to `last`."""
    last = last or step
    expected = {
        "obs": step.obs,
        "actions": step.action,
        "new_obs": last.new_obs,
        "terminateds": last.terminated,
        "truncateds": last.truncated,
        "durations": last.tick + last.duration - step.tick,
        "t": step.t,
        "agent_id": step.agent,
    }
    if step.mask is not None:
        expected |= {"action_mask": step.mask != 0, "new_action_mask": last.new_mask != 0}
    found = {name: row_of(batch[name], row) for name in expected}
    assert plain(found) == plain(expected), f"{step}: {plain(found)} != {plain(expected)}"
    reward = step.reward() if reward is None else reward
    assert abs(batch["rewards"][row] - reward) < 1e-5, (step, batch["rewards"][row], reward)


def check_timed_row(batch, row, step, horizon, n_step=1):
    """Assert a row of up to `n_step` steps of a `TimedSchedule`, as its clock discounts them."""
    run = [step]
    while len(run) < n_step and run[-1].successor and run[-1].successor.closed:
        run.append(run[-1].successor)
    start, last = time_at(step.tick), run[-1]
    paid = [(time_at(x.tick + k + 1) - start, reward) for x in run for k, reward in x.payments]
    check_row(batch, row, step, last, sum(x * math.exp(-ahead / horizon) for ahead, x in paid))
    elapsed = time_at(last.tick + last.duration) - start
    assert abs(batch["elapsed"][row] - elapsed) < 1e-9
    assert (
        abs(batch["discounts"][row] - math.exp(-elapsed / horizon) * (not last.terminated)) < 1e-6
    )


def view_arguments(nested=False, masks=None):
    """Arguments of `et.View`, by name, for the views that `check_views` knows."""
    path = ("id",) if nested or masks == "obs" else ()
    return {
        "stack": {"column": "obs", "path": path, "shift": [-3, -1, 0]},
        "last_action": {"column": "actions", "shift": -1, "fill": -1},
        "past_rewards": {"column": "rewards", "shift": [-2, -1], "fill": 99},
    }


def check_views(batch, row, step, last=None):
    """Assert the views of `view_arguments` and their `new_` twins."""
    last = last or step
    moments = {"": (step.history, step.obs), "new_": ([*last.history, last], last.new_obs)}
    for prefix, (history, obs) in moments.items():
        frames = [(0, 0)] * 3 + [key_of(each.obs) for each in history] + [key_of(obs)]
        expected = {
            "stack": [frames[-4], frames[-2], frames[-1]],
            "last_action": history[-1].action if history else -1,
            "past_rewards": ([99, 99] + [each.reward() for each in history])[-2:],
        }
        found = {name: batch[prefix + name][row] for name in expected}
        assert plain(found) == plain(expected), f"{step}: {prefix}{found} != {expected}"
