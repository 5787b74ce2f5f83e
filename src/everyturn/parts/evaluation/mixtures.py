"""Mixtures of players, and any player as a checkpoint stores it."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from everyturn.core.policies import config_io
from everyturn.core.policies.players import AS_SERVED, HasPolicies, SetPlayer, player_of
from everyturn.core.policies.policy_set import PolicySet, load_policy_set
from everyturn.core.storage.checkpoints import (
    INDEX,
    MIXTURE,
    damage_reported,
    is_mixture,
    read_checkpoint,
)
from everyturn.core.storage.codec import USER_CODE, UserCode
from everyturn.core.storage.files import FilePath
from everyturn.core.training.folders import RunFolder
from everyturn.core.training.settings import path_of
from everyturn.errors import UsageError
from everyturn.parts.evaluation.mcts import Mcts
from everyturn.parts.evaluation.rules import name_of
from everyturn.parts.serving.policy import Searching

CODE = ("algorithm", "model", "env_to_module", "module_to_env")  # what a run may need again


class Mixture:
    """A player that is one of several, [drawn once for each episode](populations.md#mixtures).

    `weights` is a dict from players to their weights, or a list of such pairs. The weights need not
    add up to 1. Its attributes `players` and `weights` are two lists, and the second adds up to 1.
    """

    _run: Any = None  # what it plays, if it was saved
    _folder: Any = None  # if it stands for one

    def __init__(self, weights: Mapping[Any, float] | Iterable[tuple[Any, float]]) -> None:
        try:
            pairs = [
                (x, y) for x, y in (weights.items() if isinstance(weights, Mapping) else weights)
            ]
        except (TypeError, ValueError):
            pairs = []
        sound = all(isinstance(x, Real) and 0 <= float(x) < math.inf for _, x in pairs)
        if not (sound and (total := sum(x for _, x in pairs))):
            raise UsageError(
                "A mixture needs players with weights of at least 0, and not all 0, such as "
                f'{{"runs/a": 0.3, "random": 0.7}}. It got {weights!r:.100}.'
            )
        self.players, self.weights = [x for x, _ in pairs], [float(x / total) for _, x in pairs]

    def __repr__(self) -> str:
        pairs = zip(self.players, self.weights, strict=True)
        return f"Mixture({', '.join(f'{label_of(x)}: {y:.3g}' for x, y in pairs if y)})"

    def save(self, folder: FilePath, *, overwrite: bool = False) -> None:
        """Write the mixture to `folder`, with a copy of each of its policies.

        With `overwrite=True` it replaces a mixture that is there. It never replaces a run.
        """
        loaded = resolved(self)
        runs = (read_checkpoint(x.folder, "run")["run"] for x in members_of(loaded) if x.folder)
        run = self._run or next(runs, task(None, {}))
        sections = {"run": run, MIXTURE: stored(loaded)}
        with closing(RunFolder(path := path_of(folder))) as target:
            if target.files.has_run and not (overwrite and is_mixture(path)):
                raise UsageError(
                    f"{path} holds a run or a mixture already. Choose another folder, or replace a "
                    "mixture with overwrite=True."
                )
            target.save(sections)


@dataclass(frozen=True, eq=False)
class Member:
    """A player that is not made of others. A run is loaded, and `folder` is where it lay."""

    label: str
    player: Any
    simulations: int | None = None
    folder: Any = None

    def __repr__(self) -> str:
        return self.label

    def __reduce__(self) -> Any:
        """A worker gets a trainer's policies, and not the trainer."""
        player = self.player
        if isinstance(player, HasPolicies):
            player = player._player(AS_SERVED).policy_set
        return Member, (self.label, player, self.simulations, self.folder)


def task(env: Any, env_args: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
    """What a saved mixture plays, in the form in which a run says it."""
    settings = config_io.plain(settings) | {"env_args": config_io.plain_arguments(env_args)}
    return {"env": config_io.plain(env), "settings": settings}


def resolved(source: Any, code: Mapping[str, Any] = {}, label: str = "") -> Any:
    """The same player, made of `Member`s. `code` is the user's, for the runs that need it."""
    if isinstance(source, Member):
        return source
    if isinstance(source, Mixture):
        found = Mixture(
            zip([resolved(x, code) for x in source.players], source.weights, strict=True)
        )
        found._folder = source._folder
        return found
    if isinstance(source, Mapping) and source:
        return {seat: resolved(each, code) for seat, each in source.items()}
    label, (source, simulations) = label or label_of(source), searching(source)
    if not is_folder(source):
        return Member(label, source, simulations)
    folder, step = _numbered(source, "#")
    if (seeds := runs_in(folder)) != [Path(folder)]:
        raise UsageError(f"{folder} is a folder of seeds. Name one run, such as {seeds[0]}.")
    if step is None and simulations is None and is_mixture(folder):
        found = read_mixture(folder, code)
        found._folder = folder
        return found
    needed = {key: code[key] for key in code.keys() & code_needed(folder)} if code else {}
    return Member(label, load_policy_set(folder, snapshot=step, **needed), simulations, folder)


def members_of(loaded: Any) -> Iterator[Member]:
    if isinstance(loaded, Member):
        yield loaded
    else:
        for each in loaded.players if isinstance(loaded, Mixture) else loaded.values():
            yield from members_of(each)


def stored(loaded: Any) -> dict[str, Any]:
    """Its `members`, each once, and a `lineup` that names them by their place."""
    places, members, rules = dict[Member, int](), list[dict[str, Any]](), dict[str, Any]()

    def player_form(player: Any) -> Any:
        if isinstance(player, str):
            return player
        if isinstance(playing := player_of(player), SetPlayer):
            return playing.policy_set.record()
        if rules.setdefault(name := name_of(player), player) != player:
            raise UsageError(f"Rules are saved by their names, and two of these are {name!r}.")
        return config_io.code_named(name)

    def form(each: Any) -> Any:
        if isinstance(each, Mixture):
            return {"players": list(map(form, each.players)), "weights": each.weights}
        if isinstance(each, Mapping):
            return {"seats": {config_io.storable(seat): form(x) for seat, x in each.items()}}
        if each not in places:
            places[each], player = len(members), player_form(each.player)
            members.append({"label": each.label, "player": player, "simulations": each.simulations})
        return places[each]

    return {"lineup": form(loaded), "members": members}


def restored(record: Mapping[str, Any], code: Mapping[str, Any] = {}) -> Any:
    """`code` may also have a list of `rules`."""
    rules = {name_of(each): each for each in code.get("rules") or ()}

    def player(form: Any) -> Any:
        if isinstance(form, UserCode):
            if form[USER_CODE] not in rules:
                raise UsageError(
                    f"This mixture has your own rule {form[USER_CODE]}, which loading never "
                    "imports. Pass it again, as in et.load_policy(DIR, rules=[function])."
                )
            return rules[form[USER_CODE]]
        if isinstance(form, str):
            return form
        return PolicySet.restored(form, {key: code[key] for key in code.keys() & _code_in(form)})

    members = [Member(x["label"], player(x["player"]), x["simulations"]) for x in record["members"]]

    def built(form: Any) -> Any:
        if isinstance(form, int):
            return members[form]
        if "seats" in form:
            return {seat: built(each) for seat, each in form["seats"].items()}
        return Mixture(zip(map(built, form["players"]), form["weights"], strict=True))

    return built(record["lineup"])


def read_mixture(folder: FilePath, code: Mapping[str, Any]) -> Mixture:
    saved = read_checkpoint(folder, "run", MIXTURE)
    with damage_reported(folder):
        mixture: Mixture = restored(saved[MIXTURE], code)
        mixture._run = saved["run"]
    return mixture


def code_needed(folder: Any) -> set[str]:
    """A run gets only the code that it names, so that it can meet runs of the default model."""
    saved = read_checkpoint(folder, MIXTURE) or read_checkpoint(folder, "policies")
    with damage_reported(folder):
        if MIXTURE not in saved:
            return _code_in(saved["policies"])
        players = (each["player"] for each in saved[MIXTURE]["members"])
        return {key for x in players if not isinstance(x, str | UserCode) for key in _code_in(x)}


def _code_in(policy_set: Mapping[str, Any]) -> set[str]:
    recipes = [each["recipe"] for each in policy_set["policies"].values()]
    return {key for key in CODE if any(config_io.code_in(each.get(key)) for each in recipes)}


def searching(source: Any) -> tuple[Any, int | None]:
    """A player that searches is `policy.searching(200)`, or a run as in "runs/four@200"."""
    if isinstance(source, Searching):
        return source.policy, source.simulations
    return _numbered(source, "@")


def _numbered(source: Any, sign: str) -> tuple[Any, int | None]:
    found = re.fullmatch(rf"(.+){sign}(\d+)", source) if isinstance(source, str) else None
    return (found[1], int(found[2])) if found and not Path(source).exists() else (source, None)


def is_folder(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and not (
        source == "random" or Mcts.is_named_by(source)
    )


def runs_in(folder: Any) -> list[Path]:
    """The folder itself, or the runs that `train --seeds` put there."""
    path = Path(folder).expanduser()
    seeds = [] if (path / INDEX).exists() else [x.parent for x in path.glob(f"seed-*/{INDEX}")]
    return sorted(seeds, key=lambda x: (len(x.name), x.name)) or [Path(folder)]


def label_of(source: Any) -> str:
    if isinstance(source, Member):
        return source.label
    if isinstance(source, Mapping):
        return f"{{{', '.join(f'{seat!r}: {label_of(x)}' for seat, x in source.items())}}}"
    if isinstance(source, str | os.PathLike | Mixture):
        return str(source)
    return name_of(source) if callable(source) else "The policy"
