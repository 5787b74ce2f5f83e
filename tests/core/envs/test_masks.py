"""A mask is applied or refused, wherever it appears and whatever the actions are."""

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, VectorWrapper

import everyturn as et
from everyturn.core.envs.making import make_envs
from everyturn.core.envs.sharing import EnvsInUse
from tests.core.collecting.test_ledger import Script
from tests.toys import TAXI, Toy

CHOICE, WHOLE, REAL = spaces.Discrete(3), spaces.Box(0, 2, (1,), int), spaces.Box(0, 1)
MIXED = spaces.Dict(move=CHOICE, speed=WHOLE)
ONLY_LAST, LAST_TWO = np.array([0, 0, 1], np.int8), np.array([0, 1, 1], np.int8)


def space_for(obs):
    if isinstance(obs, dict):
        return spaces.Dict({key: space_for(each) for key, each in obs.items()})
    return spaces.MultiBinary(3)


def toy(actions, obs=ONLY_LAST, info=None, method=None):
    infos = {} if info is None else {"action_mask": info}
    env = Toy(space_for(obs), actions, observe=lambda t: obs, info=lambda t: infos)
    if method is not None:
        env.action_masks = lambda: method
    return env


class AsArrays(et.ArrayEnv):
    def __init__(self, env):
        self.env, self.action_space = env, env.action_space
        self.observation_space = env.observation_space

    def start(self, num_envs, seed):
        pass

    def reset(self, envs):
        obs, info = self.env.reset()
        obs, info = (with_axes(each) for each in (obs, info))
        return et.ArrayTick(obs, infos=info)

    step = reset


def with_axes(tree):
    if isinstance(tree, dict):
        return {key: with_axes(each) for key, each in tree.items()}
    return tree[None, None]


