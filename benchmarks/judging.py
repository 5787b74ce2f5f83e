"""Whether the judge's own figures hold: python -m benchmarks.judging [TASK...]

`coverage` counts how often 95% intervals hold a known truth. `exploitability` sets ours beside
OpenSpiel's, `replies` sets trained replies beside exact ones, and `report` times the page.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyspiel
import torch

import everyturn as et
from benchmarks import learning
from everyturn.parts.cli.main import app
from everyturn.parts.evaluation import intervals
from everyturn.parts.evaluation.arena import Arena
from everyturn.parts.evaluation.entrants import BySeat, entrant_of
from everyturn.parts.evaluation.exploitability import exact_returns
from everyturn.parts.evaluation.seating import Seating

TRIALS = 1000


class Kuhn(et.Game):
    """Kuhn poker with OpenSpiel's observations and actions: 0 passes and 1 bets."""

    num_actions, zero_sum, hidden_information = 2, True, True

    def reset(self, rng):
        self.cards, self.bets, self.mover = [int(x) for x in rng.permutation(3)[:2]], (), 0

    def legal_actions(self):
        return [0, 1] if self.bets in ((), (0,), (1,), (0, 1)) else []

    def play(self, action, rng):
        self.bets, self.mover = (*self.bets, action), 1 - self.mover
        if self.legal_actions():
            return None
        folded = self.bets[-2:] == (1, 0)
        winner, stake = (self.mover, 1) if folded else (np.argmax(self.cards), 1 + action)
        return [stake if seat == winner else -stake for seat in range(2)]

    def observation(self):
        seen = np.zeros(11)
        seen[[self.mover, 2 + self.cards[self.mover]]] = 1
        seen[[5 + 2 * turn + bet for turn, bet in enumerate(self.bets)]] = 1
        return seen

    def information_state(self):
        return f"card {self.cards[self.mover]} after {self.bets}"

    def __str__(self):
        return f"cards {self.cards} after {self.bets}"


GAMES = {"kuhn_poker": Kuhn, "leduc_poker": "everyturn:leduc_poker"}


def covered(interval_of, truth):
    rng = np.random.default_rng(0)
    found = [interval_of(rng) for _ in range(TRIALS)]
    return np.mean([each is not None and each[0] <= truth <= each[1] for each in found])


def of_episodes(draw, possible=()):
    return lambda rng: intervals.mean_interval(draw(rng), possible)


def runs(rng, seeds, luck, mean=0.0):
    """Seeds differ by 1, the luck of an episode by 5, and a run's own by 3."""
    return mean + rng.normal(size=(seeds, 1)) + luck + 3 * rng.normal(size=(seeds, len(luck)))


def paired(rng, seeds):
    luck = 5 * rng.normal(size=100)
    return intervals.difference_interval(runs(rng, seeds, luck, 1.0), runs(rng, seeds, luck))


def paired_wins(rng):
    luck = rng.random((1, 100))
    return intervals.difference_interval(
        1.0 * (luck < 0.7), 1.0 * (luck ** rng.uniform(0, 2, 100) < 0.5)
    )


def coverage():
    cases = {
        "100 normal returns": (of_episodes(lambda rng: rng.normal(size=100)), 0),
        "10 normal returns": (of_episodes(lambda rng: rng.normal(size=10)), 0),
        "100 exponential returns": (of_episodes(lambda rng: rng.exponential(size=100)), 1),
        "100 log-normal returns": (of_episodes(lambda rng: rng.lognormal(size=100)), np.exp(0.5)),
    }
    cases["100 returns, 5% of which are far lower"] = (
        of_episodes(lambda rng: rng.normal(size=100) - 20 * (rng.random(100) < 0.05)),
        -1,
    )
    for rate in (0.5, 0.9, 0.98, 0.998):
        wins = of_episodes(lambda rng, rate=rate: rng.random(100) < rate, intervals.RATE)
        cases[f"100 episodes that succeed at {rate}"] = wins, rate
    for count in (2, 100):
        games = of_episodes(
            lambda rng, n=count: rng.choice([-1, 0, 1], n, p=[0.02, 0.03, 0.95]), (-1, 1)
        )
        cases[f"{count} games, 2% lost and 3% drawn"] = games, 0.93
    exponents = (np.arange(10_000) + 0.5) / 5000
    cases["100 paired wins"] = paired_wins, 0.7 - np.mean(0.5 ** (1 / exponents))
    for seeds in (10, 5, 3, 2):
        cases[f"{seeds} seeds, mean"] = (
            lambda rng, n=seeds: intervals.seeds_interval(runs(rng, n, 5 * rng.normal(size=100))),
            0,
        )
        cases[f"{seeds} seeds, difference"] = (lambda rng, n=seeds: paired(rng, n)), 1
        cases[f"{seeds} seeds, interquartile mean"] = (
            lambda rng, n=seeds: intervals.interquartile_mean(
                runs(rng, n, 5 * rng.normal(size=100))
            )[1],
            0,
        )
        cases[f"{seeds} seeds, a fifth of which fail"] = (
            lambda rng, n=seeds: intervals.seeds_interval(
                runs(rng, n, 5 * rng.normal(size=100)) - 20 * (rng.random((n, 1)) < 0.2)
            ),
            -4,
        )
    for name, case in cases.items():
        print(f"  {name}: {covered(*case):.1%}")


