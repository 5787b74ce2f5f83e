"""Shortcuts for common sizes give what the general code gives."""

import numpy as np
import pytest
import threadpoolctl
import torch

import everyturn as et
from everyturn.core.models.actions import ILLEGAL
from everyturn.core.models.distributions import log_sum_exp


@pytest.mark.parametrize("rows", [1, 36, 37, 500])
def test_log_sum_exp_equals_torchs_at_every_size(rows):
    logits = np.random.default_rng(rows).normal(0, 50, (rows, 7)).astype(np.float32)
    logits[:, 3] = ILLEGAL
    expected = torch.logsumexp(torch.from_numpy(logits), 1)
    np.testing.assert_allclose(log_sum_exp(logits), expected, rtol=1e-5, atol=1e-5)


def test_a_lone_environment_gives_the_rows_that_it_gives_among_several():
    def batch(num_envs):
        runner = et.Runner("CartPole-v1", lambda _, obs: int(obs[2] > 0), num_envs=num_envs)
        return runner.sample(150).batch()

    alone, among = batch(1), batch(3)
    assert alone["terminateds"].sum() >= 2
    place = {obs.tobytes(): row for row, obs in enumerate(among["obs"])}
    rows = [place[obs.tobytes()] for obs in alone["obs"]]
    for name in ("actions", "rewards", "new_obs", "terminateds", "truncateds", "t", "durations"):
        assert alone[name].dtype == among[name].dtype
        np.testing.assert_array_equal(alone[name], among[name][rows], name)


@pytest.mark.parametrize("getter", ["get_observations", "get_infos", "get_actions", "get_rewards"])
@pytest.mark.parametrize(("steps", "lookback"), [(1, 0), (1, 1), (3, 0), (3, 2), (3, 3)])
def test_the_latest_item_equals_a_batch_of_it(getter, steps, lookback):
    episode = et.SingleAgentEpisode(
        observations=list(range(steps + 1)),
        infos=[{"t": t} for t in range(steps + 1)],
        actions=list(range(10, 10 + steps)),
        rewards=list(range(20, 20 + steps)),
        len_lookback_buffer=lookback,
    )
    get = getattr(episode, getter)
    assert [get(-1)] == get([-1])


def test_acting_in_numpy_keeps_to_the_threads_of_the_run():
    def numpys():
        pools = threadpoolctl.threadpool_info()  # SciPy may load a BLAS of its own at any time
        pools = [each for each in pools if "scipy.libs" not in each["filepath"]]
        return {each["num_threads"] for each in pools if each["user_api"] == "blas"}

    during = []
    with threadpoolctl.threadpool_limits(2, "blas"):
        et.Trainer("CartPole-v1", threads=1).train(8, lambda *_: during.append(numpys()))
        assert (during, numpys()) == ([{1}], {2})
