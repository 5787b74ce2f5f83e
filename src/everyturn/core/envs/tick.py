"""The tick: what every kind of environment gives the collector, as arrays.

E environments have A agent slots each. Slot a of environment e has the *place* `a * E + e`, which
stays the same when A grows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from everyturn.core.envs.frames import Frames
from everyturn.core.envs.methods import MethodCall
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, BadValueError, Tree, objects
from everyturn.errors import EnvError

Agent: TypeAlias = Hashable
Info: TypeAlias = Mapping[str, Any]
# What N agents with equal spaces do: their spaces, their places, and [N, ...] for each leaf.
Actions: TypeAlias = tuple[AgentSpaces, Array, list[Array]]
# The seed of the episode that an environment begins next. Where each episode has a seed, asking
# again gives it again. Otherwise an environment gets one seed, and None from then on.
SeedOf: TypeAlias = Callable[[int], int | None]
CLOCK = "clock_time"  # the method by which an environment reports its own clock


class ContractError(EnvError):
    """An environment gave an agent something wrong. The collector adds the step.

    `slot` is for environments whose authors think in slots.
    """

    def __init__(self, env: int, agent: Agent, problem: object, slot: int | None = None) -> None:
        super().__init__(env, agent, str(problem), slot)
        self.env, self.agent, self.problem, self.slot = env, agent, problem, slot

    def at(self, step: int) -> EnvError:
        who = "The environment" if self.agent is None else f"Agent {self.agent!r}"
        where = "" if self.slot is None else f" (environment {self.env}, slot {self.slot})"
        return EnvError(f"{who}{where} at step {step} of its episode: {self.problem}.")


@dataclass(slots=True)
class Observations:
    """What N agents with equal spaces observe."""

    spaces: AgentSpaces
    places: Array  # [N]
    obs: list[Array]  # [N, ...] for each leaf
    masks: Array | None = None  # [N, width]
    infos: Array | None = None  # [N] of dicts or records, where infos are kept

    def part(self, chosen: Array) -> "Observations":
        masks, infos = (None if x is None else x[chosen] for x in (self.masks, self.infos))
        obs = [column[chosen] for column in self.obs]
        return Observations(self.spaces, self.places[chosen], obs, masks, infos)

    @staticmethod
    def joined(parts: Sequence["Observations"]) -> "Observations":
        """`parts` have equal spaces. In a part without masks, every action is allowed."""
        if len(parts) == 1:
            return parts[0]
        spaces, places = parts[0].spaces, [part.places for part in parts]

        def filled(columns: Any, blank: Array) -> Array | None:
            if all(each is None for each in columns):
                return None
            pairs = zip(columns, map(len, places), strict=True)
            return np.concatenate([blank.repeat(n, 0) if x is None else x for x, n in pairs])

        return Observations(
            spaces,
            np.concatenate(places),
            [np.concatenate(columns) for columns in zip(*(x.obs for x in parts), strict=True)],
            filled([part.masks for part in parts], np.ones((1, spaces.masks.width), bool)),
            filled([part.infos for part in parts], objects([{}])),
        )


@dataclass(slots=True)
class Tick:
    """One reset or step of the environments `envs`, checked. The other rows mean nothing.

    Whoever observes and does not end must act next.
    """

    envs: Array
    observations: list[Observations]  # one for each group of equal spaces
    rewards: Array  # [E, A], float64
    terminated: Array  # [E, A]
    truncated: Array  # [E, A]
    all_terminated: Array  # [E]: for the agents without a flag of their own
    all_truncated: Array  # [E]
    joined: Sequence[tuple[int, Agent, AgentSpaces]] = ()  # the places with a new agent
    # The rewards of agents with no slot: environment, agent, reward, and whether it has ended.
    unplaced: Sequence[tuple[int, Agent, float, bool]] = ()
    last_infos: Sequence[tuple[int, Info]] = ()  # of places that end with no observation
    times: Array | None = None  # [len(envs)], on their own clocks; NaN for one that has none
    # By default all happens at those times. These give each reward's place, amount and own time,
    # and the places that ended earlier.
    payments: Sequence[tuple[int, float, float]] | None = None
    end_times: Sequence[tuple[int, float]] = ()


class Arrivals(NamedTuple):
    """What has come from environments that answer in their own time."""

    going_on: Tick | None
    beginning: Tick | None
    lost: Sequence[int]  # those whose episodes will never end


class Terms(NamedTuple):
    """What such environments must hold their users' calls to, before those become ticks."""

    actor_of: Callable[[Agent, AgentSpaces], Any]  # it raises for an agent that nobody can play
    timed: bool  # whether each episode needs a clock
    drops_late: bool  # whether a reward may come after its agent's last step has closed
    # The columns "info/KEY" that an actor's learner reads, or None if it has no learner.
    columns_of: Callable[[Any], Sequence[str] | None] = lambda actor: None


