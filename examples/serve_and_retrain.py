"""The whole circle: serve a policy, log what it does, retrain on the log, and estimate the gain.

A shop orders loaves each morning. Its first policy learned in a model with too few customers.
In one run, the profit with 30% random orders rose from 57 to 82.
"""

import random
import statistics
import subprocess
import sys
import tempfile

from gymnasium import spaces

import everyturn as et

DAYS = 10


def shop(sim, customers):
    """Returns its profit. A loaf costs 1 and sells for 3, and half of the unsold ones keep."""
    rng, stock, profit = random.Random(sim.seed), 0, 0
    for day in range(DAYS):
        order = sim.act("baker", [stock, day])
        sold = min(stock + order, rng.randint(customers - 1, customers + 1))
        stock, profit = (stock + order - sold) // 2, profit + 3 * sold - order
        sim.reward("baker", 3 * sold - order)
    sim.end("baker", [stock, DAYS])
    return profit


def main(steps=10_000):
    model = et.Simulation(shop, spaces.Box(0, 20, (2,)), spaces.Discrete(7))
    with tempfile.TemporaryDirectory() as folder:
        run, log = f"{folder}/run", f"{folder}/log"
        with et.Trainer(model, env_args={"customers": 2}, budget=steps) as trainer:
            trainer.train(steps)
            trainer.save(run)

        options = "--port", "0", "--epsilon", "0.3", "--log", log, "--follow"
        command = [sys.executable, "-m", "everyturn", "serve", run, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                client = et.Client(server.stdout.readline().split()[-1])
                before = client.run(shop, steps // DAYS, customers=5)
                print(f"served with 30% random orders: {statistics.mean(before):.1f}")

                with et.Trainer(None, et.IQL(held_out=0.5), dataset=log) as trainer:
                    trainer.train(20 * steps)
                    print(found := et.estimate(trainer, log))
                    if found["gain"] is None or found["gain_interval"][0] <= 0:
                        return
                    trainer.save(run, overwrite=True)

                print(server.stdout.readline().strip())  # that it has taken up the new policy
                after = client.run(shop, steps // DAYS // 10, customers=5)
                print(f"served with 30% random orders: {statistics.mean(after):.1f}")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
