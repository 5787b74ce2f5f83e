"""The league of examples/two_against_two.py, over three seeds: python -m benchmarks.teams

The exit status is 1 unless its last team beats each opponent: in the median, the 95% interval of
its wins lies above that of its losses.
"""

import sys
from statistics import median

from benchmarks.baselines import played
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
    for name, player in {"random play": "random", "the script": scripted}.items():
        report = played(Paint, player, GAMES, scripted, teams=TEAMS)
        print(
            f"Against the script, {name} wins {report['win_rate']} and loses {report['loss_rate']}."
        )
    if missed:
        sys.exit(f"The last team does not beat {', or '.join(missed)}.")


if __name__ == "__main__":
    main()
