"""With `learners`, the held-out loss is up to date, and the anchor holds as without them."""

import pytest

import everyturn as et
from tests.conformance import small, state_of
from tests.parts.cluster.test_learners import cluster  # noqa: F401
from tests.toys import Toy

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow]


@pytest.mark.usefixtures("cluster")
class TestLearners:
    def test_the_held_out_loss_reads_their_target_networks(self, tmp_path):
        et.record(lambda: Toy(pay=lambda obs, action: float(action)), tmp_path, 40)
        algorithm = small(et.IQL, tau=0.5, lr=0.01, batch_size=16)
        with et.Trainer(None, algorithm, dataset=tmp_path, learners=2, compile=False) as trainer:
            reported = trainer.train(300)["policies"]["policy"]
            trainer.save(tmp_path / "run")  # which fetches all that the learners hold
            again = trainer._source.metrics(trainer._learners, 300, True)["policy"]
        assert reported["held_out_value_loss"] == again["held_out_value_loss"] > 0

    def test_they_hold_the_policy_near_the_offline_one(self, tmp_path):
        et.record(Toy, tmp_path / "data", 5, policy=lambda agent, obs: 0)
        clone = et.Trainer(None, small(et.BC, lr=0.01), dataset=tmp_path / "data", compile=False)
        clone.train(1000), clone.save(tmp_path / "run")

        def trained(**settings):
            settings |= {"start_from": tmp_path / "run", "num_envs": 4, "compile": False}
            with et.Trainer(Toy, small(et.PPO, entropy=1.0), **settings) as trainer:
                trainer.train(192)
                return state_of(trainer)["policy"]["actor.weight0"]

        alone = trained()
        assert (trained(learners=2) - alone).norm() < 0.2 * (trained(anchor_steps=0) - alone).norm()
