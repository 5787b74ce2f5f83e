"""The command line: one thin function per command. Each imports what it needs, to start quickly."""

import contextlib
import itertools
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from everyturn import __version__
from everyturn.core.storage.json_text import json_text
from everyturn.errors import UsageError, whole_number
from everyturn.parts.cli.config import (
    code_given,
    findable,
    groups_named,
    imported,
    own_code,
    player_named,
    players_named,
    read_config,
    trainer_arguments,
    with_imports,
    with_pairs,
)
from everyturn.parts.cli.display import report_text, say, tournament_text
from everyturn.parts.cli.estimating import estimate
from everyturn.parts.cli.importing import import_table
from everyturn.parts.cli.serving import serve
from everyturn.parts.evaluation.text import payoff_cells, printable, table

if TYPE_CHECKING:
    from everyturn.parts.evaluation.arena import Arena

app = typer.Typer(
    help="Single- and multi-agent reinforcement learning that delivers every decision once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Run = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
Pairs = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting. Repeatable.")
]
Code = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=MODULE:NAME",
        help="Your own algorithm, model or connectors, if the run had any.",
    ),
]
CodeAndTeams = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Your own algorithm, model or connectors as MODULE:NAME, teams or constraints.",
    ),
]
Env = Annotated[
    str | None,
    Option(help="The environment, if no run names it: an id, or MODULE:NAME.", callback=findable),
]
EnvArgs = Annotated[
    list[str] | None,
    Option("--env-arg", metavar="KEY=VALUE", help="An argument of the environment. Repeatable."),
]
Steps = Annotated[
    float | None, Option(metavar="N", help="Environment steps, summed over environments.")
]
Workers = Annotated[int | None, Option(help="Ray actors that sample.")]
Learners = Annotated[int | None, Option(help="Ray actors that share each update.")]
Episodes = Annotated[int, Option(help="How many episodes to play.")]
Seed = Annotated[int, Option(help="The seed of the episodes.")]
Name = Annotated[str | None, Option(help="The policy, if the run has several.")]
Simulations = Annotated[
    int | None, Option(metavar="N", help="Search each move N times, for a run of AlphaZero.")
]
Explore = Annotated[
    bool | None,
    Option("--explore/--greedy", help="Whether policies sample. By default their runs say."),
]
Players = Annotated[
    list[str],
    Argument(
        metavar="[NAME=]PLAYER...",
        help="Runs, folders of seeds, random, mcts:N, RUN@SIMULATIONS, or a rule as MODULE:NAME.",
    ),
]
Folders = Annotated[
    list[str], Argument(metavar="[NAME=]DIR...", help="Run folders, or folders of seeds.")
]
Baselines = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]PLAYER", help="A player to show beside the runs. Repeatable."),
]
Opponent = Annotated[
    str | None, Option(metavar="PLAYER", help="random, mcts:N, a run, or a rule as MODULE:NAME.")
]
Win = Annotated[
    str | None, Option(help="What a win is: a key of the last info, or MODULE:NAME of a function.")
]
Exploitability = Annotated[
    bool, Option("--exploitability", help="For small games: an et.Game or OpenSpiel's.")
]
Algo = Annotated[
    str | None,
    Option(help="ppo (the default), dqn, sac, bc, iql, alphazero, mmd, qmix, or MODULE:CLASS."),
]
Config = Annotated[str | None, Option(help="A TOML file, or the name of one that ships.")]
Seconds = Annotated[float, Option(min=0, help="For how long the diagnosis may play episodes.")]
AsJson = Annotated[bool, Option("--json", help="Print the report alone, as JSON.")]


