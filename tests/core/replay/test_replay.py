"""The replay buffer on small inputs with known answers."""

import gc
import subprocess
import sys
import tracemalloc

import gymnasium as gym
import numpy as np
import optree
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.core.spaces.layout import Layout, objects
from everyturn.core.storage.codec import decode, encode
from tests.schedules import Schedules
from tests.toys import Toy

pytestmark = pytest.mark.filterwarnings("ignore:.*late_rewards")
STACK = {"stack": et.View("obs", shift=[-2, -1, 0])}


class Counting(gym.Env):
    """Episode e observes 100 e + 1, 100 e + 2, ... and pays 1, 2, ... for `length` steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, length, terminates=False, space=None, observe=int):
        self.length, self.terminates, self.observe, self.episode = length, terminates, observe, -1
        self.observation_space = spaces.Discrete(10**7) if space is None else space

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(100 * self.episode + 1), {}

    def step(self, action):
        self.t += 1
        obs, over = self.observe(100 * self.episode + self.t + 1), self.t == self.length
        return obs, self.t, over and self.terminates, over and not self.terminates, {}


def counting(*arguments, views=None, **options):
    return et.Runner(lambda: Counting(*arguments, **options), views=views)


def by_obs(buffer, *columns, **options):
    """Every stored step: {observation: its values in `columns`}."""
    batch = buffer.sample(50 * len(buffer), **options)
    values = zip(*(batch[name].tolist() for name in columns), strict=True)
    return dict(zip(batch["obs"].tolist(), values, strict=True))


def episode(observations, id_=None, **options):
    steps = len(observations) - 1
    return et.SingleAgentEpisode(
        id_,
        observations=observations,
        actions=[0] * steps,
        rewards=[1.0] * steps,
        len_lookback_buffer=0,
        **options,
    )


def test_a_truncated_step_leads_to_the_final_observation():
    buffer = et.ReplayBuffer()
    buffer.add(counting(2).sample(3))
    assert by_obs(buffer, "new_obs", "terminateds", "truncateds", "discounts", gamma=0.5) == {
        1: (2, False, False, 0.5),
        2: (3, False, True, 0.5),
        101: (102, False, False, 0.5),
    }


@pytest.mark.parametrize("length", [1, 4])
def test_stacks_reach_the_final_observation_and_start_afresh(length):
    runner, buffer = counting(3, views=STACK), et.ReplayBuffer(views=STACK)
    for _ in range(4 // length):
        buffer.add(runner.sample(length))
    assert by_obs(buffer, "stack", "new_stack") == {
        1: ([0, 0, 1], [0, 1, 2]),
        2: ([0, 1, 2], [1, 2, 3]),
        3: ([1, 2, 3], [2, 3, 4]),
        101: ([0, 0, 101], [0, 101, 102]),
    }


@pytest.mark.parametrize("terminates", [False, True])
def test_n_step_sums_cross_cuts_and_stop_at_an_end_or_the_newest_step(terminates):
    runner, buffer = counting(4, terminates), et.ReplayBuffer()
    for _ in range(6):
        buffer.add(runner.sample(1))
    future = not terminates
    assert by_obs(buffer, "rewards", "new_obs", "discounts", n_step=3, gamma=0.5) == {
        1: (1 + 2 / 2 + 3 / 4, 4, 1 / 8),
        2: (2 + 3 / 2 + 4 / 4, 5, future / 8),
        3: (3 + 4 / 2, 5, future / 4),
        4: (4, 5, future / 2),
        101: (1 + 2 / 2, 103, 1 / 4),
        102: (2, 103, 1 / 2),
    }


def test_discounting_by_env_step_weighs_each_tick():
    game = et.MultiAgentEpisode()
    game.add_env_reset(observations={"a": 1})
    game.add_env_step({"b": 11}, {"a": 0}, {"a": 8.0})
    game.add_env_step({"a": 2}, {"b": 0}, {"a": 8.0})
    game.add_env_step({"a": 3}, {"a": 0}, {"a": 8.0})
    buffer = et.ReplayBuffer()
    buffer.add(game)
    columns, options = ("rewards", "discounts", "durations"), {"n_step": 2, "gamma": 0.5}
    assert by_obs(buffer, *columns, **options)[1] == (16 + 8 / 2, 1 / 4, 3)
    by_tick = by_obs(buffer, *columns, **options, discount_by="env_step")
    assert by_tick[1] == (8 + 8 / 2 + 8 / 4, 1 / 8, 3)


def test_a_wrapped_ring_keeps_the_history_of_its_oldest_step():
    runner, buffer = counting(90, views=STACK), et.ReplayBuffer(2, views=STACK)
    for _ in range(80):
        buffer.add(runner.sample(1))
    assert by_obs(buffer, "stack") == {79: ([77, 78, 79],), 80: ([78, 79, 80],)}


def test_a_sample_has_the_columns_of_a_rollout_and_three_more():
    views = {"before": et.View("obs", path="seen", shift=[-1, 0])}
    rollout = et.Runner(Schedules(nested=True, masks="info"), views=views).sample(9)
    buffer = et.ReplayBuffer(views=views)
    buffer.add(rollout)

    def kinds(batch):
        leaves, structure = optree.tree_flatten(batch)
        return structure, [(leaf.dtype, leaf.shape[1:]) for leaf in leaves]

    floats = np.zeros(0, np.float32)
    added = {"discounts": floats, "weights": floats, "indexes": np.zeros(0, np.int64)}
    for n in (0, 5):
        assert kinds(buffer.sample(n, n_step=2)) == kinds(rollout.batch() | added)
        assert len(buffer.sample(n)["weights"]) == n


def test_changing_a_sample_or_an_added_episode_leaves_the_buffer_alone():
    buffer, given = et.ReplayBuffer(), episode([1, 2])
    buffer.add(given)
    given.set_observations(new_data=7, at_indices=0)
    for column in buffer.sample(3).values():
        column[:] = 0
    assert by_obs(buffer, "new_obs", "rewards", "weights") == {1: (2, 1, 1)}


def test_the_seed_decides_the_samples():
    rollout, drawn = counting(50).sample(50), []
    for seed in (1, 1, 2):
        buffer = et.ReplayBuffer(seed=seed)
        buffer.add(rollout)
        drawn.append(buffer.sample(20)["obs"].tolist())
    assert drawn[0] == drawn[1] != drawn[2]


def test_chunks_in_one_list_are_joined():
    first = episode([1, 2, 3])
    second = first.cut()
    second.add_env_step(4, 0, 1.0, terminated=True)
    buffer = et.ReplayBuffer(views=STACK)
    buffer.add([first, second])
    assert by_obs(buffer, "rewards", "stack", n_step=5, gamma=1) == {
        1: (3, [0, 0, 1]),
        2: (2, [0, 1, 2]),
        3: (1, [1, 2, 3]),
    }


def test_chunks_that_only_share_an_id_are_not_joined():
    buffer = et.ReplayBuffer()
    buffer.add([episode([1, 2], "same"), episode([8, 9], "same", t_started=1)])
    assert by_obs(buffer, "new_obs", n_step=2) == {1: (2,), 8: (9,)}


def test_steps_without_the_history_that_views_need_are_refused():
    runner, buffer = counting(9), et.ReplayBuffer(views=STACK)
    first, _, third = (runner.sample(2) for _ in range(3))
    with pytest.raises(et.UsageError, match=r"look back 2 steps.*same views="):
        buffer.add([first, third])
    assert len(buffer) == 0


def test_nothing_is_added_by_empty_input():
    buffer = et.ReplayBuffer(alpha=0.6)
    for nothing in ([], et.SingleAgentEpisode(), et.MultiAgentEpisode(), episode([1])):
        buffer.add(nothing)
    buffer.add(counting(3).sample(0))
    buffer.update_priorities([], [])
    assert len(buffer) == 0
    with pytest.raises(et.UsageError, match="empty"):
        buffer.sample(1)


def test_agents_with_unequal_spaces_need_a_buffer_each():
    rollout = et.Runner("pettingzoo:mpe/simple_speaker_listener-v4").sample(5)
    buffer = et.ReplayBuffer()
    with pytest.raises(et.UsageError, match=r"equal spaces.*'listener_0'.*agent_ids"):
        buffer.add(rollout)
    assert len(buffer) == 0
    buffer.add(rollout, agent_ids=["listener_0"])
    with pytest.raises(et.UsageError, match="'speaker_0'"):
        buffer.add(rollout)
    assert len(buffer) == 5
    assert set(buffer.sample(20)["agent_id"]) == {"listener_0"}


def test_model_outputs_of_another_shape_are_refused():
    buffer = et.ReplayBuffer()
    buffer.add(episode([1, 2], extra_model_outputs={"q": [np.ones(2)]}))
    with pytest.raises(et.UsageError, match=r"'q'.*\(3,\).*\(2,\)"):
        buffer.add([episode([3, 4]), episode([5, 6], extra_model_outputs={"q": [np.ones(3)]})])
    assert by_obs(buffer, "q") == {1: ([1, 1],)}


@pytest.mark.parametrize("data", [None, {"obs": np.zeros(3)}, "rollout", [1]])
def test_only_rollouts_and_episodes_can_be_added(data):
    with pytest.raises(et.UsageError, match="episode"):
        et.ReplayBuffer().add(data)


@pytest.mark.parametrize(
    ("name", "value"),
    [("capacity", 0), ("capacity", 2.5), ("alpha", -1), ("alpha", np.nan), ("views", ["obs"])],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(et.UsageError, match=name):
        et.ReplayBuffer(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("n", -1), ("n_step", 0), ("gamma", 1.5), ("beta", np.nan), ("discount_by", "tick")],
)
def test_bad_arguments_of_a_sample_are_named(name, value):
    buffer = et.ReplayBuffer()
    buffer.add(counting(3).sample(3))
    with pytest.raises(et.UsageError, match=rf"\b{name}\b"):
        buffer.sample(**{"n": 4, name: value})


def test_what_cannot_fit_in_memory_is_refused_with_its_size():
    with pytest.raises(et.UsageError, match=r"1,000,000,000,000,000 steps needs .* GB"):
        et.ReplayBuffer(10**15, alpha=0.6)
    frame = spaces.Box(0, 255, (2000, 1000), np.uint8)
    buffer = et.ReplayBuffer(5_000_000)
    # 5,000,000 frames of 2 MB are 10,000 GB, and 6% of the rows are spare.
    with pytest.raises(et.UsageError, match=r"needs at least 10,600\.\d GB"):
        buffer._reserve(Layout(frame), Layout(spaces.Discrete(2)))
    with pytest.raises(et.UsageError, match=r"needs at least 10,600\.\d GB"):
        buffer.add(counting(3, space=frame, observe=lambda _: frame.low).sample(1))
    buffer.add(counting(3).sample(1))
    with pytest.raises(et.UsageError, match=r"A sample of .* GB"):
        buffer.sample(10**13)


def held_by(fill):
    """The bytes that stay allocated for what `fill` returns."""
    tracemalloc.start()
    try:
        kept = fill()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], kept
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_stacked_frames_are_stored_once():
    frame = spaces.Box(0, 255, (84, 84), np.uint8)
    views = {"stack": et.View("obs", shift=[-3, -2, -1, 0])}

    def fill():
        options = {"space": frame, "observe": lambda value: np.full((84, 84), value % 100, "u1")}
        runner, buffer = counting(100, views=views, **options), et.ReplayBuffer(10_000, views=views)
        for _ in range(200):
            buffer.add(runner.sample(60))
        return buffer

    held, buffer = held_by(fill)
    assert len(buffer) == 10_000
    assert 1 < held / (10_000 * 84 * 84) < 1.15
    batch = buffer.sample(100)
    assert (batch["stack"].shape, batch["stack"].dtype) == ((100, 4, 84, 84), np.uint8)
    expected = np.maximum(batch["t"][:, None] + [-2, -1, 0, 1], 0) % 100
    np.testing.assert_array_equal(batch["stack"][:, :, 40, 40], expected)


def test_nothing_is_kept_for_finished_episodes_or_agents_that_left():
    runner, buffer = et.Runner(Schedules(longest=4)), et.ReplayBuffer(20)
    for _ in range(500):
        buffer.add(runner.sample(2))
        assert len(buffer._ring._tails) <= 5  # the most agents that live at once
    assert buffer._ring.log.capacity < 120


@pytest.mark.parametrize(("views", "most"), [(None, 50), (STACK, 1200)])
def test_episodes_that_are_never_continued_are_forgotten(views, most):
    buffer = et.ReplayBuffer(10, views=views)
    for i in range(2000):
        buffer.add(episode([i, i + 1]))
    assert len(buffer._ring._tails) < most
    assert buffer._ring.log.capacity < 3 * most


def test_infos_are_not_stored():
    buffer = et.ReplayBuffer()
    buffer.add(episode([1, 2], infos=[{"handle": object()}, {}]))
    columns = buffer._get_state()["ring"]["log"]["columns"]
    assert [name for name in columns if name.startswith("extras/")] == ["extras/action_logp"]


def test_text_observations_are_joined_saved_and_restored():
    space = spaces.Dict(word=spaces.Text(9, charset="é0123456789"), size=spaces.Discrete(999))
    runner = counting(3, space=space, observe=lambda value: {"word": f"é{value}", "size": value})
    buffer, restored = et.ReplayBuffer(), et.ReplayBuffer()
    buffer.add(runner.sample(1))
    restored._set_state(buffer._get_state(), Layout(space), Layout(Counting.action_space))
    restored.add(runner.sample(1))
    batch = restored.sample(50, n_step=2)
    words = zip(batch["obs"]["word"], batch["new_obs"]["word"], strict=True)
    assert set(words) == {("é1", "é3"), ("é2", "é3")}


def test_objects_keep_their_types_without_pickle():
    graph = spaces.GraphInstance(np.eye(2, dtype=np.float32), None, None)
    values = [None, 1, True, 1.0, "1", ("a", 2), [(1, 0.5)], {3: [np.int8(4)]}, graph, np.inf, 1]
    assert repr(decode(encode(objects(values))).tolist()) == repr(values)
    with pytest.raises(et.UsageError, match="set cannot be saved"):
        encode(objects([{1}]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.update(capacity=9),
        lambda state: state.pop("rng"),
        lambda state: state.update(priorities=np.full(5, np.nan)),
        lambda state: state["ring"].update(rows=np.full(5, 10**6)),
        lambda state: state["ring"].update(added=7),
        lambda state: state["ring"]["log"]["columns"].update(obs=np.zeros((3, 3))),
        lambda state: state["ring"]["log"]["columns"]["rows/next"].fill(10**6),
        lambda state: state["ring"]["log"]["columns"]["rows/agent"].fill(9),
        lambda state: state["ring"]["log"]["columns"]["rows/payment"].fill(1),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage):
    source, buffer = et.ReplayBuffer(8, alpha=1), et.ReplayBuffer(8, alpha=1)
    source.add(rollout := counting(9).sample(5))
    buffer.add(counting(9).sample(1))
    damage(state := source._get_state())
    with pytest.raises(et.UsageError, match="damaged"):
        buffer._set_state(state, rollout.logs[0].obs_layout, rollout.logs[0].action_layout)
    assert by_obs(buffer, "new_obs") == {1: (2,)}


def test_replay_needs_neither_torch_nor_ray():
    code = (
        "import sys, everyturn as et; buffer = et.ReplayBuffer(alpha=0.6);"
        "buffer.add(et.Runner('CartPole-v1').sample(9).episodes()); buffer.sample(4);"
        "print({'torch', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_buffer_forgets_the_ids_of_replaced_episodes():
    runner, buffer = et.Runner(lambda: Toy(length=5)), et.ReplayBuffer(100)
    for _ in range(200):
        buffer.add(runner.sample(25))
    assert len(buffer._ring.log.ids) < 80  # it holds 20 episodes, of the 1,000 that it was given
