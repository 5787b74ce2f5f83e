"""The payoffs of every line-up of a population that grows."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from everyturn.core.policies.players import TRAINED
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.entrants import MOST_CASES, Entrant, entrant_of
from everyturn.parts.evaluation.exploitability import Tree
from everyturn.parts.evaluation.matches import opened
from everyturn.parts.evaluation.seating import Seating
from everyturn.parts.evaluation.tournament import returns_by_seat


class PlayedTable:
    """`returns` has the shape [K] * S + [S]. Each line-up plays the same `episodes` once."""

    most_lineups = MOST_CASES

    def __init__(self, arena: Arena, episodes: int, seed: int) -> None:
        self._arena, self._episodes, self._seed = arena, episodes, seed
        self._teams, self.seats = arena.seats()
        self.returns = np.zeros([*[0] * len(self.seats), len(self.seats)])

    def extend(self, members: Sequence[Any]) -> None:
        """The first of `members` are those that it has already."""
        known, seats = len(self.returns), list(self.seats)
        self.returns = np.pad(self.returns, [*[(0, len(members) - known)] * len(seats), (0, 0)])
        entrants = list(map(entrant_of, members))
        for places in np.ndindex(*self.returns.shape[:-1]):
            if max(places) >= known:
                lineup = {seat: entrants[i] for seat, i in zip(seats, places, strict=True)}
                found = returns_by_seat(
                    self._arena, self._teams, lineup, self._episodes, self._seed
                )[0]
                self.returns[places] = list(map(fmean, found))

    def figures(self, weights: Array) -> dict[str, float]:
        return {}


class ExactTable:
    """The same, from the game's tree."""

    most_lineups = 1_000_000

    def __init__(self, arena: Arena) -> None:
        self._teams, self.seats = arena.seats()
        anyone = Seating(entrant_of("random"), None, self._teams)
        with opened(anyone, arena.factory, 0) as (collector, _):
            self._tree = tree = Tree(collector.envs)
            self._spaces = {agent: collector.spaces(agent) for agent in collector.agents}
        self._seat_of = np.array([[*self.seats].index(self._teams.of(x)) for x in self._spaces])
        self._owners = np.zeros(tree.size, int)  # the seat of each sequence
        for seat, states in zip(self._seat_of, tree.states, strict=True):
            for state in states.values():
                self._owners[state.first : state.first + len(state.moves)] = seat
        self._plans = np.zeros((0, tree.size))
        self.returns = np.zeros(0)

    def extend(self, members: Sequence[Any]) -> None:
        for member in members[len(self._plans) :]:
            cases = entrant_of(member).cases()
            if len(cases) > 1 and len(self._spaces) > len(self.seats):
                raise UsageError("With teams and exact=True, give a mixture's players one by one.")
            plan = np.sum([weight * self._plan(case) for weight, case in cases], 0)
            self._plans = np.vstack([self._plans, plan])
        tree, own = self._tree, [self._seat_of == seat for seat in range(len(self.seats))]
        *others, rows, columns = [self._plans[:, tree._reached[:, x]].prod(2) for x in own]
        paid = np.array([tree._paid[:, x].mean(1) for x in own])  # [S, R], where those are [K, R]
        self.returns = np.zeros([*[len(members)] * len(own), len(own)])
        for places in np.ndindex(*self.returns.shape[:-3]):
            shares = math.prod((x[i] for x, i in zip(others, places, strict=True)), start=paid)
            self.returns[places] = np.stack([rows * each @ columns.T for each in shares], -1)

    def _plan(self, player: Entrant) -> Array:
        mapping = player.dealer(TRAINED, self._teams)((0,))
        actors = [mapping(agent, spaces) for agent, spaces in self._spaces.items()]
        return self._tree.plan(actors, list(self._spaces))

    def figures(self, weights: Array) -> dict[str, float]:
        plans, seat_of, owners = self._plans, self._seat_of, self._owners
        sequences = np.arange(len(owners))
        if len(seat_of) == len(weights):  # each agent draws alone, so its plans can be averaged
            drawn = [(1.0, (weights @ plans)[owners, sequences])]
        else:
            drawn = [
                (math.prod(weights[range(len(x)), x]), plans[np.array(x)[owners], sequences])
                for x in itertools.product(*map(np.flatnonzero, weights))
            ]
        found = (self._tree.returns(drawn, agent) for agent in range(len(seat_of)))
        return {"exploitability": fmean(max(0.0, best - usual) for usual, best in found)}