@app.callback(invoke_without_command=True)
def _version(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        say(f"everyturn {__version__}")
        raise typer.Exit


@app.command()
def train(
    env: Annotated[
        str | None,
        Argument(
            help="CartPole-v1, pettingzoo:classic/connect_four-v3, openspiel:NAME or MODULE:NAME."
        ),
    ] = None,
    algo: Algo = None,
    steps: Steps = None,
    seed: Annotated[int | None, Option(help="One seed gives one result.")] = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Train N runs, from --seed on, in OUT/seed-K.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="The run folder. By default a new one in runs/.")
    ] = None,
    config: Config = None,
    pairs: Pairs = None,
    env_args: EnvArgs = None,
    workers: Workers = None,
    learners: Learners = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a run that is in --out.")
    ] = False,
) -> None:
    """Train on an environment, for 100,000 steps unless told otherwise."""
    from everyturn.core.training.trainer import Trainer

    pairs = [*(pairs or []), *(f"env_args.{pair}" for pair in env_args or [])]
    flags = _given(
        env=env,
        algo=algo,
        steps=steps,
        seed=seed,
        out=out,
        workers=workers,
        learners=learners,
        overwrite=overwrite or None,
    )
    chosen = with_pairs(read_config(config) if config else {}, pairs) | flags
    env, count = (
        findable(chosen.pop("env", None)),
        whole_number("steps", chosen.pop("steps", 100_000)),
    )
    chosen.setdefault("budget", count or None)
    settings = trainer_arguments(chosen)[1]
    if env is None and "dataset" not in settings:
        raise UsageError("Name an environment, as in: everyturn train CartPole-v1")
    algo = str(chosen.get("algo", "ppo"))
    name = f"{env or 'dataset'}-{algo.rpartition(':')[2]}"
    with contextlib.nullcontext(settings["out"]) if "out" in settings else _new_folder(name) as out:
        for own in [{"out": out}] if seeds is None else _seeded(settings, out, seeds):
            algorithm, settings = trainer_arguments(chosen)  # with connectors of its own
            with Trainer(env, algorithm, **settings | own) as trainer:
                _run(trainer, count, own["out"], code_given(chosen))
    if seeds:
        say(f"Plot all {seeds} seeds:  everyturn plot {shlex.quote(str(out))}")
        words = _to_judge(out, env, _for_judging(code_given(chosen), own["out"]))
        say(f"Score them:  everyturn compare random {words}")


def _seeded(settings: dict[str, Any], out: Any, count: int) -> list[dict[str, Any]]:
    """The seed and the folder of each run. A folder that is taken shows before any training."""
    from everyturn.core.storage.ownership import RunFiles
    from everyturn.core.training.folders import is_taken

    first, count = whole_number("seed", settings.get("seed", 0)), whole_number("seeds", count, 1)
    if out is None or count > 1000:
        raise UsageError("--seeds takes up to 1,000 seeds, and needs a folder for their runs.")
    runs: Any = [
        {"seed": k, "out": Path(out, f"seed-{k}").expanduser()} for k in range(first, first + count)
    ]
    if RunFiles(Path(out).expanduser()).has_run:
        raise UsageError(f"{out} holds a single run. Give --seeds another folder.")
    for run in runs:
        if not settings.get("overwrite") and is_taken(RunFiles(run["out"])):
            raise UsageError(f"{run['out']} already holds a run. Replace it with --overwrite.")
    return runs


@app.command()
def resume(
    folder: Run,
    steps: Annotated[
        float | None, Option(metavar="N", help="N more steps. By default, those that remain.")
    ] = None,
    env: Env = None,
    pairs: Pairs = None,
    workers: Workers = None,
    learners: Learners = None,
) -> None:
    """Go on from a run's last checkpoint."""
    from everyturn.core.storage.ownership import RunFiles
    from everyturn.core.training.trainer import Trainer

    typed = with_pairs({}, pairs or [])
    settings = with_imports(typed) | _given(env=env, workers=workers, learners=learners)
    home = RunFiles.owner_of(folder.expanduser()).folder  # the run, if this is its best checkpoint
    settings.setdefault("out", folder if home == folder.expanduser().resolve() else home)
    count = None if steps is None else whole_number("steps", steps)
    with Trainer.load(folder, **settings) as trainer:
        left = trainer._saver.goal - trainer._metrics.env_steps
        if not count and (count == 0 or left <= 0):
            say(
                f"{folder} has taken its {trainer._metrics.env_steps:,} steps, and stays as it is. "
                "For more, give --steps N."
            )
            if (out := trainer._settings.out) and out.resolve() != folder.expanduser().resolve():
                trainer._saver.finish()
                say(f"Saved in {settings['out']}.")
        else:
            _run(trainer, count or left, settings["out"], code_given(typed))


