"""onnxruntime chooses as the loaded policy does, over whole episodes."""

import functools
import tracemalloc
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import onnxscript  # noqa: F401 (imported before memory is traced)
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn.core.spaces.layout import Layout
from tests.core.models.test_spaces_and_models import EMPTY, NESTED
from tests.parts.sets.test_dependent_actions import SEEN, army, stirred
from tests.toys import LINE, QUICK, Toy, fix_outputs, loaded, network_of

OBS = spaces.Dict(
    camera=spaces.Box(0, 255, (16, 16, 3), np.uint8),
    rest=spaces.Tuple(
        [spaces.Discrete(3, start=1), spaces.Box(90, 110, (2,)), spaces.Box(0, 50, (1,), np.int32)]
    ),
    action_mask=spaces.Dict(move=spaces.MultiBinary(5)),
    words=spaces.Text(4),
)


def nested():
    def observe(t):
        return env.observation_space.sample() | {
            "action_mask": {"move": np.int8([t % 2, 1 - t % 2, 1, t < 3, t >= 3])}
        }

    env = Toy(OBS, NESTED, 8, observe)
    return env


def boxed():
    return Toy(actions=spaces.Box(10, 20, (2,)), length=8)


def masked():
    return Toy(length=8, info=lambda t: {"action_mask": np.int8([t % 2, 1, t % 3 > 0])})


def squared(batch):
    return batch | {"obs": np.clip(batch["obs"] ** 2, 0, 2)}


def ports(root, space, value):
    layout = Layout(space)
    pairs = zip(layout.leaves, layout.split(value), strict=True)
    return {
        ".".join([root, *map(str, leaf.path)]): np.array([part] * 3, leaf.dtype)
        for leaf, part in pairs
        if leaf.numeric
    }


HISTORY = {"frames": et.View(shift=[-1, 0]), "last": et.View("actions", shift=-1)}


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        (nested, et.PPO(**QUICK, normalize_obs=True, lr=0.03), {"drop_obs": "words"}),
        (masked, et.PPO(**QUICK, lstm=4, lr=0.1), {}),
        (masked, et.QMIX(learning_starts=8, lstm=4, batch_size=16, lr=0.1), {}),
        (masked, et.DQN(learning_starts=0), {"env_to_module": [et.FlattenObservations(), squared]}),
        (boxed, et.SAC(learning_starts=20, lr=0.01, normalize_obs=True), {"views": HISTORY}),
    ],
)
def test_the_graph_acts_as_the_policy(env, algorithm, settings, tmp_path):
    trainer = et.Trainer(env, algorithm, num_envs=2, **settings)
    trainer.train(64)
    with torch.no_grad():  # so that the choice turns on the input
        for weight in network_of(trainer).actor.tensors()[::2]:
            weight.copy_(
                torch.randn(weight.shape, generator=torch.manual_seed(1)) / len(weight) ** 0.5
            )
    policy = loaded(trainer, tmp_path, env_to_module=settings.get("env_to_module"))
    policy.export(tmp_path / "policy.onnx")
    session, game = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), env()
    wanted = {port.name: port for port in session.get_inputs()}
    assert not any(
        b"/everyturn/" in line for line in (tmp_path / "policy.onnx").read_bytes().split()
    )
    for seed in range(3):
        (obs, info), over = game.reset(seed=seed), False
        policy.reset()
        feed = {name: np.zeros((3, *port.shape[1:]), np.float32) for name, port in wanted.items()}
        while not over:
            feed |= ports("obs", policy.observation_space, obs)
            if "action_mask" in wanted:
                feed["action_mask"] = np.array([info["action_mask"]] * 3, bool)
            if "frames" in wanted:
                feed["frames"] = np.stack([feed["frames"][:, 1], feed["obs"]], axis=1)
            found = dict(
                zip(
                    [port.name for port in session.get_outputs()],
                    session.run(None, feed),
                    strict=True,
                )
            )
            feed |= {
                port: found[name]
                for port, name in (("state_in", "state_out"), ("last", "sampled_action"))
                if port in wanted
            }
            action = policy.act(obs, info=info)
            for name, expected in ports("action", policy.action_space, action).items():
                assert (found[name].dtype, found[name]) == (
                    expected.dtype,
                    pytest.approx(expected, abs=1e-4),
                )
            obs, _, over, _, info = game.step(action)


