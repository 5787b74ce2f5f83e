"""Any nesting of spaces reaches the model and the environment as it is."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn.core.models.networks import sole_mlp
from everyturn.core.spaces.layout import Layout
from tests.marks import first_in_ci
from tests.random_spaces import random_space
from tests.schedules import plain
from tests.toys import QUICK, Toy, fix_outputs, keeper, loaded, network_of


class Witness(torch.nn.Module):
    """Checks that each observation has the structure, shapes and dtypes of its space."""

    def __init__(self, space):
        super().__init__()
        self.layout = Layout(space)

    def forward(self, batch):
        leaves = self.layout.split(batch["obs"])
        assert torch.utils._pytree.tree_structure(
            self.layout.join(leaves)
        ) == torch.utils._pytree.tree_structure(batch["obs"])
        for leaf, values in zip(self.layout.leaves, leaves, strict=True):
            assert (values.shape[1:], values.numpy().dtype) == (leaf.shape, leaf.dtype)
        return torch.cat([values.reshape(len(values), -1).float() for values in leaves], 1)


@pytest.mark.parametrize("seed", range(30))
def test_random_spaces_are_sampled_learned_saved_loaded_and_acted_on(seed, tmp_path):
    rng = np.random.default_rng(seed)
    obs, actions = random_space(rng), random_space(rng, for_actions=True)
    code = {"model": Witness} if seed % 2 else {}
    views = (
        {"past": et.View(shift=[-2, -1]), "last": et.View("actions", shift=-1)}
        if seed % 3
        else None
    )
    algorithm = et.PPO(**QUICK, lstm=4 * (seed % 5 == 0), normalize_obs=seed % 4 == 0)
    settings = {
        "num_envs": 2,
        "views": views,
        "learner": [et.FlattenActions()] * (seed % 7 < 3),
        **code,
    }
    trainer = et.Trainer(lambda: Toy(obs, actions), algorithm, **settings)  # Toy checks each action
    assert trainer.train(64)["policies"]["policy"]["updates"] >= 2
    policy = loaded(trainer, tmp_path, **code)
    assert (policy.observation_space, policy.action_space) == (obs, actions)
    assert all(actions.contains(policy.act(obs.sample(), explore=i % 2)) for i in range(6))
    assert (
        et.Trainer.load(tmp_path, env=lambda: Toy(obs, actions), **code).train(32)["env_steps"]
        == 96
    )


def test_leaves_are_matched_by_key(tmp_path):
    inner = spaces.Dict([("y", spaces.Discrete(3)), ("x", spaces.Box(0, 9, (1,)))])
    space = spaces.Dict([("z", spaces.Box(0, 9, (2,))), ("a", inner)])

    def observe(t):
        order = 1 if t % 2 else -1
        return dict([("z", [7, 8]), ("a", dict([("y", 1), ("x", [5])][::order]))][::order])

    kept, keep = keeper()
    connectors = [et.FlattenObservations(), keep]
    trainer = et.Trainer(
        lambda: Toy(space, observe=observe), et.PPO(**QUICK), env_to_module=connectors
    )
    kept.clear()
    trainer.train(64)
    rows = kept.column("obs").tolist()
    policy = loaded(trainer, tmp_path, env_to_module=connectors)
    kept.clear()
    policy.act(observe(0)), policy.act(observe(1))
    assert {tuple(row) for row in rows + kept.column("obs").tolist()} == {(5, 0, 1, 0, 7, 8)}


NESTED = spaces.Dict(
    move=spaces.MultiDiscrete([3, 2]),
    aim=spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))]),
)


def test_the_log_probability_is_the_sum_over_the_leaves():
    kept, keep = keeper()
    trainer = et.Trainer(lambda: Toy(actions=NESTED), et.PPO(log_std=0), num_envs=1, learner=[keep])
    fix_outputs(network_of(trainer).actor, [0.0] * 9)
    trainer.train(64)
    (batch,) = kept
    normal = -0.5 * (batch["actions"]["aim"][1] ** 2).sum(1) - np.log(2 * np.pi)
    assert batch["action_logp"] == pytest.approx(normal - np.log(3 * 2 * 2), abs=1e-5)


@pytest.mark.usefixtures("raw_units")
def test_the_loss_sees_the_log_probabilities_that_acting_gave():
    def info(t):
        return {"action_mask": {"move": np.int8([1, 0, t % 2, 0, 1])}}

    for lstm in (0, 4):
        envs = []
        algorithm = et.PPO(rollout_steps=7, epochs=1, lstm=lstm, lr=0, sequence_length=3)
        trainer = et.Trainer(
            lambda envs=envs: envs.append(Toy(actions=NESTED, info=info)) or envs[-1],
            algorithm,
            num_envs=3,
        )
        with torch.no_grad():
            network_of(trainer).actor.tensors()[-2].mul_(100)
        assert abs(trainer.train(63)["policies"]["policy"]["kl"]) < 1e-6
        assert {tuple(action["move"]) for env in envs for action in env.got} == {(0, 1), (2, 1)}


@pytest.mark.parametrize("flatten", first_in_ci([False, True]))
def test_a_task_that_needs_every_leaf_is_solved(flatten):
    def pay(obs, action):
        aim = (
            action["aim"][0] == obs["aim"][0]
            and (abs(action["aim"][1] - obs["aim"][1]) < 0.5).all()
        )
        return float(aim and (action["move"] == obs["move"]).all())

    kept, keep = keeper()
    learner = [et.FlattenActions()] * flatten + [keep]
    trainer = et.Trainer(
        lambda: Toy(NESTED, NESTED, 1, pay=pay), et.PPO(lr=3e-3, epochs=5), learner=learner
    )
    trainer.train(16_000)
    assert trainer.evaluate(100)["return"] >= 0.9
    assert (
        kept[0]["actions"].shape == (1024, 9)
        if flatten
        else set(kept[0]["actions"]) == {"aim", "move"}
    )


@pytest.mark.parametrize("shape", [(84, 84, 3), (3, 40, 57), (16, 16), (210, 160, 3)])
def test_images_get_a_cnn(shape):
    space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), word=spaces.Discrete(5000))
    trainer = et.Trainer(lambda: Toy(space), et.PPO(**QUICK), num_envs=1)
    assert [type(part).__name__ for part in network_of(trainer).encoder.parts] == [
        "CNN",
        "Embeddings",
    ]
    assert np.isfinite(trainer.train(4)["policies"]["policy"]["value_loss"])


def test_a_mission_passes_through_the_log_and_is_read_as_text():
    env = "MiniGrid-Empty-5x5-v0"
    assert et.Runner(env).sample(2).batch()["obs"]["mission"][0] == "get to the green goal square"
    for dropped, encoders in ((None, ["TextEncoder"]), ("mission", [])):
        trainer = et.Trainer(env, et.PPO(**QUICK), drop_obs=dropped)
        assert trainer.train(16)["env_steps"] == 16
        assert [type(part).__name__ for part in network_of(trainer).encoder.parts] == encoders


def test_the_error_for_an_unknown_space_names_the_setting_that_drops_it():
    def env():
        space = spaces.Dict(x=spaces.Discrete(2), note=spaces.Space())
        return Toy(space, observe=lambda t: {"x": 0, "note": {t}})

    with pytest.raises(et.UsageError, match=r"obs\['note'\].*drop_obs=note"):
        et.Trainer(env, et.PPO())
    assert et.Trainer(env, et.PPO(**QUICK), drop_obs="note").train(16)["env_steps"] == 16


def test_acting_in_numpy_equals_the_torch_network():
    trainer = et.Trainer("CartPole-v1", et.PPO(**QUICK))
    trainer.train(256)
    inference = trainer._policy_set.policies["policy"].inference
    obs = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    assert sole_mlp(inference.network)
    expected = inference.network(inference.batch({"obs": obs})).detach().numpy()
    assert inference.outputs({"obs": obs})[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "algorithm", [et.DQN(learning_starts=8), et.SAC(learning_starts=8, batch_size=8)]
)
def test_replay_learners_take_views_connectors_and_models(algorithm, tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["stack"].flatten(1))

    actions = spaces.Box(0, 1, (2,)) if isinstance(algorithm, et.SAC) else None
    settings = {
        "views": {"stack": et.View(shift=[-1, 0])},
        "env_to_module": [et.NormalizeObservations()],
    }
    model = Model(2, 3)
    first = plain(model.weight.detach())
    trainer = et.Trainer(
        lambda: Toy(actions=actions), algorithm, model=model, learner=[et.ClipRewards()], **settings
    )
    trainer.train(40)
    policy = loaded(trainer, tmp_path, model=(again := Model(2, 3)))
    assert first != plain(model.weight.detach()) == plain(again.weight.detach())
    assert policy.action_space.contains(policy.act(np.float32([1])))


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"actions": spaces.Dict(say=spaces.Text(3))}, {}, r"actions\['say'\]"),
        ({}, {"model": lambda: torch.nn.Identity()}, "must return features"),
        ({}, {"views": {"v": et.View("obs", "camera")}}, r"View 'v': there is no obs\['camera'\]"),
        ({}, {"views": {"v": {"column": "actions", "shift": 0}}}, "into the future"),
    ],
)
def test_what_cannot_work_fails_at_construction(options, settings, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(lambda: Toy(**options), et.PPO(), **settings)


def test_a_joined_mask_needs_keys_that_were_declared_in_order():
    def actions_of(keys, mask):
        space = spaces.Dict([(key, spaces.Discrete({"a": 3, "z": 2}[key])) for key in keys])
        runner = et.Runner(lambda: Toy(actions=space, info=lambda t: {"action_mask": mask}))
        return {key: set(each) for key, each in runner.sample(20).batch()["actions"].items()}

    assert actions_of("az", [0, 0, 1, 1, 0]) == {"a": {2}, "z": {0}}
    assert actions_of("za", {"z": [1, 0], "a": [0, 0, 1]}) == {"a": {2}, "z": {0}}
    with pytest.raises(et.UsageError, match="Give a dict of masks"):
        actions_of("za", [1, 0, 0, 0, 1])


EMPTY = {
    "dict": spaces.Dict({}),
    "tuple": spaces.Tuple(()),
    "box": spaces.Box(0, 1, (0,)),
    "choices": spaces.MultiDiscrete(np.zeros(0, int)),
}
UNIT = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "action"),
    [
        (et.PPO(**QUICK, lstm=2, normalize_obs=True, central_critic=True), spaces.Discrete(2)),
        (et.PPO(**QUICK), UNIT),
        (et.DQN(learning_starts=4, batch_size=4), spaces.Discrete(2)),
        (et.SAC(learning_starts=4, batch_size=4), UNIT),
    ],
)
def test_empty_parts_of_spaces_are_trained_and_acted_on(algorithm, action, flatten, tmp_path):
    obs, actions = spaces.Dict(EMPTY | {"x": UNIT}), spaces.Dict(EMPTY | {"x": action})
    settings = {
        "views": {"last": et.View("actions", shift=[-2, -1])},
        "env_to_module": [et.FlattenObservations()] * flatten,
        "learner": [et.FlattenActions()] * flatten,
    }
    trainer = et.Trainer(lambda: Toy(obs, actions), algorithm, num_envs=2, **settings)
    assert trainer.train(16)["policies"]["policy"]["updates"] > 0
    assert loaded(trainer, tmp_path).act(obs.sample()) in actions


@pytest.mark.parametrize("kind", EMPTY)
def test_a_policy_can_have_nothing_to_choose(kind, tmp_path):
    trainer = et.Trainer(lambda: Toy(actions=EMPTY[kind]), et.PPO(**QUICK, entropy=0.1))
    policy = loaded(trainer, tmp_path)
    assert policy.act([0.5]) in EMPTY[kind]
    with pytest.raises(et.UsageError, match="nothing to export"):
        policy.export(tmp_path / "policy.onnx")
    with pytest.raises(et.UsageError, match="the action is empty"):
        et.Trainer(lambda: Toy(actions=EMPTY[kind]), et.SAC())
    found = trainer.train(16)["policies"]["policy"]
    assert (found["updates"], found["entropy"], found["kl"]) == (1, 0, 0)
