"""What goes into a dataset is what happened, and what comes out is drawn from all of it."""

import tempfile
from collections import Counter

import gymnasium
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import everyturn as et
from everyturn.parts.datasets import parquet
from tests.core.collecting.test_late_rewards import TEAM_REWARD
from tests.core.collecting.test_ledger import Script
from tests.toys import QUICK, Toy, keeper, loaded

LINE = spaces.Box(0, 10_000, (1,))
FILES, STEPS_PER_FILE = 12, 40


def counted(first, steps):
    """An episode that observes `first`, `first + 1`, and so on, and pays what it observed."""
    seen = np.arange(first, first + steps + 1, dtype=np.float32)
    return et.SingleAgentEpisode(
        observations=list(seen[:, None]), actions=[0] * steps, rewards=list(seen[:-1]),
        observation_space=LINE, action_space=spaces.Discrete(3), terminated=True,
        len_lookback_buffer=0,
    )  # fmt: skip


@pytest.fixture
def by_hundreds(tmp_path, monkeypatch):
    """Writes a dataset whose file k holds the observations from 100 k on. It makes four piles."""
    monkeypatch.setattr(parquet, "ROWS_PER_FILE", STEPS_PER_FILE)

    def write(length):
        starts = [100 * k + i for k in range(FILES) for i in range(0, STEPS_PER_FILE, length)]
        dataset = et.write_dataset([counted(first, length) for first in starts], tmp_path / "data")
        assert len(list((tmp_path / "data").glob("*.parquet"))) == FILES
        return dataset

    return write


def numbers(batch, name="obs"):
    return np.asarray(batch[name])[:, 0].astype(int)


EVERY_STEP = [100 * k + i for k in range(FILES) for i in range(STEPS_PER_FILE)]


