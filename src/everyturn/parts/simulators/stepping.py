"""One copy's reset and step: the calls of a simulator's methods, and the checks of their results.

These classes are compiled as a user's are, and run uncompiled too. Their fields are those of the
record that `program.py` lays out. What tells a step who is in the episode changes only after the
last check, so a step that failed can be run again from the state `before`.
"""

from typing import TYPE_CHECKING, Any

from everyturn.errors import EnvError
from everyturn.parts.simulators.draws import scrambled
from everyturn.parts.simulators.outputs import FormError, actions_of, store, tuple_length

RESET_FORM = "reset() must return nothing. The first observation comes from observation()"
STEP_FORM = (
    "step() must return (reward, terminated) or (reward, terminated, truncated). The observation "
    "comes from observation(), and the info from info()"
)


class Agents:
    """For an environment with `possible_agents`, whose methods take an agent's index."""

    next_seed: int  # of the next episode, or -1 for the one that follows from its number

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def reset(self) -> None:
        self.stepping, self.blamed, self.clock = False, -1, 0
        number = self.episodes * self.copy_count + self.index
        seed = self.next_seed if self.next_seed >= 0 else scrambled(self.run_seed) + number
        for i in range(len(self.state)):
            self.state[i] = self.initial[i]
        self.state[0] = self.first_counter = scrambled(seed)
        self.all_terminated = self.all_truncated = False
        for agent in range(len(self.acts)):
            self.joined[agent] = self.ended[agent] = False
            self.terminated[agent] = self.truncated[agent] = False
            self.rewards[agent] = 0
        if self.sim.reset(self.rng) is not None:
            raise FormError(RESET_FORM, "state")
        self._show()
        self._go_on()
        self.episodes += 1
        self.next_seed = -1

    def step(self) -> None:
        self.stepping, self.blamed = True, -1
        for i in range(len(self.state)):
            self.before[i] = self.state[i]
        self._move()
        if self.clock + 1 >= self.limit:
            self.all_truncated = True
        self._show()
        self._go_on()
        self.clock += 1

    def _move(self) -> None:
        outcome = self.sim.step(actions_of(self), self.rng)
        if not 2 <= tuple_length(outcome) <= 3:
            raise FormError(STEP_FORM, "outcome")
        store(self, "outcome", 0, outcome)
        terminated = truncated = True
        for agent in range(len(self.acts)):
            terminated &= self.terminated[agent]
            truncated &= self.truncated[agent]
        self.all_terminated, self.all_truncated = terminated, truncated
        for agent in range(len(self.acts)):
            self.terminated[agent] &= not terminated
            self.truncated[agent] &= not (terminated or truncated)

    def _show(self) -> None:
        for agent in range(len(self.acts)):
            self.blamed = agent
            self.observes[agent] = not self.ended[agent] and self._observes(agent)
            if self.observes[agent]:
                self._observe(agent)
                self._mask(agent)
        self.blamed = -1

    def _go_on(self) -> None:
        store(self, "state", 0, None)
        for agent in range(len(self.acts)):
            if self.observes[agent] or (self.joined[agent] and not self.ended[agent]):
                self.blamed = agent
                self._numbers(agent)
        self.blamed = -1
        self._global_state()
        self._time()
        for agent in range(len(self.acts)):
            self.joins[agent] = self.observes[agent] and not self.joined[agent]
            self.joined[agent] |= self.observes[agent]
            self.ends[agent] = self._ending(agent) and self.joined[agent] and not self.ended[agent]
            self.ended[agent] |= self.ends[agent]
            self.acts[agent] = self.observes[agent] and not self.ends[agent]

    def _ending(self, agent: int) -> bool:
        over = self.all_terminated or self.all_truncated
        return over or self.terminated[agent] or self.truncated[agent]

    def _mask(self, agent: int) -> None:
        """From the mask as it was given, in any of its forms, to the flat one."""
        self._ask_for_mask(agent)
        self.given_mask[0] = 1  # for the options that nothing masks
        for i in range(len(self.mask_sources)):
            self.mask[agent, i] = self.given_mask[self.mask_sources[i]] != self.mask_bans[i]
        for choice in range(0 if self._ending(agent) else len(self.choice_starts) - 1):
            possible = False
            for i in range(self.choice_starts[choice], self.choice_starts[choice + 1]):
                possible |= self.mask[agent, i]
            if not possible:
                raise EnvError("action_mask is empty: it allows no legal action")

    def _observes(self, agent: int) -> bool:
        return bool(self.sim.observes(agent))

    def _observe(self, agent: int) -> None:
        store(self, "obs", agent, self.sim.observation(agent))

    def _fill(self, agent: int) -> None:
        store(self, "blank", agent, 0)
        self.sim.observe(agent, self.obs0[agent])
        store(self, "obs", agent, None)

    def _ask_for_mask(self, agent: int) -> None:
        store(self, "mask", agent, self.sim.action_mask(agent))

    def _numbers(self, agent: int) -> None:
        store(self, "numbers", agent, self.sim.info(agent))

    def _global_state(self, _: int = 0) -> None:
        store(self, "global_state", 0, self.sim.global_state())

    def _time(self, _: int = 0) -> None:
        store(self, "clock_time", 0, self.sim.clock_time())

    def _nothing(self, _: int = 0) -> bool:
        """It stands in where the simulator lacks a method."""
        return True


