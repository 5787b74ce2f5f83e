"""What players are judged under: one environment, one set of teams, and the same episodes."""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from everyturn.core.envs.ids import Factory, factory_of, names_user_code
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import Team, Teams
from everyturn.core.policies import config_io
from everyturn.core.policies.players import Style
from everyturn.core.policies.saved_env import env_form, saved_copies, saved_env
from everyturn.core.policies.settings import PolicySettings
from everyturn.core.storage.checkpoints import read_checkpoint
from everyturn.core.storage.json_text import json_text
from everyturn.core.training.env_facts import facts_of
from everyturn.errors import UsageError, suggest
from everyturn.parts.evaluation.entrants import Entrant, entrant_of, seeds_of, training_of
from everyturn.parts.evaluation.mixtures import CODE, code_needed
from everyturn.parts.evaluation.seating import Seating

OPTIONS = ("env_args", "teams", "explore", "simulations", "hooks", *CODE)


class Arena:
    """Loads `players`, each a list of seeds, and settles what they share. See `OPTIONS`.

    With `inherit`, `env` keeps the arguments that the runs stored for it. With `bounded`, there is
    also the option `constraints`.
    """

    def __init__(
        self,
        env: Any,
        players: Mapping[str, Any],
        options: Mapping[str, Any],
        opponent: Any = None,
        inherit: bool = False,
        bounded: bool = False,
    ) -> None:
        for key in options.keys() - (known := {*OPTIONS, *["constraints"] * bounded}):
            raise UsageError(f"Unknown argument {key!r}. {suggest(key, sorted(known))}")
        if not isinstance(args := options.get("env_args") or {}, Mapping):
            raise UsageError(f"env_args is a dict of arguments, not {args!r:.60}.")
        code = {key: options[key] for key in CODE if options.get(key) is not None}
        style = Style(options.get("explore"), options.get("simulations"))
        self.players = {
            name: [entrant_of(x, style, code, str(name)) for x in seeds_of(each)]
            for name, each in players.items()
        }
        everyone = [each for seeds in self.players.values() for each in seeds]
        if style.simulations is not None and not any(each.sets for each in everyone):
            raise UsageError('simulations= is for a run of AlphaZero. Plain search is "mcts:N".')
        self.opponent = (
            None if opponent is None else entrant_of(opponent, Style(style.explore), code)
        )
        self.hooks = PolicySettings(hooks=options.get("hooks") or ()).hooks
        self.constraints = _common_constraints(everyone, options.get("constraints"))
        self.teams = _common_teams(
            {name: seeds[0] for name, seeds in self.players.items()}, options
        )
        if self.opponent and not self.teams.given:
            self.teams = self.opponent.teams
        folders = [folder for each in everyone for folder in each.folders]
        named_by = folders or (self.opponent.folders if self.opponent else [])
        runs = [*folders, *(self.opponent.folders if self.opponent else [])] if code else []
        for key in code.keys() - {key for run in runs for key in code_needed(run)}:
            raise UsageError(f"No run was trained with your own {key}, so leave out {key}=.")
        self.factory = _common_env(env, args, named_by, inherit)
        self.notes = [*_other_training(folders, self.factory), *_unlike_seeds(self.players)]

    def seating(self, name: str) -> Seating:
        """That of an entry's first seed."""
        return Seating(self.players[name][0], self.opponent, self.teams)

    def seats(self) -> tuple[Teams, dict[Team, list[Agent]]]:
        """Who can meet whom. If all agents are one team, they meet as partners."""
        agents = list(facts_of(self.factory).agents)
        teams = self.teams if len(self.teams.among(agents)) > 1 else Teams()
        return teams, teams.among(agents)


def _common_env(
    env: Any, args: Mapping[str, Any], folders: Sequence[Any], inherit: bool
) -> Factory:
    stored = read_checkpoint(folders[0], "run")["run"]["env"] if folders and env is None else None
    if isinstance(stored, str) and names_user_code(stored):
        raise UsageError(
            f"This run was made with your own env ({stored}). Loading never imports code that a "
            f"file names, so pass env= again (on the command line: --env {shlex.quote(stored)})."
        )
    if folders and (inherit or env is None):
        (first, *others) = found = [saved_env(each, env, args) for each in folders]
        if all(each == first for each in others):
            env, args = first
        elif env is None:
            place = next(i for i, each in enumerate(found) if each != first)
            raise UsageError(
                f"{folders[0]} was trained on {_described(*first)}, but {folders[place]} on "
                f"{_described(*found[place])}. Say which they play, with env= and env_args= "
                "(--env and --env-arg)."
            )
    if env is None:
        raise UsageError("No player is a run folder, so name the environment with env= (--env).")
    copies = min(filter(None, map(saved_copies, folders)), default=None)
    return dataclasses.replace(factory_of(env, args), copies=copies)


def _described(env: Any, args: Mapping[str, Any]) -> str:
    name = ", ".join(config_io.code_in(env_form(env))) or env
    return f"{name} with {json_text(dict(sorted(args.items())))}" if args else str(name)


def _other_training(folders: Sequence[Any], factory: Factory) -> list[str]:
    """A note for each run that was trained on something else than it is to play."""
    runs = {each: read_checkpoint(each, "run")["run"] for each in folders}
    forms, own = [env_form(run["env"]) for run in runs.values()], config_io.plain(factory.env)
    # Code may go by several names, so that of runs which agree is taken for the code played.
    notes, alike = [], all(each == forms[0] for each in forms)
    played = _described("", config_io.plain(factory.args))
    for (folder, run), env in zip(runs.items(), forms, strict=True):
        args, by_id = run["settings"]["env_args"], {type(own), type(run["env"])} == {str}
        same = env == env_form(own) or (alike and config_io.code_in(env) and not by_id)
        if env is not None and not (same and _described("", args) == played):
            notes.append(f"{folder} was trained on another task: {_described(env, args)}.")
    return notes


def _unlike_seeds(players: Mapping[str, Sequence[Entrant]]) -> Iterator[str]:
    """A note for each entry whose runs are not repeats of one experiment."""
    for name, seeds in players.items():
        if len(folders := [each.folders[0] for each in seeds if each.folders]) < 2:
            continue
        runs = [training_of(each) for each in folders]
        if len({json_text(each.settings) for each in runs}) > 1:
            yield f"The runs of {name} differ in more settings than their seed."
        if (least := min(x.steps for x in runs)) < 0.9 * (most := max(x.steps for x in runs)):
            yield f"The runs of {name} were trained for {least:,} to {most:,} steps."


def _common_constraints(entrants: Sequence[Entrant], given: Any) -> dict[str, Any]:
    """All are held to the bounds of every run, and of two for one key to the first run's."""
    if given is not None:
        return PolicySettings(constraints=given).constraints
    sets = [each for entrant in entrants for each in entrant.sets]
    return {key: bound for each in reversed(sets) for key, bound in each.constraints.items()}


def _common_teams(entrants: Mapping[str, Entrant], options: Mapping[str, Any]) -> Teams:
    """A run without teams takes those of the others. A function cannot be compared."""
    if options.get("teams") is not None:
        return Teams(options["teams"])
    given = {name: each.teams for name, each in entrants.items() if each.teams.given}
    listed = {
        frozenset(frozenset(map(config_io.storable, x)) for x in each.listed.values()): name
        for name, each in given.items()
        if each.listed
    }
    if len(listed) > 1:
        one, other, *_ = listed.values()
        raise UsageError(
            f"{one} and {other} were trained with different teams. Say which hold, with teams= "
            "(on the command line: --set teams=...)."
        )
    return next((given[name] for name in [*listed.values(), *given]), Teams())