FORMS = [
    lambda env: env,
    AsArrays,
    lambda env: VectorWrapper(gymnasium.vector.SyncVectorEnv([lambda: env])),
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("actions", "given", "message"),
    [
        (WHOLE, {"obs": {"action_mask": ONLY_LAST}}, r"obs\['action_mask'\] cannot be applied"),
        (REAL, {"info": ONLY_LAST}, "action_mask cannot be applied"),
        (MIXED, {"info": {"speed": ONLY_LAST}}, r"\['speed'\] cannot be applied"),
        (MIXED, {"obs": {"action_mask": {"speed": ONLY_LAST}}}, r"\['speed'\] cannot be applied"),
        (CHOICE, {"obs": {"own": {"action_mask": ONLY_LAST}}}, r"\['own'\].* is not applied"),
        (CHOICE, {"obs": {"action_mask": LAST_TWO}, "info": ONLY_LAST}, "Make them agree"),
        (CHOICE, {"obs": {"action_masks": ONLY_LAST}}, r"obs\['action_masks'\] is not applied"),
        (CHOICE, {"info": np.array([-1e9, -1e9, 0])}, "has a negative entry"),
        (CHOICE, {"info": 2 * ONLY_LAST - 1}, "has a negative entry"),
    ],
)
def test_a_mask_that_would_be_ignored_is_refused(form, actions, given, message):
    with pytest.raises(et.UsageError, match=message):
        et.Runner(lambda: form(toy(actions, **given))).sample(1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("actions", "given"),
    [
        (MIXED, {"info": {"move": ONLY_LAST}}),
        (MIXED, {"info": ONLY_LAST}),
        (CHOICE, {"info": np.array([0, 0, 200])}),
        (CHOICE, {"info": np.array([-0.0, 0, 0.5])}),
        (CHOICE, {"obs": {"action_masks": LAST_TWO}, "info": ONLY_LAST}),
        (CHOICE, {"obs": {"action_mask": ONLY_LAST}, "info": LAST_TWO}),
        (CHOICE, {"obs": {"action_mask": ONLY_LAST, "rival": {"action_mask": LAST_TWO}}}),
        (CHOICE, {"obs": {"rival": {"action_mask": LAST_TWO}}, "info": ONLY_LAST}),
    ],
)
def test_masks_that_can_all_be_obeyed_are(form, actions, given):
    chosen = et.Runner(lambda: form(toy(actions, **given))).sample(20).batch()["actions"]
    assert set(chosen["move"] if actions is MIXED else chosen) == {2}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: toy(WHOLE, method=ONLY_LAST), "cannot be applied"),
        (lambda: toy(CHOICE, info=ONLY_LAST, method=LAST_TWO), "make them agree"),
        (lambda: toy(CHOICE, {"action_mask": LAST_TWO}, method=ONLY_LAST), "Make them agree"),
        (
            lambda: AsyncVectorEnv([lambda: toy(CHOICE), lambda: toy(CHOICE, method=ONLY_LAST)]),
            "Only some parts",
        ),
    ],
)
def test_a_mask_method_that_would_be_ignored_is_refused(make, message):
    with pytest.raises(et.UsageError, match=message):
        et.Runner(make).sample(1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("keep_infos", [False, True])
@pytest.mark.parametrize(
    ("info", "place"),
    [
        ({"action_masks": LAST_TWO}, r"\['action_masks'\]"),
        ({"a": {"b": {"action_mask": LAST_TWO}}}, r"\['a'\]\['b'\]\['action_mask'\]"),
    ],
)
def test_a_stray_mask_in_the_info_is_refused_unless_one_is_applied(form, keep_infos, info, place):
    def first_tick(obs):
        env = Toy(space_for(obs), observe=lambda t: obs, info=lambda t: info)
        envs = make_envs(lambda: form(env), 1, keep_infos, 0, 0, EnvsInUse())
        return envs.reset(lambda env: 0)

    assert first_tick({"action_mask": ONLY_LAST}).observations[0].masks.tolist() == [[0, 0, 1]]
    with pytest.raises(et.UsageError, match=f"{place} is not applied"):
        first_tick(ONLY_LAST)


def having(env, name):
    setattr(env, name, lambda *_: ONLY_LAST)
    return env


class WithProperty(Toy):
    action_masks = property(lambda self: ONLY_LAST)


@pytest.mark.parametrize(
    "make",
    [
        lambda: having(Script("A", []), "action_masks"),
        lambda: having(pettingzoo.make("parallel", "classic/rps-v2"), "action_masks"),
        lambda: having(pettingzoo.make("aec", "classic/rps-v2"), "action_masks"),
        lambda: having(AsArrays(toy(CHOICE)), "action_masks"),
        lambda: gymnasium.Wrapper(having(Toy(), "action_mask")),
        lambda: AsyncVectorEnv([lambda: having(Toy(), "action_mask")]),
        WithProperty,
    ],
)
def test_a_method_or_property_that_is_the_only_mask_and_is_not_read_is_refused(make):
    with (
        pytest.raises(et.UsageError, match=r"action_masks? is not applied.* key 'action_mask'"),
        et.Runner(make) as runner,
    ):
        runner.sample(1)


@pytest.mark.parametrize(
    "make", [TAXI, lambda: having(pettingzoo.make("aec", "classic/tictactoe-v3"), "action_masks")]
)
def test_such_a_method_may_stand_beside_a_mask_that_is_applied(make):
    assert not et.Runner(make).sample(9).batch()["action_mask"].all()


def test_a_wrapper_can_say_that_such_a_method_is_no_mask():
    env = gymnasium.Wrapper(having(Toy(), "action_mask"))
    env.action_mask = None
    assert "action_mask" not in et.Runner(lambda: env).sample(1).batch()


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_the_mask_method_of_a_vector_environment_or_of_many_agents_is_applied(mode):
    carts = gymnasium.make_vec("CartPole-v1", 2, mode)
    carts.action_masks = lambda: np.eye(2)
    assert et.Runner(lambda: carts).sample(3).batch()["actions"].tolist() == [0, 0, 0, 1, 1, 1]
    food = gymnasium.make("lbforaging:Foraging-5x5-2p-1f-v3", disable_env_checker=True)
    food.action_masks = lambda: np.eye(6, dtype=np.int8)[[1, 4]]
    assert et.Runner(lambda: food).sample(3).batch()["actions"].tolist() == [1, 1, 1, 4, 4, 4]


def test_a_mask_for_no_agent_in_particular_is_refused():
    env = Script("A", [])
    env.reset = lambda seed: ({"A": 0}, {"__common__": {"action_mask": [0, 1]}})
    with pytest.raises(et.UsageError, match="each agent's own info"):
        et.Runner(lambda: env).sample(1)


@pytest.mark.parametrize(
    ("task", "actions"),
    [("Tetris-v0", spaces.Discrete(40)), ("Cleaner-v0", spaces.MultiDiscrete([4] * 3, np.int32))],
)
def test_the_masks_of_envpools_integer_vectors_are_applied(task, actions):
    with et.Runner(f"envpool:Jumanji/{task}", num_envs=2) as runner:
        batch = runner.sample(3).batch()
        assert runner._collector.spaces("agent").actions.space == actions
    assert batch["t"].tolist() == [0, 1, 2] * 2  # an illegal action would end its episode
    assert not batch["action_mask"].all()
