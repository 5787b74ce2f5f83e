"""A person against a policy, in the terminal."""

import secrets
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from everyturn.core.collecting.actors import Actor, Choice, PolicyMapping
from everyturn.core.envs.tick import Agent, Envs
from everyturn.core.experience.log import Log
from everyturn.core.policies.players import Player
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.core.training.env_facts import facts_of
from everyturn.errors import UsageError, suggest
from everyturn.parts.adapters.game import GameAdapter
from everyturn.parts.cli.display import say
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.entrants import BySeat, Single
from everyturn.parts.evaluation.matches import opened, play_first
from everyturn.parts.evaluation.positions import adapter_in, game_in, openspiel_in
from everyturn.parts.evaluation.seating import Seating
from everyturn.parts.evaluation.text import number, table
from everyturn.parts.evaluation.watching import probabilities_of, text_of


class _Quit(Exception):
    pass


def _hides_nothing(envs: Envs) -> bool:
    """As the environment declares. An `et.Game` that does not say must have drawn nothing."""
    env, adapter = getattr(envs.objects[0], "unwrapped", envs.objects[0]), adapter_in(envs)
    if (hidden := getattr(env, "hidden_information", envs.must_mix)) is not None:
        return not hidden
    return isinstance(adapter, GameAdapter) and not adapter.has_drawn()


class _Person(Actor, Player):
    """`adviser` is the policy whose probabilities are shown for the person's moves, if any."""

    envs: Envs
    adviser: Any = None
    log: Log | None = None

    def mapping(self, name: str) -> PolicyMapping:
        if not isinstance(space := self.spaces.actions.space, gym_spaces.Discrete):
            raise UsageError(f"play needs a Discrete action space, not {space}.")
        return lambda agent, spaces: self

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        space: Any = self.spaces.actions.space
        allowed = log.read(MASK, rows)[0] if MASK in log.extras else np.ones(space.n)
        legal, self.log = (np.flatnonzero(allowed) + space.start).tolist(), log
        position = adapter.position if (adapter := openspiel_in(self.envs)) else None
        seat = self.envs.agents.index(log.agent_id(rows[0]))
        names = {
            str(move): position.action_to_string(seat, move) if position else "" for move in legal
        }
        say(f"\n{self.board(log, rows[0], False)}")
        say(
            "Legal moves: "
            + ", ".join(f"{move} ({name})" if name else move for move, name in names.items())
        )
        if self.adviser and (odds := probabilities_of(self.adviser, log, rows)) is not None:
            say(f"In your place, the policy would play: {_listed(odds[0], space.start)}")
        entries = {name.lower(): move for move, name in names.items() if name} | {
            move: move for move in names
        }
        while (entry := _ask()) not in entries:
            say(f"{entry!r} is not a legal move. Type one of {', '.join(names)}, or q to quit.")
        moves = [np.array([int(entries[entry])])]
        return Choice(moves, moves, {})

    def board(self, log: Log, row: int, over: bool) -> str:
        """What this seat may see: the game's own text only if nothing is hidden."""
        envs = self.envs
        if _hides_nothing(envs) and (text := text_of(envs)):
            return text
        if (
            adapter := openspiel_in(envs)
        ) and adapter.env.get_type().provides_information_state_string:
            return str(
                adapter.position.information_state_string(envs.agents.index(log.agent_id(row)))
            )
        if (game := game_in(envs)) is not None:
            if over:  # its texts are those of the mover, who may be another
                return ""
            if (known := game.information_state()) is not None:
                return str(known)
        leaves = zip(log.obs_layout.leaves, log.obs, strict=True)
        return "\n".join(_drawn(column[row]) for leaf, column in leaves if MASK not in leaf.path)


def _listed(odds: Array, start: int) -> str:
    likeliest = np.argsort(-odds, kind="stable")[:10]
    return ", ".join(f"{move + start}: {odds[move]:.0%}" for move in likeliest if odds[move] > 0)


def _drawn(value: Any) -> str:
    """Planes of pieces, as PettingZoo's board games have them, become a grid with X for you."""
    value = np.asarray(value)
    if value.ndim == 3 and value.shape[2] == 2 and np.isin(value, (0, 1)).all():
        cells = np.where(value[..., 0], "X", np.where(value[..., 1], "O", ".")).tolist()
        return table([*cells, range(value.shape[1])]) + "\n(you are X)"
    return str(value)


def _ask() -> str:
    try:
        entry = input("Your move: ").strip().lower()
    except EOFError:
        raise _Quit from None
    if entry in ("q", "quit"):
        raise _Quit
    return entry


def play_game(arena: Arena, seat: str, seed: int | None, probabilities: bool) -> None:
    """Those of the policy's own moves are shown only where they give nothing away."""
    ((policy, *_),), facts = arena.players.values(), facts_of(arena.factory)
    if not facts.declared or len(facts.agents) < 2:
        raise UsageError("play needs a game that declares two or more agents.")
    seats: dict[str, Agent] = {str(place): agent for place, agent in enumerate(facts.agents)}
    seats |= {str(agent): agent for agent in facts.agents}
    if seat not in seats:
        raise UsageError(f"There is no seat {seat!r}. {suggest(seat, seats)}")
    person = _Person("you", facts.agents[you := seats[seat]])
    seating = Seating(BySeat({you: Single(person, "You"), "*": policy}), None, arena.teams)
    if probabilities:
        adviser = policy.dealer("adviser", arena.teams)((0,))(you, person.spaces)
        person.adviser = None if adviser.remembers else adviser  # it has not followed the game

    def watcher(actor: Actor, log: Log, rows: Array) -> None:
        shown = probabilities and _hides_nothing(person.envs)
        if shown and (odds := probabilities_of(actor, log, rows)) is not None:
            start = getattr(actor.spaces.actions.space, "start", 0)
            for agent, row in zip(log.agent_id(rows), odds, strict=True):
                say(f"The policy's probabilities as {agent}: {_listed(row, start)}")

    def look(over: bool) -> None:
        if over and person.log:
            say(f"\n{person.board(person.log, person.log.size - 1, True)}")

    seed = secrets.randbits(63) if seed is None else seed
    with opened(seating, arena.factory, seed, watcher=watcher) as (collector, _):
        person.envs = collector.envs
        say(f"You are {you}. Type a move's number, or q to quit.")
        try:
            result = play_first(collector, look)
        except _Quit:
            say("\nYou left the game.")
            return
    assert result
    returns, teams = result.returns, arena.teams
    say(("You lose.", "A draw.", "You win.")[teams.result(returns, teams.of(you))])
    say("Returns: " + ", ".join(f"{agent} {number(value)}" for agent, value in returns.items()))
