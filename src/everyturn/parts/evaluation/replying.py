"""A trained reply to a player, for games whose tree cannot be listed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core.envs.ids import EnvSource
from everyturn.core.policies.matchmaker import Matchmaker
from everyturn.core.policies.players import Style
from everyturn.core.training.env_facts import facts_of
from everyturn.core.training.trainer import Trainer
from everyturn.errors import UsageError, whole_number
from everyturn.parts.algorithms.ppo import PPO
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.comparing import compared
from everyturn.parts.evaluation.entrants import Entrant, entrant_of
from everyturn.parts.evaluation.guests import Guest
from everyturn.parts.evaluation.mixtures import label_of


class _EachSeatInTurn(Matchmaker):
    """The `player` has all other seats."""

    player: Guest

    def guests(self) -> dict[str, Guest]:
        return {"player": self.player}

    def pick(self, turn: int, rng: np.random.Generator) -> dict[Any, str]:
        return {team: "player" for team in self.teams if team != self.seats[turn % len(self.seats)]}


def best_response(
    env: EnvSource | None,
    player: Any,
    steps: int = 500_000,
    *,
    episodes: int = 2000,
    seed: int = 0,
    reply: Any = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a [reply](judging.md#a-trained-reply) to `player` in every seat, for `steps` steps.

    The result's `gain` is what the greedy reply earns in a seat above what the player earns there,
    over `episodes` new episodes. Up to its `gain_interval`, it is a lower bound on the player's
    exploitability. The result also has the trainer of the `reply`, and the `comparison`.

    `reply` is the algorithm that learns, by default a PPO, and `settings` go to its trainer. See
    the other [options](judging.md#options).
    """
    steps, episodes = whole_number("steps", steps, 1), whole_number("episodes", episodes, 1)
    arena = Arena(env, {label_of(player): player}, options)
    ((fixed, *others),) = arena.players.values()
    if others:
        raise UsageError("A best response needs one player, and not several seeds.")
    require_rivals(arena)
    trainer = trained_reply(arena, fixed, steps, seed, reply, settings)
    arena.players = {"player": [fixed], "reply": [entrant_of(trainer, Style(False))]}
    arena.opponent = fixed
    table = compared(arena, episodes, seed, frozen=False)
    gain, bounds = table["reply"]["difference"], table["reply"]["difference_interval"]
    return {"gain": gain, "gain_interval": bounds, "reply": trainer, "comparison": table}


def require_rivals(arena: Arena) -> None:
    facts = facts_of(arena.factory)
    if not facts.declared or len(arena.teams.among(facts.agents)) < 2:
        raise UsageError(
            "A best response needs an environment that declares two or more agents in different "
            "teams."
        )


def trained_reply(
    arena: Arena,
    player: Entrant,
    steps: int,
    seed: int,
    reply: Any,
    settings: Mapping[str, Any] | None,
) -> Trainer:
    """It has a policy for each team and pair of spaces, and is closed."""
    facts, teams, kinds = facts_of(arena.factory), arena.teams, dict[Any, str]()
    assign = {
        agent: kinds.setdefault((teams.of(agent), spaces.key), f"reply_{len(kinds)}")
        for agent, spaces in facts.agents.items()
    }
    given = {
        "env_args": arena.factory.args,
        "assign": assign,
        "teams": teams.among(facts.agents) if teams.given else None,
        "league": _EachSeatInTurn(player=Guest(player)),
        "num_envs": None if reply or facts.size > 1 else 64,
        "stochastic": False,
        "seed": seed,
    }
    algorithms = dict.fromkeys(kinds.values(), reply or _default_reply(steps))
    with Trainer(arena.factory.env, algorithms, **given | dict(settings or {})) as trainer:
        trainer.train(steps)
    return trainer


def _default_reply(steps: int) -> PPO:
    """Its entropy bonus falls to 0: it must try every line at first, and is judged when greedy."""
    return PPO(
        lr=((0, 3e-3), (steps, 0)),
        entropy=((0, 0.2), (steps, 0)),
        epochs=4,
        rollout_steps=32,
        hidden=(128, 128),
        activation="relu",
    )
