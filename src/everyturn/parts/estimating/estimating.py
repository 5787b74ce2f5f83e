"""`estimate`: what a player would earn, from logs alone, or why the logs cannot say."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core.experience.discounts import Discount
from everyturn.core.experience.teams import Teams
from everyturn.core.learning.algorithm import data_of
from everyturn.core.policies.players import SetPlayer, Style
from everyturn.core.samplers.rollouts import Offline
from everyturn.core.spaces.layout import Array
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError, suggest, whole_number
from everyturn.parts.datasets.parquet import read_dataset
from everyturn.parts.estimating.figures import Judge, Replicas, mixed, with_margin
from everyturn.parts.estimating.logs import GROUPS, Logs
from everyturn.parts.evaluation.entrants import Entrant, entrant_of, named, seeds_of
from everyturn.parts.evaluation.mcts import Mcts
from everyturn.parts.evaluation.mixtures import CODE
from everyturn.parts.evaluation.text import column, table

MOST_STEPS = 500_000  # of longer logs, a sample of the episodes counts
_MOST_NEW_ACTIONS, _MOST_EXTRAPOLATION = 0.25, 0.55
_NO = "The logs cannot support a figure"
_FIGURES = {
    "logged_value": "The logs earned",
    "value": "The player would earn",
    "gain": "Its gain",
    "doubly_robust": "Doubly robust estimate",
}


class Estimate(dict[str, Any]):
    """The result of `estimate`. Print it to read it."""

    def __str__(self) -> str:
        lines = []
        if others := self.get("candidates"):
            cells = column([(x["value"], x["value_interval"]) for x in others.values()])
            lines += [table([["candidate", "value"], *zip(others, cells, strict=True)]), ""]
            lines += [f"Best: {self['best']}. Its figures are from other episodes than chose it."]
        keys = [key for key in _FIGURES if self[key] is not None]
        cells = column([(self[key], self[f"{key}_interval"]) for key in keys])
        rows = [(_FIGURES[key], cell) for key, cell in zip(keys, cells, strict=True)]
        rows += [("Episodes", f"{self['episodes']:,}, of up to {self['steps']:,} steps")]
        rows += [("New actions", f"{self['new_actions']:.0%}")]
        rows += [("Extrapolation", f"{self['extrapolation']:.0%}")]
        return "\n".join([*lines, table(rows), *self["notes"]])


@generators_restored()
def estimate(
    player: Any,
    dataset: Any,
    *,
    gamma: float = 1.0,
    discount_by: str = "own_step",
    horizon: float | None = None,
    agent: Any = None,
    new_logs: bool = False,
    explore: bool | None = None,
    seed: int = 0,
    **code: Any,
) -> Estimate:
    """Estimate the return of any [player](judging.md#players) from a `dataset` alone, and return it
    [beside that of the logs](offline.md#estimate-a-players-value).

    Of a list of players, or a folder of seeds, it [picks one](offline.md#choose-among-several).
    `gamma`, `discount_by` and `horizon` are as in an algorithm, but by default nothing is
    discounted. Among several agents, `agent` names the one that the player replaces.
    `new_logs=True` says that no player was trained on these episodes. `explore`, and your own
    `model` and other `code`, are as in `evaluate`.
    """
    for key in code.keys() - {*CODE}:
        raise UsageError(f"Unknown argument {key!r}. {suggest(key, [*CODE, 'gamma', 'agent'])}")
    discount, seed = _discount(gamma, discount_by, horizon), whole_number("seed", seed)
    players = {
        name: entrant_of(each, Style(explore), code, name)
        for name, each in named(seeds_of(player)).items()
    }
    data, notes = read_dataset(dataset), []
    sets = (each for entrant in players.values() for each in entrant.sets)
    data._adopt_labels(policy.spaces for each in sets for policy in each.policies.values())
    share = unseen = min(_unseen_share(each, new_logs) for each in players.values())
    if data.agent_steps * unseen > MOST_STEPS:
        share = MOST_STEPS / data.agent_steps
        notes.append(f"A sample of {share:.1%} of the episodes was used.")
    if unseen < 1:
        notes.append(
            "Only the episodes that training held out count. If the player has seen none of these "
            "logs, give new_logs=True (--new-logs)."
        )
    logs = Logs(data, discount, agent, share, any(x.reads_info for x in players.values()))
    if logs.episodes < GROUPS:
        notes.append("To get more from a long log, import each day or week as an episode.")
        raise UsageError(
            f"{_NO}: an estimate needs {GROUPS} episodes, and has "
            f"{logs.episodes}. {' '.join(notes)}"
        )
    with np.errstate(all="ignore"):  # a fit may diverge
        found = _judged(logs, players, seed)
    found["notes"] += notes
    return found


def _discount(gamma: Any, discount_by: str, horizon: Any) -> Discount:
    if not (isinstance(gamma, int | float) and 0 <= gamma <= 1):
        raise UsageError(f"gamma is a number from 0 to 1, not {gamma!r:.60}.")
    if horizon is not None and not (isinstance(horizon, int | float) and horizon > 0):
        raise UsageError(f"horizon is a number above 0, not {horizon!r:.60}.")
    if horizon and (discount_by != "time" or gamma != 1):
        raise UsageError('horizon needs discount_by="time", and takes the place of gamma.')
    return Discount.of(gamma, discount_by, horizon)


def _unseen_share(entrant: Entrant, new_logs: bool) -> float:
    """A policy that has learned from an episode's luck would be judged by the same luck."""
    player = getattr(entrant, "player", None)
    if isinstance(player, Mcts) or (isinstance(player, SetPlayer) and player.style.simulations):
        raise UsageError("A player that searches needs the environment, so it has no estimate.")
    shares = [_unseen_share(each, new_logs) for each in entrant.parts]
    for policy in player.policy_set.policies.values() if isinstance(player, SetPlayer) else ():
        data = data_of(policy.algorithm)
        rewarded = "rewards" in data.columns or policy.algorithm._prepares()
        shares += [data.held_out] if isinstance(data, Offline) and rewarded and not new_logs else []
    return min(shares, default=1.0)


def _judged(logs: Logs, players: Mapping[str, Entrant], seed: int) -> Estimate:
    judge, everything = Judge(logs, seed), np.ones(GROUPS, bool)
    answers = {
        name: [
            (share, logs.answers(case.dealer(name, Teams())(()), np.random.default_rng(seed)))
            for share, case in each.cases()
        ]
        for name, each in players.items()
    }

    def on(name: str, groups: Array, intervals: bool = True) -> Replicas:
        return mixed([(x, judge.replicas(each, groups, intervals)) for x, each in answers[name]])

    found = {name: _summary(logs, on(name, everything), everything) for name in players}
    if len(found) == 1:
        return found.popitem()[1]
    # The best of several estimates is too high, so one half chooses and the other half scores.
    half = np.arange(GROUPS) < GROUPS // 2
    supported = [name for name in found if found[name]["value"] is not None] or list(found)
    best = max(supported, key=lambda name: on(name, half, False).gain.mean())
    return Estimate(_summary(logs, on(best, ~half), ~half), best=best, candidates=found)


def _summary(logs: Logs, replicas: Replicas, groups: Array) -> Estimate:
    logged, fitted, robust, (new_actions, extrapolation) = replicas
    gains, notes = {"value": fitted, "fitted_value": fitted}, []
    if np.isfinite(robust).all():
        gains["doubly_robust"] = robust
        difference, margin = with_margin(robust - fitted)
        if abs(difference) > 1.5 * margin + 1e-9 * abs(logs.rewards).max():
            gains["value"] = robust
            notes.append("The logged probabilities contradict the fit, so they correct the value.")
    # What is found by extrapolating may be wrong, however many episodes agree on it.
    own, own_margin = with_margin(logged)
    doubt, possible = extrapolation * abs(gains["value"][:, 0].mean()), logs.possible_returns()
    figures = {key: (*with_margin(logged + x), possible) for key, x in gains.items()}
    figures["gain"] = *with_margin(gains["value"]), possible - own
    value, margin, _ = figures["value"]
    impossible = not abs(value - np.clip(value, *possible)) <= 2 * (margin + doubt) + 1e-6 * abs(
        value
    )
    if new_actions > _MOST_NEW_ACTIONS:
        figures, notes = {}, [f"{_NO}: {new_actions:.0%} of the player's actions are new to them."]
    elif extrapolation > _MOST_EXTRAPOLATION or impossible:
        figures, notes = {}, [f"{_NO}: the player would meet situations that they hardly have."]
    elif extrapolation > _MOST_EXTRAPOLATION / 2 or new_actions > _MOST_NEW_ACTIONS / 2:
        notes.append("The player often leaves the logs, so the error may exceed the interval.")
    keys = (*_FIGURES, "fitted_value")
    found = Estimate({f"{key}{end}": None for key in keys for end in ("", "_interval")})
    found.update(logged_value=own, logged_value_interval=[own - own_margin, own + own_margin])
    for key, (mean, margin, bounds) in figures.items():
        found[key] = mean = float(np.clip(mean, *bounds))
        found[f"{key}_interval"] = np.clip(
            mean + np.array([-1, 1]) * (margin + doubt), *bounds
        ).tolist()
    found.update(new_actions=float(new_actions), extrapolation=float(extrapolation), notes=notes)
    found.update(episodes=int(logs.sizes[groups].sum()), steps=len(logs.going_on))
    return found