@pytest.mark.parametrize("length", [4, 40])
def test_each_round_mixes_the_files_and_a_pass_draws_each_step_once(length, by_hundreds, tmp_path):
    by_hundreds(length)
    (kept, keep), views = keeper(), {"before": et.View(shift=-1, fill=-1)}
    trainer = et.Trainer(
        None, et.BC(held_out=0), dataset=tmp_path / "data", learner=[keep], views=views
    )
    kept.clear()
    trainer.train(2 * len(EVERY_STEP))

    # Each file has five stretches or more, so each of the four piles has some of its steps.
    assert [len(set(numbers(each) // 100)) for each in kept] == [FILES] * 8
    seen, before, after = (
        np.concatenate([numbers(each, name) for each in kept])
        for name in ("obs", "before", "new_obs")
    )
    first, second = seen.reshape(2, -1)
    assert sorted(first) == sorted(second) == EVERY_STEP
    np.testing.assert_array_equal(after, seen + 1)
    np.testing.assert_array_equal(before, np.where(seen % 100 % length, seen - 1, -1))


def test_prepare_gets_whole_episodes_of_many_files(by_hundreds, tmp_path):
    rounds = []

    class Watching(et.BC):
        def prepare(self, net, batch):
            rounds.append(batch["rewards"].int().reshape(-1, 5).numpy())
            return {}

    by_hundreds(5)
    et.Trainer(None, Watching(batch_size=1, held_out=0), dataset=tmp_path / "data").train(
        len(EVERY_STEP)
    )
    episodes = np.concatenate(rounds)
    assert sorted(episodes.tolist()) == np.reshape(EVERY_STEP, (-1, 5)).tolist()
    assert len(set(rounds[0][:, 0] // 100)) > 4  # 13 episodes, and a pile has 2 of each file


def test_a_full_disk_while_shuffling_names_the_remedy(by_hundreds, tmp_path, monkeypatch):
    by_hundreds(8)
    trainer = et.Trainer(None, et.BC(), dataset=tmp_path / "data")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    with pytest.raises(et.UsageError, match=r"No space left.*TMPDIR"):
        trainer.train(64)


@pytest.mark.parametrize("length", [2, 40])
def test_a_small_replay_buffer_gets_the_same_share_of_each_file(length, by_hundreds, tmp_path):
    own = et.ReplayBuffer(120)
    own.add(by_hundreds(length))
    algorithm = et.DQN(buffer_size=120, learning_starts=64)
    trainer = et.Trainer(lambda: Toy(LINE), algorithm, dataset=tmp_path / "data")
    for buffer in (own, trainer._learners["policy"].sampler.buffer):
        batch = buffer.sample(5000)
        assert len(buffer) == 120
        np.testing.assert_array_equal(numbers(batch, "new_obs"), numbers(batch) + 1)
        # A quarter is 10 steps of each file, give or take a stretch of 4 at each end.
        shares = Counter(each // 100 for each in set(numbers(batch)))
        assert all(4 <= shares[k] <= 16 for k in range(FILES)), shares


LISTS = {"observations": [0, 1, 2], "actions": [1, 0], "rewards": [1.0, 2.0]}
BY_AGENT = {name: [{"ann": each} for each in values] for name, values in LISTS.items()}
READERS = {
    "write_dataset": et.write_dataset,
    "to_minari": lambda episodes, _: et.to_minari(episodes, "contents/lookback-v0"),
    "to_batch": lambda episodes, _: et.to_batch(episodes),
    "replay": lambda episodes, _: et.ReplayBuffer().add(episodes),
}


@pytest.mark.parametrize("reader", READERS)
def test_steps_that_all_became_lookback_by_default_are_refused(reader, tmp_path):
    one, many = et.SingleAgentEpisode(**LISTS), et.MultiAgentEpisode(**BY_AGENT)
    copy = et.SingleAgentEpisode.from_state(one.get_state())
    for episode in (one, many, many.agent_episodes["ann"], copy, one[:]):
        with pytest.raises(et.UsageError, match="Pass len_lookback_buffer=0"):
            READERS[reader]([counted(0, 2), episode], tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_lookback_that_was_meant_is_not_refused():
    episode = et.SingleAgentEpisode(**LISTS)
    episode.add_env_step(3, 1, 5.0)
    declared, blank = et.SingleAgentEpisode(**LISTS, len_lookback_buffer=2), et.SingleAgentEpisode()
    assert et.to_batch([episode, episode.cut(2), declared, blank])["rewards"].tolist() == [5]


def flipped(batch):
    return batch | {"actions": 2 - batch["actions"]}


@pytest.mark.parametrize(
    ("actions", "connectors"),
    [
        (spaces.Dict(push=spaces.Box(10, 20, (2,), np.float64), pick=spaces.Discrete(2)), {}),
        (spaces.Discrete(3), {"module_to_env": [flipped]}),
    ],
    ids=["rescaled", "changed by a connector"],
)
def test_a_dataset_of_rollouts_has_what_the_environment_got(actions, connectors, tmp_path):
    env = Toy(actions=actions)
    policy = et.Trainer(lambda: Toy(actions=actions), et.PPO(**QUICK), **connectors).policy()
    with et.Runner(lambda: env, policy) as runner:
        rollouts = [runner.sample(7), runner.sample(8)]

    dataset = et.write_dataset(rollouts, tmp_path / "data")
    np.testing.assert_equal([x for each in dataset for x in each.get_actions()], env.got)
    assert dataset.spaces[0][1] == actions
    assert et.to_minari(rollouts, f"contents/sent{len(connectors)}-v0").action_space == actions
    # For learning, a rollout still has the samples that go with its log-probabilities.
    chunks, batch = rollouts[0].episodes(), rollouts[0].batch()
    np.testing.assert_equal(et.to_batch(chunks), batch)
    assert batch.keys() == et.to_batch(dataset).keys()
    with pytest.raises(et.UsageError, match="Write the rollout of a Runner itself"):
        et.write_dataset(chunks[0][1:3], tmp_path / "samples")


def test_episodes_whose_actions_were_sent_as_sampled_can_be_written(tmp_path):
    policy = loaded(et.Trainer(Toy, et.PPO(**QUICK)), tmp_path / "run")
    with et.Runner(Toy, policy) as runner:
        assert et.write_dataset(runner.sample(5).episodes(), tmp_path / "data").agent_steps == 5


def test_an_end_that_waited_for_late_rewards_keeps_its_date(tmp_path):
    def env():  # B ends at step 2, and the episode goes on past the recording's first rollout
        script = Script("AB", [*TEAM_REWARD[:2], *[("A", {}, "")] * 130, ("A", {"B": 1}, "A")])
        script.get_observation_space = lambda agent: spaces.Discrete(200)
        return script

    with et.Runner(env) as runner:
        joined, *later = (chunk for _ in range(7) for chunk in runner.sample(19).episodes())
    for chunk in later:
        joined.concat_episode(chunk)
    for episode in (joined, *et.record(env, tmp_path, 1)):
        assert episode.get_rewards(agent_ids="B", env_steps=False) == {"B": [0, 1]}
        assert [episode[:t].agent_episodes["B"].is_done for t in (1, 2)] == [False, True]


def test_arguments_that_cannot_be_stored_leave_the_environment_unnamed(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Prices-v0", lambda prices: Toy(length=len(prices)))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    args = {"prices": pd.DataFrame({"close": [1.0, 2.0, 3.0]})}
    dataset = et.record(spec.id, tmp_path, 2, env_args=args)
    assert (dataset.agent_steps, dataset.env_id, dataset.env_args) == (6, None, {})


def test_what_is_no_dataset_is_not_called_damaged(tmp_path):
    (tmp_path / "logs.csv").write_text("obs,action\n1,0\n")
    for name, cause in {"logs.csv": "is not a Parquet file", "typo": "does not exist"}.items():
        with pytest.raises(et.UsageError, match=f"{cause}.*et.write_dataset"):
            et.Trainer("CartPole-v1", et.BC(), dataset=tmp_path / name)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("short", "left"), [("observations", 2), ("actions", 1)])
def test_a_minari_episode_with_a_short_column_is_named(short, left, tmp_path):
    whole = {name: np.array(values) for name, values in LISTS.items()}
    whole |= {"terminations": [False, True], "truncations": [False, False], "infos": {}}
    minari.create_dataset_from_buffers(
        name := f"contents/short-{short}-v0",
        [EpisodeBuffer(**whole), EpisodeBuffer(**whole | {short: whole[short][:-1]})],
        observation_space=spaces.Discrete(3),
        action_space=spaces.Discrete(2),
    )
    message = f"episode 1: it has {left} {short}, but its 2 rewards need {left + 1}"
    with pytest.raises(et.UsageError, match=message):
        et.from_minari(name, tmp_path)


def test_minari_remakes_atari_with_its_preprocessing(tmp_path):
    args = {"atari_preprocessing": True, "max_episode_steps": 3}
    dataset = et.record("ALE/Pong-v5", tmp_path, 1, env_args=args)
    env = et.to_minari(dataset, "contents/pong-v0").recover_environment()
    assert env.reset(seed=0)[0].shape == (84, 84)
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]  # steps, not frames


def test_the_timeline_shows_whole_values(cli):
    frame, push = np.zeros((8, 8), np.uint8), np.float32([-0.12345678, 0.87654321, -0.55555555])
    episode = et.SingleAgentEpisode(
        observations=[{"at": np.float32([t, 0.1]), "frame": frame} for t in (1, 2)],
        actions=[push], rewards=[0.0], len_lookback_buffer=0,
    )  # fmt: skip
    et.write_dataset(episode, "data")
    first, second = cli("inspect", "data", "--episode", 0).splitlines()[-2:]
    assert first.split(None, 1)[1] == "observes {at: [1.0 0.1], frame: <uint8 8x8>}"
    assert "acts [-0.12345678 0.8765432 -0.5555555], observes {at: [2.0 0.1]" in second


def test_a_round_with_prepare_mixes_episodes_that_are_longer_than_it(tmp_path):
    firsts = []

    class Watching(et.BC):
        def prepare(self, net, batch):
            firsts.append(batch["rewards"][batch["t"] == 0].tolist())
            return {}

    dataset = et.write_dataset([counted(100 * i, 70) for i in range(3)], tmp_path)
    et.Trainer(None, Watching(batch_size=1, held_out=0), dataset=dataset).train(1)
    assert sorted(firsts[0]) == [0, 100, 200]


class Flip:
    def __call__(self, batch):
        return batch | {"actions": 2 - batch["actions"]}


def test_a_connector_that_changes_recorded_actions_needs_an_inverse(tmp_path):
    dataset, taken = et.write_dataset([counted(0, 8)], tmp_path), set()

    class Watching(et.BC):
        def loss(self, net, batch, update):
            taken.update(batch["discrete"].flatten().tolist())
            return super().loss(net, batch, update)

    with pytest.raises(et.UsageError, match=r"\(Flip\).*inverse"):
        et.Trainer(None, Watching(), dataset=dataset, module_to_env=Flip()).train(8)
    undone = type("Undone", (Flip,), {"inverse": Flip.__call__})()
    et.Trainer(None, Watching(), dataset=dataset, module_to_env=undone).train(8)
    assert taken == {2}


@pytest.mark.parametrize(
    "given", [{"out": False}, {"dataset": pd.DataFrame()}, {"start_from": Toy}]
)
def test_what_is_no_path_is_not_taken_for_one(given):
    with pytest.raises(et.UsageError, match="Expected the path of a folder"):
        et.Trainer(Toy, et.DQN(), **given)
