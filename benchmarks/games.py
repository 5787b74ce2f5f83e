"""Strength after a budget of CPU time, on one thread: python -m benchmarks.games [TASK...]

Games against MCTS open with two random moves, and the player takes each seat in turn. The opponent
is the bot of `everyturn eval --opponent mcts:N`. Every run is scored on the same openings, and so
is random play. The exit status is 1 if a goal is missed.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import pyspiel
import torch

import everyturn as et
from benchmarks.learning import EPISODES_SEED
from everyturn.parts.cli.config import read_config, trainer_arguments
from everyturn.parts.games.connect_four import ConnectFour

POSITIONS = Path(__file__).with_name("connect_four_positions.txt")


class Score(NamedTuple):
    measure: Callable  # of a trainer, and the seed of the games
    at_random: Callable  # the same for a player that picks any legal move, of that seed alone
    least: float = -np.inf  # for the median
    most: float = np.inf
    worst: float = np.inf  # for any seed


def wins(game, moves_in, mcts, games, seed):
    """The share of games won by `moves_in`, a function from OpenSpiel states to their moves."""
    game, rng = pyspiel.load_game(game), np.random.default_rng(seed)
    playouts = pyspiel.RandomRolloutEvaluator(1, seed)
    bot = pyspiel.MCTSBot(game, playouts, 2.0, mcts, 1000, True, seed, False)
    playing = []
    for _ in range(games // 2):
        state = game.new_initial_state()
        for _ in range(2):
            state.apply_action(int(rng.choice(state.legal_actions())))
        playing += [(0, state), (1, state.clone())]
    while True:
        for seat, state in playing:
            while state.current_player() == 1 - seat:
                state.apply_action(bot.step(state))
        if not (due := [state for _, state in playing if not state.is_terminal()]):
            return np.mean([state.returns()[seat] > 0 for seat, state in playing])
        for state, move in zip(due, moves_in(due), strict=True):
            state.apply_action_with_legality_check(int(move))


def four_moves(policy, simulations, lines):
    """The moves after some lists of columns. With no simulations, those of the bare network."""
    if simulations:
        return policy.search_batch(lines, simulations).action
    return [policy.act(four_observation(columns)) for columns in lines]


def four_observation(columns):
    board, heights = np.zeros((6, 7, 2), np.int8), np.zeros(7, int)
    for turn, column in enumerate(columns):
        heights[column] += 1
        board[6 - heights[column], column, (len(columns) - turn) % 2] = 1
    return {"observation": board, "action_mask": np.int8(heights < 6)}


def random_moves(seed):
    rng = np.random.default_rng(seed)
    return lambda states: [rng.choice(state.legal_actions()) for state in states]


def random_wins(game, mcts, games):
    return lambda seed: wins(game, random_moves(seed), mcts, games, seed)


@et.compiled
class OpenedFour(ConnectFour):
    """Connect Four after two random moves."""

    def reset(self, rng):
        self.mover, self.moves, self.won = 0, 0, False
        self.stones[0] = self.stones[1] = self.columns[0] = self.columns[1] = 0
        for _ in range(2):
            self.play(rng.integers(7), rng)


def compared(env, measure, player_of, goal, **settings):
    """A score that `et.compare` gives. `player_of` makes the player from a trainer."""

    def score(player, seed):
        return et.compare(env, {"it": player}, seed=seed, **settings)["it"][measure]

    at_random = functools.partial(score, "random")
    return Score(lambda trainer, seed: score(player_of(trainer), seed), at_random, **goal)


def four_wins(simulations, mcts, games=200, **goal):
    def searching(trainer):
        return trainer.policy().searching(simulations)

    return compared(
        OpenedFour, "win_rate", searching, goal, episodes=games, opponent=f"mcts:{mcts}"
    )


def solved_positions():
    """The columns played, and as text those that keep the best result."""
    rows = [line.split() for line in POSITIONS.read_text().splitlines() if line[0] != "#"]
    return [([*map(int, line)], best) for line, best in rows]


def four_mistakes(simulations, **goal):
    """The share of solved positions in which its move gives up the best result."""

    def score(trainer, seed):
        lines, bests = zip(*solved_positions(), strict=True)
        moves = four_moves(trainer.policy(), simulations, lines)
        return np.mean([str(move) not in best for move, best in zip(moves, bests, strict=True)])

    def expected_at_random(seed):
        rows = [(four_observation(line)["action_mask"], best) for line, best in solved_positions()]
        return np.mean([1 - len(best) / legal.sum() for legal, best in rows])

    return Score(score, expected_at_random, **goal)


def lost_lines(moves_in, seat):
    """How many of all the lines of play in tic-tac-toe the player in `seat` loses."""
    states, lost = [pyspiel.load_game("tic_tac_toe").new_initial_state()], 0
    while states:
        if states[0].current_player() == seat:
            after = [x.child(int(move)) for x, move in zip(states, moves_in(states), strict=True)]
        else:
            after = [state.child(move) for state in states for move in state.legal_actions()]
        lost += sum(state.returns()[seat] < 0 for state in after)
        states = [state for state in after if not state.is_terminal()]
    return lost


def tic_tac_toe_losses(simulations, **goal):
    def score(trainer, seed):
        policy = trainer.policy()

        def moves_in(states):
            if simulations:
                return policy.search_batch(states, simulations).action
            return [policy.act(observation(state)) for state in states]

        def observation(state):
            seen = [*state.observation_tensor(), *np.eye(2)[state.current_player()]]
            mask = np.int8(state.legal_actions_mask())
            return {"observation": np.float32(seen), "action_mask": mask}

        return lost_lines(moves_in, 0) + lost_lines(moves_in, 1)

    def at_random(seed):
        return sum(lost_lines(random_moves(seed), seat) for seat in (0, 1))

    return Score(score, at_random, **goal)


def openspiel_wins(game, **goal):
    def score(trainer, seed):
        policy = trainer.policy()
        return wins(game, lambda due: policy.search_batch(due, 64).action, 100, 100, seed)

    return Score(score, random_wins(game, 100, 100), **goal)


def pgx_wins(name, **goal):
    """For a game whose actions have the same numbers in pgx and OpenSpiel."""

    def score(trainer, seed):
        import jax
        import pgx

        game, policy = pgx.make(name), trainer.policy()
        step, first = jax.jit(game.step), game.init(jax.random.PRNGKey(0))

        @functools.cache
        def after(moves):
            return step(after(moves[:-1]), moves[-1]) if moves else first

        def moves_in(due):
            return policy.search_batch([after(tuple(x.history())) for x in due], 64).action

        return wins(name, moves_in, 100, 100, seed)

    return Score(score, random_wins(name, 100, 100), **goal)


def exploitability(name, **goal):
    exact = {"episodes": 1, "exploitability": True}
    return compared(f"openspiel:{name}", "exploitability", lambda trainer: trainer, goal, **exact)


class Task(NamedTuple):
    """AlphaZero's defaults train on an environment until the time is up. A config runs whole."""

    source: str
    minutes: float
    scores: dict