def _words(folder: object, env: str | None, code: dict[str, Any]) -> str:
    """A run as a later command must name it: with the user's own code, which is never stored."""
    from everyturn.core.envs.ids import names_user_code

    own = ["--env", env] if env and names_user_code(env) else []
    own += [word for key, each in code.items() for word in ("--set", f"{key}={each}")]
    plain = str(folder) not in ("random", "mcts") and not str(folder).startswith("-")
    return shlex.join([str(folder) if plain else f"./{folder}", *own])


def _to_judge(folder: object, env: str | None, code: dict[str, Any]) -> str:
    return _words(folder, env, code) + " --env ENV" * (env is None)


def _for_judging(code: dict[str, Any], run: Any) -> dict[str, Any]:
    from everyturn.parts.evaluation.mixtures import code_needed

    needed = {"teams", "hooks", *code_needed(run)} if code else ()
    return {key: each for key, each in code.items() if key in needed}


def _run(trainer: Any, steps: int, folder: object, code: dict[str, Any]) -> None:
    try:
        metrics = trainer.train(steps, progress=True)
    except BaseException:
        saver = trainer._saver
        way_on = f" To go on: everyturn resume {_words(folder, trainer._env, code)}"
        way_on *= saver.saved_steps is not None and trainer._metrics.env_steps > 0
        with contextlib.suppress(OSError):  # the terminal may be gone
            say(f"Stopped. {saver.status()}{way_on}")
        raise
    trainer._saver.finish()
    if "evaluation" in metrics:
        opponent = trainer._settings.eval_opponent
        say(
            f"Evaluation{f' against {opponent}' if opponent else ''}:\n"
            f"{report_text(metrics['evaluation'])}"
        )
    if "constraints" in metrics:
        _say_constraints(metrics["constraints"], trainer._settings.out)
    if folder is None:
        say(f"Took {metrics['env_steps']:,} steps. Nothing is saved, since out is None.")
        return
    names = list(trainer._policy_set.policies)
    name = f", name={names[0]!r}" if len(names) > 1 else ""
    quoted = _to_judge(folder, trainer._env, code := _for_judging(code, folder))
    for key in (key for key in code if key not in ("teams", "hooks")):
        name += f", {key}=" + re.sub(r"'[\w.]+:([\w.]+)'", r"\1", repr(code[key]))
    say(f"Saved in {folder} after {metrics['env_steps']:,} steps.")
    if trainer._offline and trainer._env is None:
        logs = trainer._settings.dataset
        logs = shlex.join(f"--dataset={x}" for x in (logs if isinstance(logs, list) else [logs]))
        say(f"  Estimate it:  everyturn estimate {_words(folder, None, code)} {logs}")
    say(f"  Evaluate it:  everyturn eval {quoted}")
    if trainer._builder.game and trainer._builder.game.num_players > 1:
        say(f"  Play it:      everyturn play {quoted} --simulations 200")
    say(f"  Load it:      policy = everyturn.load_policy({str(folder)!r}{name})")


def _say_constraints(found: dict[str, Any], out: Path | None) -> None:
    from everyturn.core.storage.ownership import BEST, RunFiles
    from everyturn.parts.evaluation.bounds import verdicts

    say("\n".join(verdicts("The last policy", found)))
    if out and RunFiles(out).of(BEST):
        say(f"The best policy that keeps the constraints is in {out / BEST}.")
    elif out:
        say("No checkpoint is called best, since none that has a score kept the constraints.")


