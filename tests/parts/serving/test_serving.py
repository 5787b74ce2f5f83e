"""Batches, values and single histories of a loaded policy."""

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.core.policies.recipe import UserObjects
from everyturn.core.policies.records import record_of, restored
from everyturn.core.spaces.layout import Layout
from tests.drawn_spaces import EVERYTHING, value_at
from tests.toys import LINE, QUICK, Toy, loaded

MIXED = spaces.Dict(pick=spaces.Discrete(3, start=2), push=spaces.Box(0, 9, (2,)))
PAST = {"past": et.View(shift=[-2, -1]), "paid": et.View("rewards", shift=-1)}


def pushing():
    return Toy(actions=LINE)


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_batch_gives_the_actions_of_its_rows(rows):
    def env():
        return Toy(EVERYTHING, MIXED, observe=lambda t: value_at(EVERYTHING, t))

    policy, layout = et.Trainer(env).policy(), Layout(EVERYTHING)
    singles = [value_at(EVERYTHING, t) for t in range(rows)]
    for _ in range(2):
        actions = policy.act_batch(layout.join(layout.stack(singles)))
        assert actions["push"].shape == (rows, 2) and actions["pick"].shape == (rows,)
        for i, each in enumerate(map(policy.act, singles)):
            assert actions["pick"][i] == each["pick"]
            np.testing.assert_allclose(actions["push"][i], each["push"], atol=1e-5)


def test_masks_come_as_one_batch_or_in_a_list_and_do_not_linger():
    policy, obs, masks = et.Trainer(Toy).policy(), np.zeros((3, 1)), np.eye(3, dtype=np.int8)[::-1]
    free = policy.act_batch(obs).tolist()
    assert policy.act_batch(obs, infos={"action_mask": masks}).tolist() == [2, 1, 0]
    assert policy.act_batch(obs, infos=[{"action_mask": x} for x in masks]).tolist() == [2, 1, 0]
    assert policy.act_batch(obs).tolist() == free
    assert len(set(policy.act_batch(np.zeros((99, 1)), explore=True))) == 3


@pytest.mark.parametrize("settings", [{"views": PAST}, {"algorithm": et.PPO(lstm=4)}])
def test_each_agent_of_a_batch_has_the_history_that_it_would_have_alone(settings):
    trainer, rng = et.Trainer(pushing, **settings), np.random.default_rng(0)
    together, alone = trainer.policy(), {agent: trainer.policy() for agent in "abcdefgh"}
    for _ in range(300):  # enough rows for the log to be cut
        agents = rng.permutation(list(alone))[: rng.integers(9)].tolist()
        obs, paid = rng.normal(size=(len(agents), 1)), rng.normal(size=len(agents))
        together.values(obs, agents, paid)
        found = together.act_batch(obs, agents, paid)
        for i, agent in enumerate(agents):
            assert found[i] == pytest.approx(alone[agent].act(obs[i], reward=paid[i]), abs=1e-6)
            if rng.random() < 0.05:
                together.reset(agent), alone[agent].reset()


