"""The logged steps as plain arrays, and what a player would have done in each."""

import itertools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import optree

from everyturn.core.collecting.actors import Actor, PolicyMapping
from everyturn.core.experience.batch import concat_batches, continues, read_batch, take_rows
from everyturn.core.experience.columns import LOGP, STATE_OUT
from everyturn.core.experience.discounts import Discount
from everyturn.core.experience.log import Log
from everyturn.core.experience.views import Views
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError, suggest
from everyturn.parts.datasets.held_out import lots_of
from everyturn.parts.datasets.mixing import Part, excerpt
from everyturn.parts.datasets.parquet import Dataset

GROUPS = 20  # of episodes, each of which is left out in turn
MOST_INPUTS = 512
_AT_ONCE = 8192  # rows that a network acts on


class Answers(NamedTuple):
    """A player's action in each logged step, and the `memory` from which it chose, by leaf."""

    actions: list[Array]
    memory: list[Array]


class Logs:
    """N steps in runs, each of which is one agent's steps in one episode, from `starts` on.

    `obs` and `actions` have an array [N, ...] for each leaf. `t` counts within a run, and `follows`
    says that the next row goes on from this one. It holds the `share` of the episodes whose lots
    are lowest.
    """

    def __init__(
        self, dataset: Dataset, discount: Discount, agent: Any, share: float, infos: bool
    ) -> None:
        self._pieces = list(_pieces(dataset, agent, share, infos))
        batches, self.episodes = [], 0
        for log, rows in self._pieces:
            discount.require_clock(log, rows)
            views = Views({}, log.obs_layout, log.action_layout)
            batch = read_batch(log, rows, views, discount, 1)
            batches.append({name: batch[name] for name in _COLUMNS})
            batches[-1]["obs"] = tuple(column[rows] for column in log.obs)
            batches[-1]["actions"] = tuple(column[rows] for column in log.actions)
        if not batches:
            return
        self.spaces = _common_spaces([log for log, _ in self._pieces])
        steps = concat_batches(batches)
        steps |= {name: _numbered(steps[name]) for name in ("eps_id", "agent_id")}
        self._order = np.lexsort([steps[name] for name in ("t", "agent_id", "eps_id")])
        steps = take_rows(steps, self._order)
        self.obs, self.actions = list(steps["obs"]), list(steps["actions"])
        self.rewards, self.discounts = (steps[x].astype(float) for x in ("rewards", "discounts"))
        self.logp = steps[LOGP] if dataset.has_probabilities else None
        self.follows, self.episodes = continues(steps), int(steps["eps_id"][-1]) + 1
        self.starts = np.flatnonzero(~np.roll(self.follows, 1))
        self.runs = np.cumsum(~np.roll(self.follows, 1)) - 1
        self.t = np.arange(len(self.runs)) - self.starts[self.runs]
        groups = np.random.default_rng(self.episodes).permutation(self.episodes) % GROUPS
        self.groups, self.sizes = groups[steps["eps_id"]], np.bincount(groups)
        if agent is None and np.diff(steps["agent_id"])[np.diff(steps["eps_id"]) == 0].any():
            raise UsageError(_SEVERAL)
        # The share of the runs that the logs let go on after each step, if they have not ended.
        alive = np.bincount(self.t, ~steps["terminateds"])
        self.going_on = np.where(alive, np.bincount(self.t, self.follows) / alive.clip(1), 1)
        self.going_on[-1] = 0
        # A truncated step does not say what follows, so the others must not outweigh it.
        self.kept = self.follows + steps["terminateds"] * self.going_on[self.t]

    def possible_returns(self) -> Array:
        """The least and the most that rewards like these can add up to."""
        weights = self.discounts.max() ** np.arange(len(self.going_on))
        return weights.sum() * np.array([min(self.rewards.min(), 0), max(self.rewards.max(), 0)])

    def sample(self, count: int) -> Array:
        """Up to `count` rows from all over the logs."""
        return np.random.default_rng(0).permutation(len(self.t))[:count]

    def products(self, factors: Array) -> Array:
        """[N]: the product of `factors` [N] over the earlier steps of each step's run."""
        found, rows = np.ones(len(factors)), self.starts
        while len(rows := rows[self.follows[rows]] + 1):
            found[rows] = found[rows - 1] * factors[rows - 1]
        return found

    def answers(self, mapping: PolicyMapping, rng: np.random.Generator) -> Answers:
        """The player sees the logged history, with the logged actions in it."""
        found: Any = []
        places, done = [], 0
        for log, rows in self._pieces:
            agents = log.agent_id(rows)
            actors = {each: mapping(each, self.spaces) for each in dict.fromkeys(agents)}
            for actor in dict.fromkeys(actors.values()):
                own = np.flatnonzero([actors[each] is actor for each in agents])
                for some, answers in _asked(actor, log, rows[own], rng):
                    found.append(answers)
                    places.append(done + own[some])
            done += len(rows)
        if len({tuple(x.shape[1:] for x in each.memory) for each in found}) > 1:
            raise UsageError("These agents' policies have different memories. Name one as agent=.")
        order = np.concatenate(places).argsort()[self._order]
        joined: Any = optree.tree_map(lambda *parts: np.concatenate(parts)[order], *found)
        return joined