def test_the_command_rescales_inside_the_graph(cli):
    trainer = et.Trainer(boxed, et.PPO())
    fix_outputs(network_of(trainer).actor, [0.0, 3.0])
    trainer.save("run")
    assert "output  action  float32  [N, 2]" in cli("export", "run")
    session = onnxruntime.InferenceSession("run/policy.onnx")
    assert session.run(None, {"obs": np.ones((1, 1), np.float32)})[0].tolist() == [[15, 20]]


def exported(change, folder):
    def mine(batch):
        return batch | {"obs": change(batch["obs"], batch["agent_id"])}

    trainer = et.Trainer("Pendulum-v1", et.PPO(), env_to_module=[mine])
    policy = loaded(trainer, folder, env_to_module=[mine])
    policy.export(folder / "policy.onnx")
    return policy, onnxruntime.InferenceSession(folder / "policy.onnx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda obs, _: obs if obs.max() > 0 else -obs, "needs the values.*connector mine"),
        (lambda obs, ids: obs * (ids == "red")[:, None], "reads agent_id.*connector mine"),
        (lambda obs, _: obs - np.median(obs, axis=1, keepdims=True), "np.median"),
        (lambda obs, _: obs + np.ones((len(obs), 3), np.float32), "number of rows"),
    ],
)
def test_a_connector_that_a_graph_cannot_follow_is_refused(change, message, tmp_path):
    with pytest.raises(et.UsageError, match=f"cannot be exported.*{message}"):
        exported(change, tmp_path)
    assert not (tmp_path / "policy.onnx").exists()


def test_writes_in_place_and_deviations_are_exported_as_numpy_has_them(tmp_path):
    def change(obs, _):
        result = obs.copy()
        result[:, 2] /= 8
        view = result[:, :1]
        view *= 3
        return np.round(result / (obs.std(axis=1, keepdims=True) + 0.5), 1)

    policy, session = exported(change, tmp_path)
    obs = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    expected = [policy.act(each) for each in obs]
    np.testing.assert_allclose(session.run(None, {"obs": obs})[0], expected, rtol=1e-3, atol=1e-7)


def session_of(trainer, folder):
    policy = loaded(trainer, folder)
    policy.export(folder / "policy.onnx")
    return policy, onnxruntime.InferenceSession(folder / "policy.onnx")


def test_leaves_and_views_whose_names_would_collide_get_ports_of_their_own(tmp_path):
    line = spaces.Box(-9, 9, (1,))
    obs = spaces.Dict({"a.b": line, "a": spaces.Dict(b=line), "c": line})
    actions = spaces.Dict({"x.0": line, "x": spaces.Tuple([line]), "y": line})
    views = {"action.y": et.View("rewards", shift=-1)}
    trainer = et.Trainer(lambda: Toy(obs, actions), et.PPO(), views=views)
    policy, session = session_of(trainer, tmp_path)
    feed = {"obs['a.b']": [[1]], "obs['a']['b']": [[-2]], "obs.c": [[3]], "action.y_": [0]}
    found = session.run(
        ["action['x.0']", "action['x'][0]", "action.y"],
        {name: np.float32(each) for name, each in feed.items()},
    )
    action = policy.act({"a.b": [1], "a": {"b": [-2]}, "c": [3]})
    expected = [action["x.0"], action["x"][0], action["y"]]
    np.testing.assert_allclose(np.ravel(found), np.ravel(expected), atol=1e-6)


def test_a_wide_mask_is_exported_in_little_memory(tmp_path, monkeypatch):
    width, peaks, export = 20_000, [], torch.onnx.export

    def export_untraced(*arguments, **options):
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()  # it would slow torch's exporter tenfold
        return export(*arguments, **options)

    def env():
        obs = spaces.Dict(action_mask=spaces.MultiBinary(width))
        return Toy(obs, spaces.Discrete(width), observe=lambda t: {"action_mask": np.ones(width)})

    policy = loaded(et.Trainer(env, et.PPO(hidden=1)), tmp_path)
    monkeypatch.setattr(torch.onnx, "export", export_untraced)
    tracemalloc.start()
    policy.export(tmp_path / "policy.onnx")
    assert peaks[0] < width * width / 10
    only = [0, 1, 4095, 4096, width - 1]
    masks = np.int8(np.arange(width) == np.array(only)[:, None])
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"obs.action_mask": masks})[0].tolist() == only


