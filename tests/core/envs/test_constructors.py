"""How `env_args` reach an environment: as keywords, or as one config in RLlib's way."""

import dataclasses
import functools

import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from PIL import Image

import everyturn as et
from everyturn.core.envs.ids import factory_of
from tests.toys import QUICK, Numbered, Toy


@pytest.fixture
def register(monkeypatch):
    def add(entry_point, **more):
        spec = gymnasium.envs.registration.EnvSpec("Mine-v0", entry_point, **more)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    return add


def rewards(env, **options):
    with et.Runner(env, num_envs=3, **options) as runner:
        return runner.sample(1).batch()["rewards"].tolist()


@pytest.mark.parametrize(
    "env", [Numbered, "tests.toys:Numbered", lambda c: Numbered(c), functools.partial(Numbered)]
)
def test_each_copy_gets_its_index(env):
    assert rewards(env) == [0, 10, 20]


def test_an_id_gets_the_indices_in_subprocesses_too(register):
    def make(config):
        return gymnasium.wrappers.TransformReward(CartPoleEnv(), lambda _: config.vector_index)

    assert rewards(register(make), processes=2) == [0, 1, 2]


def test_the_trainer_and_its_evaluation_pass_the_config():
    trainer = et.Trainer(Numbered, et.PPO(**QUICK), num_envs=2, env_args={"length": 4})
    metrics = trainer.train(32)
    assert (metrics["episode_length"], metrics["return"]) == (4, (0 + 40) / 2)
    assert trainer.evaluate(4)["return"] == (0 + 40) / 2  # four episodes take two copies


def test_an_id_keeps_its_registered_config_and_its_time_limit(register):
    def lengths(env, **args):
        return et.Trainer(env, et.PPO(**QUICK), env_args=args).evaluate(1)["episode_length"]

    for registered in ({"length": 3}, {"config": {"length": 3}}):
        env = register("tests.toys:Numbered", kwargs=registered, max_episode_steps=6)
        assert rewards(env) == [0, 10, 20]
        assert [lengths(env), lengths(env, length=5), lengths(env, length=9)] == [3, 5, 6]
        assert lengths(env, max_episode_steps=2) == 2


@dataclasses.dataclass
class Options:
    size: int = 1


@dataclasses.dataclass
class Held:
    config: dict = dataclasses.field(default_factory=dict)


def of_rllib(config: "EnvContext" = None):  # noqa: F821
    return None if config is None else config.num_workers


def sole(config=None):
    return config


def with_mode(config, render_mode=None):
    return config, render_mode


def typed(config: Options | None = None):
    return config


def annotated(rules: dict[str, int]):
    return rules


@pytest.mark.parametrize(
    ("make", "args", "got"),
    [
        (sole, {}, {}),
        (sole, {"size": 2}, {"size": 2}),
        (lambda env_config: env_config, {}, {}),
        (lambda _: "made", {}, "made"),
        (lambda game_params: game_params, {"size": 2}, {"size": 2}),
        (annotated, {"size": 2}, {"size": 2}),
        (lambda config_dict: config_dict, {"size": 2}, {"size": 2}),
        (lambda game_config=None: game_config, {"size": 2}, {"size": 2}),
        (Held, {"size": 2}, Held({"size": 2})),
        (of_rllib, {}, 0),
        (lambda config, **more: (config, more), {"size": 2}, ({"size": 2}, {})),
        (lambda config=None: config.get("size", 4), {}, 4),
        (with_mode, {"size": 2, "render_mode": "ansi"}, ({"size": 2}, "ansi")),
        (sole, {"config": {"size": 2}, "more": 3}, {"size": 2, "more": 3}),
        (annotated, {"rules": {"size": 2}}, {"size": 2}),
    ],
)
def test_a_config_holds_the_arguments(make, args, got):
    assert factory_of(make, args)() == got


@pytest.mark.parametrize(
    ("make", "args"),
    [
        (sole, {"config": "large.yaml"}),
        (sole, {"config": None}),
        (typed, {}),
        (lambda options=None: options, {}),
        (lambda config={"size": 7}: config, {}),
        (lambda config="small": config, {}),
        (lambda config=None, size=1: (config, size), {}),
        (lambda config=None, size=1: (config, size), {"size": 2}),
        (lambda size=1, config=None: (config, size), {"size": 2}),
        (lambda config=None, **more: (config, more), {"size": 2}),
        (lambda **more: more, {"size": 2}),
        (functools.partial(sole, config={"size": 2}), {}),
    ],
)
def test_a_call_that_works_with_keywords_stays_as_it_is(make, args):
    made, expected = factory_of(make, args)(), make(**args)
    assert (made, type(made)) == (expected, type(expected))


def test_a_class_that_reads_an_index_later_gets_a_config_too(register):
    class Late(Toy):
        def __init__(self, config, length=1):
            super().__init__(length=length, pay=lambda *_: self.paid())
            self.config = config

        def paid(self):
            return self.config.vector_index

    assert rewards(Late) == rewards(register(Late, kwargs={"config": {}})) == [0, 1, 2]


def test_a_misspelt_keyword_is_not_taken_for_a_config():
    with pytest.raises(TypeError, match="sise"):
        et.Runner(lambda size: Toy(), env_args={"sise": 2})


def test_an_error_of_the_constructor_is_shown():
    def make(config=None):
        return Toy(length=3 if config is None else config["size"])

    with pytest.raises(KeyError, match=r"(?s)size.*env_args={'config': None}"):
        et.Runner(make)
    et.Runner(make, env_args={"config": None}).close()


def test_a_config_that_fails_for_one_copy_is_not_replaced_by_none():
    def make(config=None):
        return Toy(length=1 if config is None else [2, 3][config.vector_index])

    with pytest.raises(IndexError):
        et.Runner(make, num_envs=3)


def levels(config):
    return Toy(length=[2, 4][config.vector_index])


def test_evaluation_uses_only_the_indices_of_training(cli):
    trainer = et.Trainer(levels, num_envs=2)
    assert trainer.evaluate(100)["episode_length"] == 3
    trainer.save("run")
    cli("eval", "run", "--env", f"{__name__}:levels")


def test_copies_with_other_actions_are_refused():
    def make(config):
        return Toy(actions=gymnasium.spaces.Discrete(5 - config.vector_index))

    with pytest.raises(et.UsageError, match=r"Copy 1 .* Discrete\(4\), but copy 0 has"):
        et.Runner(make, num_envs=2)


def test_a_render_mode_leaves_the_default_config():
    def make(config={"gravity": 7}):  # noqa: B006
        env = CartPoleEnv()
        env.gravity = config.get("gravity", 1)
        return env

    env = factory_of(make, {"render_mode": "rgb_array"})()
    assert (env.gravity, env.render_mode) == (7, "rgb_array")


def test_each_copy_may_change_its_config():
    def make(config):
        paid = config.pop("base") + config["extras"].pop()
        return Toy(pay=lambda *_: paid)

    args = {"base": 10, "extras": [1, 2]}
    assert rewards(make, env_args=args) == [12, 12, 12]
    assert args == {"base": 10, "extras": [1, 2]}


class Pole(CartPoleEnv):
    def __init__(self, config):
        super().__init__()
        self.gravity = config["gravity"]


def test_a_class_with_a_config_is_filmed(cli):
    env = f"{__name__}:Pole"
    et.Trainer(env, env_args={"gravity": 5.0}).save("run")
    cli("eval", "run", "--env", env, "--episodes", 1, "--gif", "pole.gif")
    assert Image.open("pole.gif").n_frames > 1
