"""The collector: asks actors for actions, steps environments, and writes their ticks to logs.

Training, evaluation and recording all sample through it. A tick costs it a few calls per actor.
Python meets a single episode only to name it and to ask who plays each of its agents.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor, MappingForEpisode, PolicyMapping
from everyturn.core.collecting.hooks import Hook, numbers_from
from everyturn.core.collecting.results import AgentsWithoutSlot, Ended, Results
from everyturn.core.collecting.rollout import ActorLog, Rollout, UncreditedReward
from everyturn.core.collecting.timekeeping import Timekeeper, checked_times
from everyturn.core.collecting.writer import LogWriter
from everyturn.core.envs.infos import means_of, numbers_in
from everyturn.core.envs.making import make_envs
from everyturn.core.envs.mask_members import require_mask
from everyturn.core.envs.methods import MethodCall
from everyturn.core.envs.sharing import EnvsInUse
from everyturn.core.envs.state import GlobalState
from everyturn.core.envs.tick import Actions, Agent, ContractError, Observations, Tick
from everyturn.core.experience import rules
from everyturn.core.experience.columns import TIME
from everyturn.core.experience.ids import Ids
from everyturn.core.experience.log import renewed_ids, renewed_ticks
from everyturn.core.experience.ticks import TickTable
from everyturn.core.experience.views import View
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array
from everyturn.errors import EnvError, UsageError, whole_number

MOST_ENVS = 100_000
MOST_IDLE_TICKS = 100_000
_LONGEST_UNSEEN = 1000  # ticks in which an undeclared id may be paid before it observes
_NOBODY = np.zeros(0, np.int64)
_FOR_EVER = 2**62  # ticks


class Collector:
    """Plays `num_envs` environments from `factory`, with one log for each actor.

    With `state`, it keeps the global state of each tick. `episode_seed` gives every reset a seed,
    from the episode's number; otherwise only each environment's first reset has one.

    `late_rewards` is the number of ticks after an agent's end whose rewards reach its last step,
    and a later reward is an error. True sets no limit. False credits such rewards to no step.
    """

    _compile: bool | None = False  # its actors, as in `LogWriter`

    def __init__(
        self,
        factory: Callable[[], Any],
        matchmaker: MappingForEpisode,
        num_envs: int,
        seed: np.random.SeedSequence,
        *,
        views: Mapping[str, View] | None = None,
        late_rewards: bool | int = rules.LATE_REWARDS,
        keep_infos: bool = True,
        state: bool = False,
        processes: int = 0,
        episode_seed: Callable[[int], int] | None = None,
        hooks: Sequence[Hook] = (),
    ) -> None:
        num_envs = whole_number("num_envs", num_envs, 1)
        if num_envs > MOST_ENVS:
            raise UsageError(f"num_envs can be {MOST_ENVS:,} at most, not {num_envs:,}.")
        processes = whole_number("processes", processes)
        self._patience, self._drops_late = _patience(late_rewards), late_rewards is False
        self._in_use = EnvsInUse()
        self.envs = make_envs(
            factory, num_envs, keep_infos, self._patience, processes, self._in_use
        )
        self.size, self.agents, self.spaces = self.envs.size, self.envs.agents, self.envs.spaces
        self.per_tick = num_envs if self.envs.arriving else self.size  # steps, for `advance`
        self.lost: list[str] = []  # episodes that will never end, until their reader clears them
        self._matchmaker, self._views = matchmaker, views
        self._state, self._hooks = GlobalState(self.envs) if state else None, hooks

        for_envs, for_actors, for_ids = seed.spawn(3)
        self.rng, self._episode_seed = np.random.default_rng(for_actors), episode_seed
        self._noise_seed = int(for_actors.spawn(1)[0].generate_state(1, np.uint64)[0] >> 1) | 1
        # 31 bits suit every simulator.
        self._first_seeds = dict(enumerate((for_envs.generate_state(self.size) >> 1).tolist()))
        self._run_id = f"{int(for_ids.generate_state(1, np.uint64)[0]):016x}"
        self._begun = np.zeros(self.size, np.int64)

        self.writers: dict[int, LogWriter] = {}  # by their numbers in `rules.SLOT`
        self._numbers: dict[Actor, int] = {}
        self._names: dict[int, str] = {}  # replaced at each change, since results share it
        self._touched = np.zeros(1, bool)
        self._ids, self._most_ids = Ids(), 0
        self.ticks: TickTable | None = None
        self._take_slots(np.zeros(0, rules.SLOT))
        self._clocks = np.zeros(self.size, rules.EPISODE)
        self._now, self._codes = self._clocks["now"], self._clocks["episode"]
        self._orders = self._clocks["order"]
        self._now[:], self._resting = -1, self.size  # how many have no episode
        self._times = Timekeeper(self.size)
        self._mappings: dict[int, PolicyMapping] = {}
        self._without_slot: dict[int, AgentsWithoutSlot] = defaultdict(AgentsWithoutSlot)
        self._all, self._ended = np.arange(self.size), np.zeros(self.size, np.int64)
        self._due: dict[int, Array] = {}  # the places that must act, by writer

        self.results = Results()  # since the last cut
        self._uncredited: list[UncreditedReward] = []
        self._env_steps, self._clocks_at_cut = 0, dict[str, int]()
        self._running = False
        self.before_restart: Callable[[], None] | None = None  # a last look at ended episodes
        self._owed = 0  # negative where dummy steps have put a vector environment out of step

    def _take_slots(self, slots: Array) -> None:
        self._slots, self._heads, self._owners = slots, slots["head"], slots["writer"]
        self._unpaid = np.zeros(len(slots), np.int64)

    def writer_of(self, actor: Actor) -> LogWriter:
        if actor not in self._numbers:
            number = next(each for each in itertools.count(1) if each not in self.writers)
            self.writers[number] = LogWriter(
                actor.playing_in(self.envs), self._views, self._ids, self._noise_seed, self._compile
            )
            self._numbers[actor], self._names = number, self._names | {number: actor.name}
            self._touched = np.zeros(max(self.writers) + 1, bool)
        return self.writers[self._numbers[actor]]

    def call(self, method: MethodCall) -> list[Any]:
        if not self._running:  # or else the start would undo the call
            self._in_use.take()
            self.envs.start(self._seed_of)
        return self.envs.call(method)

    def sample(self, steps: int) -> Rollout:
        self.advance(steps)
        return self.cut()

    def advance(self, steps: int) -> None:
        """Step each environment, without cutting. After an error, it starts new episodes."""
        running, self._running = self._running, False
        try:
            if not running:
                self._start()
            self._owed += steps * self.per_tick
            self._take_arrivals() if self.envs.arriving else self._take_steps()
        except ContractError as error:
            raise self._placed(error) from None
        self._running = True

    def _placed(self, error: ContractError) -> EnvError:
        return error.at(self._now.item(error.env) + 1)

    def _take_steps(self) -> None:
        while self._owed > 0:
            playing = self._playing()
            self._settle(self.envs.step(playing, self._act()), False)
            self._count(len(playing))

    def _take_arrivals(self) -> None:
        while self._owed > 0 and (news := self.envs.arrived(self._act(), self._owed)):
            if news.going_on:
                self._write(news.going_on, False)
                self._count(len(news.going_on.envs))
            if news.beginning:
                self._write(news.beginning, True)
            for env in (env for env in news.lost if self._now[env] >= 0):
                self._lose(env)
        self._owed = 0

    def _lose(self, env: int) -> None:
        """Truncate an episode at its last whole steps. It has no result."""
        slots = self._slots[env :: self.size]
        for slot in slots[slots["head"] != 0]:
            rules.give_up(self.writers[slot["writer"]].log.rows, slot["head"], slot["live"])
        self.lost.append(self._ids.values[self._codes[env]])
        self._without_slot.pop(self._orders.item(env), None)
        slots[:], self._clocks[env], self._now[env], self._resting = 0, 0, -1, self._resting + 1

    def _playing(self) -> Array:
        """The others rest, and take a dummy step."""
        return (self._now >= 0).nonzero()[0] if self._resting else self._all

    def _count(self, steps: int) -> None:
        self._owed -= steps
        self._env_steps += steps

    def _start(self) -> None:
        """Reset every environment. The open steps of running episodes are dropped."""
        self._in_use.take()
        self._owed, self._resting, self._due = 0, self.size, {}
        self._slots[:], self._clocks[:], self._now[:] = 0, 0, -1
        self._without_slot.clear()
        first = self.envs.reset(self._seed_of)
        if self.envs.mask_member:
            require_mask(self.envs.mask_member, first)
        self._settle(first, True)

    def _seed_of(self, env: int) -> int | None:
        if self._episode_seed:
            return self._episode_seed(self._begun.item(env) * self.size + env)
        return self._first_seeds.pop(env, None)

    def _act(self) -> list[Actions]:
        due, self._due, actions = self._due, {}, []
        for number, places in due.items():
            writer = self.writers[number]
            sent = writer.act(self._heads[places], self.rng)
            actions.append((writer.actor.spaces, places, sent))
        return actions

    def _settle(self, tick: Tick, beginning: bool) -> None:
        """Write `tick`, and go on until each running episode has an agent that must act."""
        waiting: list[tuple[Tick, bool]] = []
        for _ in range(MOST_IDLE_TICKS):
            ended, idle = self._write(tick, beginning)
            restarts = self._resting and (len(ended) or not beginning)
            if restarts and (first := self.envs.restart(ended, self._seed_of)):
                waiting.append((first, True))
            if self.envs.lockstep:  # an idle one steps with the others, unless all are idle
                idle = _NOBODY if waiting or self._due else self._all
            if len(idle):
                waiting.append((self.envs.step(idle, []), False))
            if not waiting:
                return
            tick, beginning = waiting.pop(0)
        raise EnvError(f"The environment asked no agent to act in {MOST_IDLE_TICKS:,} steps.")

    def _write(self, tick: Tick, beginning: bool) -> tuple[Array, Array]:
        """Returns the environments whose episodes ended, and those in which nobody is due."""
        if (missing := tick.rewards.size - len(self._slots)) > 0:
            self._take_slots(np.concatenate([self._slots, np.zeros(missing, rules.SLOT)]))
        if self._state:
            self._keep_state(tick, self._state.of(tick, beginning))
        if self.envs.has_clock:
            tick.times = checked_times(self.envs.times(tick.envs), tick.envs)
        if timed := tick.times is not None:
            self._times.note(tick, beginning)
        if beginning:
            self._begin(tick.envs)
        for env, agent, reward, late in tick.unplaced:
            others, now = self._without_slot[self._orders.item(env)], self._now.item(env) + 1
            waited = 0 if late else now - others.first_paid.setdefault(agent, now)
            if waited > _LONGEST_UNSEEN and self.agents and agent not in self.agents:
                raise self._stranger(agent, f"in the {waited:,} steps since its first reward")
            others.pay(agent, reward)
            self._note_uncredited(self._codes.item(env), agent, reward, now, late)
        if tick.joined:
            self._join(tick.joined)

        flags = tick.terminated, tick.truncated, tick.all_terminated, tick.all_truncated
        events, over = rules.resolve_ends(
            self._slots,
            self._clocks,
            tick.envs,
            tick.rewards,
            *flags,
            self._patience,
            self._touched,
            self._ended,
        )
        ready, ended, last = 0, _NOBODY, []
        if timed and not self.envs.single_agent:  # whose rewards all come as its steps close
            self._pay_timed(self._times.payments(tick), tick.rewards)
        early = [(self._owners[x], self._heads[x], t) for x, t in tick.end_times] if timed else ()
        for place, info in tick.last_infos:
            last.append((self.writers[self._owners[place]], self._heads[place], info))
        for number, seen in self._by_writer(tick):
            ready += self._write_log(number, tick, seen, events)
        for writer, step, info in last:
            writer.store_last_info(step, info)
        for number, step, time in early:
            log = self.writers[number].log
            log.extras[TIME][log.next[step]] = time
        if over:
            self._finish(ended := self._ended[:over].copy(), timed)
        if ready + over == len(tick.envs):
            return ended, _NOBODY
        return ended, np.setdiff1d(tick.envs[self._clocks["due"][tick.envs] == 0], ended)

    def _pay_timed(self, paid: Array, rewards: Array) -> None:
        for number, writer in self.writers.items() if len(paid) else ():
            (log := writer.log).reserve(0, len(paid))
            rules.pay_timed(
                log.rows, log.payments, number, self._slots, self._clocks, paid, rewards
            )

    def _by_writer(self, tick: Tick) -> list[tuple[int, Observations | None]]:
        """The writers that this tick concerns, each with its agents' observations."""
        if len(self.writers) == 1:
            (only,) = self.writers
            return [(only, tick.observations[0] if tick.observations else None)]
        found: dict[int, Observations | None] = {}
        for seen in tick.observations:
            owners = self._owners[seen.places]
            numbers = dict.fromkeys(owners.tolist())
            found |= {n: seen.part(owners == n) if len(numbers) > 1 else seen for n in numbers}
        for number in self._touched[1:].nonzero()[0].tolist():
            found.setdefault(number + 1)
        self._touched[:] = False
        return [(number, seen) for number, seen in found.items() if number in self.writers]

    def _write_log(self, number: int, tick: Tick, seen: Observations | None, events: int) -> int:
        """Returns in how many more environments an agent is due."""
        writer = self.writers[number]
        log, places = writer.log, _NOBODY if seen is None else seen.places
        log.ticks, start, count = self.ticks, log.size, len(places)
        log.reserve(count + events, 0 if self.envs.single_agent else events)  # it never waits
        log.size, dues, unpaid, ready = rules.write_tick(
            log.rows,
            start,
            log.payments,
            number,
            self._slots,
            self._clocks,
            tick.envs,
            tick.rewards,
            places,
            self._unpaid,
        )
        if seen is not None:
            writer.store(slice(start, start + count), seen)
        if log.size > start + count:
            log.repeat(slice(start + count, log.size))
        if tick.times is not None:
            self._times.stamp(log, slice(start, log.size))
        due = places if dues == count else places[self._slots["live"][places] != 0]
        if dues and number in self._due:
            self._due[number] = due = np.concatenate([self._due[number], due])
            if self.envs.single_agent:  # a restart does not change whose draw comes first
                due.sort()
        elif dues:
            self._due[number] = due
        for place in self._unpaid[:unpaid].tolist() if unpaid else ():
            slot, env = divmod(place, self.size)
            agent, now = self._ids.values[self._slots["agent"][place]], self._now.item(env)
            late = now > self._slots["closes"][place]  # or else it ended without ever acting
            reward = tick.rewards.item(env, slot)
            self._note_uncredited(self._codes.item(env), agent, reward, now, late)
        return ready

    def _keep_state(self, tick: Tick, state: Array) -> None:
        observers = np.zeros(tick.rewards.shape, bool)
        for seen in tick.observations:
            observers.T.flat[seen.places] = True
        self.ticks = self.ticks or TickTable(state.shape[1])
        self._clocks["joint"][tick.envs] = self.ticks.append(state, observers[tick.envs])

    def _begin(self, envs: Array) -> None:
        for env in envs.tolist():
            count = self._begun.item(env)
            self._begun[env] = count + 1
            self._mappings[env] = self._matchmaker(count * self.size + env, self.rng)
            self._orders[env] = order = env << 32 | count
            self._codes[env] = self._code_of(order)
        self._resting -= len(envs)

    def _code_of(self, order: int) -> int:
        return self._ids.code(f"{self._run_id}-{order >> 32}-{order & 0xFFFFFFFF}")

    def _join(self, joined: Sequence[tuple[int, Agent, AgentSpaces]]) -> None:
        joiners: list[int] = []
        for place, agent, spaces in joined:
            actor = self._mappings[place % self.size](agent, spaces)
            if actor not in self._numbers:
                self.writer_of(actor)
            if self._owners[place]:
                self._vacate(place)
            joiners += place, self._ids.code(agent), self._numbers[actor]
        rules.seat(self._slots, self._clocks, np.array(joiners).reshape(-1, 3))

    def _vacate(self, place: int) -> None:
        slot = self._slots[place]
        others = self._without_slot[self._orders.item(place % self.size)]
        agent = self._ids.values[slot["agent"]]
        others.pay(agent, slot["total"].item())
        others.played.append((slot["rank"].item(), agent, self._names[slot["writer"]]))

    def _finish(self, envs: Array, timed: bool) -> None:
        episodes = np.empty(len(envs), rules.EPISODE)
        slots = np.empty((len(envs), len(self._slots) // self.size), rules.SLOT)
        rules.finish(self._slots, self._clocks, envs, episodes, slots)
        ended = self._ended_with(episodes, slots, [])
        if timed:
            ended = ended._replace(elapsed=self._times.elapsed(envs))
        if ended.without_slot and self.agents:
            self._refuse_strangers(ended)
        infos = self.envs.last_infos(envs, bool(self._hooks))
        if self._hooks or any(infos):
            infos = infos or [{}] * len(envs)
            numbers = [means_of(map(numbers_in, each.values())) for each in infos]
            for i, each in enumerate(numbers) if self._hooks else ():
                each |= numbers_from(self._hooks, ended.result(i), infos[i])
            ended.numbers.extend(numbers)
        self.results.add(ended)
        self._resting += len(envs)
        if self.before_restart:
            self.before_restart()

    def _ended_with(self, episodes: Array, slots: Array, numbers: list[Any]) -> Ended:
        known = self._without_slot
        others = (
            {x: known.pop(x) for x in known.keys() & episodes["order"].tolist()} if known else {}
        )
        return Ended(episodes, slots, others, self._ids, self._names, self.size, numbers)

    def _refuse_strangers(self, ended: Ended) -> None:
        """Until its episode ends, an id that was paid may still be that of a newcomer."""
        declared = set(self.agents)
        for order, others in ended.without_slot.items():
            if strangers := others.returns.keys() - declared:
                index = ended.episodes["order"].tolist().index(order)
                for agent in strangers - ended.result(index).actors.keys():
                    raise self._stranger(agent, "in that episode")

    def _stranger(self, agent: Agent, when: str) -> EnvError:
        return EnvError(
            f"The environment paid {agent!r}, which never observed {when} and is none of its "
            f"agents, {self.agents!r:.100}. No step can learn from that reward. Correct the id, "
            "or add it to possible_agents."
        )

    def _note_uncredited(
        self, code: int, agent: Agent, reward: float, now: int, late: bool
    ) -> None:
        if late and not self._drops_late:
            raise UsageError(
                f"Agent {agent!r} was paid {reward} at step {now:,} of its episode, more than "
                f"late_rewards={self._patience} steps after its end, when its last step had "
                "closed. Raise late_rewards, or set it to True to wait until the episode ends. "
                "With False, no step learns from a reward after its agent's end."
            )
        self._uncredited.append(UncreditedReward(self._ids.values[code], agent, now, reward))

    def cut(self) -> Rollout:
        """Hand over the logs, and go on with successors that hold the open steps and history."""
        return self._rollout(self._cut_logs())

    def _cut_logs(self) -> list[ActorLog]:
        parts = []
        for number, writer in list(self.writers.items()):
            places = (self._owners == number).nonzero()[0]
            log, self._heads[places] = writer.cut(self._heads[places])
            parts.append(writer.part(log))
            if writer.actor.transient and not len(places):
                del self.writers[number]
                self._numbers = {actor: n for actor, n in self._numbers.items() if n != number}
        logs = [writer.log for writer in self.writers.values()]
        if len(self._ids) > self._most_ids:
            self._ids = renewed_ids(self._ids, logs, self._slots, self._clocks)
            self._most_ids = 2 * len(self._ids) + 16
        self.ticks = self.ticks and renewed_ticks(self.ticks, logs)
        return parts

    def _rollout(self, parts: list[ActorLog]) -> Rollout:
        before, ids, alone = self._clocks_at_cut, self._ids.values, self.envs.single_agent
        running = zip(self._codes.tolist(), self._now.tolist())  # noqa: B905 (a keyword is slow)
        self._clocks_at_cut = after = {ids[code]: now for code, now in running if now >= 0}
        rollout = Rollout(
            parts, self._env_steps, self.results, self._uncredited, before, after, alone
        )
        self._env_steps, self.results, self._uncredited = 0, Results(), []
        return rollout

    def restart(self, count: int) -> None:
        """Drop the running episodes, and number the next as if each environment had had `count`."""
        self._running, self._begun[:] = False, count

    def close(self) -> None:
        self._running = False
        self._in_use.release()
        if not self._in_use.contested():  # or else they are someone else's to close
            self.envs.close()


def _patience(late_rewards: bool | int) -> int:
    """For how many ticks after its end an agent's last step stays open."""
    if isinstance(late_rewards, bool):
        return _FOR_EVER if late_rewards else 0
    return min(whole_number("late_rewards, if not True or False,", late_rewards), _FOR_EVER)
