"""What a loss learns from: sums of greedy steps, discounts, and steps that stay as stored."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from tests.conformance import small
from tests.toys import LINE, QUICK, Crowd, Toy, counting, fix_outputs, network_of, target_of

ACTIONS, REWARDS = [1, 0, 0, 1, 0], [1, 10, 100, 1000, 10_000]


def watched(kind, **settings):
    """An algorithm of that kind, and the batches that its loss gets."""
    batches = []

    class Watched(kind):
        def loss(self, net, batch, update):
            batches.append(batch)
            return super().loss(net, batch, update)

    return Watched(**settings), batches


def rows(batch, *columns):
    """The distinct rows of a batch that count, each by its observation."""
    found = batch["inputs"]["flat"][:, 0], *(batch[name] for name in columns)
    return torch.stack(found, 1)[batch["weights"] > 0].unique(dim=0)[:, 1:].tolist()


def record(folder):
    episode = et.SingleAgentEpisode(
        observations=list(map(counting, range(6))), actions=ACTIONS, rewards=REWARDS,
        terminated=True, len_lookback_buffer=0,
        observation_space=LINE, action_space=spaces.Discrete(3),
    )  # fmt: skip
    et.write_dataset([episode], folder)
    return folder


@pytest.mark.parametrize("learner", [[], [lambda batch: batch]])
@pytest.mark.parametrize(
    ("settings", "values", "sums"),
    [
        ({}, [1, 0, 0], [111, 110, 100, 11_000, 10_000]),  # the 1 of step 3 cuts
        ({}, [0, 1, 0], [1, 10, 1100, 1000, 10_000]),  # the weights of now decide
        ({"n_step": 2}, [1, 0, 0], [11, 110, 100, 11_000, 10_000]),
        ({"cut_traces": False}, [1, 0, 0], [11_111, 11_110, 11_100, 11_000, 10_000]),
    ],
)
def test_dqn_sums_rewards_up_to_the_next_action_that_is_not_greedy(
    settings, values, sums, learner, tmp_path
):
    """The steps come from a dataset, which does not say which of them explored."""
    algorithm = et.DQN(gamma=1, dueling=False, batch_size=256, **settings)
    trainer = et.Trainer(Toy, algorithm, dataset=record(tmp_path), learner=learner)
    fix_outputs(network_of(trainer).actor, values)
    batch = trainer._learners["policy"].sampler._sample()
    assert sorted(set(zip(batch["t"], batch["rewards"], strict=True))) == list(enumerate(sums))
    assert (batch["new_obs"][:, 0] == batch["t"] + batch["durations"]).all()


def test_the_greedy_action_that_continues_a_sum_is_the_best_legal_one():
    def env():
        return Toy(observe=counting, info=lambda t: {"action_mask": np.arange(3) == t % 3})

    trainer = et.Trainer(env, et.DQN(gamma=1))
    trainer.train(8)
    batch = trainer._learners["policy"].sampler._sample()
    assert set(batch["rewards"][batch["t"] == 0]) == {3, 5}  # its second episode has three steps


@pytest.mark.parametrize(
    ("chance", "value", "total"), [(0.9, 96, 3), (0.9, 94, 1), (0.1, 99, 1), (1.0, 99, 1)]
)
def test_a_sum_goes_on_through_an_action_that_was_greedy_and_is_still_close(
    chance, value, total, tmp_path
):
    episode = et.SingleAgentEpisode(
        observations=list(map(counting, range(4))), actions=[0, 1, 0], rewards=[1, 1, 1],
        extra_model_outputs={"action_logp": [np.log(chance)] * 3}, terminated=True,
        len_lookback_buffer=0, observation_space=LINE, action_space=spaces.Discrete(3),
    )  # fmt: skip
    trainer = et.Trainer(Toy, et.DQN(gamma=1), dataset=et.write_dataset([episode], tmp_path))
    fix_outputs(network_of(trainer).actor, [0, value - 100, -50, 100])
    batch = trainer._learners["policy"].sampler._sample()
    assert set(batch["rewards"][batch["t"] == 0]) == {total}


@pytest.mark.usefixtures("raw_units")
def test_dqn_cuts_a_sum_within_a_sequence_too():
    """Two sequences side by side. The greedy action is 0, which only the second one keeps to."""
    algorithm = et.DQN(sequence_length=3, n_step=3, dueling=False, prioritized=True)
    trainer = et.Trainer(Toy, algorithm)
    fix_outputs(network_of(trainer).actor, [0.0, -1.0, -1.0])
    fix_outputs(target_of(trainer).actor, [16.0, 99.0, 99.0])
    inputs = {"flat": torch.zeros(6, 1)}
    actions = torch.tensor([0, 0, 0, 0, 1, 0])[:, None]
    batch = tk.Batch(inputs=inputs, new_inputs=inputs, discrete=actions, weights=torch.ones(6))
    batch |= {"rewards": torch.tensor([1.0, 1, 2, 2, 4, 4]), "discounts": torch.full((6,), 0.5)}
    batch["continues"] = torch.arange(6) < 4
    loss = algorithm.loss(network_of(trainer), batch, trainer._learners["policy"].updater.context)
    assert (-loss.priorities[:2]).tolist() == [1 + 1 + 4, 1 + 1 + 1 + 2]


class Walk(Toy):
    """Action 0 takes a step, and the third one pays 1. Action 1 falls, which costs 20."""

    def __init__(self):
        super().__init__(spaces.Discrete(4), spaces.Discrete(2), 3, lambda t: t)

    def step(self, action):
        obs, _, arrived, *rest = super().step(action)
        return obs, -20.0 if action else float(arrived), arrived or bool(action), *rest


def test_dqn_learns_the_values_of_the_greedy_policy_however_much_it_explores():
    """Random play is worth about -13 after the first step."""
    settings = {"lr": 0.05, "lr_decay": True, "hidden": (), "target_every": 5, "batch_size": 64}
    trainer = et.Trainer(Walk, et.DQN(epsilon=1, gamma=0.9, learning_starts=100, **settings))
    trainer.train(2400)
    assert trainer.policy().values([0, 1, 2]) == pytest.approx([0.81, 0.9, 1], abs=0.1)


def test_box_actions_cannot_cut_a_sum():
    class Cutting(et.SAC):
        def data(self):
            return super().data().replace(cut_traces=True)

    with pytest.raises(et.UsageError, match="cut_traces, which needs discrete actions"):
        et.Trainer("Pendulum-v1", Cutting(n_step=3))


def timed(*durations):
    """An `OnEpisodes` that gives step t the duration `durations[t]`."""

    def restate(chunks):
        return [
            et.SingleAgentEpisode(
                x.id_, observations=x.get_observations(), actions=x.get_actions(),
                rewards=x.get_rewards(), infos=x.get_infos(), terminated=x.is_terminated,
                truncated=x.is_truncated, t_started=x.t_started, len_lookback_buffer=0,
                extra_model_outputs={k: x.get_extra_model_outputs(k) for k in x.extra_model_outputs}
                | {"durations": list(durations[x.t_started :][: len(x)])},
            )
            for x in chunks
        ]  # fmt: skip

    return et.OnEpisodes(restate)


def set_durations(batch):
    return batch | {"durations": np.array([2.5, 0.4, 0])[batch["t"]]}


def three_steps():
    return Toy(length=3, observe=counting, end="truncated")


class Discounted(et.PPO):
    def data(self):
        return super().data().with_columns("discounts")


def pushing():
    return Toy(LINE, spaces.Box(-1, 1, (1,)), 3, counting, end="truncated")


REPLAY = {"learning_starts": 12, "train_every": 1, "batch_size": 128, "hidden": 4}
ALGORITHMS = {
    "ppo": (three_steps, Discounted, QUICK),
    "dqn": (three_steps, et.DQN, REPLAY | {"n_step": 1}),
    "sequences": (three_steps, et.DQN, REPLAY | {"sequence_length": 2}),
    "sac": (pushing, et.SAC, REPLAY),
}


def discounts_with(learner, name):
    env, kind, settings = ALGORITHMS[name]
    algorithm, batches = watched(kind, gamma=0.9, discount_by="env_step", **settings)
    et.Trainer(env, algorithm, learner=learner, num_envs=1).train(16)
    return np.ravel(rows(batches[-1], "discounts"))


@pytest.mark.parametrize("learner", [timed(2.5, 0.4, 0), set_durations])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_durations_give_one_discount_in_every_algorithm(name, learner):
    assert discounts_with(learner, name) == pytest.approx([0.9**2.5, 0.9**0.4, 1])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_connector_may_end_a_step_or_set_its_discount(name):
    def change(batch):
        batch["discounts"][batch["t"] == 0] /= 2
        return set_durations(batch) | {"terminateds": batch["t"] == 1}

    assert discounts_with(change, name) == pytest.approx([0.45, 0, 1])


def test_a_connectors_durations_discount_a_team():
    def double(batch):
        return batch | {"durations": 2.5 * batch["durations"]}

    algorithm, batches = watched(et.QMIX, gamma=0.9, discount_by="env_step", **REPLAY)
    et.Trainer(Crowd, algorithm, learner=double, num_envs=1, teams="all").train(12)
    found = batches[-1]["discounts"][batches[-1]["weights"] > 0]
    assert found.unique().tolist() == pytest.approx([0, 0.9**2.5])


@pytest.mark.parametrize("learner", [timed(2.5, 0.4, 0), set_durations])
def test_an_n_step_sum_adds_up_durations_across_cuts(learner):
    settings = {"gamma": 0.9, "discount_by": "env_step", "cut_traces": False} | REPLAY
    algorithm, batches = watched(et.DQN, **settings)
    et.Trainer(three_steps, algorithm, learner=learner).train(12)
    expected = [[1 + 0.9**2.5 + 0.9**2.9, 0.9**2.9], [1 + 0.9**0.4, 0.9**0.4], [1, 1]]
    np.testing.assert_allclose(rows(batches[-1], "rewards", "discounts"), expected, rtol=1e-6)


def test_episodes_with_whole_real_and_no_durations_share_a_batch():
    def episode(**outputs):
        steps = {"observations": [0, 1], "actions": [0], "rewards": [1], "len_lookback_buffer": 0}
        return et.SingleAgentEpisode(extra_model_outputs=outputs, **steps)

    episodes = [episode(durations=[0]), episode(durations=[2.5]), episode()]
    assert et.to_batch(episodes)["durations"].tolist() == [0, 2.5, 1]


@pytest.mark.parametrize(
    "learner",
    [
        timed(1, -1, 1),
        timed(1, np.nan, 1),
        lambda batch: batch | {"durations": -batch["durations"]},
    ],
)
def test_a_duration_is_a_finite_number_from_zero_up(learner):
    with pytest.raises(et.UsageError, match=r"'durations' must hold one finite number from 0 up"):
        discounts_with(learner, "ppo")


@pytest.mark.usefixtures("raw_units")
def test_prepare_gets_the_same_steps_before_each_epoch():
    seen = []

    class Writing(et.PPO):
        def prepare(self, net, batch):
            batch["rewards"] += 1
            batch["inputs"]["flat"].add_(1)
            seen.append((batch["rewards"].max().item(), batch["inputs"]["flat"].max().item()))
            return super().prepare(net, batch)

    et.Trainer(three_steps, Writing(**QUICK | {"epochs": 4}, recompute_advantages=True)).train(128)
    assert seen == [(2, 3)] * 4


def test_with_replay_prepare_may_not_write_to_a_column_that_it_may_not_replace():
    class Writing(et.DQN):
        def prepare(self, net, batch):
            batch["discounts"] *= 0.5
            return {}

    with pytest.raises(et.UsageError, match="prepare gave 'discounts'"):
        et.Trainer(three_steps, Writing()).train(4)


def one_item():
    items = spaces.Sequence(LINE, stack=True)
    return Toy(items, observe=lambda t: np.zeros((1, 1), np.float32))


def add_one(batch):
    for items in batch["obs"]:
        items += 1
    return batch


class Scribbling(et.DQN):
    def data(self):
        return super().data().with_columns("obs")

    def loss(self, net, batch, update):
        add_one(batch)
        for column in (batch["rewards"], batch["discrete"]):
            column.zero_()
        return super().loss(net, batch, update)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Scribbling, {}), (et.DQN, {"learner": add_one}), (et.DQN, {"env_to_module": add_one})],
)
def test_a_loss_or_a_connector_that_writes_to_its_batch_leaves_the_buffer_alone(kind, settings):
    trainer = et.Trainer(one_item, small(kind), **settings)
    assert trainer.train(24)["policies"]["policy"]["updates"]
    stored = trainer._learners["policy"].sampler.buffer.sample(200)
    assert not np.concatenate(stored["obs"]).any() and (stored["rewards"] == 1).all()


def test_a_batch_of_sets_shares_nothing_with_its_rollout_or_buffer():
    rollout, buffer = et.Runner(one_item).sample(3), et.ReplayBuffer(3)
    buffer.add(rollout)
    for read in (rollout.batch, lambda: buffer.sample(9)):
        add_one(read())
        assert not np.concatenate(read()["obs"]).any()


def test_a_recurrent_network_with_a_pointer_takes_a_dataset(tmp_path):
    def env():
        return Toy(one_item().observation_space, spaces.Discrete(1), observe=one_item().observe)

    et.record(env, tmp_path, 1)
    trainer = et.Trainer(env, et.DQN(lstm=4, learning_starts=0), dataset=tmp_path, pointer=True)
    assert trainer.train(4)["policies"]["policy"]["buffer_steps"] == 5 + 4


def test_a_connectors_discount_also_holds_after_a_termination():
    found = []

    class Ones(et.PPO):
        def prepare(self, net, batch):
            found.append(
                batch.now_and_next(lambda rows: torch.ones(len(rows["inputs"]["flat"])))[1]
            )
            return super().prepare(net, batch)

    def go_on(batch):
        return batch | {"discounts": np.full(len(batch["t"]), 0.5)}

    for learner in (None, go_on):
        et.Trainer(lambda: Toy(length=2), Ones(**QUICK), learner=learner, num_envs=1).train(2)
    assert [each.tolist() for each in found] == [[1, 0], [1, 1]]
