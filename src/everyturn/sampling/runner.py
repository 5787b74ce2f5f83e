"""The runner: plays environments with a policy, and cuts what happened into rollouts."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from everyturn.envs.ids import EnvSource, factory_of
from everyturn.envs.making import make_envs
from everyturn.envs.sharing import Lease
from everyturn.envs.vector import Lanes
from everyturn.errors import UsageError, whole_number
from everyturn.experience.views import View, history_of
from everyturn.sampling.actors import Cast, FunctionActor, Lineup, PerSpaces, RandomActor
from everyturn.sampling.driver import Driver, Options
from everyturn.sampling.games import GameDriver
from everyturn.sampling.lanes import LaneDriver
from everyturn.sampling.rollout import Rollout

MOST_ENVS = 100_000
LONGEST_EPISODE = 100_000  # in evaluation and recording


class Runner:
    """Plays `num_envs` copies of `env`.

    `policy` is None (uniform over legal actions), a loaded policy, or a function
    `(agent_id, obs) -> action`. `views` add columns to each batch. With `late_rewards`, a finished
    agent's last step stays open until the episode ends. `processes` steps the environments in that
    many subprocesses. A vector environment brings its own `num_envs`.
    """

    def __init__(
        self,
        env: EnvSource,
        policy: Any = None,
        num_envs: int = 1,
        seed: int | None = 0,
        views: Mapping[str, View] | None = None,
        *,
        late_rewards: bool = False,
        env_args: Mapping[str, Any] | None = None,
        processes: int = 0,
    ) -> None:
        history_of(views)
        lineup = lineup_of(policy)
        self._sampler = Sampler(
            factory_of(env, env_args),
            lambda number, rng: lineup,
            num_envs,
            np.random.SeedSequence(None if seed is None else whole_number("seed", seed)),
            Options(views, late_rewards),
            processes=processes,
        )
        driver = self._sampler.driver
        for agent in driver.agents[:1000]:  # a view that fits no space fails now
            driver.track(lineup(agent, driver.spaces(agent)))

    @property
    def num_envs(self) -> int:
        return self._sampler.driver.size

    def sample(self, steps: int) -> Rollout:
        """Take `steps` more steps in each environment."""
        return self._sampler.sample(whole_number("steps", steps))

    def close(self) -> None:
        self._sampler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sampler:
    """The runner's engine, which takes any cast. Trainers, workers and evaluation use it."""

    def __init__(
        self,
        factory: Callable[[], Any],
        cast: Cast,
        num_envs: int,
        seed: np.random.SeedSequence,
        options: Options,
        state: bool = False,
        processes: int = 0,
    ) -> None:
        num_envs = whole_number("num_envs", num_envs, 1)
        processes = whole_number("processes", processes)
        if num_envs > MOST_ENVS:
            raise UsageError(f"num_envs can be {MOST_ENVS:,} at most, not {num_envs:,}.")
        envs = make_envs(factory, num_envs, options.keep_infos, state, processes)
        self.driver: Driver = (
            LaneDriver(envs, cast, seed, options)
            if isinstance(envs, Lanes)
            else GameDriver(envs, cast, seed, options)
        )
        self._lease = Lease(envs.objects)
        self._running = False
        self._owed = 0  # negative where dummy steps have put a vector environment out of step

    def advance(self, steps: int) -> None:
        """Step without cutting. After an error, the next call starts new episodes."""
        driver, running, self._running = self.driver, self._running, False
        if not running:
            self._lease.take()
            self._owed = 0
            driver.start()
        self._owed += steps * driver.size
        while self._owed > 0:
            taken = driver.advance()
            self._owed -= taken
            driver.env_steps += taken
        self._running = True

    def sample(self, steps: int) -> Rollout:
        self.advance(steps)
        return self.driver.cut()

    def restart(self) -> None:
        """Drop the running episodes: the next step starts new ones."""
        self._running = False

    def close(self) -> None:
        self.restart()
        self._lease.release()
        if not self._lease.contested():  # or else they are someone else's to close
            self.driver.close()


def require_an_end(rollout: Rollout) -> None:
    """For callers that wait for whole episodes."""
    if max(rollout._clocks_after.values(), default=0) > LONGEST_EPISODE:
        raise UsageError(
            f"An episode has not ended after {LONGEST_EPISODE:,} steps. Give the environment a "
            "time limit, such as env_args={'max_episode_steps': 1000} for a Gymnasium id."
        )


def lineup_of(policy: Any, name: str = "policy", explore: bool = True) -> Lineup:
    """The lineup in which `policy` plays every agent."""
    if policy is None or (isinstance(policy, str) and policy == "random"):
        return PerSpaces(lambda spaces: RandomActor(name, spaces))
    if hasattr(policy, "_lineup"):
        return policy._lineup(name, explore)
    if callable(policy):
        return PerSpaces(lambda spaces: FunctionActor(name, spaces, policy))
    raise UsageError(
        "A policy is None, the result of et.load_policy(), or a function (agent_id, obs) -> "
        f"action, not {policy!r:.100}."
    )