@app.command("eval")
def evaluate(
    player: Annotated[str, Argument(help="A run, a folder of seeds, or any player of compare.")],
    episodes: Episodes = 100,
    opponent: Opponent = None,
    as_json: AsJson = False,
    explore: Explore = None,
    exploitability: Exploitability = False,
    win: Win = None,
    gif: Annotated[Path | None, Option(help="Also write the first episode to this GIF.")] = None,
    simulations: Simulations = None,
    seed: Seed = 0,
    env: Env = None,
    env_args: EnvArgs = None,
    code: CodeAndTeams = None,
) -> None:
    """Evaluate a player, as every team in turn if there is an opponent."""
    from everyturn.core.storage import ownership
    from everyturn.parts.evaluation.comparing import compared, report_in
    from everyturn.parts.evaluation.watching import record_video

    if gif:
        ownership.require_free(gif)
    with contextlib.redirect_stdout(sys.stderr):  # environments print too
        players = {player: player_named(player)}
        arena = _arena(players, opponent, env, env_args, code, explore, simulations, True)
        if gif:
            record_video(arena.seating(player), arena.factory, gif, seed)
        found = compared(arena, episodes, seed, imported("win", win), exploitability)
    report = report_in(found)
    say(
        json_text(report, indent=1)
        if as_json
        else found
        if "seeds" in report
        else report_text(report)
    )


@app.command()
def compare(
    players: Players,
    episodes: Episodes = 100,
    opponent: Opponent = None,
    out: Annotated[
        list[Path] | None, Option(help="Also write a .md, .tex, .csv or .json. Repeatable.")
    ] = None,
    as_json: AsJson = False,
    explore: Explore = None,
    exploitability: Exploitability = False,
    win: Win = None,
    simulations: Simulations = None,
    seed: Seed = 0,
    env: Env = None,
    env_args: EnvArgs = None,
    code: CodeAndTeams = None,
) -> None:
    """Let players play the same episodes, and say which differ from the first."""
    from everyturn.parts.evaluation.comparing import compared
    from everyturn.parts.evaluation.comparison import require_table

    for path in out or ():
        require_table(path)
    with contextlib.redirect_stdout(sys.stderr):
        named = players_named(players)
        arena = _arena(named, opponent, env, env_args, code, explore, simulations, True)
        found = compared(arena, episodes, seed, imported("win", win), exploitability)
    for path in out or ():
        found.save(path)
    say(found._json() if as_json else found)


@app.command()
def tournament(
    players: Players,
    episodes: Episodes = 100,
    line_ups: Annotated[
        bool, Option("--payoffs", help="Play every line-up, and print each seat's return.")
    ] = False,
    as_json: AsJson = False,
    explore: Explore = None,
    seed: Seed = 0,
    env: Env = None,
    env_args: EnvArgs = None,
    code: CodeAndTeams = None,
) -> None:
    """Play a round robin between players."""
    from everyturn.parts.evaluation.tournament import one_by_one, payoffs_in, round_robin_in

    with contextlib.redirect_stdout(sys.stderr):
        arena = _arena(players_named(players), None, env, env_args, code, explore)
        result = (payoffs_in if line_ups else round_robin_in)(
            arena, one_by_one(arena), episodes, seed
        )
    if as_json:
        say(json_text(result, indent=1))
    else:
        say(
            "\n".join([table(payoff_cells(result)), *result["notes"]])
            if line_ups
            else tournament_text(result)
        )


@app.command()
def report(
    folders: Folders,
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    baseline: Baselines = None,
    episodes: Episodes = 100,
    opponent: Opponent = None,
    metric: Annotated[str | None, Option(help="The curve that is shown first.")] = None,
    frames: Annotated[bool, Option(help="Whether the environment draws its episode.")] = True,
    seconds: Seconds = 60,
    explore: Explore = None,
    win: Win = None,
    simulations: Simulations = None,
    seed: Seed = 0,
    env: Env = None,
    env_args: EnvArgs = None,
    code: CodeAndTeams = None,
) -> None:
    """Write one HTML page with scores, a diagnosis, curves and an episode to step through."""
    from everyturn.parts.reporting.page import Page, require_page

    require_page(out)
    page = Page(groups := groups_named(folders), metric)
    players = _with_baselines(groups, baseline)
    with contextlib.redirect_stdout(sys.stderr):
        arena = _arena(players, opponent, env, env_args, code, explore, simulations, True)
        page.judge(arena, episodes, seed, imported("win", win), frames)
        page.diagnose(arena, seconds)
    page.write(out)
    say(f"{page.comparison}\nWrote {out}")