_COLUMNS = ("rewards", "discounts", "terminateds", "truncateds", "t", "eps_id", "agent_id", LOGP)
_SEVERAL = (
    "The logs have several agents, and cannot tell what happens if they all change. Name the one "
    "that the player replaces with agent= (--agent), or alike ones with a pattern such as '*'."
)


def _pieces(dataset: Dataset, agent: Any, share: float, infos: bool) -> Iterator[tuple[Log, Array]]:
    """Logs with the steps that count, each agent's in order."""
    names: dict[str, bool] = {}  # whether each agent counts
    for log in itertools.chain.from_iterable(dataset._blocks(infos)):
        rows = log.closed()
        codes, places = np.unique(log.rows["agent"][rows], return_inverse=True)
        own = list(map(str, log.ids.values[codes]))
        names |= {x: agent is None or x == str(agent) or fnmatchcase(x, str(agent)) for x in own}
        rows = rows[np.array([names[each] for each in own], bool)[places]]
        if share < 1 and len(rows := rows[lots_of(log, rows) < share]):
            _, log, rows, *_ = excerpt(Part("", log, rows))
        if len(rows):
            leaves = log.obs_layout.leaves
            if not all(x.numeric for x in leaves) or sum(x.size for x in leaves) > MOST_INPUTS:
                raise UsageError(
                    f"An estimate takes observations of a fixed size, with up to {MOST_INPUTS} "
                    f"numbers, not {log.obs_layout.space!s:.200}."
                )
            yield log, log.in_order(rows)
    if names and True not in names.values():
        raise UsageError(f"{dataset} has no agent {agent!r}. {suggest(agent, names)}")


def _common_spaces(logs: list[Log]) -> AgentSpaces:
    pairs: Any = [(log.obs_layout.space, log.action_layout.space) for log in logs]
    spaces, *others = {(x := AgentSpaces.shared(*pair)).key: x for pair in pairs}.values()
    if others:
        raise UsageError(
            f"Some agents have {spaces}, and others {others[0]}. Name one with agent= (--agent)."
        )
    return spaces


def _numbered(ids: Array) -> Array:
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in ids])


def _asked(
    actor: Actor, log: Log, rows: Array, rng: np.random.Generator
) -> Iterator[tuple[Array, Answers]]:
    """Places in `rows`, and the answers there. A function is asked in the order of the rows."""
    turns = np.arange(len(rows)) // _AT_ONCE
    if isinstance(actor, Policy):
        log = actor.adopt(log)
        log.extras[STATE_OUT] = np.zeros((log.capacity, actor.state_size), np.float32)
        turns = log.t[rows] if actor.remembers else turns
    order = turns.argsort(kind="stable")
    for some in np.split(order, np.flatnonzero(np.diff(turns[order])) + 1):
        memory: Any = []
        if isinstance(actor, Policy):
            state = actor.initial_state and actor.initial_state.read(log, rows[some])
            memory = [actor.reader.read(log, rows[some]), state]
        choice = actor.act(log, rows[some], rng)
        if STATE_OUT in choice.extras:
            log.extras[STATE_OUT][rows[some]] = choice.extras[STATE_OUT]
        yield some, Answers(choice.sent, optree.tree_leaves(memory))
