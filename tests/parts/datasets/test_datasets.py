"""Writing then reading gives the same episodes, and other tools read what we write."""

import json
import random
from pathlib import Path

import minari
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import everyturn as et
from everyturn.core.experience.batch import read_batch
from everyturn.core.experience.discounts import Discount
from everyturn.core.experience.views import Views
from everyturn.parts.datasets import parquet
from everyturn.parts.datasets.labels import columns_of
from everyturn.parts.episodes.agent_log import AgentLog
from everyturn.parts.episodes.records import records_in, to_logs
from everyturn.parts.episodes.row_dicts import to_rows
from tests.episode_model import Episodes, plain
from tests.random_spaces import random_space
from tests.release.datasets import held
from tests.release.golden import FIRST, differences, members_of, stored
from tests.release.golden import plain as golden_plain
from tests.schedules import Schedules
from tests.toys import QUICK, Toy, loaded


def contents(episodes):
    """Everything in some episodes, in a form that `==` compares."""

    def flat(value):
        return [flat(each) for each in value] if isinstance(value, list | tuple) else plain(value)

    def fields(member):
        rows = to_rows(member._rows)
        return (
            [{name: flat(value) for name, value in row.items()} for row in rows],
            (member.t_started, member.actions.lookback, list(member.extra_model_outputs)),
            member.id_,
            member.agent_id,
            member.module_id,
            member.observation_space,
            member.action_space,
        )

    return [
        (
            type(each),
            each.id_,
            len(each),
            each.is_terminated,
            each.is_truncated,
            each.get_return(),
            str(each.custom_data),
            [fields(one) for one in members_of(each).values()],
        )
        for each in episodes
    ]


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(parquet, "ROWS_PER_FILE", 20)


@pytest.mark.parametrize("seed", range(8))
def test_chunks_of_random_schedules_come_back(seed, tmp_path, small_files):
    chunks = []
    for number in range(12):
        rng, machine = random.Random(number), Episodes()
        machine.begin(100 * seed + number, nested=number % 2, single=number % 5 == 0)
        for _ in range(4):
            machine.step(rng.randint(0, 4))
            machine.cut(rng.randint(0, 2))
        chunks += [chunk.episode for chunk in machine.chunks]
    chunks += (
        et.Runner(Schedules(seed, nested=True, masks="info"), num_envs=2).sample(40).episodes()
    )
    chunks[0].custom_data["note"] = ("é", np.arange(2))
    dataset = et.write_dataset(chunks, tmp_path)
    assert contents(dataset) == contents(chunks)
    assert (len(dataset), dataset.agent_steps) == (
        len(chunks),
        sum(each.agent_steps() for each in chunks),
    )


@pytest.mark.parametrize("seed", range(16))
def test_random_spaces_come_back_in_their_dtypes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    obs, actions = random_space(rng), random_space(rng, for_actions=True)
    rollout = et.Runner(lambda: Toy(obs, actions)).sample(12)
    dataset = et.write_dataset(rollout, tmp_path)
    assert (contents(dataset), dataset.spaces) == (contents(rollout.episodes()), [(obs, actions)])
    assert all(obs.contains(each) for episode in dataset for each in episode.observations)


@pytest.fixture
def tag(tmp_path):
    return et.record(
        "pettingzoo:mpe/simple_tag-v4", tmp_path / "tag", 3, env_args={"max_cycles": 4}
    )


def test_pandas_reads_a_dataset_alone(tmp_path):
    dataset = et.record("openspiel:tic_tac_toe", tmp_path, 5)
    frame, batch = pd.read_parquet(tmp_path), et.to_batch(dataset)
    for name in (
        "actions",
        "rewards",
        "terminateds",
        "truncateds",
        "t",
        "durations",
        "agent_id",
        "eps_id",
        "action_logp",
    ):
        assert frame[name].tolist() == batch[name].tolist()
    assert (
        frame["new_obs"][3]["action_mask"].tolist() == batch["new_obs"]["action_mask"][3].tolist()
    )


def test_a_dataset_that_pandas_shuffled_loads_the_same(tag, tmp_path):
    frame = pd.read_parquet(next((tmp_path / "tag").iterdir()))
    frame.sample(frac=1, random_state=0)[frame.columns[::-1]].to_parquet(
        tmp_path / "shuffled.parquet"
    )
    assert contents(et.read_dataset(tmp_path / "shuffled.parquet")) == contents(tag)


