"""SingleAgentEpisode against hand-computed values."""

import numpy as np
import pytest
from gymnasium import spaces

from everyturn import SingleAgentEpisode
from tests.episode_model import plain

LB = {"neg_index_as_lookback": True}
S = slice


def example(**options):
    data = {"observations": [50, 51, 52, 53, 54, 55], "actions": [1, 2, 3, 4, 5]}
    return SingleAgentEpisode(
        **{**data, "rewards": [0.5, 1.5, 2.5, 3.5, 4.5], "len_lookback_buffer": 2, **options}
    )


@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize(
    ("indices", "options", "expected"),
    [
        (None, {}, [3, 4, 5]),
        (0, {}, 3),
        (np.int64(0), {}, 3),
        (-1, {}, 5),
        (-4, {}, 2),
        ([2, 0, -5], {}, [5, 3, 1]),
        ([], {}, []),
        (3, {}, IndexError),
        (-6, {}, IndexError),
        ([0, 3], {}, IndexError),
        (S(None, -1), {}, [3, 4]),
        (S(-4, None), {}, [2, 3, 4, 5]),
        (S(-9, 9), {}, [1, 2, 3, 4, 5]),
        (-1, LB, 2),
        (S(-2, 1), LB, [1, 2, 3]),
        (-3, LB, IndexError),
        (S(0, None, 2), {}, [3, 5]),
        (S(-1, -4, -1), {}, [5, 4, 3]),
        (S(2, 0, -1), {}, [5, 4]),
        (S(None, None, -1), {}, []),
        (S(-1, None, -1), {}, []),
        (S(-7, -3), {"fill": 0}, [0, 0, 1, 2]),
        (S(1, 5), {"fill": 0}, [4, 5, 0, 0]),
        (S(-1, -8, -1), {"fill": 0}, [5, 4, 3, 2, 1, 0, 0]),
        (S(-7, 5), {"fill": 0}, [0, 0, 1, 2, 3, 4, 5, 0, 0]),
        (S(0, 7, 2), {"fill": 0}, [3, 5, 0, 0]),
        (S(2, 4), {"fill": 0.5}, [5, 0.5]),
        (7, {"fill": "pad"}, "pad"),
        ([0, 7], {"fill": "pad"}, [3, "pad"]),
        (7, {"fill": {"k": 1}}, {"k": 1}),
    ],
)
def test_indices(indices, options, expected, numpy):
    episode = example().to_numpy() if numpy else example()
    if expected is IndexError:
        with pytest.raises(IndexError, match="timestep 3"):
            episode.get_actions(indices, **options)
        return
    found = episode.get_actions(indices, **options)
    assert plain(found) == expected
    if isinstance(expected, list):
        assert type(found) is (np.ndarray if numpy else list)


def test_lengths_and_sequences_skip_the_lookback():
    e = example(t_started=7, extra_model_outputs={"v": [9, 8, 7, 6, 5]})
    assert (len(e), e.env_steps(), e.agent_steps(), e.get_return(), e.t_started, e.t) == (
        3,
        3,
        3,
        10.5,
        7,
        10,
    )
    assert (list(e.observations), len(e.infos), e.rewards.lookback) == ([52, 53, 54, 55], 4, 2)
    assert (e.actions[-4], e.actions[[0, 2]], e.actions.get(9, fill=0)) == (2, [3, 5], 0)
    assert list(e.extra_model_outputs["v"]) == e.get_extra_model_outputs("v") == [7, 6, 5]
    assert e.get_infos() == [{}] * 4
    e.validate()
    with pytest.raises(KeyError):
        e.get_extra_model_outputs("w")


@pytest.mark.parametrize("lookback", ["auto", 99])
def test_all_given_data_is_lookback_by_default(lookback):
    e = example(len_lookback_buffer=lookback)
    assert (len(e), bool(e), e.get_actions(), e.get_actions(-1), e.get_observations(0)) == (
        0,
        False,
        [],
        5,
        55,
    )
    with pytest.raises(IndexError):
        e.get_actions(0)


def nested(**options):
    space = spaces.Dict(k=spaces.Discrete(3), p=spaces.Box(0, 1, (2,)))
    obs = [{"k": k, "p": np.full(2, k / 2, np.float32)} for k in range(3)]
    data = {"actions": [np.array([1, 0])] * 2, "rewards": [1, 2], "len_lookback_buffer": 0}
    given = {"observation_space": space, "action_space": spaces.MultiDiscrete([2, 3])}
    return SingleAgentEpisode(observations=obs, **data, **(given | options))