@app.command()
def tune(
    env: Annotated[str | None, Argument(help="An environment, as for train.")] = None,
    algo: Algo = None,
    minutes: Annotated[float, Option(help="The budget, with the confirmation.")] = 10,
    steps: Annotated[float | None, Option(metavar="N", help="Of each run: 100,000.")] = None,
    out: Annotated[Path, Option(help="The study's folder. The same again resumes.")] = Path(
        "tuning"
    ),
    jobs: Annotated[int, Option(help="How many runs train at once.")] = 1,
    trials: Annotated[int | None, Option(help="Stop searching after this many in all.")] = None,
    seeds: Annotated[int, Option(help="Fresh seeds that confirm the winner.")] = 3,
    episodes: Episodes = 100,
    opponent: Opponent = None,
    choices: Annotated[
        list[str] | None, Option("--try", metavar="KEY=[A,B]", help="Values to try. Repeatable.")
    ] = None,
    config: Config = None,
    pairs: Pairs = None,
    env_args: EnvArgs = None,
) -> None:
    """Search for settings with Optuna, confirm the winner, and write it as a config."""
    from everyturn.parts.cli.tuning import Tuning

    pairs = [*(pairs or []), *(f"env_args.{pair}" for pair in env_args or [])]
    chosen = with_pairs(read_config(config) if config else {}, pairs)
    chosen = {"steps": 100_000} | chosen | _given(env=env, algo=algo, steps=steps)
    held, tried = [*with_pairs({}, pairs)], with_pairs({}, choices or [])
    Tuning(chosen, held, tried, out, episodes, opponent).run(minutes, jobs, trials, seeds)


@app.command()
def play(
    player: Annotated[str, Argument(help="A run, or any player of compare.")],
    seat: Annotated[str, Option(help="Your agent: its id, or its place from 0.")] = "0",
    probabilities: Annotated[
        bool, Option("--probabilities", help="Show how likely the policy is to make each move.")
    ] = False,
    explore: Explore = None,
    seed: Annotated[int | None, Option(help="The seed of the game.")] = None,
    simulations: Simulations = None,
    env: Env = None,
    env_args: EnvArgs = None,
    code: CodeAndTeams = None,
) -> None:
    """Play a turn-based game against a run."""
    from everyturn.parts.cli.playing import play_game

    arena = _arena({player: player_named(player)}, None, env, env_args, code, explore, simulations)
    play_game(arena, seat, seed, probabilities)


@app.command()
def record(
    source: Annotated[str, Argument(help="A run folder, or an environment id to play at random.")],
    out: Annotated[Path, Option(help="A new folder for the Parquet files.")],
    episodes: Episodes = 100,
    explore: Explore = None,
    seed: Seed = 0,
    env: Env = None,
    env_args: EnvArgs = None,
    code: Code = None,
    append: Annotated[bool, Option("--append", help="Add to a dataset that is in --out.")] = False,
) -> None:
    """Record episodes as a dataset."""
    from everyturn.core.collecting.runner import mapping_of
    from everyturn.parts.datasets.recording import record_mapping

    mapping, args = mapping_of("random"), _args(env_args)
    if Path(source).is_dir():
        from everyturn.core.policies.players import SetPlayer, Style
        from everyturn.core.policies.policy_set import load_policy_set
        from everyturn.core.policies.saved_env import saved_env

        mapping = SetPlayer(load_policy_set(source, **own_code(code)), Style(explore)).lineup()
        source, args = saved_env(source, env, args)
    dataset = record_mapping(
        findable(source), out, episodes, mapping, seed=seed, env_args=args, append=append
    )
    total = f"{len(dataset):,} episodes with {dataset.agent_steps:,} steps"
    say(f"{out} now has {total}." if append else f"Recorded {total} in {out}.")


app.command("import")(import_table)
app.command()(estimate)


@app.command()
def inspect(
    target: Annotated[str, Argument(help="A dataset, a run folder or an environment id.")],
    episode: Annotated[int, Option(help="Which episode of a dataset to show, from 0.")] = 0,
    seconds: Seconds = 60,
    env: Env = None,
    env_args: EnvArgs = None,
    code: CodeAndTeams = None,
) -> None:
    """Describe a dataset or an environment, or a run and what held it back."""
    from everyturn.parts.cli.inspecting import describe, diagnosis, is_run

    if not is_run(target) and (env or code or seconds != 60):
        raise UsageError(f"--env, --set and --seconds are for a run, and {target} is none.")
    for line in describe(findable(target), episode, _args(env_args)):
        say(line)
    if is_run(target):
        say(diagnosis(Path(target), lambda x: _arena(x, None, env, env_args, code, None), seconds))