def openspiels_exploitability(name, policy):
    game, table = pyspiel.load_game(name), {}
    waiting = [game.new_initial_state()]
    while waiting:
        state = waiting.pop()
        waiting += map(state.child, state.legal_actions())
        if state.current_player() >= 0 and state.information_state_string() not in table:
            seen, mask = np.float32(state.information_state_tensor()), state.legal_actions_mask()
            odds = policy.probabilities({"observation": seen, "action_mask": np.int8(mask)})
            table[state.information_state_string()] = [(x, odds[x]) for x in state.legal_actions()]
    return pyspiel.nash_conv(game, table) / 2


def half_trained(env):
    with et.Trainer(env, et.PPO(entropy=0.1, epochs=2, rollout_steps=32), num_envs=64) as trainer:
        trainer.train(50_000)
    return trainer.policy()


def exploitability():
    for name, env in GAMES.items():
        policy = half_trained(env)
        ours = et.evaluate(env, policy, 1, exploitability=True)["exploitability"]
        print(f"  {name}: {ours:.7f}; OpenSpiel has {openspiels_exploitability(name, policy):.7f}")


def exact_gain(env, player, reply):
    """The mean over both seats. In self-play, their returns add up to 0."""
    arena, returns = Arena(env, {"player": player}, {}), []
    for seat in ("player_0", "player_1"):
        lineup = BySeat({seat: entrant_of(reply), "*": arena.players["player"][0]})
        returns.append(exact_returns(Seating(lineup, None, arena.teams), arena.factory)[seat][0])
    return np.mean(returns)


def replies():
    for name, env in GAMES.items():
        for label, player in {"random play": "random", "PPO": half_trained(env)}.items():
            most, began = (
                et.evaluate(env, player, 1, exploitability=True)["exploitability"],
                time.process_time(),
            )
            found = [et.best_response(env, player, seed=seed, episodes=2) for seed in range(3)]
            seconds = (time.process_time() - began) / 3
            shares = ", ".join(f"{exact_gain(env, player, x['reply']) / most:.1%}" for x in found)
            print(f"  {name}, {label}: {shares} of {most:.3f}, in {seconds:.0f} s each", flush=True)


def long_runs(folder, count=10, rows=10_000):
    """Runs of different settings, whose one real row of metrics is repeated with noise."""
    rng = np.random.default_rng(0)
    for number in range(count):
        with et.Trainer(
            "CartPole-v1", et.PPO(lr=1e-3 + number / 1e4), out=folder / f"run{number}"
        ) as trainer:
            row = trainer.train(2048)
        with (folder / f"run{number}" / "metrics.jsonl").open("w") as file:
            for step in range(1, rows + 1):
                noisy = {"env_steps": 2048 * step, "return": step / 25 + 30 * rng.normal()}
                print(json.dumps(row | noisy), file=file)
    return sorted(map(str, folder.iterdir()))


def report():
    with tempfile.TemporaryDirectory() as folder:
        folders, page = long_runs(Path(folder)), Path(folder, "page.html")
        for count in (1, 1, 10):  # the first call also imports
            began = time.process_time()
            app(["report", *folders[:count], "--out", str(page)], standalone_mode=False)
            seconds = time.process_time() - began
            print(f"  {count} runs: {seconds:.1f} s, {page.stat().st_size / 1e6:.1f} MB")
        Path("runs").mkdir(exist_ok=True)
        print(f"  To try the page, open {shutil.copy(page, 'runs/ten-runs.html')}")


def main(arguments=None):
    tasks = {each.__name__: each for each in (coverage, exploitability, replies, report)}
    torch.set_num_threads(1)
    for name in learning.parse(argparse.ArgumentParser(), __doc__, tasks, arguments).tasks:
        print(name, flush=True)
        tasks[name]()


if __name__ == "__main__":
    main()
