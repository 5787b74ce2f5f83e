"""Actions that point at an item, and actions whose parts depend on each other."""

import itertools
import math

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from benchmarks.space_tasks import Largest
from everyturn.core.models.batches import CPU, Batch, as_tensors
from everyturn.errors import EnvError
from tests.conformance import assert_learned_alike
from tests.drawn_spaces import showing
from tests.toys import LINE, QUICK, Toy, keeper, loaded, network_of

NUMBERS = spaces.Sequence(LINE, stack=True)
ORDERS = np.int8([[1, 1, 0], [0, 0, 0], [0, 1, 1], [0, 0, 0]])  # unit 1 takes no order
AIMED = np.int8([0, 0, 1])  # only order 2 has an aim
COMMAND = spaces.Dict(unit=spaces.Discrete(4), order=spaces.Discrete(3, start=5), aim=LINE)
TABLES = {"order": {"unit": ORDERS}, "aim": {"order": AIMED}}
SEEN = {
    "units": np.float32([[0.5], [-1], [2]]),
    "action_mask": TABLES | {"unit": np.int8([1, 1, 1, 0])},
}


def space_of(tree):
    if isinstance(tree, dict):
        return spaces.Dict({key: space_of(part) for key, part in tree.items()})
    return NUMBERS if tree.dtype.kind == "f" else spaces.MultiBinary(list(tree.shape))


def army(seen=SEEN):
    def pay(obs, action):
        return float(action["unit"] == 2 and action["order"] == 7)

    return Toy(space_of(seen), COMMAND, 2, lambda t: seen, pay)


def stirred(trainer):
    """So that each part's odds turn on the earlier parts."""
    with torch.no_grad():
        for weight in network_of(trainer).actor.parameters():
            weight.normal_(0, 0.4, generator=torch.manual_seed(weight.numel()))
    return trainer


def pairs(batch):
    return list(zip(batch["actions"]["unit"], batch["actions"]["order"] - 5, strict=True))


def test_a_random_player_obeys_the_tables_and_gives_the_joint_odds():
    batch = et.Runner(army).sample(200).batch()
    odds = {(0, 0): 1 / 6, (0, 1): 1 / 6, (1, 0): 1 / 3, (2, 1): 1 / 6, (2, 2): 1 / 6}
    assert set(pairs(batch)) == set(odds)
    aims = batch["actions"]["aim"][:, 0]
    for pair, aim, found in zip(pairs(batch), aims, batch["action_logp"], strict=True):
        density = -(aim**2 + math.log(2 * math.pi)) / 2 * (pair[1] == 2)
        assert found == pytest.approx(math.log(odds[pair]) + density, abs=1e-5)


@pytest.mark.parametrize("pointer", [None, {"unit": "units"}])
def test_the_stored_odds_are_the_joint_ones_and_those_of_the_loss(pointer):
    trainer = stirred(et.Trainer(army, et.PPO(**QUICK), pointer=pointer))
    batch = et.Runner(army, trainer.policy(), num_envs=200).sample(10).batch()
    net, rows = network_of(trainer), len(batch["t"])
    arrays = net.actions.matrices(batch["actions"]) | {"inputs": net.encoder.inputs(batch)}
    tensors = Batch(as_tensors(arrays | {"action_mask": batch["action_mask"]}, CPU))
    with torch.no_grad():
        policy = net.distribution(tensors)
        np.testing.assert_allclose(policy.log_prob(tensors), batch["action_logp"], atol=1e-4)
        # What does not apply counts for nothing, whatever a dataset may hold there.
        tensors["discrete"][tensors["discrete"][:, 1] == 1, 0] = 2
        tensors["continuous"][batch["actions"]["order"] != 7] = 9
        other = net.distribution(tensors)
        np.testing.assert_allclose(other.log_prob(tensors), batch["action_logp"], atol=1e-4)
    drawn = pairs(batch)
    assert set(drawn) == {(0, 0), (0, 1), (1, 0), (2, 1), (2, 2)}
    for pair in [(0, 0), (0, 1), (1, 0), (2, 1)]:
        stored = np.exp(batch["action_logp"][drawn.index(pair)])
        assert drawn.count(pair) / rows == pytest.approx(stored, abs=0.04)
    idle, units = drawn.index((1, 0)), policy.log_probs[0, 1, :3]
    assert abs(policy.entropy()[idle] + (units.exp() * units).sum()) < 1e-5


