"""Train on a simulator in another language. `workshop.mjs` is in JavaScript, and needs Node.js.

A clerk accepts or declines orders. Accepting all loses money, and declining all earns 0.
"""

import subprocess
from pathlib import Path

from gymnasium import spaces

import everyturn as et


def main(steps=40_000):
    remote = et.Remote(spaces.Box(0, 200, (3,)), spaces.Discrete(2), port=0)
    with et.Trainer(remote, et.PPO(discount_by="time", horizon=10.0), num_envs=16) as trainer:
        simulator = subprocess.Popen(["node", Path(__file__).with_suffix(".mjs"), remote.url])
        try:
            metrics = trainer.train(steps)
        finally:
            simulator.terminate()
            simulator.wait()
    print(f"return {metrics['return']:.1f}, which is {metrics['return_per_time']:.2f} an hour")


if __name__ == "__main__":
    main()