class Envs(ABC):
    """`size` environments of one kind, which give ticks."""

    size: int
    agents: list[Agent]  # those that the environment declares; others may still appear
    single_agent: bool
    objects: list[Any]  # the user's environments that live in this process
    lockstep = False  # whether they can only step all at once
    arriving = False  # whether each answers in its own time, so that `arrived` replaces `step`
    faults: dict[str, int] = {}  # counts for the metrics, which their reader clears  # noqa: RUF012
    one_seed = False  # whether they take seeds only when all are reset
    must_mix: bool | None = None  # whether good play must be random; None if the game does not say
    mask_member: str | None = None  # a method or property that offers a mask, and is not read
    has_clock = False  # whether `times` can be asked
    frames: Frames | None = None  # where machine code can step them
    only_numbers = False  # whether a kept info may be a record of its numbers, and not a dict

    @abstractmethod
    def spaces(self, agent: Agent) -> AgentSpaces: ...

    def start(self, seed_of: SeedOf) -> None:  # noqa: B027
        """Do now whatever the next `reset` would do before it begins episodes."""

    @abstractmethod
    def reset(self, seed_of: SeedOf) -> Tick:
        """Begin an episode in every environment."""

    @abstractmethod
    def step(self, envs: Array, actions: Sequence[Actions]) -> Tick:
        """Step `envs`. At an end, the observations are the final ones."""

    @abstractmethod
    def restart(self, ended: Array, seed_of: SeedOf) -> Tick | None:
        """Follows each step while an episode is over. `ended` lists those that just ended.

        Returns the tick of the environments that begin an episode now, if any do.
        """

    def listen(self, terms: Terms) -> None:  # noqa: B027
        """Let `arriving` environments come."""

    def arrived(self, actions: Sequence[Actions], most: int) -> Arrivals | None:
        """Send `actions`, and wait for up to `most` steps. None ends the round early."""
        raise NotImplementedError

    def states(self, envs: Array) -> list[Any] | Array:
        """Each one's `state()`, or None where it has none; or else all as float32 [N, S]."""
        return [None] * len(envs)

    def times(self, envs: Array) -> Any:
        """What each one's `clock_time()` gives, unchecked."""
        raise NotImplementedError

    @abstractmethod
    def last_infos(self, envs: Array, whole: bool) -> Sequence[Mapping[Agent, Info]]:
        """For those whose episodes have just ended, the info with which each agent did.

        Unless they are wanted `whole`, they may hold only their numbers. No infos may be ().
        """

    @abstractmethod
    def call(self, method: MethodCall) -> list[Any]:
        """The answers of the user's environments."""

    def render(self) -> Any:
        """The first environment as a picture or as text, if it can draw itself."""
        return None

    @abstractmethod
    def close(self) -> None: ...


def checked_observations(
    spaces: AgentSpaces,
    places: Array,
    obs: Sequence[Tree] | Tree,
    infos: Sequence[Info],
    must_act: Any,
    keep_infos: bool,
    batched: bool = False,
) -> Observations:
    """From N observations or one batch of them, with N infos or none. Raises BadValueError."""
    seen = Observations(spaces, places, spaces.stack(obs, batched))
    if spaces.masks.in_obs or any(infos):
        seen.masks = spaces.legal(seen.obs, infos, must_act)
        if seen.masks is None:
            spaces.masks.require_named(infos, must_act)
        seen.infos = objects(infos) if keep_infos and any(infos) else None
    if spaces.masks.unread:
        spaces.masks.require_read(seen.masks, must_act)
    return seen


def checked_reward(reward: Any, index: int = 0) -> float:
    """Raises BadValueError."""
    try:
        amount = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        amount = math.nan
    if not abs(amount) <= 3e38:  # batches hold float32
        problem = f"is {reward!r:.60}, not one finite number"
        raise BadValueError(index, (), problem).within("the reward")
    return amount
