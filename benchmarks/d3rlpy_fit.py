"""For `benchmarks.offline`, in an environment of d3rlpy: STEPS.npz POLICY.pt UPDATES BATCH SEED

It trains CQL for discrete actions and IQL for others, with d3rlpy's scalers and default settings,
and prints its CPU time.
"""

import sys
import time

if __name__ == "__main__":
    import d3rlpy
    import numpy as np
    import torch
    from d3rlpy import preprocessing

    steps, (updates, batch, seed) = np.load(sys.argv[1]), map(int, sys.argv[3:])
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    began, ended = time.process_time(), steps["terminateds"]
    columns = steps["obs"], steps["actions"], steps["rewards"], ended, steps["truncateds"] & ~ended
    dataset = d3rlpy.dataset.MDPDataset(
        *(x if x.dtype.kind == "i" else np.float32(x) for x in columns)
    )
    shared = {"batch_size": batch, "observation_scaler": preprocessing.StandardObservationScaler()}
    if steps["actions"].dtype.kind == "i":
        rewards = preprocessing.StandardRewardScaler()
        config = d3rlpy.algos.DiscreteCQLConfig(reward_scaler=rewards, **shared)
    else:
        rewards = preprocessing.ReturnBasedRewardScaler(multiplier=1000.0)
        actions = preprocessing.MinMaxActionScaler()
        config = d3rlpy.algos.IQLConfig(reward_scaler=rewards, action_scaler=actions, **shared)
    algorithm, quiet = config.create(), d3rlpy.logging.NoopAdapterFactory()
    algorithm.fit(dataset, updates, updates, logger_adapter=quiet, show_progress=False)
    seconds = time.process_time() - began
    algorithm.save_policy(sys.argv[2])
    print(seconds)
