"""The actor of a server: a policy that can be exchanged, and explores by a stated amount."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor, Choice
from everyturn.core.experience.columns import LOGP
from everyturn.core.experience.log import Log
from everyturn.core.models.actions import CONTINUOUS, DISCRETE
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.layout import Array, tree_map
from everyturn.errors import UsageError


class Exploring(Actor):
    """Each discrete entry of the greedy action is random with the probability `epsilon`, and each
    Box entry gets normal `noise`, in the model's units. With neither, the policy samples if it is
    to `explore`. `refuse` gets each environment that the policy cannot answer, with the error.
    """

    def __init__(
        self,
        policy: Policy,
        explore: bool | None,
        epsilon: float,
        noise: float,
        refuse: Callable[[int, Exception], None],
    ) -> None:
        super().__init__(policy.name, policy.spaces)
        code = policy.actions
        problems = {
            f"--epsilon is from 0 to 1, not {epsilon}.": not 0 <= epsilon <= 1,
            f"--noise is a number from 0, not {noise}.": not 0 <= noise < math.inf,
            "--epsilon needs a discrete action. Give --noise.": epsilon and not code.logits,
            "--noise needs a Box action. Give --epsilon.": noise and not code.continuous,
            "--epsilon and --noise change the greedy action. Leave out --explore.": explore
            and (epsilon or noise),
            "The parts of this action depend on each other, so it takes only --explore.": (
                (epsilon or noise) and code.masks.tables
            ),
        }
        for problem in (message for message, found in problems.items() if found):
            raise UsageError(problem)
        self.sampled, self.outputs = policy.sampled, policy.outputs
        self.history, self.views = policy.history, policy.views
        self._explore = False if epsilon or noise else explore
        self._epsilon, self._noise, self._refuse = float(epsilon), noise, refuse
        self.take_up(policy)

    def can_take_up(self, policy: Policy) -> bool:
        """Whether it can go on from the histories so far."""

        def reads(each: Policy) -> Any:
            state = each.initial_state and [x.shape for x in each.initial_state._leaves]
            return each.spaces.key, each.views, each.state_size, state

        return reads(policy) == reads(self.actor)

    def take_up(self, policy: Policy) -> None:
        samples = policy.stochastic if self._explore is None else self._explore
        self.actor: Policy = policy.variant(self.name, samples)

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        try:
            return self._chosen(log, rows, rng)
        except Exception as error:  # such as a NaN from an enormous observation
            envs = log.rows["order"][rows] >> 32
            if len(groups := [np.flatnonzero(envs == x) for x in np.unique(envs)]) > 1:
                order = np.concatenate(groups).argsort()
                choices = [self.act(log, rows[each], rng) for each in groups]
                return tree_map(lambda *parts: np.concatenate(parts)[order], *choices)
            self._refuse(envs.item(0), error)
            count, columns = len(rows), (LOGP, *self.outputs)
            blanks = self.sampled.zeros(count), self.spaces.actions.zeros(count)
            return Choice(*blanks, {name: log.extras[name][rows] for name in columns})

    def _chosen(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        policy, count = self.actor, len(rows)
        sampled, sent, extras = policy.act(log, rows, rng)
        logp = extras[LOGP] if policy.explore and LOGP in extras else np.zeros(count)
        if self._epsilon or self._noise:
            code, decision = policy.actions, policy.greedy_decision(log, rows, rng)
            chosen = code.matrices(self.sampled.join(sampled))
            if self._epsilon:
                ranks, decision.explore = np.zeros((count, code.logits), np.float32), True
                ranks[
                    np.arange(count)[:, None], chosen[DISCRETE] + code.masks.entries.starts[:-1]
                ] = 1
                chosen |= decision.epsilon_greedy(ranks, self._epsilon)
                logp = chosen[LOGP]
            if self._noise:
                draws = rng.standard_normal(chosen[CONTINUOUS].shape)
                chosen[CONTINUOUS] = chosen[CONTINUOUS] + self._noise * draws
                logp = logp - (draws**2 / 2 + math.log(self._noise * math.tau**0.5)).sum(1)
            sampled = code.columns(chosen.get(DISCRETE), chosen.get(CONTINUOUS), count)
            sent = policy.to_env(sampled, dict(decision._seen))
        kept = {name: extras[name] for name in self.outputs}
        # With a list of its own, what was sent is logged whichever policy has been taken up.
        return Choice(sampled, [*sent], kept | {LOGP: logp.astype(np.float32)})
