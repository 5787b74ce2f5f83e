"""A person against a policy, in the terminal."""

from contextlib import closing, suppress
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from everyturn.core.collecting.actors import Actor, Choice, PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.envs.game import Game
from everyturn.core.envs.ids import factory_of
from everyturn.core.envs.slots import SlottedEnvs
from everyturn.core.envs.tick import Envs
from everyturn.core.experience.log import Log
from everyturn.core.policies.players import Player, seated
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, suggest
from everyturn.parts.adapters.openspiel import OpenSpielAdapter
from everyturn.parts.cli.display import number, say, table


class _Quit(Exception):
    pass


class _Person(Actor):
    def __init__(self, spaces: AgentSpaces, envs: Envs) -> None:
        super().__init__("you", spaces)
        self._envs, self._space = envs, spaces.actions.space
        adapter = envs.group.adapters[0] if isinstance(envs, SlottedEnvs) else None
        self._openspiel = adapter if isinstance(adapter, OpenSpielAdapter) else None
        self._game = game = getattr(envs.objects[0], "unwrapped", envs.objects[0])
        if "ansi" in getattr(game, "metadata", {}).get("render_modes", ()):
            game.render_mode = "ansi"
        if not isinstance(self._space, gym_spaces.Discrete):
            raise UsageError(f"play needs a Discrete action space, not {self._space}.")

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        space: Any = self._space
        allowed = log.read(MASK, rows)[0] if MASK in log.extras else np.ones(space.n)
        legal = (np.flatnonzero(allowed) + space.start).tolist()
        position = self._openspiel.position if self._openspiel else None
        seat = self._envs.agents.index(log.agent_id(rows[0]))
        names = {
            str(move): position.action_to_string(seat, move) if position else "" for move in legal
        }
        say(f"\n{self.board(log, rows)}")
        say(
            "Legal moves: "
            + ", ".join(f"{move} ({name})" if name else move for move, name in names.items())
        )
        entries = {name.lower(): move for move, name in names.items() if name} | {
            move: move for move in names
        }
        while (entry := _ask()) not in entries:
            say(f"{entry!r} is not a legal move. Type one of {', '.join(names)}, or q to quit.")
        moves = [np.array([int(entries[entry])])]
        return Choice(moves, moves, {})

    def board(self, log: Log, rows: Array) -> str:
        """The game's own text if it has one, or else the observation."""
        draws = hasattr(self._game, "render") or self._openspiel is not None
        draws |= isinstance(self._game, Game)
        if draws and getattr(self._game, "render_mode", "ansi") == "ansi":
            with suppress(NotImplementedError):
                if isinstance(text := self._envs.render(), str):
                    return text
        leaves = zip(log.obs_layout.leaves, log.obs, strict=True)
        return "\n".join(
            _drawn(column[rows[0]]) for leaf, column in leaves if MASK not in leaf.path
        )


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


def play_game(player: Player, env: Any, args: dict[str, Any], seat: str, seed: int | None) -> None:
    seeds = np.random.SeedSequence(seed)
    collector = Collector(factory_of(env, args), lambda *_: mapping, 1, seeds, late_rewards=False)
    with closing(collector):
        if len(collector.agents) < 2:
            raise UsageError("play needs a game that declares two or more agents.")
        seats = {str(place): agent for place, agent in enumerate(collector.agents)}
        seats |= {str(agent): agent for agent in collector.agents}
        if seat not in seats:
            raise UsageError(f"There is no seat {seat!r}. {suggest(seat, seats)}")
        you = seats[seat]
        team = player.teams.of(you)
        person = _Person(collector.spaces(you), collector.envs)
        mapping: PolicyMapping = seated(
            {you: lambda agent, spaces: person}, lambda agent: agent, player.mapping("policy")
        )

        def show_the_end() -> None:
            log = collector.writer_of(person).log
            say(f"\n{person.board(log, np.array([log.size - 1]))}")

        collector.before_restart = show_the_end
        say(f"You are {you}. Type a move's number, or q to quit.")
        try:
            while not collector.results:
                collector.advance(1)
        except _Quit:
            say("\nYou left the game.")
            return
    returns = collector.results[0].returns
    say(("You lose.", "A draw.", "You win.")[player.teams.result(returns, team)])
    say("Returns: " + ", ".join(f"{agent} {number(value)}" for agent, value in returns.items()))
