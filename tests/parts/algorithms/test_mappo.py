"""A central critic with memory, and the agent's id as an input."""

import enum
import weakref
from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from tests.toys import QUICK, Crowd, Toy, keeper, loaded


class Recall:
    """Each agent sees a cue, then two blanks, and is paid for its last answer.

    a must repeat its cue, and b, which has a's spaces, must invert it. c has other spaces.
    """

    possible_agents = ("a", "b", "c")
    observation_spaces: ClassVar = {
        "a": spaces.Discrete(3),
        "b": spaces.Discrete(3),
        "c": spaces.Discrete(4),
    }
    action_spaces: ClassVar = dict.fromkeys("ab", spaces.Discrete(2)) | {"c": spaces.Discrete(3)}

    def reset(self, *, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t, self.cues = 0, dict(zip("abc", self.rng.integers(2, size=3), strict=True))
        return self.cues, {}

    def step(self, actions):
        self.t += 1
        paid = {x: float(actions[x] == cue ^ (x == "b")) for x, cue in self.cues.items()}
        over = self.t == 3
        return dict.fromkeys("abc", 2), paid if over else {}, {"__all__": over}, {}, {}


class RecallWithState(Recall):
    def state(self):
        return [self.t, *self.cues.values()]


def test_memory_ids_and_a_central_critic_solve_a_task_that_needs_the_first_two(tmp_path):
    mappo = et.PPO(
        central_critic=True, lstm=16, hidden=32, rollout_steps=12, epochs=4, lr=0.005, entropy=0.1
    )
    trainer = et.Trainer(Recall, mappo, observe_id=True, num_envs=16, stochastic=False)
    trainer.train(12_000)
    assert trainer.evaluate(20)["returns"] == {"a": 1, "b": 1, "c": 1}
    policy = loaded(trainer, tmp_path, name="a")
    for cue in (0, 1):
        policy.reset()
        answers = [[policy.act(obs, agent) for agent in "ab"] for obs in (cue, 2, 2)]
        assert answers[-1] == [cue, 1 - cue]


@pytest.mark.usefixtures("raw_units")
def test_sequences_in_an_update_match_the_steps_as_they_were_played():
    class Checked(et.PPO):
        def data(self):
            return super().data().with_columns("t")

        def prepare(self, net, batch):
            return super().prepare(net, batch) | {"values": batch.map(net.value)}

        def loss(self, net, batch, update):
            real = batch["weights"] > 0
            log_prob = net.distribution(batch).log_prob(batch)
            torch.testing.assert_close(log_prob[real], batch["action_logp"][real])
            torch.testing.assert_close(net.value(batch)[real], batch["values"][real])
            assert batch["global_state"][:, 0].tolist() == batch["t"].tolist()
            blind = batch | {"global_state": 0 * batch["global_state"]}
            assert not torch.equal(net.value(blind), net.value(batch))
            assert torch.equal(net(blind), net(batch))
            return super().loss(net, batch, update)

    # Rollouts of 4 steps and sequences of 2 cut the episodes of 3 at every place.
    settings = {"rollout_steps": 4, "sequence_length": 2, "minibatch_size": 8, "epochs": 1}
    algorithm = Checked(central_critic=True, lstm=4, hidden=4, lr=0, **settings)
    metrics = et.Trainer(RecallWithState, algorithm, observe_id=True, num_envs=2).train(24)
    assert [each["updates"] >= 3 for each in metrics["policies"].values()] == [True, True]


Seat = enum.Enum("Seat", "NORTH SOUTH")


@pytest.mark.parametrize(
    "algorithm", [et.PPO(**QUICK, normalize_obs=True), et.DQN(learning_starts=4)]
)
@pytest.mark.parametrize("agents", [["z", "y", 0], [*Seat, ("a", 1)]])
def test_the_id_is_one_hot_in_the_declared_order_also_after_resuming(algorithm, agents, tmp_path):
    kept, keep = keeper()
    code = {"env": lambda: Crowd(agents), "learner": [keep]}
    trainer = et.Trainer(algorithm=algorithm, observe_id=True, league=True, **code)
    trainer.train(32)
    policy = loaded(trainer, tmp_path)
    et.Trainer.load(tmp_path, **code).train(32)
    forms = [*agents, *map(repr, agents)]  # a stored replay buffer has the second
    expected = np.eye(3)[[forms.index(each) % 3 for each in kept.column("agent_id")]]
    assert expected.any(axis=0).all()
    for column in ("agent_one_hot", "new_agent_one_hot"):
        np.testing.assert_array_equal(kept.column(column), expected)
    for agent in agents:
        np.testing.assert_array_equal(
            *(x.probabilities([0.5], agent) for x in (policy, trainer.policy()))
        )
    with pytest.raises(et.UsageError, match=r"but not 'agent'.*agent_id="):
        policy.act([0.5])


def test_an_exported_policy_takes_the_id_as_an_input(tmp_path):
    box = spaces.Box(-1, 1, (1,))
    policy = et.Trainer(lambda: Crowd(actions=box), et.PPO(**QUICK), observe_id=True).policy()
    policy.export(tmp_path / "policy.onnx")
    inputs = {"obs": np.float32([[0.5], [0.5]]), "agent_one_hot": np.eye(2, dtype=np.float32)}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    np.testing.assert_allclose(actions, [policy.act([0.5], agent) for agent in "ab"], atol=1e-7)
    assert abs(actions[0] - actions[1]) > 1e-5


def test_ids_that_cannot_be_shown_or_do_not_fit_are_refused(tmp_path):
    et.Trainer(Crowd, et.PPO(), observe_id=True).save(tmp_path)
    with pytest.raises(et.UsageError, match=r"observe_id needs.*two or more agents"):
        et.Trainer(Toy, et.PPO(), observe_id=True)
    with pytest.raises(et.UsageError, match="BC takes no observe_id"):
        et.Trainer(Crowd, et.BC(), observe_id=True, dataset="data")
    with pytest.raises(et.UsageError, match="trained with observe_id=True"):
        et.Trainer.load(tmp_path, env=Crowd, observe_id=False)
    with pytest.raises(et.UsageError, match=r"\['a', 'b'\], but this environment has \['b', 'a'\]"):
        et.Trainer(lambda: Crowd("ba"), et.PPO(), observe_id=True, start_from=tmp_path)


def test_a_critic_that_is_valued_in_pieces_keeps_no_piece_alive():
    """Small results between the pieces' large states made the heap grow by a state a piece."""
    alive, results = [], []

    class Counting(et.PPO):
        def prepare(self, net, batch):
            def value(rows):
                alive.append(sum(each() is not None for each in results))
                results.append(weakref.ref(found := rows["t"] + 0))
                return found

            assert batch.map(value).tolist() == batch["t"].tolist()
            return super().prepare(net, batch)

    algorithm = Counting(**QUICK, central_critic=True, minibatch_size=5)
    et.Trainer(Crowd, algorithm, num_envs=1).train(16)
    assert alive == [0] * 7


def test_episodes_keep_the_global_state_once_for_all_agents():
    seen = []

    def watch(batch):
        seen.append(batch["global_state"])
        return batch

    algorithm, env = et.PPO(**QUICK, central_critic=True), lambda: Crowd(range(20))
    for learner in ([watch], [et.OnEpisodes(list), watch]):
        et.Trainer(env, algorithm, num_envs=1, learner=learner).train(4)
    np.testing.assert_array_equal(*seen)
    assert len(seen[1].table) < 20
