"""The lag of one, and APPO. Without workers they run in order, which is the plain model."""

import functools

import numpy as np
import pytest
import torch

import everyturn as et
from everyturn import toolkit as tk
from tests.conformance import state_of
from tests.toys import QUICK, Toy, keeper, weights_of


class Stamping(et.Algorithm):
    """Each step records how many rounds the network that chose it had learned from."""

    lags: bool = True

    def data(self):
        return tk.Rollouts(columns=("stamp",), steps=4, num_envs=2, overlap=self.lags)

    def network(self, spec):
        net = super().network(spec)
        net.register_buffer("rounds", torch.zeros(()))
        return net

    def actor(self, net):
        act = super().actor(net)
        return lambda decision: act(decision) | {"stamp": np.full(len(decision), net.rounds.item())}

    def prepare(self, net, batch):
        lags = net.rounds - batch["stamp"]
        net.rounds += 1
        return {"least": lags.min(), "most": lags.max()}

    def loss(self, net, batch, update):
        return batch.mean(net.distribution(batch).entropy())


def lags_of(trainer, steps, stop=None):
    """For each round, the least and the most updates that its steps were behind."""
    found = []

    def note(_, metrics):
        found.append(tuple(metrics["policies"]["policy"][name] for name in ("least", "most")))
        return len(found) == stop

    trainer.train(steps, note)
    return found


@pytest.mark.parametrize(
    ("lags", "overlap", "lag"),
    [(True, None, 1), (False, True, 1), (True, False, 0), (False, None, 0)],
)
def test_the_trainers_setting_outranks_the_algorithms_wish(lags, overlap, lag):
    trainer = et.Trainer(Toy, Stamping(lags=lags), overlap=overlap, report_every=1)
    assert lags_of(trainer, 32) == [(0, 0), *[(lag, lag)] * 3]


@pytest.mark.parametrize("stop", [None, 2])
def test_the_lag_stays_one_across_calls_and_a_resume(stop, tmp_path):
    trainer = et.Trainer(Toy, Stamping(), report_every=1)
    lags_of(trainer, 32, stop)
    trainer.save(tmp_path)
    again = et.Trainer.load(tmp_path, env=Toy, algorithm=Stamping)
    assert lags_of(trainer, 16) == lags_of(again, 16) == [(1, 1)] * 2
    in_order = et.Trainer.load(tmp_path, env=Toy, algorithm=Stamping, overlap=False)
    assert lags_of(in_order, 8) == [(0, 0)]


def test_stopping_and_going_on_loses_no_step_and_changes_no_weight():
    def run(*calls):
        (kept, keep), env = keeper(), functools.partial(Toy, length=7)
        trainer = et.Trainer(env, et.APPO(**QUICK), num_envs=2, learner=[keep], report_every=1)
        for steps, callback in calls:
            metrics = trainer.train(steps, callback)
        keys = set(zip(kept.column("eps_id"), kept.column("t"), strict=True))
        assert len(keys) == len(kept.column("t")) == metrics["env_steps"] == 160
        return weights_of(trainer)

    whole = run((160, None))
    assert whole == run((64, None), (96, None)) == run((160, lambda *_: True), (128, None))


def test_a_step_that_stays_open_keeps_the_log_probability_that_chose_it():
    class Signing(et.APPO):
        def actor(self, net):
            act = super().actor(net)
            return lambda decision: (x := act(decision)) | {"signed": x["action_logp"].copy()}

    (kept, keep), algorithm = keeper(), Signing(rollout_steps=1, lr=0.1, hidden=(8,))
    et.Trainer("openspiel:tic_tac_toe", algorithm, num_envs=4, learner=[keep]).train(80)
    assert (kept.column("durations") > 1).any()  # so it was open at a cut
    np.testing.assert_allclose(kept.column("action_logp"), kept.column("signed"), rtol=1e-6)


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(
    ("env", "settings"),
    [("Pendulum-v1", {}), ("openspiel:tic_tac_toe", {}), ("CartPole-v1", {"lstm": 4})],
)
def test_on_its_own_steps_appo_is_ppo(env, settings):
    def trained(kind):
        algorithm = kind(**QUICK | {"epochs": 3, "lr": 0.01, "gae_lambda": 0.9} | settings)
        trainer = et.Trainer(env, algorithm, num_envs=3, overlap=False)
        trainer.train(48)
        return state_of(trainer)

    torch.testing.assert_close(trained(et.APPO), trained(et.PPO), atol=1e-4, rtol=1e-3)


def test_appos_advantages_are_those_of_v_trace():
    columns = {"rewards": [1.0, 2.0], "discounts": [0.5, 0.0], "continues": [True, False]}
    batch = tk.Steps({name: torch.tensor(each) for name, each in columns.items()})
    batch["log_ratios"] = torch.tensor([0.5, 4.0]).log()
    values, new_values = torch.tensor([1.0, 4.0]), torch.tensor([4.0, 0.0])
    found = et.APPO(gae_lambda=1, max_ratio=2).estimate_advantages(batch, values, new_values)
    # The TD errors are 2 and -2, their weights 0.5 and 2, and the first trace is 0.5.
    assert found.tolist() == pytest.approx([0.5 * 2 + 0.5 * 0.5 * -4, -4])


def test_an_error_of_the_critic_that_all_steps_share_favours_none_of_them():
    batch = tk.Steps({"log_ratios": torch.tensor([0.5, 1.0, 4.0]).log()})
    weighted = np.array([0.5, 1, 1]) * (np.array([4, -3, 1]) + 10)
    assert et.APPO().centre(batch, weighted) == pytest.approx([2, -3, 1], abs=1e-5)


def test_the_update_gets_the_advantages_as_they_were_centred():
    class Raised(et.APPO):
        def centre(self, batch, advantages):
            return super().centre(batch, advantages) + 3 * advantages.std()

        def prepare(self, net, batch):
            found = super().prepare(net, batch)
            return found | {"mean": float(found["advantages"].mean())}

    metrics = et.Trainer("Pendulum-v1", Raised(**QUICK), num_envs=3, overlap=False).train(48)
    assert metrics["policies"]["policy"]["mean"] == pytest.approx(3, abs=1e-3)