def test_a_fill_takes_the_shape_of_the_space_or_of_numpy_data():
    filled = nested().get_observations(9, fill=7)
    assert plain(filled) == {"k": 7, "p": [7.0, 7.0]}
    assert (filled["k"].dtype, filled["p"].dtype) == (np.int64, np.float32)
    assert nested().get_observations(9, fill="pad") == nested().get_rewards(9, fill="pad") == "pad"
    assert nested().get_rewards([0, 9], fill=-1) == [1, -1]
    for e in (nested().to_numpy(), nested(observation_space=None).to_numpy()):
        assert plain(e.get_observations(S(2, 4), fill=7)) == {"k": [2, 7], "p": [[1, 1], [7, 7]]}
        assert plain(e.get_observations(S(2, 4), fill={"k": 5, "p": 6})) == {
            "k": [2, 5],
            "p": [[1, 1], [6, 6]],
        }
        assert e.get_observations([2, 3], fill="pad")["k"].tolist() == [2, "pad"]
        assert e.get_observations([])["p"].shape == (0, 2)
        assert plain(e.get_observations(1)) == {"k": 1, "p": [0.5, 0.5]}
        assert e.get_infos() == [{}] * 3


def test_one_hot():
    e = nested()
    assert plain(e.get_observations(1, one_hot_discrete=True)) == {"k": [0, 1, 0], "p": [0.5, 0.5]}
    found = e.to_numpy().get_actions([0, 5], one_hot_discrete=True, fill=0)
    assert (found.tolist(), found.dtype) == ([[0, 1, 1, 0, 0], [0] * 5], np.float32)
    with pytest.raises(ValueError, match="needs the space"):
        example().get_actions(0, one_hot_discrete=True)


def test_setters():
    e = example(extra_model_outputs={"v": [0] * 5})
    e.set_actions(new_data=9, at_indices=-1, neg_index_as_lookback=True)
    e.set_rewards(new_data=[7, 8], at_indices=S(1, None))
    e.set_observations(new_data=[1, 2, 3, 4])
    e.set_extra_model_outputs(key="v", new_data=[1, 2], at_indices=[2, 0])
    e.actions[0] = 6
    for bad in (
        {"new_data": [1], "at_indices": S(0, 2)},
        {"new_data": [1, 1], "at_indices": [0, 3]},
    ):
        with pytest.raises(IndexError):
            e.set_actions(**bad)
    assert (e.actions[-9:], list(e.rewards), list(e.observations)) == (
        [1, 9, 6, 4, 5],
        [2.5, 7, 8],
        [1, 2, 3, 4],
    )
    assert e.get_extra_model_outputs("v") == [2, 0, 1]
    e = nested().to_numpy()
    e.set_observations(new_data={"k": np.array([2, 2]), "p": np.ones((2, 2))}, at_indices=S(0, 2))
    assert e.get_observations()["k"].tolist() == [2, 2, 2]


def test_cut_and_slice_keep_names_flags_and_data():
    e = example(agent_id="a", module_id="m")
    e.custom_data["list"] = [1]
    successor = e.to_numpy().cut(1)
    successor.custom_data["list"].append(2)
    successor.add_env_step(56, 6, 5.5, terminated=True)
    assert (successor.is_numpy, successor.agent_id, successor.module_id, successor.id_) == (
        True,
        "a",
        "m",
        e.id_,
    )
    assert (successor.actions[-9:].tolist(), e.custom_data) == ([5, 6], {"list": [1]})
    assert e.concat_episode(successor) is None
    assert (len(e), e.is_terminated, e.custom_data) == (4, True, {"list": [1, 2]})
    assert (e[1:99].is_done, e[1:-1].is_done, e[1:].agent_id, e[1:].actions.lookback) == (
        True,
        False,
        "a",
        2,
    )
    assert (list(e[-3:-1].observations), e[-3:-1].t_started) == ([53, 54, 55], 1)
    assert (list(e[::2].actions), list(e[::2].observations)) == ([3, 5], [52, 54, 56])
    with pytest.raises(NotImplementedError):
        e[3]


def test_the_data_dict():
    data = example(
        id_="e", terminated=True, t_started=4, extra_model_outputs={"v": [1] * 5}
    ).get_data_dict()
    assert data == {
        "obs": [52, 53, 54],
        "infos": [{}] * 3,
        "actions": [3, 4, 5],
        "rewards": [2.5, 3.5, 4.5],
        "v": [1] * 3,
        "terminateds": [False, False, True],
        "truncateds": [False] * 3,
        "t": [4, 5, 6],
        "eps_id": ["e"] * 3,
    }
    empty = example(len_lookback_buffer="auto", terminated=True).to_numpy().get_data_dict()
    assert {len(column) for column in empty.values()} == {0}
    assert [name for name, column in empty.items() if isinstance(column, list)] == ["infos"]


def test_an_episode_with_no_reset_is_valid():
    e = SingleAgentEpisode(t_started=3).to_numpy()
    assert (
        e.is_reset,
        e.t,
        len(e[:]),
        len(e.cut()),
        e.get_duration_s(),
        len(e.get_observations()),
    ) == (False, 3, 0, 0, 0, 0)
    e.add_env_reset(1)
    e.add_env_step(2, 0, 1)
    assert (e.is_reset, e.t, e.get_duration_s() > 0) == (True, 4, True)


