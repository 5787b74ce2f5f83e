"""The command `estimate`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from everyturn.core.storage.json_text import json_text
from everyturn.parts.cli.config import own_code, player_named
from everyturn.parts.cli.display import say


def estimate(
    players: Annotated[
        list[str],
        Argument(
            metavar="PLAYER...", help="Runs, random, or MODULE:NAME. Of several, it picks one."
        ),
    ],
    dataset: Annotated[list[Path], Option(help="The logs. Repeatable.")],
    gamma: Annotated[float, Option(help="The discount factor.")] = 1.0,
    discount_by: Annotated[str, Option(help="own_step, env_step or time.")] = "own_step",
    horizon: Annotated[float | None, Option(help="For discounting by time.")] = None,
    agent: Annotated[str | None, Option(help="Whom the player replaces, or a pattern.")] = None,
    new_logs: Annotated[
        bool, Option("--new-logs", help="No player was trained on these episodes.")
    ] = False,
    explore: Annotated[
        bool | None,
        Option("--explore/--greedy", help="Whether policies sample. By default their runs say."),
    ] = None,
    seed: Annotated[int, Option(help="The seed of the fit and of the players' draws.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    code: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=MODULE:NAME", help="Your own algorithm, model or connectors."),
    ] = None,
) -> None:
    """Estimate what a player would earn, from logs alone."""
    options = dict(locals())
    from everyturn.parts.estimating import estimating

    for name in ("players", "as_json", "code"):
        del options[name]
    with contextlib.redirect_stdout(sys.stderr):  # a rule may print too
        given = [player_named(each) for each in players]
        found = estimating.estimate(given if given[1:] else given[0], **options, **own_code(code))
    say(json_text(found, indent=1) if as_json else found)
