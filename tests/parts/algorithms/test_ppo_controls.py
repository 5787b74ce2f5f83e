"""PPO's target KL, recomputed advantages, value clipping, and the decay of the rate."""

import pytest
import torch

import everyturn as et
from tests.toys import Toy, network_of

SMALL = {"rollout_steps": 8, "epochs": 4, "minibatch_size": 8, "hidden": 4}


def paying():
    return Toy(pay=lambda obs, action: float(action))


def test_the_rate_falls_to_zero_over_the_run_and_a_resume_goes_on(tmp_path):
    rates = []

    def watch(trainer, row):
        rates.append(row["policies"]["policy"]["lr"])
        return len(rates) == 2

    algorithm = et.PPO(lr=0.4, lr_decay=True, **SMALL)
    with et.Trainer(Toy, algorithm, num_envs=2, report_every=1, out=tmp_path) as trainer:
        trainer.train(64, watch)
    et.Trainer.load(tmp_path, env=Toy).train(32, watch)
    assert rates == pytest.approx([0.35, 0.25, 0.15, 0.05])


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(("target_kl", "updates"), [(1e-7, 2), (1e9, 8)])
def test_a_target_kl_ends_the_updates_on_a_rollout(target_kl, updates):
    # The first minibatch still meets the policy that acted, so its KL divergence is 0.
    trainer = et.Trainer(paying, et.PPO(target_kl=target_kl, lr=0.1, **SMALL), num_envs=2)
    assert trainer.train(16)["policies"]["policy"]["updates"] == updates


@pytest.mark.parametrize(("recompute", "calls"), [(False, 1), (True, 4)])
def test_advantages_are_recomputed_before_each_epoch(recompute, calls):
    seen = set()

    class Watched(et.PPO):
        def prepare(self, net, batch):
            found = super().prepare(net, batch)
            seen.add(tuple(found["advantages"].tolist()))
            return found

    et.Trainer(paying, Watched(recompute_advantages=recompute, **SMALL), num_envs=2).train(16)
    assert len(seen) == calls


def test_a_value_that_has_moved_past_its_clip_range_is_charged_for_the_edge():
    losses = []

    class Moved(et.PPO):
        def loss(self, net, batch, update):
            values = net.value(batch).detach()
            batch = type(batch)(batch | {"old_values": values - 3, "returns": values + 1})
            losses.append(found := super().loss(net, batch, update))
            return found

    et.Trainer(Toy, Moved(value_clip=0.5, **SMALL), num_envs=2).train(16)
    # Clipped, the value is 2.5 below the present one, and so 3.5 below the return.
    torch.testing.assert_close(losses[-1].metrics["value_loss"], torch.full((8,), 3.5**2))


def test_explained_variance_goes_from_nothing_to_all():
    def env():
        return Toy(length=1, pay=lambda obs, action: float(obs[0] > 0))

    trainer, found = et.Trainer(env, et.PPO(rollout_steps=32, lr=0.01), report_every=1), []
    trainer.train(
        2048, lambda _, row: found.append(row["policies"]["policy"]["explained_variance"])
    )
    assert abs(found[0]) < 0.01 and 0.8 < found[-1] <= 1


@pytest.mark.parametrize("reward", [-1.0, 0.0, 0.3])
def test_the_policy_stays_as_it_is_while_every_step_pays_the_same(reward):
    def env():
        return Toy(length=1000, pay=lambda obs, action: reward)

    trainer = et.Trainer(env, et.PPO(**SMALL, entropy=0), num_envs=2, compile=False)
    before = [each.clone() for each in network_of(trainer).actor.parameters()]
    trainer.train(160)
    torch.testing.assert_close([*network_of(trainer).actor.parameters()], before, rtol=0, atol=1e-6)


def test_a_limit_on_an_unknown_metric_is_refused():
    class Limited(et.PPO):
        def data(self):
            return super().data().replace(limits={"kll": 1})

    with pytest.raises(et.UsageError, match="limit on 'kll'"):
        et.Trainer(Toy, Limited(**SMALL)).train(64)
