"""Datasets at their edges: late columns, odd keys and ids, failures, and shared folders."""

import json

import gymnasium
import minari
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.parts.datasets import parquet
from tests.episode_model import plain
from tests.toys import QUICK, Toy, loaded

FULL_FILE = 2**16  # bytes of observations and infos


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(parquet, "BYTES_PER_FILE", FULL_FILE)


def episode(observations=(0, 1), outputs=None, **options):
    steps = len(observations) - 1
    return et.SingleAgentEpisode(
        observations=list(observations), actions=[0] * steps, rewards=[1.0] * steps,
        extra_model_outputs=outputs, len_lookback_buffer=0, terminated=True, **options,
    )  # fmt: skip


def filling(**options):
    """An episode after which a new file begins."""
    return episode(infos=[{"text": "x" * FULL_FILE}, {}], **options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_all_files_have_the_columns_of_spaces_and_outputs_that_appear_late(tmp_path):
    written = [
        filling(outputs={"early": [7], "wider": [1], "odd": [0.5]}),
        episode(np.float32([[1, 2], [3, 4]]), {"late": [2], "wider": [0.5], "odd": [np.inf]}),
    ]
    dataset = et.write_dataset(written, tmp_path)
    first, second = (pq.read_schema(tmp_path / name) for name in names(tmp_path))
    assert first == second
    frame = pd.read_parquet(tmp_path)
    assert (frame["obs_1"][1].tolist(), frame["wider"].tolist()) == ([1, 2], [1, 0.5])
    assert frame[["early", "late"]].fillna(-1).to_numpy().tolist() == [[7, -1], [-1, 2]]
    for mine, read in zip(written, dataset, strict=True):
        assert plain(read.get_observations(-1)) == plain(mine.get_observations(-1))
        assert read.extra_model_outputs == mine.extra_model_outputs


def test_what_stays_of_a_failed_iterator_has_one_schema_too(tmp_path):
    def episodes():
        yield filling()
        yield filling(outputs={"late": [2]})
        yield episode([0, 5], observation_space=spaces.Discrete(2))

    with pytest.raises(et.UsageError, match="does not fit"):
        et.write_dataset(episodes(), tmp_path)
    assert pd.read_parquet(tmp_path)["late"].fillna(-1).tolist() == [-1, 2]
    assert len(list(et.read_dataset(tmp_path))) == 2


def test_an_output_cannot_take_the_column_of_a_second_pair_of_spaces(tmp_path):
    with pytest.raises(et.UsageError, match="'obs_1' has the name"):
        et.write_dataset([episode(outputs={"obs_1": [1]}), episode([0.5, 1.5])], tmp_path)


def test_a_greedy_recording_stores_its_actions_as_certain(tmp_path):
    policy = loaded(et.Trainer(Toy, et.PPO(**QUICK)), tmp_path / "run")
    greedy, drawn = (
        et.to_batch(et.record(Toy, tmp_path / str(explore), 2, policy=policy, explore=explore))
        for explore in (False, True)
    )
    assert greedy["action_logp"].tolist() == [0] * 10
    assert drawn["action_logp"] == pytest.approx([-np.log(3)] * 10, abs=0.1)


def test_a_failed_copy_leaves_nothing(tmp_path):
    bad = episode([0, 5], observation_space=spaces.Discrete(2))
    with pytest.raises(et.UsageError, match="does not fit"):
        et.write_dataset([filling(), episode(), bad], tmp_path / "new" / "data")
    assert names(tmp_path) == []


def test_a_failed_copy_from_minari_leaves_nothing(tmp_path):
    h5py = pytest.importorskip("h5py")
    source = et.to_minari(et.record(Toy, tmp_path / "data", 3), "edges/damaged-v0")
    with h5py.File(source.storage.data_path / "main_data.hdf5", "a") as file:
        del file["episode_2"]
    with pytest.raises(et.UsageError, match="Cannot read the Minari dataset"):
        et.from_minari("edges/damaged-v0", tmp_path / "copy")
    assert names(tmp_path) == ["data"]


def test_a_second_writer_is_refused_and_the_first_keeps_its_episodes(tmp_path):
    def episodes():
        with pytest.raises(et.UsageError, match="Another dataset is being written"):
            et.record(Toy, tmp_path, 1)
        yield episode(id_="first")

    assert [each.id_ for each in et.write_dataset(episodes(), tmp_path)] == ["first"]
    assert names(tmp_path) == ["part-000000.parquet"]


def test_a_file_that_another_program_writes_meanwhile_stays(tmp_path):
    def episodes():
        (tmp_path / "part-000000.parquet").write_text("theirs")
        yield episode()

    (tmp_path / "notes.txt").write_text("theirs")
    with pytest.raises(et.UsageError, match=r"another program has written part-000000\.parquet"):
        et.write_dataset([episodes()], tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"] * 2


def test_a_file_cannot_be_the_folder(tmp_path):
    (tmp_path / "file").write_text("theirs")
    for out in ("file", "file/data"):
        with pytest.raises(et.UsageError, match="Cannot write the dataset"):
            et.record(Toy, tmp_path / out, 1)
    assert (tmp_path / "file").read_text() == "theirs"


@pytest.fixture
def small_disk():
    """No file can grow past 1 MB."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_named_and_the_finished_files_stay(tmp_path, small_disk):
    noise = spaces.Box(0, 1, (10_000,))
    with pytest.raises(et.UsageError, match=r"Cannot write the dataset.*Nothing is kept"):
        et.record(lambda: Toy(noise, length=64), tmp_path / "none", 1)
    assert names(tmp_path) == []
    large = episode(np.random.default_rng(0).random((3, 100_000)))
    with pytest.raises(et.UsageError, match=r"up to part-000000\.parquet are kept"):
        et.write_dataset(iter([filling(), large]), tmp_path)
    assert (names(tmp_path), len(et.read_dataset(tmp_path))) == (["part-000000.parquet"], 1)


SOME, NOTHING = spaces.Discrete(9), spaces.Dict({})


@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict({(0, "a"): SOME, (1, "b"): spaces.Dict({((2,), 3): SOME})}),
        spaces.Dict({1: SOME, "1": spaces.Discrete(9, start=10), "1 (int)": SOME}),
        spaces.Dict({np.int64(1): SOME, np.int64(2): spaces.Dict({(np.int8(3), "a"): SOME})}),
        NOTHING,
        spaces.Tuple([]),
        spaces.Dict(a=NOTHING, b=spaces.Tuple([NOTHING, SOME]), c=spaces.Box(0, 1, (0,))),
    ],
    ids=["tuple keys", "keys with one text", "NumPy keys", "empty dict", "empty tuple", "parts"],
)
def test_spaces_with_odd_keys_and_empty_parts_come_back(space, tmp_path):
    space.seed(0)
    seen, moves = ([space.sample() for _ in range(count)] for count in (4, 3))
    written = et.SingleAgentEpisode(
        observations=seen, observation_space=space, actions=moves, action_space=space,
        rewards=[1.0] * 3, len_lookback_buffer=0,
    )  # fmt: skip
    env = Toy(space, space, length=3, observe=seen.__getitem__)
    script = iter(moves * 100)
    for dataset in (
        et.write_dataset(written, tmp_path / "written"),
        et.record(lambda: env, tmp_path / "recorded", 1, policy=lambda *_: next(script)),
    ):
        (read,) = dataset
        assert dataset.spaces == [(space, space)]
        assert list(map(plain, read.observations)) == list(map(plain, seen))
        assert list(map(plain, read.actions)) == list(map(plain, moves))


def test_a_recording_keeps_observations_of_an_empty_space(tmp_path):
    (read,) = et.record(lambda: Toy(NOTHING, length=2), tmp_path, 1)
    assert list(read.observations) == [{}] * 3


IDS = [1, "1", np.int64(2), 2.5, (1, "a"), "(1, 'a')", (np.int8(3), ("b",)), np.str_("c"), ()]


class Everyone:
    """Each agent observes and is paid its position in IDS."""

    def __init__(self):
        self.observation_spaces = self.action_spaces = dict.fromkeys(IDS, SOME)
        self.numbers = {agent: i for i, agent in enumerate(IDS)}

    def reset(self, *, seed=None, options=None):
        return self.numbers, {}

    def step(self, actions):
        return self.numbers, self.numbers, {"__all__": True}, {}, {}


def test_ids_of_numbers_text_and_tuples_stay_apart(tmp_path):
    dataset = et.record(Everyone, tmp_path, 2)
    for read in dataset:
        assert read.get_rewards(0) == Everyone().numbers
        assert list(map(type, read.agent_episodes)) == list(map(type, IDS))
    by_id = pd.read_parquet(tmp_path).groupby("agent_id")["rewards"].mean()
    assert (len(by_id), by_id["1"], by_id["1 (str)"]) == (len(IDS), 0, 1)


def test_numbers_that_are_not_finite_are_stored_as_valid_json(tmp_path):
    info = {"gap": float("nan"), "bounds": (np.float32([-np.inf, 1]), "array")}
    (read,) = et.write_dataset(episode(infos=[info, info]), tmp_path)
    np.testing.assert_equal(list(read.infos), [info, info])
    assert read.get_infos(0)["bounds"][0].dtype == np.float32
    for text in pd.read_parquet(tmp_path).loc[0, ["infos", "episode_notes"]]:
        json.loads(text, parse_constant=pytest.fail)


class Weighted(Toy):
    def __init__(self, weights=(1,), length=5):
        super().__init__(length=length)
        self.weights = weights


@pytest.mark.parametrize("entry_point", [Weighted, f"{__name__}:Weighted"])
def test_minari_remakes_an_environment_with_numpy_arguments(entry_point, tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Weighted-v0", entry_point)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    args = {"weights": np.float32([1, 2]), "length": np.int64(3), "max_episode_steps": 9}
    dataset = et.record(spec.id, tmp_path, 1, env_args=args)
    name = f"edges/{type(entry_point).__name__}-v0"
    et.to_minari(dataset, name)
    env = minari.load_dataset(name).recover_environment()
    assert (env.unwrapped.weights, env.unwrapped.length, env.spec.max_episode_steps) == (
        [1, 2],
        3,
        9,
    )


def test_minari_gets_the_steps_of_an_environment_that_it_cannot_name(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Nameless-v0", lambda: Toy())
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    dataset = et.record(spec.id, tmp_path, 2)
    with pytest.warns(UserWarning, match="will not name its environment 'Nameless-v0'"):
        written = et.to_minari(dataset, "edges/nameless-v0")
    assert (written.total_steps, written.env_spec) == (10, None)


def test_minari_leaves_a_dataset_that_another_writer_finished_first(tmp_path):
    dataset = et.record(Toy, tmp_path, 2)

    def episodes():
        et.to_minari(dataset, "edges/raced-v0")
        yield from dataset

    with pytest.raises(et.UsageError, match="exists"):
        et.to_minari(episodes(), "edges/raced-v0")
    assert minari.load_dataset("edges/raced-v0").total_steps == 10


def test_frames_are_coded_a_few_at_a_time(python, tmp_path):
    """Arrow counts its own allocations exactly, and the Parquet coder's are among them."""
    found = python(f"""
import numpy as np, pyarrow as pa, everyturn as et
frames = np.random.default_rng(0).integers(0, 256, (101, 210, 160, 3), np.uint8)
episode = et.SingleAgentEpisode(
    observations=list(frames), actions=[0] * 100, rewards=[0.0] * 100, len_lookback_buffer=0
)
(read,) = et.write_dataset(episode, {str(tmp_path)!r})
assert np.array_equal(list(read.observations), frames)
print(pa.default_memory_pool().max_memory() / frames.nbytes)
""")
    assert float(found) < 5