def rewritten(path, **changes):
    table = pq.read_table(path)
    metadata = json.loads(table.schema.metadata[b"everyturn"]) | changes
    pq.write_table(
        table.replace_schema_metadata({"everyturn": json.dumps(metadata)} if changes else {}), path
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "truncated"),
        (
            lambda path: pd.read_parquet(path).drop(columns="rewards").to_parquet(path),
            "lacks the column rewards",
        ),
        (lambda path: pd.read_parquet(path).drop(index=2).to_parquet(path), "rows are missing"),
        (
            lambda path: pd.read_parquet(path).replace({"t": {2: 3}}).to_parquet(path),
            "missing or doubled",
        ),
        (
            lambda path: pd.read_parquet(path).assign(rewards=np.nan).to_parquet(path),
            "rewards has empty cells",
        ),
        (lambda path: rewritten(path, format_version=4), "newer"),
        (rewritten, "metadata"),
    ],
)
def test_damage_names_the_file_and_the_cause(tag, tmp_path, damage, message):
    damage(tmp_path / "tag" / "part-000000.parquet")
    with pytest.raises(et.UsageError, match=f"part-000000.parquet.*{message}"):
        list(et.read_dataset(tmp_path / "tag"))


def test_an_interrupted_recording_keeps_its_whole_episodes(tmp_path, small_files):
    calls = iter(range(300, -1, -1))

    def policy(agent, obs):
        if not next(calls):
            raise KeyboardInterrupt
        return 0

    with pytest.raises(KeyboardInterrupt):
        et.record(Toy, tmp_path, 1000, policy=policy)
    assert [len(each) for each in et.read_dataset(tmp_path)] == [5] * 51
    assert {path.suffix for path in tmp_path.iterdir()} == {".parquet"}
    with pytest.raises(et.UsageError, match="already holds a dataset"):
        et.record(Toy, tmp_path, 1)


def test_a_recording_has_the_actions_that_the_environment_got(tmp_path):
    envs = []

    def env():
        envs.append(Toy(actions=spaces.Box(10, 20, (1,))))
        return envs[-1]

    trainer = et.Trainer(env, et.PPO(lstm=2), views={"last": et.View("actions", shift=-1)})
    dataset = et.record(
        env, tmp_path / "data", 2, policy=loaded(trainer, tmp_path / "run"), explore=True
    )
    assert et.to_batch(dataset)["actions"].tolist() == plain(np.array(envs[-1].got[:10]))


def test_bc_clones_with_masks_nested_actions_and_views_and_ppo_goes_on_from_it(tmp_path):
    actions = spaces.Dict(pick=spaces.Discrete(3), push=spaces.Box(10, 20, (1,)))
    history = []

    def env():
        return Toy(
            spaces.Discrete(2), actions, 8, info=lambda t: {"action_mask": np.int8([1, 1, 0])}
        )

    def teacher(agent, obs):
        history.append(obs)
        return {
            "pick": history[-2] if len(history) % 8 != 1 else 0,
            "push": np.float32([12 + 6 * obs]),
        }

    et.record(env, tmp_path / "data", 30, policy=teacher)
    views = {"last": et.View(shift=-1)}
    cloner = et.Trainer(None, et.BC(lr=3e-3), dataset=tmp_path / "data", views=views)
    assert cloner.train(12_000)["env_steps"] == 12_000
    cloner.save(tmp_path / "clone")
    ppo = et.Trainer(env, et.PPO(), views=views, start_from=tmp_path / "clone")
    ppo.save(tmp_path / "ppo")
    for name in ("clone", "ppo"):
        policy = et.load_policy(tmp_path / name)
        found = [policy.act(obs, info={"action_mask": [1, 1, 0]}) for obs in (1, 0, 0, 1)]
        assert [each["pick"] for each in found] == [0, 1, 0, 0]
        assert [each["push"][0] for each in found] == pytest.approx([18, 12, 12, 18], abs=0.5)
    with pytest.raises(et.UsageError, match="hidden"):
        et.Trainer(env, et.PPO(**QUICK), views=views, start_from=tmp_path / "clone")
    with pytest.raises(et.UsageError, match=r"data has observations Discrete\(2\).*'agent' has"):
        et.Trainer("CartPole-v1", et.BC(), dataset=tmp_path / "data")


def test_a_dataset_fills_a_replay_buffer(tmp_path, small_files):
    dataset, buffer = et.record("Pendulum-v1", tmp_path, 2), et.ReplayBuffer()
    buffer.add(dataset)
    trainer = et.Trainer("Pendulum-v1", et.SAC(), dataset=tmp_path)
    assert len(buffer) + 1 == trainer.train(1)["policies"]["policy"]["buffer_steps"] == 401
    with pytest.raises(et.UsageError, match=r"dataset .* has observations"):
        et.Trainer("CartPole-v1", et.DQN(), dataset=tmp_path)