@app.command()
def export(
    folder: Run,
    out: Annotated[
        Path | None, Option(help="The file to write. By default DIR/policy.onnx.")
    ] = None,
    name: Name = None,
    explore: Explore = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also give each Discrete action's probability.")
    ] = False,
    code: Code = None,
) -> None:
    """Write a run's policy as one ONNX graph."""
    from everyturn.core.storage.ownership import EXPORT
    from everyturn.parts.serving.policy import load_policy

    policy = load_policy(folder, name, stochastic=explore, **own_code(code))
    ports = policy.export(out := out or folder / EXPORT, probabilities=probabilities)
    say(f"Wrote {out}{', which samples its actions' * policy.stochastic}\n{table(ports)}")


app.command()(serve)


@app.command()
def plot(
    folders: Folders,
    out: Annotated[Path, Option(help="The image to write: PNG, SVG or PDF.")] = Path("curves.png"),
    metric: Annotated[str | None, Option(help="Such as return or info/is_success.")] = None,
    baseline: Baselines = None,
    episodes: Episodes = 100,
    opponent: Opponent = None,
    env: Env = None,
    env_args: EnvArgs = None,
    code: CodeAndTeams = None,
) -> None:
    """Draw learning curves: the mean over seeds, with its 95% interval."""
    from everyturn.parts.cli.plotting import draw
    from everyturn.parts.reporting.scores import Scores

    def score(groups: dict[str, list[Path]]) -> Scores:
        with contextlib.redirect_stdout(sys.stderr):
            arena = _arena(_with_baselines(groups, baseline), opponent, env, env_args, code, None)
            scores = Scores(arena, groups, episodes, 0, None)
        say(scores.table)
        return scores

    if not baseline and (episodes != 100 or opponent or env or env_args or code):
        raise UsageError("Without --baseline, plot plays nothing. Give only --out and --metric.")
    draw(folders, out, metric, score if baseline else None)
    say(f"Wrote {out}")


def _with_baselines(groups: dict[str, list[Path]], baselines: list[str] | None) -> dict[str, Any]:
    players = players_named(baselines or [])
    for name in players.keys() & groups.keys():
        raise UsageError(f"The baseline {name} is among the runs. Name it, as in NAME={name}.")
    return players | groups


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _args(pairs: list[str] | None) -> dict[str, Any]:
    return with_pairs({}, [f"env_args.{pair}" for pair in pairs or []]).get("env_args", {})


def _arena(
    players: dict[str, Any],
    opponent: str | None,
    env: str | None,
    env_args: list[str] | None,
    code: list[str] | None,
    explore: bool | None,
    simulations: int | None = None,
    bounded: bool = False,
) -> "Arena":
    from everyturn.core.storage.checkpoints import INDEX
    from everyturn.parts.evaluation.arena import Arena
    from everyturn.parts.evaluation.mixtures import runs_in

    for name in ("random", "mcts"):
        if name in players.values() and (runs_in(name)[0] / INDEX).exists():
            raise UsageError(f"{name} is a player, and also a run here. Write ./{name} for that.")
    options = {"env_args": _args(env_args), "explore": explore, "simulations": simulations}
    options |= own_code(code, "teams", "hooks", "constraints")
    return Arena(env, players, options, opponent and player_named(opponent), True, bounded)


@contextlib.contextmanager
def _new_folder(name: str) -> Iterator[Path]:
    """Making the folder claims it, even against a run that starts at the same moment."""
    stem, had_runs = re.sub(r"[^\w-]+", "_", re.split("[:/]", name)[-1]), Path("runs").exists()
    for count in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{stem}-{count}")).mkdir(parents=True)
            break
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):  # they are empty only if the run was refused
            folder.rmdir()
            if not had_runs:
                folder.parent.rmdir()


def main() -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(message)}\n"
    try:
        app(prog_name="everyturn")
    except (UsageError, OSError) as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(1)