class OneAgent(Agents):
    def _observe(self, agent: int) -> None:
        store(self, "obs", agent, self.sim.observation())

    def _fill(self, agent: int) -> None:
        store(self, "blank", agent, 0)
        self.sim.observe(self.obs0[agent])
        store(self, "obs", agent, None)

    def _ask_for_mask(self, agent: int) -> None:
        store(self, "mask", agent, self.sim.action_mask())

    def _numbers(self, agent: int) -> None:
        store(self, "numbers", agent, self.sim.info())


class Players(Agents):
    """For an `et.Game`. `obs0` is the mask, and `obs1` the observation.

    Search calls `play` and `look` alone.
    """

    def play(self) -> None:
        self._play(self.action0[0])
        self.look()

    def _move(self) -> None:
        action = self.action0[self.sim.mover]
        if not (0 <= action < self.mask.shape[1] and self.mask[self.sim.mover, action]):
            raise EnvError("the mover's action is not one of legal_actions()")
        self._play(action)

    def _play(self, action: int) -> None:
        store(self, "outcome", 0, self.sim.play(int(action), self.rng))
        total = largest = 0.0
        for seat in range(len(self.rewards)):
            total += self.rewards[seat]
            largest = max(largest, abs(self.rewards[seat]))
        if self.zero_sum and abs(total) > 1e-6 * largest:
            raise EnvError("zero_sum is set, but the rewards of play() do not add up to 0")

    def look(self) -> None:
        """Only the mover observes, and nobody where the game is over."""
        mover, players, going = self.sim.mover, len(self.observes), False
        seat = mover if 0 <= mover < players else 0
        for action in range(self.mask.shape[1]):
            self.mask[seat, action] = self.obs0[seat, action] = False
        for legal in self.sim.legal_actions():
            if not 0 <= legal < self.mask.shape[1]:
                raise EnvError("legal_actions() gave an action that is not below num_actions")
            if self.mask[seat, legal]:
                raise EnvError("legal_actions() must list each action once, and give no mask")
            self.mask[seat, legal] = self.obs0[seat, legal] = going = True
        if going and seat != mover:
            raise EnvError("mover is not a seat below num_players")
        for each in range(players):
            self.observes[each] = going and each == seat
        self.all_terminated = not going
        if going:
            self._observe(seat)

    def _show(self) -> None:
        self.look()
        if self.all_terminated:
            if not self.stepping:
                raise EnvError("legal_actions() is empty after reset()")
            self._show_the_end()

    def _show_the_end(self) -> None:
        for seat in range(len(self.observes)):
            store(self, "final", seat, self.sim.final_observation(seat))
            self.observes[seat] = True
            for action in range(self.mask.shape[1]):
                self.mask[seat, action] = self.obs0[seat, action] != 0

    def _observe(self, agent: int) -> None:
        store(self, "obs", agent, self.sim.observation())

    def _fill(self, agent: int) -> None:
        store(self, "blank", agent, 0)
        self.sim.observe(self.obs1[agent])
        store(self, "obs", agent, None)