def test_minari_reads_what_we_write(tmp_path):
    obs = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), n=spaces.Discrete(4))
    ours = list(et.record(lambda: Toy(obs, end="truncated"), tmp_path / "ours", 2))
    et.to_minari(tmp_path / "ours", "tests/written-v0")
    theirs = minari.load_dataset("tests/written-v0")
    assert (theirs.total_steps, theirs.observation_space) == (10, obs)
    for mine, other in zip(ours, theirs.iterate_episodes(), strict=True):
        assert plain(other.observations) == plain(mine.to_numpy().get_observations())
        assert (other.actions.tolist(), other.truncations.tolist()) == (
            list(mine.actions),
            [False] * 4 + [True],
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_we_read_what_minari_wrote(tmp_path):
    data = {
        "observations": np.float32([[1], [2], [3]]),
        "actions": np.array([1, 0]),
        "rewards": [0.5, 2.0],
    }
    buffers = [
        EpisodeBuffer(**data, terminations=[False, end], truncations=[False, False], infos={})
        for end in (True, False)
    ]
    minari.create_dataset_from_buffers(
        "tests/read-v0",
        buffers,
        observation_space=spaces.Box(0, 9, (1,)),
        action_space=spaces.Discrete(2),
    )
    batch = et.to_batch(et.from_minari("tests/read-v0", tmp_path))
    assert (batch["new_obs"][:, 0].tolist(), batch["rewards"].tolist()) == (
        [2, 3] * 2,
        [0.5, 2] * 2,
    )
    assert (batch["terminateds"].tolist(), batch["truncateds"].tolist()) == (
        [0, 1, 0, 0],
        [0, 0, 0, 1],
    )


def test_ids_stay_text_in_the_timeline(cli):
    odd, other = "[bold]a/b\x1b[2J", ("队", 1)
    episode = et.MultiAgentEpisode(
        observations=[{odd: 0}, {other: 1}, {odd: 2}], actions=[{odd: 7}, {other: 8}],
        rewards=[{other: 3}, {odd: 1}], terminateds=True, len_lookback_buffer=0,
    )  # fmt: skip
    assert next(iter(et.write_dataset(episode, "data"))).agent_ids == {odd, other}
    lines = [line.split("  ") for line in cli("inspect", "data").splitlines()[-4:]]
    assert [[cell.strip() for cell in line if cell] for line in lines] == [
        ["tick", r"[bold]a/b\x1b[2J", "('队', 1)"],
        ["0", "observes 0"],
        ["1", "acts 7", "paid 3 (no step), observes 1"],
        ["2", "paid 1, observes 2, terminated", "acts 8, observes 1, terminated"],
    ]


def test_record_clone_and_evaluate_on_the_command_line(cli):
    assert "Recorded 3 episodes" in cli("record", "CartPole-v1", "--episodes", 3, "--out", "data")
    cli("train", "--algo", "bc", "--set", "dataset=data", "--steps", 200, "--out", "clone")
    cli("resume", "clone", "--steps", 100)
    assert "Recorded 2 episodes" in cli("record", "clone", "--episodes", 2, "--out", "again")


def test_the_stored_sample_of_format_1_opens_whole():
    (episode, _) = et.read_dataset(Path(__file__).parents[2] / "samples" / "dataset-v1")
    assert episode.get_actions() == {"player_0": [0], "player_1": [0]}
    assert episode.get_rewards() == {"player_0": [1], "player_1": [-1]}
    assert episode.get_observations(0)["player_0"]["observation"].nonzero()[0].tolist() == [0, 4]


def test_the_stored_sample_of_format_2_opens_whole():
    """It was written from the release's sample, which has every kind of note."""
    found = held(Path(__file__).parents[2] / "samples" / "dataset-v2")
    pinned = stored(FIRST, "datasets")["dataset-multi-agent"]
    assert not list(differences(golden_plain(found), pinned, 0))


def test_the_stored_samples_of_format_3_open_whole():
    """A table with times, to which one with the same id and new labels was added, and pieces."""
    folder = Path(__file__).parents[2] / "samples" / "dataset-v3"
    table, (served,) = et.read_dataset(folder / "table"), et.read_dataset(folder / "pieces")
    batch = et.to_batch(table)
    labels = [x.labels for space in table.spaces[0] for x in columns_of(space) if x.labels]
    assert list(map(list, labels)) == [["night", "day"], ["open", "shut", "hold"]]
    assert (batch["obs"]["shift"].tolist(), batch["actions"].tolist()) == ([0, 0, 1], [1, 0, 2])
    assert batch["new_obs"]["temp"].tolist() == [21.5, 22.5, 31.5]
    assert (batch["rewards"].tolist(), batch["elapsed"].tolist()) == ([3, 4, 8], [4, 2, 3])
    assert np.exp(batch["action_logp"]) == pytest.approx([0.5, 0.25, 1])
    assert (len(table), table.has_probabilities) == (2, True)
    assert len({x for (log,) in table._blocks() for x in log.eps_id(log.closed())}) == 2
    ((log,), _) = table._blocks()  # 2 of its first 3 were paid at 1.5, and the rest on closing
    views, discount = Views({}, log.obs_layout, log.action_layout), Discount.of(1, "time", 1.0)
    paid = read_batch(log, log.closed()[:1], views, discount, 1)["rewards"]
    assert paid == pytest.approx([2 * np.exp(-1.5) + np.exp(-4)])
    assert (served.get_observations(), served.get_rewards()) == ([0, 1, 2], [1, 2])
    assert served.is_terminated


def mixed_outputs():
    """One episode's infinity makes the column JSON, and only the other has a second output."""
    data = {"observations": [0, 1, 2], "actions": [0, 1], "rewards": [1, 2]}
    return [
        et.SingleAgentEpisode(**data, extra_model_outputs=outputs, len_lookback_buffer=0)
        for outputs in ({"v": [0.5, np.inf]}, {"v": [1.5, 2.5], "w": [3, 4]})
    ]


def recorded(out, **options):
    return et.record(Schedules(3, nested=True, masks="info"), out, 40, **options)


@pytest.mark.parametrize(
    "write",
    [
        recorded,
        lambda out: recorded(out, late_rewards=True),
        lambda out: et.write_dataset(et.Runner(Schedules(1, masks="info")).sample(9), out),
        lambda out: et.write_dataset(mixed_outputs(), out),
    ],
    ids=["whole episodes", "late rewards", "open steps", "outputs as JSON"],
)
def test_the_logs_that_training_reads_are_those_of_the_episodes(write, tmp_path):
    dataset = write(tmp_path)
    episodes = list(dataset)
    for member in (each for episode in episodes for each in members_of(episode).values()):
        member.get_infos()  # which leaves the packed columns behind
    ((direct,),), (slow,) = dataset._blocks(), to_logs(records_in(episodes))
    views = Views(None, slow.obs_layout, slow.action_layout, {})
    one, other = (
        read_batch(log, log.closed(), views, Discount(0.5, True), 2) for log in (direct, slow)
    )
    assert len(one["t"]) == dataset.agent_steps > 0
    np.testing.assert_equal(one, other)
    assert [name for name, each in one.items() if getattr(each, "dtype", None) == "O"] == [
        "eps_id",
        "agent_id",
    ]


def test_an_episode_has_only_its_own_outputs(tmp_path):
    written = mixed_outputs()
    written[0].set_extra_model_outputs(key="v", new_data=[0.5, 1.0])
    first, second = et.write_dataset(written, tmp_path)
    assert ("w" in et.to_batch(first), et.to_batch(second)["w"].tolist()) == (False, [3, 4])


def test_lookback_keeps_outputs_of_another_type_than_the_steps_have(tmp_path):
    data = {"observations": [0, 1, 2], "actions": [0, 1], "rewards": [1, 2]}
    outputs = {"v": [0.5, 3], "w": [np.inf, 1.5]}
    written = et.SingleAgentEpisode(**data, extra_model_outputs=outputs, len_lookback_buffer=1)
    (read,) = et.write_dataset(written, tmp_path)
    assert read.extra_model_outputs == written.extra_model_outputs
    assert et.to_batch(read)["w"].tolist() == [1.5]


def test_a_reward_that_is_not_finite_is_refused_when_it_is_written(tmp_path):
    episode = mixed_outputs()[0]
    episode.rewards[1] = np.nan
    with pytest.raises(et.UsageError, match=r"timestep 1 .* the reward is not finite"):
        et.write_dataset(episode, tmp_path)


def test_recording_copying_and_learning_build_no_episode_object(tmp_path, monkeypatch):
    for kind in (et.SingleAgentEpisode, et.MultiAgentEpisode, AgentLog):
        monkeypatch.setattr(kind, "__init__", lambda *_, **__: pytest.fail("It built an episode."))
    games = et.record("openspiel:tic_tac_toe", tmp_path / "games", 3)
    assert len(et.write_dataset(games, tmp_path / "copy")) == 3
    assert et.write_dataset(et.Runner(Toy).sample(7), tmp_path / "rollout").agent_steps == 7
    et.to_minari(et.record(Toy, tmp_path / "toy", 2), "tests/direct-v0")
    dataset, buffer = et.from_minari("tests/direct-v0", tmp_path / "back"), et.ReplayBuffer()
    buffer.add(dataset)
    assert len(buffer) == len(et.to_batch(dataset)["t"]) == 10
    assert et.Trainer(Toy, et.BC(), dataset=tmp_path / "back").train(20)["env_steps"] >= 20
    with pytest.raises(pytest.fail.Exception):
        list(dataset)
