"""What the two ways of stepping environments share: tracks, episode ids, seeds and the cut."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from everyturn.envs.adapter import Agent
from everyturn.experience.views import View
from everyturn.sampling.actors import Actor, Cast
from everyturn.sampling.rollout import Outcome, Rollout, Stray
from everyturn.sampling.track import Track, broken
from everyturn.spaces.agent import AgentSpaces


@dataclass(frozen=True)
class Options:
    views: Mapping[str, View] | None = None
    late_rewards: bool = False
    keep_infos: bool = True
    episode_seed: Callable[[int], int] | None = None  # seeds every reset, by the episode's number


class Driver(ABC):
    """Steps `size` environments, and writes what happens to one track per actor."""

    single_agent: bool
    agents: list[Agent]  # those that the environment declares

    def __init__(
        self, size: int, cast: Cast, seed: np.random.SeedSequence, options: Options
    ) -> None:
        self.size, self.cast, self.options = size, cast, options
        for_envs, for_actors, for_ids = seed.spawn(3)
        self.rng = np.random.default_rng(for_actors)
        # Only an environment's first reset is seeded; 31 bits suit every simulator.
        self._seeds: list[int | None] = (for_envs.generate_state(size) >> 1).tolist()
        self._run_id = f"{int(for_ids.generate_state(1, np.uint64)[0]):016x}"
        self._begun = [0] * size
        self.tracks: dict[Actor, Track] = {}
        self.outcomes: list[Outcome] = []
        self.strays: list[Stray] = []
        self.env_steps = 0
        self._clocks: dict[str, int] = {}

    @abstractmethod
    def spaces(self, agent: Agent) -> AgentSpaces: ...

    @abstractmethod
    def start(self) -> None:
        """Reset every environment. The open steps of running episodes are dropped."""

    @abstractmethod
    def advance(self) -> int:
        """Step each environment. Returns how many took a real action."""

    @abstractmethod
    def clocks(self) -> dict[str, int]:
        """The tick of each running episode, by its id."""

    @abstractmethod
    def close(self) -> None: ...

    def track(self, actor: Actor) -> Track:
        if actor not in self.tracks:
            self.tracks[actor] = Track(actor, self.options.views, self.options.keep_infos)
        return self.tracks[actor]

    def take_seed(self, env: int) -> int | None:
        """The seed of the episode that `env` begins next."""
        if self.options.episode_seed:
            return self.options.episode_seed(self._begun[env] * self.size + env)
        seed, self._seeds[env] = self._seeds[env], None
        return seed

    def skip_to(self, count: int) -> None:
        """Number each environment's next episode as if it had begun `count` so far."""
        self._begun = [count] * self.size

    def next_episode(self, env: int) -> tuple[str, int, int]:
        """The id, number and sort key of the episode that `env` begins."""
        count = self._begun[env]
        self._begun[env] += 1
        return f"{self._run_id}-{env}-{count}", count * self.size + env, env << 32 | count

    def cut(self) -> Rollout:
        parts = [track.cut() for track in self.tracks.values()]
        for actor in [
            actor for actor, track in self.tracks.items() if actor.transient and track.idle
        ]:
            del self.tracks[actor]
        before, self._clocks = self._clocks, self.clocks()
        rollout = Rollout(
            parts,
            self.env_steps,
            self.outcomes,
            self.strays,
            before,
            self._clocks,
            self.single_agent,
        )
        self.outcomes, self.strays, self.env_steps = [], [], 0
        return rollout


def checked_reward(reward: Any, agent: Agent, step: int) -> float:
    try:
        amount = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        amount = math.nan
    if not abs(amount) <= 3e38:  # batches hold float32
        raise broken(agent, step, f"the reward is {reward!r:.60}, not one finite number")
    return amount