def test_empty_parts_of_spaces_are_exported(tmp_path):
    obs, actions = (
        spaces.Dict(EMPTY | {"x": each}) for each in (spaces.Box(0, 1, (1,)), spaces.Discrete(3))
    )
    trainer = et.Trainer(lambda: Toy(obs, actions), et.PPO(**QUICK))
    trainer.train(1)
    fix_outputs(network_of(trainer).actor, [0.0, 0.0, 1.0])
    session = session_of(trainer, tmp_path)[1]
    found = session.run(["action.x", "action.box"], ports("obs", obs, obs.sample()))
    assert (found[0].tolist(), found[1].shape) == ([2, 2, 2], (3, 0))


def test_a_mask_with_one_entry_per_bit_is_exported(tmp_path):
    obs = spaces.Dict(action_mask=spaces.Box(0, 2, (3,), np.int8))
    trainer = et.Trainer(lambda: Toy(obs, spaces.MultiBinary(3)), et.PPO())
    fix_outputs(network_of(trainer).actor, [0.0, 1.0, 1.0, 0.0, 0.0, 1.0])  # it prefers 1, 0, 1
    masks = np.int8([[2, 2, 2], [0, 1, 2], [1, 0, 0]])
    (found,) = session_of(trainer, tmp_path)[1].run(None, {"obs.action_mask": masks})
    assert found.tolist() == [[1, 0, 1], [0, 1, 1], [1, 0, 0]]


def test_a_policy_that_has_seen_no_step_cannot_know_of_masks(tmp_path):
    trainer = et.Trainer(masked, et.PPO(**QUICK))
    for policy in (trainer.policy(), loaded(trainer, tmp_path)):
        with pytest.raises(et.UsageError, match="has seen no step yet"):
            policy.export(tmp_path / "policy.onnx")
    trainer.train(1)
    _, session = session_of(trainer, tmp_path)
    obs = np.float32([[np.nan], [np.inf], [-np.inf], [3e38]] * 2)
    masks = np.repeat([[False, True, False], [False, False, True]], 4, axis=0)
    assert session.run(None, {"obs": obs, "action_mask": masks})[0].tolist() == [1] * 4 + [2] * 4


def test_a_graph_obeys_a_mask_that_training_has_not_met(tmp_path):
    def late():
        return Toy(length=99, info=lambda t: {"action_mask": np.int8([1, 0, 0])} if t > 90 else {})

    trainer = et.Trainer(late, et.PPO(**QUICK), num_envs=1)
    trainer.train(1)
    fix_outputs(network_of(trainer).actor, [1.0, 2.0, 3.0])
    listed = trainer.policy().export(path := tmp_path / "policy.onnx")
    assert listed[1] == ("optional", "action_mask", "bool", "[N, 3]")
    onnx.checker.check_model(path, full_check=True)
    session, feed = onnxruntime.InferenceSession(path), {"obs": np.zeros((3, 1), np.float32)}
    assert [port.name for port in session.get_inputs()] == ["obs"]
    assert session.run(None, feed)[0].tolist() == [2, 2, 2]
    # Row i allows the actions up to i.
    assert session.run(None, feed | {"action_mask": np.tri(3, dtype=bool)})[0].tolist() == [0, 1, 2]


DRAWS = 4000  # a share's deviation is below 0.008


