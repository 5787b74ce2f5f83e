"""A user's function as an actor."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor, Choice
from everyturn.core.envs.tick import Envs
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, BadValueError, Tree
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.parts.datasets.codebook import Codebook

_OFFERED = ("info", "mask", "state", "rng")


def asked_by(function: Callable[..., Any]) -> list[str]:
    """Which of `_OFFERED` it names after its first two parameters, without a value of its own."""
    try:
        later = list(inspect.signature(function).parameters.values())[2:]
    except ValueError:  # some built-in functions have no signature
        return []
    return [
        x.name for x in later if x.name in _OFFERED and (x.default is None or x.default is x.empty)
    ]


class RuleActor(Actor):
    """Asks `function(agent_id, obs)`. Its actions count as certain: their log-probability is 0.

    In spaces that were inferred from a table, it gets a row by column, and answers in labels.
    """

    def __init__(self, name: str, spaces: AgentSpaces, function: Callable[..., Tree]) -> None:
        super().__init__(name, spaces)
        self.function, self.asked = function, asked_by(function)
        self._book = Codebook.required_by(spaces)
        self._states: dict[int, tuple[int, dict[Any, Any]]] = {}  # by environment, with its episode

    def playing_in(self, envs: Envs) -> "RuleActor":
        other = copy.copy(self)
        other._states = {}
        return other

    def _offered(self, name: str, log: Log, row: int, rng: np.random.Generator) -> Any:
        if name == "info":
            return (log.extras[INFOS][row] if INFOS in log.extras else None) or {}
        if name == "mask":
            given = MASK in log.extras
            return log.extras[MASK][row].copy() if given else np.ones(self.spaces.masks.width, bool)
        if name == "state":
            env, episode = divmod(int(log.rows["order"][row]), 1 << 32)
            if self._states.get(env, (None,))[0] != episode:
                self._states[env] = episode, {}
            states, agent = self._states[env][1], log.agent_id(row)
            if log.t[row] == 0:  # an episode that was dropped may have had the same number
                states[agent] = {}
            return states[agent]
        return rng

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        agents, layout = log.agent_id(rows), self.spaces.obs
        leaves, book = layout.split(log.read("obs", rows)), self._book
        observations = book.rows(leaves) if book else layout.unstack(leaves, len(rows))
        actions = [
            self.function(agent, obs, **{x: self._offered(x, log, row, rng) for x in self.asked})
            for agent, obs, row in zip(agents, observations, rows.tolist(), strict=True)
        ]
        try:
            columns = book.taken(actions) if book else self.spaces.actions.stack(actions)
        except BadValueError as error:
            raise UsageError(
                f"The policy function gave agent {agents[error.index]!r} a bad action at step "
                f"{log.tick[rows[error.index]]}: {error.about('action')}."
            ) from None
        if MASK in log.extras:
            for index in self.spaces.masks.forbidden(log.read(MASK, rows), columns).tolist():
                raise UsageError(
                    f"The policy function gave agent {agents[index]!r} an illegal action at step "
                    f"{log.tick[rows[index]]}: its {MASK} forbids {actions[index]!r:.60}."
                )
        return Choice(columns, columns, {})


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))