BREAKTHROUGH = "breakthrough(rows=6,columns=6)"
TASKS = {
    "connect-four-demo": Task(
        "connect_four_search",
        3,
        {
            "wins against MCTS-1000, 200 simulations": four_wins(200, 1000, least=0.9),
            "mistakes, bare": four_mistakes(0),
            "mistakes, 200 simulations": four_mistakes(200),
        },
    ),
    "connect-four-hour": Task(
        "connect_four_strong",
        60,
        {
            "wins against MCTS-1000, 200 simulations": four_wins(200, 1000, least=0.9),
            "mistakes, bare": four_mistakes(0),
            "mistakes, 600 simulations": four_mistakes(600, most=0.035),
        },
    ),
    "tic-tac-toe": Task(
        "openspiel:tic_tac_toe",
        1,
        {
            "lost lines, bare": tic_tac_toe_losses(0, most=0),
            "lost lines, 64 simulations": tic_tac_toe_losses(64, most=0),
        },
    ),
    "breakthrough": Task(
        f"openspiel:{BREAKTHROUGH}",
        2,
        {"wins against MCTS-100, 64 simulations": openspiel_wins(BREAKTHROUGH, least=0.51)},
    ),
    "othello": Task(
        "pgx:othello",
        2,
        {"wins against MCTS-100, 64 simulations": pgx_wins("othello", least=0.51)},
    ),
    "kuhn": Task(
        "kuhn_poker", 2, {"exploitability": exploitability("kuhn_poker", most=0.005, worst=0.01)}
    ),
    "leduc": Task("leduc_poker", 15, {"exploitability": exploitability("leduc_poker", most=0.06)}),
}


def trained(source, minutes, seed):
    """The trainer, and whether it kept to its time."""
    start = time.process_time()
    config = {"env": source, "algo": "alphazero"} if ":" in source else read_config(source)
    env, steps = config.pop("env"), config.pop("steps", None)
    algorithm, settings = trainer_arguments(config)
    settings = {"budget": steps} | settings  # as on the command line
    trainer = et.Trainer(env, algorithm, **settings | {"seed": seed, "threads": 1})

    def spent():
        return (time.process_time() - start) / 60

    metrics = trainer.train(steps or 10**9, lambda *_: not steps and spent() >= minutes)
    print(f"  seed {seed}: {metrics['env_steps']:,} steps in {spent():.1f} CPU-minutes", flush=True)
    return trainer, not steps or spent() <= minutes


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, help="in place of each task's own")
    parser.add_argument("--out", type=Path, help="a folder to save the runs in")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.tasks if name not in TASKS]:
        parser.error(f"there is no task {unknown[0]!r}; choose from {', '.join(TASKS)}")
    torch.set_num_threads(1)
    missed = []
    for name in options.tasks or TASKS:
        print(name, flush=True)
        task, found = TASKS[name], []
        for seed in options.seeds:
            trainer, in_time = trained(task.source, options.minutes or task.minutes, seed)
            missed += [] if in_time else [f"{name}'s time"]
            with trainer:
                if options.out:
                    trainer.save(options.out / f"{name}-{seed}")
                found.append(
                    [each.measure(trainer, EPISODES_SEED) for each in task.scores.values()]
                )
            print("    " + ", ".join(f"{each:.3g}" for each in found[-1]), flush=True)
        for (label, score), values in zip(
            task.scores.items(), zip(*found, strict=True), strict=True
        ):
            met = score.least <= median(values) <= score.most and max(values) <= score.worst
            both = f"median {median(values):.3g}, random play {score.at_random(EPISODES_SEED):.3g}"
            print(f"  {label}: {both}{'' if met else ', MISSED'}", flush=True)
            missed += [] if met else [f"{name}'s {label}"]
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
