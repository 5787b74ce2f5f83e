"""The collector: asks actors for actions, steps environments, and writes their ticks to logs.

Training, evaluation and recording all sample through it. A tick costs it a few calls per actor.
Python meets a single agent only when that one joins, and when its episode ends.
"""

import itertools
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from everyturn.envs.making import make_envs
from everyturn.envs.sharing import Lease
from everyturn.envs.state import GlobalState
from everyturn.envs.tick import Actions, Agent, ContractError, Observations, Tick
from everyturn.errors import EnvError, UsageError, whole_number
from everyturn.experience import rules
from everyturn.experience.ids import Ids
from everyturn.experience.log import renewed_ids, renewed_ticks
from everyturn.experience.ticks import TickTable
from everyturn.experience.views import View
from everyturn.sampling.actors import Actor, Matchmaker, PolicyMapping
from everyturn.sampling.rollout import ActorLog, EpisodeResult, Rollout, UncreditedReward
from everyturn.sampling.writer import LogWriter
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array

MOST_ENVS = 100_000
MOST_IDLE_TICKS = 100_000
_NOBODY = np.zeros(0, np.int64)


@dataclass(slots=True)
class _Episode:
    eps_id: str
    number: int
    order: int
    mapping: PolicyMapping
    agent_at: dict[int, Agent] = field(default_factory=dict)
    actors: dict[Agent, str] = field(default_factory=dict)
    returns: dict[Agent, float] = field(default_factory=dict)  # but for what the slots still hold


