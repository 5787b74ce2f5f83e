"""Connectors can be seen, removed, written by users, and saved."""

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from examples.merge_repeats import merge_repeats
from tests.toys import (
    QUICK,
    TAXI,
    Toy,
    counting,
    fix_outputs,
    keeper,
    loaded,
    network_of,
    weights_of,
)


def boxed():
    return Toy(actions=spaces.Box(10, 20, (1,)), pay=lambda _, action: action[0], length=1)


def test_defaults_are_shown_and_can_be_removed():
    def halve(batch):
        return batch | {"rewards": batch["rewards"] / 2}

    trainer = et.Trainer(boxed, et.PPO(normalize_obs=True), learner=[halve])
    assert str(trainer.pipelines).splitlines() == [
        "policy",
        "  env_to_module: NormalizeObservations(limit=10.0)",
        "  module_to_env: RescaleActions() -> ClipActions()",
        "  learner: halve",
    ]
    trainer = et.Trainer(boxed, et.PPO(), without_connectors="RescaleActions")
    assert "Rescale" not in str(trainer.pipelines)
    assert trainer.evaluate(1)["return"] == 10


def test_actions_are_rescaled_in_sampling_evaluation_and_a_loaded_policy(tmp_path):
    trainer = et.Trainer(boxed, et.PPO(log_std=-30, lr=0))
    fix_outputs(network_of(trainer).actor, [0.0])
    assert trainer.evaluate(2)["return"] == loaded(trainer, tmp_path).act(np.float32([3]))[0] == 15
    assert trainer.train(8)["return"] == 15


def test_normalisation_is_saved_and_stands_still_once_loaded(tmp_path, python):
    def env():
        return Toy(length=2, observe=lambda t: counting(90 + 20 * (t % 2)))

    trainer = et.Trainer(env, et.PPO(**QUICK, normalize_obs=True))
    trainer.train(256)
    odds = loaded(trainer, tmp_path).probabilities(counting(110))
    code = f"""
import everyturn as et
policy = et.load_policy({str(tmp_path)!r})
inference, seen = policy._actor.inference, set()
infer = inference.outputs
inference.outputs = lambda batch: seen.add(round(float(batch["obs"][0, 0]), 4)) or infer(batch)
print({{policy.act([110.0]) for _ in range(100)}}, seen)
"""
    assert python(code) == f"{{{odds.argmax()}}} {{1.0}}\n"


def test_rewards_are_clipped_and_scaled_for_learning_alone():
    kept, keep = keeper()
    learner = [et.ClipRewards(2), keep, et.NormalizeRewards(), keep]
    metrics = et.Trainer(lambda: Toy(pay=lambda *_: 9.0), et.PPO(**QUICK), learner=learner).train(
        128
    )
    assert (set(kept[0]["rewards"]), set(kept[1]["rewards"]), metrics["return"]) == ({2}, {1}, 45)


class Tally:
    def __init__(self):
        self.rows = 0

    def __call__(self, batch):
        return batch

    def update(self, batch):
        self.rows += len(batch["obs"])

    def get_state(self):
        return {"rows": self.rows, 7: (np.arange(2), float("inf"))}

    def set_state(self, state):
        assert (state[7][0].tolist(), state[7][1]) == ([0, 1], float("inf"))
        self.rows = state["rows"]


@pytest.mark.parametrize("algorithm", [et.PPO(**QUICK), et.DQN(learning_starts=0)])
def test_a_users_connector_sees_each_step_once_and_its_state_is_saved(algorithm, tmp_path):
    trainer = et.Trainer("CartPole-v1", algorithm, env_to_module=[Tally()])
    trainer.train(256)
    trainer.save(tmp_path)
    with pytest.raises(et.UsageError, match=r"env_to_module \(Tally\)"):
        et.Trainer.load(tmp_path)
    et.Trainer.load(tmp_path, env_to_module=[again := Tally()]).train(64)
    assert again.rows == 320


@pytest.mark.parametrize("algorithm", [et.PPO(**QUICK), et.DQN(learning_starts=0)])
@pytest.mark.parametrize(
    "connector",
    [
        lambda batch: {name: column[:0] for name, column in batch.items()},
        et.OnEpisodes(lambda chunks: [each[:0] for each in chunks]),
        et.OnEpisodes(lambda chunks: []),
    ],
)
def test_an_emptied_batch_means_no_update(algorithm, connector):
    trainer = et.Trainer(Toy, algorithm, learner=[connector])
    before = weights_of(trainer)
    assert trainer.train(64)["policies"]["policy"]["updates"] == 0
    assert weights_of(trainer) == before


