"""The cost of `act_batch` beside the network alone, on one thread: python -m benchmarks.serving"""

import time
from statistics import median

import numpy as np
import torch

import everyturn as et

ROWS, MOST = 1000, 1.5


def seconds(call):
    start = time.process_time()
    for _ in range(50):
        call()
    return time.process_time() - start


def ratio(env):
    policy = et.Trainer(env).policy()
    obs = np.random.default_rng(0).random((ROWS, *policy.observation_space.shape), np.float32)
    network, batch = policy._policy.network, {"inputs": {"flat": torch.from_numpy(obs)}}
    alone = torch.no_grad()(lambda: network(batch))
    return median(seconds(lambda: policy.act_batch(obs)) / seconds(alone) for _ in range(21))


def main():
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    with threadpool_limits(1):
        ratios = {env: ratio(env) for env in ("CartPole-v1", "Pendulum-v1")}
    for env, each in ratios.items():
        print(f"{env}: act_batch on {ROWS:,} rows takes {each:.2f} times as long as the network")
    if max(ratios.values()) > MOST:
        raise SystemExit(f"That is over the goal of {MOST}.")


if __name__ == "__main__":
    main()