@pytest.mark.parametrize(
    ("actions", "order"),
    [
        (spaces.MultiDiscrete([2, 2]), True),
        (spaces.Tuple([spaces.Discrete(2)] * 2), [1, 0]),
    ],
)
def test_only_an_order_lets_two_random_choices_agree(actions, order):
    def odds(order):
        def env():
            return Toy(
                actions=actions, length=1, observe=lambda t: [0], pay=lambda _, x: x[0] == x[1]
            )

        algorithm = et.PPO(rollout_steps=32, epochs=4, hidden=16, lr=0.01, entropy=0.7)
        trainer = et.Trainer(env, algorithm, action_order=order)
        trainer.train(2560)
        chosen = et.Runner(env, trainer.policy(), num_envs=100).sample(30).batch()["actions"]
        drawn = list(zip(*(chosen if isinstance(chosen, tuple) else chosen.T), strict=True))
        return [drawn.count(pair) / len(drawn) for pair in itertools.product((0, 1), repeat=2)]

    both_0, *unequal, both_1 = odds(order)
    assert min(both_0, both_1) > 0.3 and max(unequal) < 0.1
    both_0, *unequal, both_1 = odds(None)
    assert both_0 * both_1 == pytest.approx(math.prod(unequal), abs=0.03)


@pytest.mark.slow
def test_ppo_learns_a_unit_and_its_order_and_the_export_agrees(tmp_path):
    algorithm = et.PPO(rollout_steps=16, epochs=4, hidden=16, lr=0.01, magnet=0.01, lstm=4)
    trainer = et.Trainer(army, algorithm, pointer={"unit": "units"})
    trainer.train(1024)
    policy = loaded(trainer, tmp_path)
    action = policy.act(SEEN)
    assert (action["unit"], action["order"]) == (2, 7)
    policy.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for count in (3, 2, 1):
        policy.reset()
        action = policy.act(SEEN | {"units": SEEN["units"][:count]})
        feed = {
            "obs.units.items": SEEN["units"],
            "obs.units.items.count": np.int64(count),
            "obs.action_mask.unit": SEEN["action_mask"]["unit"],
            "obs.action_mask.order.unit": ORDERS,
            "obs.action_mask.aim.order": AIMED,
            "state_in": np.zeros(8, np.float32),
        }
        names = [f"action.{key}" for key in action]
        found = session.run(names, {name: each[None] for name, each in feed.items()})
        for each, wanted in zip(found, action.values(), strict=True):
            np.testing.assert_allclose(each[0], wanted, atol=1e-5)


@pytest.mark.slow
def test_a_compiled_update_equals_the_eager_one():
    def trained(compile):
        algorithm = et.PPO(rollout_steps=8, epochs=1, hidden=4, minibatch_size=16)
        trainer = et.Trainer(
            army, algorithm, num_envs=3, pointer={"unit": "units"}, compile=compile
        )
        trainer.train(48)
        return trainer

    assert_learned_alike(trained(True), trained(False))


def test_cloning_takes_any_value_in_a_part_that_does_not_apply(tmp_path):
    def expert(agent, obs):
        return {"unit": 1, "order": 6, "aim": np.float32([50])}

    et.record(army, tmp_path, 8, policy=expert)
    trainer = et.Trainer(army, et.BC(lr=0.03, hidden=8), dataset=tmp_path)
    assert trainer.train(2000)["policies"]["policy"]["loss"] < 0.5
    assert trainer.policy().act(SEEN) == {"unit": 1, "order": 5, "aim": [0]}
    with pytest.raises(et.UsageError, match="illegal action"):
        et.Runner(army, lambda *_: expert(*_) | {"unit": 2, "order": 5}).sample(1)


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        (et.PPO(rollout_steps=32, epochs=4), 2048),
        (et.DQN(learning_starts=64, epsilon=0.5, batch_size=32, hidden=32, lr=0.003), 1000),
    ],
    ids=["ppo", "dqn"],
)
def test_a_pointer_works_on_larger_sets_than_it_trained_on(algorithm, steps, tmp_path):
    kept, keep = keeper()
    trainer = et.Trainer(Largest, algorithm, pointer=True, learner=[keep])
    trainer.train(steps)
    for batch in kept:
        assert (batch["actions"] < [len(each) for each in batch["obs"]]).all()
    policy = loaded(trainer, tmp_path)
    numbers = np.linspace(0, 0.6, 30, dtype=np.float32)[:, None]
    numbers[23] = 0.95
    assert policy.act(numbers) == 23
    assert et.Runner(lambda: Largest(30, 30), policy).sample(100).batch()["rewards"].mean() > 0.1
    larger = et.Trainer(lambda: Largest(30, 30), algorithm, pointer=True, start_from=tmp_path)
    assert larger.policy().act(numbers) == 23