def test_a_stochastic_graph_draws_as_the_policy_does(tmp_path):
    actions = spaces.Dict(pick=spaces.Discrete(3), push=spaces.Box(10, 20, (1,)))
    info = {"action_mask": np.int8([1, 0, 1])}
    algorithm = et.PPO(**QUICK, log_std=np.log(0.1), lr=0)
    trainer = et.Trainer(
        lambda: Toy(LINE, actions, info=lambda t: info), algorithm, stochastic=True
    )
    trainer.train(1)
    fix_outputs(network_of(trainer).actor, [0.0, 9.0, np.log(3), 0.2])
    _, session = session_of(trainer, tmp_path)
    feed = {"obs": np.zeros((DRAWS, 1), np.float32), "action_mask": [[True, False, True]] * DRAWS}
    pick, push = session.run(["action.pick", "action.push"], feed)
    assert np.bincount(pick) / DRAWS == pytest.approx([1 / 4, 0, 3 / 4], abs=0.05)
    assert (push.mean(), push.std()) == pytest.approx((15 + 5 * 0.2, 5 * 0.1), abs=0.05)
    assert (session.run(["action.pick"], feed)[0] != pick).any()
    feed["obs"][:] = np.nan
    pick, push = session.run(["action.pick", "action.push"], feed)
    assert (pick != 1).all() and ((push >= 10) & (push <= 20)).all()


@pytest.mark.slow
def test_a_graph_draws_dependent_parts_with_their_joint_odds_and_keeps_them_legal(tmp_path):
    seen = SEEN | {"action_mask": SEEN["action_mask"] | {"unit": np.int8([0, 1, 1, 0])}}
    trainer = stirred(et.Trainer(army, et.PPO(**QUICK), stochastic=True))  # no pair is rare
    policy, session = session_of(trainer, tmp_path)
    masks = ports("obs.action_mask", policy.observation_space["action_mask"], seen["action_mask"])
    feed = {name: np.repeat(each[:1], DRAWS, 0) for name, each in masks.items()}
    feed["obs.units.items"] = np.array([seen["units"]] * DRAWS)
    feed["obs.units.items.count"] = np.full(DRAWS, 3)

    def drawn():
        return Counter(zip(*session.run(["action.unit", "action.order"], feed), strict=True))

    layout = Layout(policy.observation_space)
    own = policy.act_batch(layout.join(layout.stack([seen] * DRAWS)))
    wanted = Counter(zip(own["unit"], own["order"], strict=True))
    assert len(wanted) == 3 and drawn() == pytest.approx(wanted, abs=0.07 * DRAWS)
    feed["obs.units.items"][:] = np.nan
    assert drawn().keys() <= wanted.keys()


@pytest.mark.slow
def test_a_stochastic_graph_of_dqn_explores_with_its_epsilon(tmp_path):
    trainer = et.Trainer(masked, et.DQN(epsilon=0.5, dueling=False), stochastic=True)
    trainer.train(1)
    fix_outputs(network_of(trainer).actor, [0.0, 2.0, 1.0])
    feed = {"obs": np.zeros((DRAWS, 1), np.float32), "action_mask": [[True, False, True]] * DRAWS}
    (found,) = session_of(trainer, tmp_path)[1].run(None, feed)
    assert np.bincount(found) / DRAWS == pytest.approx([1 / 4, 0, 3 / 4], abs=0.05)


def test_an_actor_that_draws_from_numpy_is_not_frozen_into_a_graph(tmp_path):
    class Shaky(et.PPO):
        def actor(self, net):
            return lambda x: {"continuous": x.outputs + x.rng.normal(size=2)}

    with pytest.raises(et.UsageError, match=r"decision\.rng\.normal.*stochastic=False"):
        et.Trainer(boxed, Shaky(), stochastic=True).policy().export(tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    "algorithm",
    [et.PPO(**QUICK), pytest.param(et.DQN(hidden=(4,)), marks=pytest.mark.slow)],
    ids=["ppo", "dqn"],
)
def test_a_graph_gives_the_policys_probabilities(algorithm, tmp_path):
    mask, choices = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1]], bool), spaces.Discrete(3, start=5)
    env = functools.partial(Toy, actions=choices, info=lambda t: {"action_mask": mask[t % 3]})
    trainer = et.Trainer(env, algorithm, stochastic=True, compile=False)
    trainer.train(64)
    policy, obs = trainer.policy(), np.float32([[-1], [0], [2]])
    policy.export(path := tmp_path / "odds.onnx", probabilities=True)
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(["probabilities"], {"obs": obs, "action_mask": mask})
    expected = policy.probabilities(obs, info={"action_mask": mask})
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(et.UsageError, match="needs a Discrete action space"):
        et.Trainer(boxed).policy().export(path, probabilities=True)