def test_agents_that_were_reset_take_no_memory():
    policy = et.Trainer(pushing, views=PAST).policy()
    for first in range(0, 20_000, 100):
        policy.act_batch(np.zeros((100, 1)), range(first, first + 100))
        for agent in range(first, first + 100):
            policy.reset(agent)
    log = policy._histories.writer.log
    assert max(log.size, len(log.ids)) < 2000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"obs": np.zeros(1)}, "A batch has a first axis"),
        ({"obs": 3.0}, "A batch has a first axis"),
        ({"obs": [[0], [np.nan]]}, "on row 1: obs holds NaN"),
        ({"agent_ids": ["a"]}, "2 observations, so agent_ids needs as many"),
        ({"agent_ids": ["a", "a"]}, "different ids"),
        ({"rewards": [1]}, "different lengths"),
        ({"infos": {"action_mask": np.zeros((2, 3))}}, "allows no legal action"),
    ],
)
def test_a_bad_batch_is_refused(arguments, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(Toy, views=PAST).policy().act_batch(**{"obs": np.zeros((2, 1))} | arguments)


def refusing_nines(batch):
    """As the last connector, it refuses after the network and the draw."""
    if (batch["obs"] == 9).any():
        raise et.UsageError("No nines.")
    return batch


@pytest.mark.parametrize("settings", [{"views": PAST}, {"algorithm": et.PPO(lstm=4)}])
@pytest.mark.parametrize("explore", [False, True])
def test_a_refused_call_changes_nothing(settings, explore):
    trainer = et.Trainer(pushing, module_to_env=[refusing_nines], **settings)
    (tried, spared), rng = (trainer.policy(seed=1) for _ in "12"), np.random.default_rng(0)
    for step in range(200):  # enough rows for the log to be cut
        agents = rng.permutation(list("abcdefgh"))[: rng.integers(1, 9)].tolist()
        obs, paid = rng.normal(size=(len(agents), 1)), rng.normal(size=len(agents))
        with pytest.raises(et.UsageError, match="No nines"):
            if step % 2:
                tried.act([9], agents[0], 5, explore=explore)
            else:
                tried.act_batch([*obs, [9]], [*agents, step], [*paid, 1], explore=explore)
        found, wanted = (x.act_batch(obs, agents, paid, explore=explore) for x in (tried, spared))
        np.testing.assert_array_equal(found, wanted)
    assert tried._histories.heads.keys() == spared._histories.heads.keys()


OFF_POLICY = {"learning_starts": 16, "batch_size": 16, "hidden": 8, "train_every": 1, "n_step": 1}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (et.PPO(gamma=0.5, rollout_steps=4, hidden=8, lr=0.01, normalize_rewards=True), {}),
        (et.PPO(gamma=0.5, rollout_steps=4, hidden=8, lr=0.01), {"learner": "NormalizeRewards"}),
        (et.DQN(gamma=0.5, lr=0.01, target_every=20, normalize_rewards=True, **OFF_POLICY), {}),
        (
            et.SAC(
                gamma=0.5, lr=0.01, tau=0.2, temperature=1e-4, normalize_rewards=True, **OFF_POLICY
            ),
            {},
        ),
    ],
)
def test_values_are_in_the_units_of_the_rewards(algorithm, settings, tmp_path):
    def env():
        actions = spaces.Box(-1, 1, (1,)) if isinstance(algorithm, et.SAC) else None
        return Toy(actions=actions, length=2, observe=lambda t: [t], pay=lambda *_: 40)

    trainer = et.Trainer(env, algorithm, **settings)
    trainer.train(600)
    for policy in (trainer.policy(), loaded(trainer, tmp_path)):
        assert policy.values([[0], [1]]) == pytest.approx([40 + 40 / 2, 40], abs=4)


def test_a_policy_that_trained_with_masks_needs_one_in_each_row():
    info = {"action_mask": np.int8([0, 1, 1])}
    trainer = et.Trainer(lambda: Toy(info=lambda t: info), et.PPO(**QUICK))
    trainer.train(64)
    with pytest.raises(et.UsageError, match="trained with action masks"):
        trainer.policy().act_batch(np.zeros((2, 1)), infos=[info, {}])


def test_a_stored_policy_without_its_reward_scale_takes_it_from_its_connectors():
    trainer = et.Trainer(lambda: Toy(pay=lambda *_: 40), et.PPO(normalize_rewards=True, **QUICK))
    trainer.train(64)
    record = record_of(trainer.policy()._policy)
    del record["reward_scale"]
    assert restored("old", record, {}, UserObjects()).reward_scale() == pytest.approx(40)


def test_a_masked_action_has_no_say_in_a_value():
    policy = et.Trainer(Toy, et.DQN(normalize_obs=False)).policy()
    each = policy.values(np.ones((3, 1)), infos={"action_mask": np.eye(3)})
    assert len(set(each)) == 3 and policy.values([[1]]) == pytest.approx(each.max())


def test_a_policy_without_a_value_says_so():
    with pytest.raises(et.UsageError, match="central critic"):
        et.Trainer(Toy, et.PPO(central_critic=True, **QUICK)).policy().values([[0]])