def test_a_live_policy_follows_training_on_sets_of_any_size():
    trainer = et.Trainer(Largest, et.PPO(**QUICK), pointer=True)
    early, numbers = trainer.policy(), np.linspace(0, 1, 33, dtype=np.float32)[:, None]
    early.act(numbers)
    trainer.train(64)
    for size in (3, 33):
        odds = early.probabilities(numbers[:size])
        assert np.count_nonzero(odds) == size and len(odds) == max(size, early.action_space.n)
        assert odds.tolist() == trainer.policy().probabilities(numbers[:size]).tolist()
    with pytest.raises(EnvError, match="is empty"):
        early.probabilities(numbers[:0])


@pytest.mark.parametrize("where", ["obs", "info", "table"])
def test_a_policy_acts_on_larger_and_smaller_sets_with_their_masks(where):
    def seen(size):
        units, only_last = np.ones((size, 1), np.float32), np.int8(np.arange(size) == size - 1)
        masks = {"unit": only_last, "order": {"unit": np.int8([[0, 1]] * size)}}
        masks = masks if where == "table" else only_last
        return {"units": units} | ({} if where == "info" else {"action_mask": masks}), only_last

    def env():
        unit = spaces.Discrete(3)
        actions = spaces.Dict(unit=unit, order=spaces.Discrete(2)) if where == "table" else unit
        return Toy(space_of(seen(3)[0]), actions, observe=lambda t: seen(3)[0])

    policy = et.Trainer(env, pointer={"unit": "units"} if where == "table" else True).policy()
    for size in (3, 20, 2, 3):
        obs, mask = seen(size)
        action = policy.act(obs, info={"action_mask": mask} if where == "info" else None)
        assert action == ({"unit": size - 1, "order": 1} if where == "table" else size - 1)


def test_a_run_does_not_resume_with_another_number_of_options(tmp_path):
    et.Trainer(Largest, pointer=True).save(tmp_path)
    with pytest.raises(et.UsageError, match="begin a new run with start_from="):
        et.Trainer.load(tmp_path, env=lambda: Largest(30, 30))


def test_dueling_values_do_not_depend_on_the_number_of_options():
    def values(options):
        def env():
            return Toy(NUMBERS, spaces.Discrete(options), observe=lambda t: SEEN["units"])

        trainer = et.Trainer(env, et.DQN(dueling=True), pointer=True, seed=0)
        net, batch = network_of(trainer), et.Runner(env).sample(1).batch()
        arrays = {"inputs": net.encoder.inputs(batch), "action_mask": np.arange(options)[None] < 3}
        return net.q(Batch(as_tensors(arrays, CPU)))[0, :3].tolist()

    assert values(50) == pytest.approx(values(5), abs=1e-6)


def test_a_dataset_that_points_past_its_set_is_refused(tmp_path):
    def env():
        return Toy(NUMBERS, spaces.Discrete(5), observe=lambda t: SEEN["units"])

    et.record(env, tmp_path, 2, policy=lambda *_: 3)
    with pytest.raises(et.UsageError, match="at step 0 points past the end"):
        et.Trainer(env, et.BC(), dataset=tmp_path, pointer=True).train(64)