class Collector:
    """Plays `num_envs` environments from `factory`, with one log for each actor.

    With `state`, it keeps the global state of each tick. `episode_seed` gives every reset a seed,
    from the episode's number; otherwise only each environment's first reset has one.
    """

    def __init__(
        self,
        factory: Callable[[], Any],
        matchmaker: Matchmaker,
        num_envs: int,
        seed: np.random.SeedSequence,
        *,
        views: Mapping[str, View] | None = None,
        late_rewards: bool = False,
        keep_infos: bool = True,
        state: bool = False,
        processes: int = 0,
        episode_seed: Callable[[int], int] | None = None,
    ) -> None:
        num_envs = whole_number("num_envs", num_envs, 1)
        if num_envs > MOST_ENVS:
            raise UsageError(f"num_envs can be {MOST_ENVS:,} at most, not {num_envs:,}.")
        processes = whole_number("processes", processes)
        self.envs = make_envs(factory, num_envs, keep_infos, late_rewards, processes)
        self.size, self.agents, self.spaces = self.envs.size, self.envs.agents, self.envs.spaces
        self._lease = Lease(self.envs.objects)
        self._matchmaker, self._views, self._late_rewards = matchmaker, views, late_rewards
        self._state = GlobalState(self.envs) if state else None

        for_envs, for_actors, for_ids = seed.spawn(3)
        self.rng, self._episode_seed = np.random.default_rng(for_actors), episode_seed
        # 31 bits suit every simulator.
        self._first_seeds = dict(enumerate((for_envs.generate_state(self.size) >> 1).tolist()))
        self._run_id = f"{int(for_ids.generate_state(1, np.uint64)[0]):016x}"
        self._begun = [0] * self.size

        self.writers: dict[int, LogWriter] = {}  # by their numbers in `rules.SLOT`
        self._numbers: dict[Actor, int] = {}
        self._touched = np.zeros(1, bool)
        self._ids, self._most_ids = Ids(), 0
        self.ticks: TickTable | None = None
        self._take_slots(np.zeros(0, rules.SLOT))
        self._clocks = np.zeros(self.size, rules.EPISODE)
        self._episodes: dict[int, _Episode] = {}
        self._all, self._ended = np.arange(self.size), np.zeros(self.size, np.int64)
        self._due: dict[int, Array] = {}  # the places that must act, by writer

        self.results: list[EpisodeResult] = []  # since the last cut
        self._uncredited: list[UncreditedReward] = []
        self._env_steps, self._clocks_at_cut = 0, dict[str, int]()
        self._running = self._warned = False
        self.before_restart: Callable[[], None] | None = None  # a last look at ended episodes
        self._owed = 0  # negative where dummy steps have put a vector environment out of step

    def _take_slots(self, slots: Array) -> None:
        self._slots, self._heads, self._owners = slots, slots["head"], slots["writer"]
        self._unpaid = np.zeros(len(slots), np.int64)

    def writer_of(self, actor: Actor) -> LogWriter:
        if actor not in self._numbers:
            number = next(each for each in itertools.count(1) if each not in self.writers)
            self.writers[number] = LogWriter(actor, self._views, self._ids)
            self._numbers[actor] = number
            self._touched = np.zeros(max(self.writers) + 1, bool)
        return self.writers[self._numbers[actor]]

    def sample(self, steps: int) -> Rollout:
        self.advance(steps)
        return self.cut()

    def advance(self, steps: int) -> None:
        """Step each environment, without cutting. After an error, it starts new episodes."""
        running, self._running = self._running, False
        try:
            if not running:
                self._start()
            self._owed += steps * self.size
            while self._owed > 0:
                playing = self._all
                if len(self._episodes) < self.size:  # the others take a dummy step
                    playing = np.array(sorted(self._episodes), np.int64)
                self._settle(self.envs.step(playing, self._act()), False)
                self._owed -= len(playing)
                self._env_steps += len(playing)
        except ContractError as error:
            raise error.at(self._clocks["now"].item(error.env) + 1) from None
        self._running = True

    def _start(self) -> None:
        """Reset every environment. The open steps of running episodes are dropped."""
        self._lease.take()
        self._owed, self._episodes, self._due = 0, {}, {}
        self._slots[:], self._clocks[:] = 0, (-1, 0, 0, 0, 0)
        self._settle(self.envs.reset(self._seed_of), True)

    def _seed_of(self, env: int) -> int | None:
        if self._episode_seed:
            return self._episode_seed(self._begun[env] * self.size + env)
        return self._first_seeds.pop(env, None)

    def _act(self) -> list[Actions]:
        due, self._due, actions = self._due, {}, []
        for number, places in due.items():
            writer = self.writers[number]
            sent = writer.act(self._heads[places], self.rng)
            actions.append(Actions(writer.actor.spaces, places, sent))
        return actions

    def _settle(self, tick: Tick, beginning: bool) -> None:
        """Write `tick`, and go on until each running episode has an agent that must act."""
        waiting = deque([(tick, beginning)])
        for _ in range(MOST_IDLE_TICKS):
            tick, beginning = waiting.popleft()
            ended, idle = self._write(tick, beginning)
            if len(ended) and self.before_restart:
                self.before_restart()
            resting = not beginning and len(self._episodes) < self.size
            if (len(ended) or resting) and (first := self.envs.restart(ended, self._seed_of)):
                waiting.append((first, True))
            if self.envs.lockstep:  # an idle one steps with the others, unless all are idle
                idle = _NOBODY if waiting or self._due else self._all
            if len(idle):
                waiting.append((self.envs.step(idle, []), False))
            if not waiting:
                return
        raise EnvError(f"The environment asked no agent to act in {MOST_IDLE_TICKS:,} steps.")

    def _write(self, tick: Tick, beginning: bool) -> tuple[Array, Array]:
        """Returns the environments whose episodes ended, and those in which nobody is due."""
        if (missing := tick.rewards.size - len(self._slots)) > 0:
            self._take_slots(np.concatenate([self._slots, np.zeros(missing, rules.SLOT)]))
        if self._state:
            self._keep_state(tick, self._state.of(tick, beginning))
        for env in tick.envs.tolist() if beginning else ():
            self._begin(env)
        for env, agent, reward in tick.unplaced:
            returns = self._episodes[env].returns
            returns[agent] = returns.get(agent, 0.0) + reward
            self._note_uncredited(env, agent, reward, self._clocks["now"].item(env) + 1)
        for place, agent, spaces in tick.joined:
            self._join(place, agent, spaces)

        flags = tick.terminated, tick.truncated, tick.all_terminated, tick.all_truncated
        events, over = rules.resolve_ends(
            self._slots, self._clocks, tick.envs, tick.rewards, *flags, self._touched, self._ended
        )
        ready, waiting = 0, [self._heads[place] for place, _ in tick.last_infos]
        for number, seen in self._by_writer(tick).items():
            ready += self._write_log(number, tick, seen, events)
        for step, (place, info) in zip(waiting, tick.last_infos, strict=True):
            self.writers[self._owners[place]].store_last_info(step, info)
        ended = self._ended[:over].copy() if over else _NOBODY
        for env in ended.tolist():
            self._finish(env)
        if ready + over == len(tick.envs):
            return ended, _NOBODY
        return ended, np.setdiff1d(tick.envs[self._clocks["due"][tick.envs] == 0], ended)

    def _by_writer(self, tick: Tick) -> dict[int, Observations | None]:
        """The writers that this tick concerns, each with its agents' observations."""
        found: dict[int, Observations | None] = {}
        if len(self.writers) == 1:
            return dict.fromkeys(self.writers, tick.observations[0] if tick.observations else None)
        for seen in tick.observations:
            owners = self._owners[seen.places]
            numbers = dict.fromkeys(owners.tolist())
            found |= {n: seen.part(owners == n) if len(numbers) > 1 else seen for n in numbers}
        for number in self._touched[1:].nonzero()[0].tolist():
            found.setdefault(number + 1)
        self._touched[:] = False
        return {number: seen for number, seen in found.items() if number in self.writers}

    def _write_log(self, number: int, tick: Tick, seen: Observations | None, events: int) -> int:
        """Returns in how many more environments an agent is due."""
        writer = self.writers[number]
        log, places = writer.log, _NOBODY if seen is None else seen.places
        log.reserve(len(places) + events, events)
        log.ticks, start, due = self.ticks, log.size, np.empty(len(places), np.int64)
        log.size, dues, unpaid, ready = rules.write_tick(
            *(log.rows, start, log.payments, number, self._slots, self._clocks),
            *(tick.envs, tick.rewards, places, self._late_rewards, due, self._unpaid),
        )
        if seen is not None:
            writer.store(slice(start, start + len(places)), seen)
        if log.size > start + len(places):
            log.repeat(slice(start + len(places), log.size))
        if dues and number in self._due:
            self._due[number] = due = np.concatenate([self._due[number], due[:dues]])
            if self.envs.single_agent:  # a restart does not change whose draw comes first
                due.sort()
        elif dues:
            self._due[number] = due[:dues]
        for place in self._unpaid[:unpaid].tolist() if unpaid else ():
            slot, env = divmod(place, self.size)
            agent, now = self._episodes[env].agent_at[place], self._clocks["now"].item(env)
            self._note_uncredited(env, agent, tick.rewards.item(env, slot), now)
        return ready

    def _keep_state(self, tick: Tick, state: Array) -> None:
        observers = np.zeros(tick.rewards.shape, bool)
        for seen in tick.observations:
            observers.T.flat[seen.places] = True
        self.ticks = self.ticks or TickTable(state.shape[1])
        self._clocks["joint"][tick.envs] = self.ticks.append(state, observers[tick.envs])

    def _begin(self, env: int) -> None:
        count = self._begun[env]
        self._begun[env], number = count + 1, count * self.size + env
        eps_id, mapping = f"{self._run_id}-{env}-{count}", self._matchmaker(number, self.rng)
        self._episodes[env] = _Episode(eps_id, number, env << 32 | count, mapping)

    def _join(self, place: int, agent: Agent, spaces: AgentSpaces) -> None:
        episode = self._episodes[place % self.size]
        actor = episode.mapping(agent, spaces)
        if actor not in self._numbers:
            self.writer_of(actor)
        if place in episode.agent_at:
            episode.returns[episode.agent_at[place]] += self._slots["total"].item(place)
        codes = self._ids.code(episode.eps_id), self._ids.code(agent)
        who = episode.order, len(episode.actors), *codes
        self._slots[place] = 0, 0.0, *who, self._numbers[actor], 0, 1
        episode.agent_at[place], episode.actors[agent] = agent, actor.name
        episode.returns.setdefault(agent, 0.0)

    def _finish(self, env: int) -> None:
        episode, slots = self._episodes.pop(env), self._slots[env :: self.size]
        totals = slots["total"].tolist()
        for place, agent in episode.agent_at.items():
            episode.returns[agent] += totals[place // self.size]
        now, *_, terminated = self._clocks.item(env)
        self.results.append(
            EpisodeResult(
                episode.eps_id,
                episode.number,
                now,
                bool(terminated),
                episode.returns,
                episode.actors,
            )
        )
        slots[:], self._clocks[env] = 0, (-1, 0, 0, 0, 0)

    def _note_uncredited(self, env: int, agent: Agent, reward: float, now: int) -> None:
        episode = self._episodes[env]
        self._uncredited.append(UncreditedReward(episode.eps_id, agent, now, reward))
        if agent in episode.actors and not (self._warned or self._late_rewards):
            self._warned = True
            warnings.warn(
                f"Agent {agent!r} was paid {reward} after its end. That counts in its "
                "return, but no step learns from it. With late_rewards=True, an agent's last "
                "step stays open until the episode ends.",
                stacklevel=2,
            )

    def cut(self) -> Rollout:
        """Hand over the logs, and go on with successors that hold the open steps and history."""
        parts = []
        for number, writer in list(self.writers.items()):
            parts.append(ActorLog(writer.actor.name, writer.log, writer.views))
            places = (self._owners == number).nonzero()[0]
            writer.log, self._heads[places] = writer.log.cut(self._heads[places], writer.history)
            if writer.actor.transient and not len(places):
                del self.writers[number], self._numbers[writer.actor]
        logs = [writer.log for writer in self.writers.values()]
        if len(self._ids) > self._most_ids:
            self._ids = renewed_ids(self._ids, logs, self._slots)
            self._most_ids = 2 * len(self._ids) + 16
        self.ticks = self.ticks and renewed_ticks(self.ticks, logs)
        before, now = self._clocks_at_cut, self._clocks["now"].tolist()
        self._clocks_at_cut = after = {x.eps_id: now[env] for env, x in self._episodes.items()}
        events = self._env_steps, self.results, self._uncredited
        self._env_steps, self.results, self._uncredited = 0, [], []
        return Rollout(parts, *events, before, after, self.envs.single_agent)

    def restart(self, count: int) -> None:
        """Drop the running episodes, and number the next as if each environment had had `count`."""
        self._running, self._begun = False, [count] * self.size

    def close(self) -> None:
        self._running = False
        self._lease.release()
        if not self._lease.contested():  # or else they are someone else's to close
            self.envs.close()
