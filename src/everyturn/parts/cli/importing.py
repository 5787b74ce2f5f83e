"""The command `import`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from everyturn.errors import UsageError
from everyturn.parts.cli.config import findable

# How an error names an argument in Python, with any value.
_KEYWORD = (
    r"\b(ends|agent|mask|categories|delimiter|decimal|skip_rows|encoding|time_format)="
    r"""("[^"]*"|\['[^']*'\]|(?=[ ,.]))"""
)


def _one(help: str) -> Any:
    return Option(metavar="COLUMN", help=help)


def _several(help: str) -> Any:
    return Option(metavar="COLUMNS", help=f"{help} Separate them by commas.")


def import_table(
    table: Annotated[Path, Argument(help="A CSV file, or a Parquet file or folder.")],
    out: Annotated[Path, Option(help="The folder for the dataset.")],
    episode: Annotated[str, _one("The id of the row's episode.")],
    obs: Annotated[list[str], _several("What was known before the action.")],
    action: Annotated[list[str], _several("What was decided.")],
    reward: Annotated[str, _one("What the action was paid.")],
    ends: Annotated[
        str | None, Option(help="terminated or truncated: how an episode ends if no flag says.")
    ] = None,
    agent: Annotated[str | None, _one("The id of the agent, if there are several.")] = None,
    time: Annotated[str | None, _one("A number or a date, by which rows are sorted.")] = None,
    terminated: Annotated[str | None, _one("Flags an end that nothing follows.")] = None,
    truncated: Annotated[str | None, _one("Flags an end of the log alone.")] = None,
    probability: Annotated[str | None, _one("With which the action was chosen.")] = None,
    mask: Annotated[
        list[str] | None, _several("One that lists the legal actions as a|b, or ACTION=COLUMN.")
    ] = None,
    info: Annotated[list[str] | None, _several("Other numbers, such as costs.")] = None,
    categories: Annotated[
        list[str] | None, _several("Those that hold labels. COLUMN=a|b also lists the labels.")
    ] = None,
    env: Annotated[str | None, Option(help="An environment whose spaces the columns fill.")] = None,
    append: Annotated[bool, Option("--append", help="Add to a dataset that is in --out.")] = False,
    delimiter: Annotated[str, Option(help="What separates the cells: a character, or tab.")] = ",",
    decimal: Annotated[str, Option(help="The decimal mark: a point or a comma.")] = ".",
    skip_rows: Annotated[int, Option(help="The number of lines above the header.")] = 0,
    encoding: Annotated[str, Option(help="Such as cp1252 or utf-16.")] = "utf-8",
    time_format: Annotated[str | None, Option(help='Such as "%d/%m/%Y %H:%M".')] = None,
) -> None:
    """Turn a table of logged decisions into a dataset."""
    options = dict(locals())
    from everyturn.parts.tables import importing

    for name in ("obs", "action", "info", "mask", "categories"):
        options[name] = [x.strip() for each in options[name] or () for x in each.split(",")]
    pairs = [each.partition("=") for each in options["categories"]]
    options["categories"] = {name: x.split("|") if x else () for name, _, x in pairs}
    flags = dict(each.split("=", 1) for each in options["mask"] if "=" in each)
    if len(options["mask"]) > (len(flags) or 1):
        raise UsageError("--mask takes one column, or ACTION=COLUMN for each of some actions.")
    options["mask"] = flags or "".join(options["mask"]) or None
    try:
        importing.import_table(**options | {"env": findable(env)})
    except UsageError as error:
        raise UsageError(re.sub(_KEYWORD, _as_flag, str(error))) from None


def _as_flag(found: re.Match[str]) -> str:
    value = re.sub(r"^\[(.*)\]$", r"\1", found[2] or "")
    return f"--{found[1].replace('_', '-')} {value}".rstrip()