def test_an_environment_may_reuse_its_arrays():
    obs, e = np.zeros(1), SingleAgentEpisode()
    e.add_env_reset(obs)
    obs += 1
    e.add_env_step(obs, 0, 0)
    e[:].observations[0][:] = 7
    assert plain(e.to_numpy().get_observations()) == [[0], [1]]


@pytest.mark.parametrize(
    ("done", "misuse"),
    [
        (False, lambda e: e.add_env_reset(0)),
        (False, lambda e: e.add_env_step(0, 0, "much")),
        (False, lambda e: e.add_env_step(0, 0, 0, extra_model_outputs={"v": 1})),
        (False, lambda e: e.cut(-1)),
        (False, lambda e: e.concat_episode(example(t_started=3))),
        (False, lambda e: e.concat_episode(e[1:])),
        (True, lambda e: e.add_env_step(0, 0, 0)),
        (True, lambda e: e.cut()),
        (True, lambda e: e.concat_episode(e[3:])),
    ],
)
def test_misuse_names_agent_and_timestep_and_changes_nothing(done, misuse):
    e = example(agent_id="a", truncated=done)
    before = e.get_data_dict()
    with pytest.raises(ValueError, match="'a' at timestep 3"):
        misuse(e)
    assert e.get_data_dict() == before


def test_lists_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match="number of rewards"):
        example(rewards=[1])


def numbered(observations, lookback=1):
    return SingleAgentEpisode(
        observations=[{"x": np.array([each, 0])} for each in observations],
        actions=[1, 2], rewards=[0.5, 1.5], len_lookback_buffer=lookback,
    )  # fmt: skip


def test_columns_compare_by_their_items_and_lookback():
    e = numbered([1, 2, 3])
    assert e.observations == numbered([1, 2, 3]).to_numpy().observations
    for other in (numbered([1, 2, 4]), numbered([0, 2, 3]), numbered([1, 2, 3], 0)):
        assert e.observations != other.observations
    assert (e.actions == [2], e.actions == [1, 2], e.actions == 2) == (True, False, False)


def test_setting_a_timestep_moves_the_chunk():
    first, later = numbered([1, 2, 3], 0), numbered([3, 4, 5], 0)
    later.id_, later.t_started = first.id_, 2
    assert (later.t, later.get_data_dict()["t"]) == (4, [2, 3])
    first.concat_episode(later)
    first.t = 10
    assert (first.t_started, len(first), first.cut().t_started) == (6, 4, 10)


def test_steps_that_wait_to_be_written_read_like_written_ones():
    waiting, written = SingleAgentEpisode(), SingleAgentEpisode()
    for e in (waiting, written):
        e.add_env_reset(0)
    for t in range(1, 4):
        for e in (waiting, written):
            e.add_env_step(t, -t, t / 2, extra_model_outputs={"v": t, "w": [t]})
            with pytest.raises(ValueError, match="outputs must be"):
                e.add_env_step(9, 9, 9.0, extra_model_outputs={"v": 9, "x": 9})
        written.get_return()
        for e in (waiting, written):
            latest = e.get_observations(-1), e.get_actions(-1), e.get_rewards(-1), len(e), e.t
            assert latest == (t, -t, t / 2, t, t)
    assert waiting.get_data_dict() | {"eps_id": 0} == written.get_data_dict() | {"eps_id": 0}
    assert waiting.get_extra_model_outputs("w") == [[1], [2], [3]]


@pytest.mark.parametrize("indices", [None, 0, -1, [1, 0], [], S(-9, 9), S(1, None, 2)])
def test_packed_columns_read_like_unpacked_ones(indices):
    packed, unpacked = nested().to_numpy(), nested().to_numpy()
    unpacked.get_infos()
    assert (packed._rows.spaces is not None, unpacked._rows.spaces) == (True, None)
    for getter in ("get_observations", "get_actions"):
        one, other = (getattr(e, getter)(indices) for e in (packed, unpacked))
        assert repr(one) == repr(other)


def test_to_numpy_keeps_values_that_are_not_of_the_space():
    for value in (np.float64([0.1]), np.float32([np.nan]), np.float32([1, 2])):
        e = SingleAgentEpisode(
            observations=[value] * 2, observation_space=spaces.Box(0, 1, (1,)),
            actions=[0], rewards=[0], len_lookback_buffer=0,
        )  # fmt: skip
        np.testing.assert_array_equal(e.to_numpy().get_observations(0), value, strict=True)


def test_packed_chunks_join_without_rounding_their_outputs():
    first = example(extra_model_outputs={"v": [1] * 5}).to_numpy()
    later = first.cut()
    later.add_env_step(56, 6, 0.0, extra_model_outputs={"v": 0.5})
    first.concat_episode(later.to_numpy())
    assert first.get_extra_model_outputs("v").tolist() == [1, 1, 1, 0.5]
