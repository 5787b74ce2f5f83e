"""The league of examples/two_against_two.py, over three seeds: python -m benchmarks.teams

The exit status is 1 unless its last team beats each opponent: in the median, the 95% interval of
its wins lies above that of its losses.
"""

import sys
from statistics import median

import everyturn as et
from benchmarks.learning import EPISODES_SEED
from examples.two_against_two import TEAMS, Paint, reports, scripted

STEPS, GAMES = 200_000, 500


def main():
    seeds, missed = [reports(STEPS, seed) for seed in range(3)], []
    for opponent in seeds[0]:
        found = [each[opponent] for each in seeds]
        rates = {key: [each[key] for each in found] for key in ("win_rate", "loss_rate")}
        parts = (f"{key} {median(each):.3f} {each}" for key, each in rates.items())
        print(f"{opponent:32}{'; '.join(parts)}")
        if median(x["win_rate_interval"][0] - x["loss_rate_interval"][1] for x in found) <= 0:
            missed.append(opponent)
    players = {"random play": "random", "the script": scripted}
    print("Against the script:")
    print(et.compare(Paint, players, GAMES, scripted, seed=EPISODES_SEED, teams=TEAMS))
    if missed:
        sys.exit(f"The last team does not beat {', or '.join(missed)}.")


if __name__ == "__main__":
    main()