@pytest.mark.parametrize("nested", [False, True])
def test_gymnasiums_mask_for_a_multi_discrete_is_no_table(nested):
    mask, actions = (np.int8([0, 1, 0]), np.int8([0, 0, 0, 1])), spaces.MultiDiscrete([3, 4])
    masks = spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(4)])
    if nested:
        mask, masks = (np.int8([1]), mask), spaces.Tuple([spaces.MultiBinary(1), masks])
        actions = spaces.Tuple([spaces.Discrete(1), actions])
    space, seen = spaces.Dict(x=LINE, action_mask=masks), {"x": [0], "action_mask": mask}
    chosen = et.Runner(lambda: Toy(space, actions, observe=lambda t: seen)).sample(3).batch()
    assert (chosen["actions"][1] if nested else chosen["actions"]).tolist() == [[1, 3]] * 3


def test_a_pointer_follows_its_node_when_the_graph_is_renumbered():
    space = spaces.Graph(LINE, spaces.Discrete(1))

    def graph(nodes, links):
        return spaces.GraphInstance(np.float32(nodes)[:, None], np.zeros(len(links), int), links)

    def env():
        return Toy(space, spaces.Discrete(5), observe=lambda t: graph([1], []))

    policy = stirred(et.Trainer(env, pointer=True)).policy()
    odds = policy.probabilities(graph([1, 1, 2], [[0, 2]]))
    assert len(set(odds[:3].round(4))) == 3 and not odds[3:].any()
    renumbered = policy.probabilities(graph([2, 1, 1], [[1, 0]]))
    np.testing.assert_allclose(renumbered[[1, 2, 0]], odds[:3], atol=1e-5)


@pytest.mark.parametrize(
    ("size", "message"), [(0, "is empty, so the action has nothing"), (4, "has 4 items, but")]
)
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_set_that_the_pointer_cannot_serve_is_named(algorithm, size, message):
    def env():
        def observe(t):
            return {"jobs": np.zeros((size if t == 2 else 1, 1), np.float32)}

        return Toy(spaces.Dict(jobs=NUMBERS), observe=observe)

    with pytest.raises(EnvError, match=rf"Agent .* at step 2 .*obs\['jobs'\] {message}"):
        et.Trainer(env, algorithm, pointer="jobs").train(64)


def test_a_pointer_that_does_not_apply_may_have_an_empty_set():
    def trained(applies):
        seen = {"foes": np.zeros((0, 1), np.float32), "action_mask": {"foe": {"verb": applies}}}
        actions = spaces.Dict(verb=spaces.Discrete(2), foe=spaces.Discrete(2))
        env = lambda: Toy(space_of(seen), actions, observe=lambda t: seen)  # noqa: E731
        return et.Trainer(env, et.PPO(**QUICK), pointer={"foe": "foes"}).train(32)

    assert np.isfinite(trained(np.zeros((2, 2), np.int8))["policies"]["policy"]["entropy"])
    with pytest.raises(EnvError, match=r"obs\['foes'\] is empty"):
        trained(np.int8([[0, 0], [1, 1]]))


def two_boxes():
    return Toy(actions=spaces.Box(-1, 1, (2,)))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (army, {"pointer": "units"}, "Give the part and its set"),
        (army, {"pointer": {"aim": "units"}}, "one Discrete part"),
        (army, {"pointer": {"unit": "unit"}}, r"The observation has \['units'\]"),
        (army, {"pointer": {"unit": "units"}, "drop_obs": "units"}, "The observation has none"),
        (showing(NUMBERS), {"pointer": True, "model": torch.nn.Identity()}, "default model"),
        (army, {"action_order": ["order", "unit"]}, "chosen before itself"),
        (army, {"action_order": ["unit", "oder"]}, "Did you mean 'order'"),
        (army, {"action_order": "unit"}, "at least two parts"),
        (army, {"action_order": True}, "no reliable order"),
        (two_boxes, {"action_order": True, "algorithm": "sac"}, "PPO and BC do"),
        (
            lambda: army(SEEN | {"action_mask": {"order": {"unit": ORDERS.T}}}),
            {},
            r"needs the shape \(4, 3\), not \(3, 4\)",
        ),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(env, **settings)


def test_a_run_resumes_only_with_its_own_order(tmp_path):
    et.Trainer(two_boxes, action_order=[0, 1]).save(tmp_path)
    with pytest.raises(et.UsageError, match="trained with action_order="):
        et.Trainer.load(tmp_path, env=two_boxes, action_order=[1, 0])
