"""How well a Connect Four player plays: python -m benchmarks.strength RUN

RUN was trained on PettingZoo's game, as by `make demo`. It plays greedily, from both seats in turn,
on OpenSpiel's game, where there is an MCTS bot.
"""

import argparse
from collections import Counter
from importlib import metadata

import numpy as np
import pyspiel

import everyturn as et

GAME = pyspiel.load_game("connect_four")
ROWS, COLUMNS = 6, 7
RESULTS = {1: "wins", 0: "draws", -1: "losses"}


def pettingzoo_observation(position):
    """The mover's stones and then the other's, [6, 7, 2] with the top row first, and the mask."""
    board, heights = np.zeros((ROWS, COLUMNS, 2), np.int8), [0] * COLUMNS
    for turn, column in enumerate(position.history()):
        heights[column] += 1
        board[ROWS - heights[column], column, (turn + position.current_player()) % 2] = 1
    return {"observation": board, "action_mask": np.int8(position.legal_actions_mask())}


def winning_moves(position):
    seat = position.current_player()
    return [move for move in position.legal_actions() if position.child(move).returns()[seat] > 0]


def play(player, opponent, games):
    """Counts the player's results, its turns with a win in one move, and those that it missed.

    Both sides are functions from a position to a move.
    """
    counts = Counter()
    for game in range(games):
        position, seat = GAME.new_initial_state(), game % 2
        while not position.is_terminal():
            own_turn = position.current_player() == seat
            move = (player if own_turn else opponent)(position)
            if own_turn and (wins := winning_moves(position)):
                counts["chances"] += 1
                counts["missed"] += move not in wins
            position.apply_action_with_legality_check(move)
        counts[RESULTS[position.returns()[seat]]] += 1
    return counts


def opponents(seed):
    rng = np.random.default_rng(seed)

    def mcts(simulations):
        """The bot of `everyturn eval --opponent mcts:N`."""
        playouts = pyspiel.RandomRolloutEvaluator(1, seed)
        return pyspiel.MCTSBot(GAME, playouts, 2.0, simulations, 1000, True, seed, False).step

    return {
        "random": lambda position: int(rng.choice(position.legal_actions())),
        "MCTS, 25 simulations": mcts(25),
        "MCTS, 100 simulations": mcts(100),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--games", type=int, default=1000, help="against each opponent")
    parser.add_argument("--seed", type=int, default=0, help="of the opponents")
    options = parser.parse_args()
    policy = et.load_policy(options.run)

    def player(position):
        if len(position.history()) < 2:
            policy.reset()
        return int(policy.act(pettingzoo_observation(position)))

    print(f"OpenSpiel {metadata.version('open-spiel')}, {options.games:,} games against each")
    for name, opponent in opponents(options.seed).items():
        counts = play(player, opponent, options.games)
        rates = "".join(f"{each} {counts[each] / options.games:<8.1%}" for each in RESULTS.values())
        print(
            f"{name:24}{rates}missed {counts['missed']:,} of {counts['chances']:,} wins in one "
            f"move ({counts['missed'] / max(counts['chances'], 1):.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
