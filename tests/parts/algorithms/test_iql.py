"""IQL does better than its logs, and offline algorithms hold episodes out."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from benchmarks.space_tasks import Largest
from everyturn import toolkit as tk
from tests.conformance import state_of
from tests.toys import LINE, Toy, keeper

QUICK = {"hidden": (16,), "lr": 0.01, "batch_size": 64, "epochs": 2, "tau": 0.2}


class Investment(Toy):
    """The first action costs what it is, and pays three times that a step later."""

    def __init__(self, actions):
        super().__init__(spaces.Box(0, 1, (2,)), actions, 2, observe=self._state, pay=self._pay)

    def _state(self, t):
        return np.float32([t > 0, np.sum(self.got[-1]) if t else 0])

    def _pay(self, obs, action):
        return 3 * float(obs[1]) if obs[0] else -float(np.sum(action))


@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.Box(0, 1, (1,))])
def test_it_pays_now_for_a_later_reward_unless_that_is_discounted(actions, tmp_path):
    et.record(lambda: Investment(actions), tmp_path, 100)

    def invested(gamma):
        trainer = et.Trainer(None, et.IQL(gamma=gamma, **QUICK), dataset=tmp_path, compile=False)
        trainer.train(3000)
        return np.sum(trainer.policy().act(np.float32([0, 0])))

    assert invested(0.99) > 0.65
    assert invested(0.0) < 0.35


def test_the_loss_is_that_of_the_paper(tmp_path):
    et.record(Toy, tmp_path, 1)
    algorithm = et.IQL(expectile=0.75, beta=1.0)
    net = et.Trainer(None, algorithm, dataset=tmp_path)._learners["policy"].policy.network
    net.scale.active = False
    torch.nn.init.zeros_(net.actor.weight2)  # three equally likely actions
    net.v = lambda features: features[:, 0]
    net.q = lambda features, batch: torch.tensor([[2.0, 0.0], [4.0, 0.0]])
    update = tk.Update(net)
    columns = {"rewards": [1.0, 2.0], "discounts": [0.5, 0.0], "weights": [0.5, 0.5]}
    batch = tk.Batch({k: torch.tensor(x) for k, x in (columns | {"discrete": [[0], [1]]}).items()})
    width = net.width
    batch |= {
        "inputs": {"flat": torch.ones(2, width)},
        "new_inputs": {"flat": 4 * torch.ones(2, width)},
    }
    found = algorithm.loss(net, batch, update).metrics
    # The targets are 1 + 4/2 and 2. The lower critic is 1 above the value, and then 1 below.
    assert found["critic_loss"].tolist() == [(1 + 1) / 2, (4 + 4) / 2]
    assert found["value_loss"].tolist() == [0.75, 0.25]
    weights = np.exp([1, -1]) / np.cosh(1)
    assert found["policy_loss"].tolist() == pytest.approx(weights * math.log(3))


def test_it_learns_to_point_from_random_logs(tmp_path):
    env = lambda: Largest(3, 3)  # noqa: E731
    et.record(env, tmp_path, 400)
    trainer = et.Trainer(env, et.IQL(**QUICK), dataset=tmp_path, pointer=True, compile=False)
    trainer.train(3500)
    assert trainer.evaluate(100)["return"] > 0.7


def test_with_memory_it_learns_what_only_the_first_step_showed(tmp_path):
    class Recall(Toy):
        def __init__(self):
            super().__init__(LINE, spaces.Discrete(2), 2, observe=self._cue, pay=self._pay)

        def _cue(self, t):
            self.cue = self.cue if t else self.np_random.integers(2)
            return np.float32([0 if t else self.cue - 0.5])

        def _pay(self, obs, action):
            return float(self.t == 1 and action == self.cue)

    et.record(Recall, tmp_path, 100)
    trainer = et.Trainer(
        Recall,
        et.IQL(lstm=8, **QUICK | {"batch_size": 512, "epochs": 20}),
        dataset=tmp_path,
        compile=False,
    )
    trainer.train(600)
    assert trainer.evaluate(40)["return"] > 0.9


def test_whole_episodes_are_held_out_whatever_the_seed_and_their_loss_is_reported(tmp_path):
    """Each episode has its own observation and a random action, which only memory can predict."""
    rng, episodes = np.random.default_rng(0), []
    for number in range(40):
        given = {"observations": [number] * 4, "actions": [rng.integers(2)] * 3, "rewards": [0] * 3}
        given |= {"observation_space": spaces.Discrete(40), "action_space": spaces.Discrete(2)}
        episodes.append(
            et.SingleAgentEpisode(id_=str(number), terminated=True, len_lookback_buffer=0, **given)
        )
    et.write_dataset(episodes, tmp_path)

    def run(seed):
        kept, keep = keeper()
        algorithm = et.BC(held_out=0.3, lr=0.05, hidden=(16,))
        trainer = et.Trainer(None, algorithm, dataset=tmp_path, learner=[keep], seed=seed)
        metrics = trainer.train(3000)["policies"]["policy"]
        return [sorted(each["obs"].tolist()) for each in (kept[1], kept[-1])], metrics

    (trained, held), metrics = run(0)
    assert 5 < len(set(held)) < 20
    assert sorted(trained + held) == [*np.repeat(range(40), 3)]
    assert not set(trained) & set(held)
    assert run(1)[0] == [trained, held]
    assert metrics["loss"] < 0.1 < 0.4 < metrics["held_out_loss"]


def test_reporting_the_held_out_loss_changes_nothing(tmp_path):
    et.record(Toy, tmp_path, 40)

    def run(every):
        algorithm = et.IQL(normalize_obs=True, normalize_rewards=True, **QUICK)
        trainer, rows = et.Trainer(None, algorithm, dataset=tmp_path, report_every=every), []
        trainer.train(1000, lambda _, row: rows.append(row["policies"]["policy"]))
        return state_of(trainer), sum("held_out_critic_loss" in row for row in rows)

    (often, reports), (once, _) = run(1), run(10**6)
    assert reports > 1
    torch.testing.assert_close(often, once, atol=0, rtol=0)
