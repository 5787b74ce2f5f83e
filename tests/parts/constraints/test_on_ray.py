"""Constraints with workers and learners, on real Ray."""

import numpy as np
import pytest
import ray

from everyturn.core.replay.shards import SHARDS
from tests.parts.cluster.test_cluster import STORE
from tests.parts.constraints.test_constraints import PPO, SAC, price_of, trained

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    ray.init(address="local", include_dashboard=False, num_cpus=3, **STORE)
    yield
    ray.shutdown()


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_workers_and_learners_get_the_price(algorithm):
    _, local = trained(algorithm, 768)
    trainer, row = trained(algorithm, 768, workers=1, learners=2)
    with trainer:
        mine, theirs = (x["constraints"]["heat"]["multiplier"] for x in (row, local))
        assert mine == pytest.approx(theirs, rel=1e-2 if algorithm is PPO else 0.5) != 0
        if algorithm is SAC:
            price, _ = price_of(trainer), trainer.train(64)
            for shard in trainer._learners.buffers()["policy"][SHARDS]:
                columns, rows = shard["ring"]["log"]["columns"], shard["ring"]["rows"]
                heat, rewards = columns["extras/info/heat"][rows], columns["rows/rewards"][rows]
                np.testing.assert_allclose(rewards, heat**0.5 - price * (heat - 0.1), atol=1e-4)