def test_columns_of_unequal_length_name_the_connector():
    def lopsided(batch):
        return batch | {"obs": batch["obs"][1:]}

    with pytest.raises(et.UsageError, match="lopsided has columns of unequal length"):
        et.Trainer(Toy, et.PPO(), env_to_module=[lopsided])
    with pytest.raises(et.UsageError, match="lopsided has columns of unequal length"):
        et.Trainer(Toy, et.PPO(), learner=[lopsided]).train(8)


@pytest.mark.parametrize("env", ["Pendulum-v1", "pettingzoo:classic/tictactoe-v3", TAXI])
def test_going_through_episodes_changes_nothing(env):
    def result(learner):
        algorithm, views = et.PPO(**QUICK, lstm=4), {"last": et.View("actions", shift=-2)}
        trainer = et.Trainer(env, algorithm, num_envs=2, views=views, learner=learner)
        trainer.train(96)
        return weights_of(trainer)

    assert result([et.OnEpisodes(list)]) == result([])


def test_the_example_merges_repeated_actions():
    episode = et.SingleAgentEpisode(
        observations=[0, 1, 2, 3, 4], actions=[1, 1, 1, 0], rewards=[1, 2, 4, 8],
        terminated=True, len_lookback_buffer=0,
        extra_model_outputs={"action_logp": [-1, -2, -3, -4]},
    )  # fmt: skip
    batch = et.to_batch(merge_repeats([episode, episode[:0]], gamma=0.5))
    found = [
        batch[name].tolist() for name in ("obs", "new_obs", "rewards", "durations", "terminateds")
    ]
    assert found == [[0, 3], [3, 4], [3, 8], [3, 1], [False, True]]


def spans_of(connectors, n_step=3, **settings):
    """A sample as DQN's loss gets it, from episodes of four steps that each pay 2."""
    settings |= {"n_step": n_step, "cut_traces": False, "learning_starts": 99, "batch_size": 64}
    algorithm = et.DQN(gamma=0.5, **settings)
    trainer = et.Trainer(
        lambda: Toy(length=4, observe=counting, pay=lambda *_: 2.0), algorithm, learner=connectors
    )
    trainer.train(10)
    return trainer._learners["policy"].sampler._sample()


def test_reward_connectors_see_each_step_of_an_n_step_sum():
    spans = spans_of([et.ClipRewards(1)])
    whole = spans["eps_id"] == spans["eps_id"][spans["t"] == 3][0]
    found = zip(*(spans[name][whole] for name in ("t", "rewards", "discounts")), strict=True)
    assert set(found) == {(0, 1.75, 0.125), (1, 1.75, 0), (2, 1.5, 0), (3, 1, 0)}


def test_an_n_step_sum_ends_before_a_step_that_a_connector_drops():
    def without_the_third(batch):
        return {name: column[batch["t"] != 2] for name, column in batch.items()}

    spans = spans_of([without_the_third])
    found = zip(*(spans[name] for name in ("t", "rewards", "discounts", "durations")), strict=True)
    assert set(found) == {(0, 3, 0.25, 2), (1, 2, 0.5, 1), (3, 2, 0, 1)}


@pytest.mark.parametrize("n_step", [2, 5])
@pytest.mark.parametrize("discount_by", ["own_step", "env_step"])
def test_sums_made_after_the_connectors_equal_those_of_the_buffer(n_step, discount_by):
    def sample(connectors):
        algorithm = et.DQN(
            n_step=n_step, gamma=0.9, discount_by=discount_by, prioritized=True, buffer_size=50
        )
        views = {"last": et.View("rewards", shift=-1)}
        trainer = et.Trainer("openspiel:tic_tac_toe", algorithm, learner=connectors, views=views)
        trainer.train(200)
        return trainer._learners["policy"].sampler._sample()

    direct, folded = sample([]), sample([lambda batch: batch])
    for name in ("rewards", "discounts"):
        np.testing.assert_allclose(folded.pop(name), direct.pop(name), rtol=1e-6)
    np.testing.assert_equal({name: folded[name] for name in direct}, direct)


def test_loading_with_other_connectors_names_the_list(tmp_path):
    et.Trainer(Toy, env_to_module=[lambda batch: batch]).save(tmp_path)
    with pytest.raises(et.UsageError, match=r"^The run has 1 connectors in env_to_module"):
        et.load_policy(tmp_path, env_to_module=[])
