"""Sequence, Graph, OneOf and Text: exact on every path, and read by the default model."""

import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from benchmarks.space_tasks import AnyPasses, TwoHops
from everyturn.core.models.batches import CPU, as_tensors
from everyturn.core.models.ragged import laid_out
from everyturn.core.policies import builder
from everyturn.core.spaces.layout import Layout
from everyturn.errors import EnvError
from tests.conformance import assert_learned_alike
from tests.drawn_spaces import (
    EVERYTHING,
    assert_exact,
    described,
    drawn_space,
    drawn_value,
    showing,
    value_at,
)
from tests.toys import LINE, QUICK, Crowd, Toy, loaded, network_of

PAST = {"past": et.View(shift=[-2, -1])}
NUMBERS = spaces.Sequence(LINE, stack=True)
GRAPH = spaces.Graph(LINE, spaces.Discrete(2))


def features(trainer, values, room=None):
    encoder, layout = network_of(trainer).encoder, Layout(trainer.policy().observation_space)
    inputs = as_tensors(encoder.inputs({"obs": layout.join(layout.stack(values))}), CPU)
    with torch.no_grad():
        return encoder(laid_out(inputs, room) if room else inputs).numpy()


@pytest.mark.parametrize("seed", range(16))
def test_every_path_gives_back_what_the_environment_gave(seed, tmp_path):
    space = drawn_space(np.random.default_rng(seed), kind=seed % 8)
    env, layout = showing(space), Layout(space)
    with et.Runner(env, num_envs=2, views=PAST, processes=int(seed == 0)) as runner:
        runner.sample(4)
        assert_exact(batch := runner.sample(5).batch(), space)
    before = layout.unstack([column[:, 1] for column in layout.split(batch["past"])])
    for t, value in zip(batch["t"].tolist(), before, strict=True):
        assert not t or described(value) == described(value_at(space, t - 1))

    et.record(env, tmp_path / "data", 2)
    assert_exact(et.to_batch(et.read_dataset(tmp_path / "data")), space)

    algorithm = et.DQN(learning_starts=8, batch_size=4, buffer_size=10, hidden=4)
    trainer = et.Trainer(env, algorithm, views=PAST)
    assert trainer.train(16)["policies"]["policy"]["updates"]
    trainer.save(tmp_path / "run")
    resumed = et.Trainer.load(tmp_path / "run", env=env)
    assert_exact(resumed._learners["policy"].sampler.buffer.sample(20), space)
    live, saved = trainer.policy(), et.load_policy(tmp_path / "run")
    assert saved.observation_space == space
    assert all(live.act(value_at(space, t)) == saved.act(value_at(space, t)) for t in range(6))


@pytest.mark.parametrize("seed", range(16))
def test_neither_other_rows_nor_padding_change_a_row(seed):
    rng = np.random.default_rng(seed)
    space = drawn_space(rng, kind=seed % 8)
    trainer, values = et.Trainer(showing(space)), [drawn_value(space, rng, 5) for _ in range(6)]
    alone = np.concatenate([features(trainer, [each]) for each in values])
    assert np.ptp(alone, axis=0).max() > 0.01
    np.testing.assert_allclose(features(trainer, values), alone, atol=1e-5)
    np.testing.assert_allclose(features(trainer, values, lambda n: n + 7), alone, atol=1e-5)


@pytest.mark.usefixtures("raw_units")
def test_order_counts_only_where_it_is_asked_for():
    space, items = spaces.Dict(a=NUMBERS, b=NUMBERS), np.float32([[1], [2], [3]])
    values = [{"a": items[::i], "b": items[::j]} for i, j in ((1, 1), (-1, 1), (1, -1))]
    for ordered, moved in ((None, [0, 0]), ("b", [0, 1]), (True, [1, 1])):
        found = features(et.Trainer(showing(space), ordered_obs=ordered), values)
        assert (abs(found[1:] - found[0]).max(axis=1) > 1e-4).tolist() == moved
    found = features(et.Trainer(showing(spaces.Text(9))), ["redXblue", "blueXred"])
    assert abs(found[0] - found[1]).max() > 0.1


@pytest.mark.usefixtures("raw_units")
def test_a_graph_is_read_by_its_edges_and_not_by_its_numbering():
    def graph(nodes, links, kind=0):
        return spaces.GraphInstance(np.float32(nodes)[:, None], np.full(len(links), kind), links)

    chain = [[0, 1], [1, 2]]
    values = [graph([1, 2, 3], chain), graph([3, 1, 2], [[2, 0], [1, 2]])]
    values += [graph([1, 2, 3], [[1, 0], [2, 1]]), graph([1, 2, 3], chain, 1), graph([1, 2, 3], [])]
    found = features(et.Trainer(showing(GRAPH)), values)
    assert (abs(found[1:] - found[0]).max(axis=1) > 1e-4).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("env", [AnyPasses, TwoHops])
def test_ppo_learns_from_a_set_and_from_a_graph(env):
    trainer = et.Trainer(env, et.PPO(epochs=4, rollout_steps=64, minibatch_size=128))
    trainer.train(4096)
    assert trainer.evaluate(200)["return"] > 0.85


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [
        (et.PPO(**QUICK, lstm=4, central_critic=True), None),
        (et.SAC(learning_starts=8, batch_size=4, hidden=4), spaces.Box(-1, 1, (1,))),
        (et.QMIX(learning_starts=4, batch_size=8, lstm=4, sequence_length=2), None),
    ],
    ids=["ppo", "sac", "qmix"],
)
def test_each_kind_of_learner_trains_the_encoders(algorithm, actions):
    class Drawn(Crowd):
        """Gymnasium 1.1's own samples of a Graph ignore the start of a Discrete."""

        def _see(self):
            return {agent: drawn_value(EVERYTHING, self.obs.np_random) for agent in "ab"}

    trainer = et.Trainer(
        lambda: Drawn("ab", EVERYTHING, actions), algorithm, num_envs=1, teams="all"
    )
    before = {name: x.clone() for name, x in network_of(trainer).encoder.named_parameters()}
    trainer.train(32)
    for name, weight in network_of(trainer).encoder.named_parameters():
        assert weight.isfinite().all() and not torch.equal(weight, before[name]), name


@pytest.mark.slow
def test_a_compiled_update_equals_the_eager_one():
    def trained(compile):
        algorithm = et.PPO(rollout_steps=8, epochs=2, hidden=4, minibatch_size=16)
        trainer = et.Trainer(AnyPasses, algorithm, num_envs=3, compile=compile)
        trainer.train(48)
        return trainer

    assert_learned_alike(trained(True), trained(False))


def padded(name, space, values, feed):
    """Fill `feed` from the nested lists `values`, as the manual says. Padding is rubbish."""

    def each(function, tree):
        return [each(function, x) for x in tree] if isinstance(tree, list) else function(tree)

    def group(name, inner, items):
        lists = each(lambda x: items(x) if x is not None else [], values)
        feed[f"{name}.count"] = np.int64(each(lambda x: 0 if x is None else len(items(x)), values))
        length = feed[f"{name}.count"].max() + 1

        def fill(tree, depth):
            if depth:
                return [fill(x, depth - 1) for x in tree]
            return tree + [None] * (length - len(tree))

        padded(name, inner, fill(lists, feed[f"{name}.count"].ndim), feed)

    match space:
        case spaces.Dict():
            for key, part in space.items():
                padded(f"{name}.{key}", part, each(lambda x, key=key: x and x[key], values), feed)
        case spaces.Sequence():
            group(f"{name}.items", space.feature_space, list)
        case spaces.Text():
            group(f"{name}.codes", spaces.Discrete(2**21), lambda x: list(map(ord, x)))
        case spaces.OneOf():
            for i, case in enumerate(space.spaces):
                group(f"{name}.{i}", case, lambda x, i=i: [x[1]] * (x[0] == i))
        case spaces.Graph():

            def edges(x):
                pairs = zip(x.edge_links, x.edges, strict=True) if x.edges is not None else ()
                return [{"links": link, "values": value} for link, value in pairs]

            edge = spaces.Dict(links=spaces.MultiDiscrete([9, 9]), values=space.edge_space)
            group(f"{name}.nodes", space.node_space, lambda x: list(x.nodes))
            group(f"{name}.edges", edge, edges)
        case _:
            rubbish = np.full(space.shape, np.nan if space.dtype.kind == "f" else 77)
            feed[name] = np.array(each(lambda x: rubbish if x is None else x, values), space.dtype)


@pytest.mark.slow
def test_the_exported_graph_acts_as_the_policy_whatever_its_padding_holds(tmp_path):
    env = showing(EVERYTHING, spaces.Box(-1, 1, (2,)))
    views = {"past": et.View(path="said", shift=[-1, 0])}
    policy = loaded(et.Trainer(env, views=views, ordered_obs="units.bag"), tmp_path)
    ports = policy.export(tmp_path / "policy.onnx")
    assert ("input", "obs.units.items.bag.items", "int64", "[N, L, L]") in ports
    values, feed = [drawn_value(EVERYTHING, np.random.default_rng(i), 6) for i in range(7)], {}
    said = ["", *(each["said"] for each in values)]
    padded("obs", EVERYTHING, values, feed)
    padded("past", EVERYTHING["said"], [said[i : i + 2] for i in range(7)], feed)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (found,) = session.run(None, {port.name: feed[port.name] for port in session.get_inputs()})
    assert np.ptp(found, axis=0).min() > 1e-3
    np.testing.assert_allclose(found, [policy.act(each) for each in values], atol=1e-5)


def nodes(links, edges=None):
    edges = np.zeros(len(links), int) if edges is None else edges
    return spaces.GraphInstance(np.zeros((2, 1)), edges, np.array(links))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (GRAPH, nodes([[0, 1], [1, 2]]), r"\['edges'\]\[1\] joins the nodes \[1, 2\].* has 2"),
        (GRAPH, nodes([[-1, 0]]), r"\['edges'\]\[0\] joins the nodes \[-1, 0\]"),
        (GRAPH, nodes([[0, 1]], [0, 0]), " has parts with unequal numbers of items"),
        (GRAPH, nodes([[0, 1]], [2]), r"\['edges'\]\[0\]\['values'\] is outside Discrete"),
        (GRAPH, nodes([[0, 1, 0], [1, 0, 0]]), r" has edge_links of shape \(2, 3\)"),
        (spaces.OneOf([spaces.Discrete(2), LINE]), np.float32([0, 1]), " must be a pair"),
        (spaces.Sequence(spaces.Dict(a=LINE)), {"a": [[0]]}, " must be a list of dicts"),
        (GRAPH, "graph", " is no value of Graph"),
        (spaces.Text(9), 5, " is no value of Text"),
        (NUMBERS, np.float32([[1], [np.nan]]), r"\[1\] holds NaN"),
        (NUMBERS, np.zeros((2, 3)), r"\[0\] has shape \(3,\)"),
        (NUMBERS, None, " is no value of Sequence"),
        (NUMBERS, np.zeros((1_000_001, 1)), " has 1,000,001 items, and the limit is 1,000,000"),
        (spaces.Sequence(spaces.Dict(a=LINE)), ({"a": [0]}, {}), r"\[1\]\['a'\] is missing"),
        (spaces.OneOf([LINE, NUMBERS]), (2, [0]), " is of case 2"),
        (spaces.OneOf([LINE, NUMBERS]), (1, [[np.inf]]), r"\[1\]\[0\] holds NaN"),
    ],
)
def test_a_bad_value_names_the_agent_the_leaf_and_the_step(space, value, message):
    def observe(t):
        return {"part": value if t == 2 else value_at(space, t)}

    runner = et.Runner(lambda: Toy(spaces.Dict(part=space), observe=observe), num_envs=2)
    with pytest.raises(EnvError, match=rf"Agent .* at step 2 .*obs\['part'\]{message}"):
        runner.sample(3)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Text(9), "a b", " has the character ' '"),
        (spaces.Sequence(spaces.Text(3)), ("a", "b", "!"), r"\[2\] has the character '!'"),
    ],
)
def test_a_foreign_character_is_refused_only_where_the_model_reads_it(space, value, message):
    def observe(t):
        return {"part": value if t == 2 else value_at(space, t), "x": [t]}

    def env():
        return Toy(spaces.Dict(part=space, x=LINE), observe=observe)

    with pytest.raises(EnvError, match=rf"Agent .* at step 2 .*obs\['part'\]{message}"):
        et.Trainer(env, et.PPO(**QUICK)).train(32)
    assert et.Trainer(env, et.PPO(**QUICK), drop_obs="part").train(32)["env_steps"] >= 32


def test_an_array_environment_may_reuse_a_set_and_has_it_checked():
    class Sets(et.ArrayEnv):
        possible_agents, observation_space, action_space = ("a",), NUMBERS, spaces.Discrete(2)

        def start(self, count, seed):
            self.obs = np.empty((1, 1), object)
            self.obs[0, 0] = np.zeros((2, 1), np.float32)

        def reset(self, envs):
            return et.ArrayTick(self.obs)

        def step(self, actions):
            self.obs[0, 0] += 1 if self.obs[0, 0].max() < 4 else np.nan
            return et.ArrayTick(self.obs, np.zeros((1, 1)))

    runner = et.Runner(Sets, num_envs=1)
    assert [each[0, 0] for each in runner.sample(4).batch()["obs"]] == [0, 1, 2, 3]
    with pytest.raises(EnvError, match=r"Agent 'a' .*obs\[0\] holds NaN"):
        runner.sample(1)


def test_a_policy_keeps_its_own_copy_of_a_set():
    trainer = et.Trainer(showing(NUMBERS), views=PAST)
    reusing, copying, buffer = trainer.policy(), trainer.policy(), np.ones((2, 1), np.float32)
    reusing.act(buffer), copying.act(buffer.copy())
    buffer *= -9
    assert reusing.probabilities(buffer).tolist() == copying.probabilities(buffer).tolist()


@pytest.mark.parametrize(
    ("parts", "settings", "read"),
    [
        ([spaces.Discrete(2), spaces.Discrete(5)], {"drop_obs": "0"}, [1]),
        ([spaces.Text(3), NUMBERS, GRAPH], {"drop_obs": "0"}, [1, 2]),
        ([NUMBERS, GRAPH], {"env_to_module": [lambda x: x | {"obs": x["obs"][::-1]}]}, [1, 0]),
        ([NUMBERS, LINE], {"drop_obs": "1", "views": PAST}, [0]),
    ],
)
def test_a_part_that_moves_keeps_its_space(parts, settings, read, tmp_path):
    env = showing(spaces.Tuple(parts))
    trainer = et.Trainer(env, et.PPO(**QUICK), **settings)
    trainer.train(32)
    trainer.save(tmp_path)
    code = {key: settings[key] for key in settings.keys() & {"env_to_module"}}
    for each in (trainer, et.Trainer.load(tmp_path, env=env, **code)):
        assert list(each.policy()._policy.columns["obs"]) == [parts[i] for i in read]


def test_a_run_that_read_a_moved_part_with_the_wrong_space_still_opens(tmp_path, monkeypatch):
    parts = [spaces.Discrete(7), spaces.Discrete(5)]
    with monkeypatch.context() as patch:
        patch.setattr(builder, "MODEL_VERSION", 1)
        trainer = et.Trainer(showing(spaces.Tuple(parts)), drop_obs="0")
        trainer.save(tmp_path)
    policy = et.load_policy(tmp_path)
    assert list(policy._policy.columns["obs"]) == parts[:1]
    assert policy.probabilities((0, 4)) == pytest.approx(trainer.policy().probabilities((0, 4)))


def test_a_small_grid_of_bytes_is_read_as_codes_unless_its_run_is_older(tmp_path, monkeypatch):
    env, grid = showing(spaces.Box(0, 255, (1, 2), np.uint8)), np.uint8([[3, 200]])
    trainer = et.Trainer(env)
    assert features(trainer, [grid])[0] == pytest.approx([*np.log([4, 201]), *np.eye(24)[3]])
    trainer.train(1)
    trainer.policy().export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["action"], {"obs": grid[None]})[0] == trainer.policy().act(grid)
    with monkeypatch.context() as patch:
        patch.setattr(builder, "MODEL_VERSION", 1)
        et.Trainer(env, et.PPO(normalize_obs=False)).save(old := tmp_path / "old")
    for each in (et.Trainer.load(old, env=env), et.Trainer(env, start_from=old)):
        assert features(each, [grid])[0] == pytest.approx(np.log([4, 201]))


@pytest.mark.slow
def test_an_export_ignores_the_graphs_within_padding(tmp_path):
    graph = spaces.GraphInstance(np.float32([[1], [2]]), None, np.array([[0, 1]]))
    space = spaces.Sequence(spaces.Graph(LINE, None))
    policy = et.Trainer(lambda: Toy(space, LINE, observe=lambda t: (graph,))).policy()
    policy.export(tmp_path / "policy.onnx")
    feed = {
        "obs.items.count": [1],
        "obs.items.nodes": np.float32([[graph.nodes] * 2]),
        "obs.items.nodes.count": [[2, 1]],
        "obs.items.edges.links": [[[[0, 1]], [[-1, -1]]]],
        "obs.items.edges.count": [[1, 1]],
    }
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (found,) = session.run(["action"], {name: np.asarray(each) for name, each in feed.items()})
    np.testing.assert_allclose(found[0], policy.act((graph,)), atol=1e-6)


def test_a_position_that_a_dropped_part_moves_is_refused():
    with pytest.raises(et.UsageError, match="'1' is unclear"):
        et.Trainer(showing(spaces.Tuple([NUMBERS] * 3)), drop_obs="0", pointer="1")


def test_rllibs_repeated_is_a_set(tmp_path):
    class Repeated(spaces.Space):
        def __init__(self, child_space, max_len):
            super().__init__()
            self.child_space, self.max_len = child_space, max_len

        def sample(self):
            return [self.child_space.sample()]

    def env():
        return Toy(Repeated(LINE, 5), observe=lambda t: [[0.5], [t]])

    trainer = et.Trainer(env, et.PPO(**QUICK))
    trainer.train(32)
    policy = loaded(trainer, tmp_path)
    assert policy.probabilities([[1], [2]]) == pytest.approx(policy.probabilities([[2], [1]]))
    assert et.Trainer.load(tmp_path, env=env).train(32)["env_steps"] >= 64


def test_agents_whose_sets_hold_other_items_get_other_policies():
    def env():
        game = Crowd("ab", NUMBERS)
        game.observation_spaces["b"] = other = spaces.Sequence(spaces.Discrete(3))
        game._see = lambda: {"a": NUMBERS.sample(), "b": other.sample()}
        return game

    assert set(et.Trainer(env, et.PPO(**QUICK)).train(16)["policies"]) == {"a", "b"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ordered_obs": "unit"}, "no such Sequence. Did you mean 'units'"),
        ({"ordered_obs": True, "drop_obs": ["units", "event"]}, "reads no Sequence"),
        ({"ordered_obs": True, "model": torch.nn.Identity()}, "need the default model"),
    ],
)
def test_an_order_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(showing(EVERYTHING), **settings)


def test_normalize_obs_is_refused_for_items_that_no_bounds_scale():
    bounded, unbounded = (spaces.Sequence(spaces.Box(0, high, (1,))) for high in (50, np.inf))
    et.Trainer(showing(bounded), et.PPO(normalize_obs=True))
    with pytest.raises(et.UsageError, match=r"cannot reach the items.*Leave it out"):
        et.Trainer(showing(unbounded), et.PPO(normalize_obs=True))


def test_a_rare_long_set_takes_only_the_memory_of_its_items():
    def held(longest):
        def observe(t):
            return np.zeros((longest if t % 1000 == 500 else 10, 8), np.float32)

        space = spaces.Sequence(spaces.Box(-1, 1, (8,)), stack=True)
        runner = et.Runner(lambda: Toy(space, length=3000, observe=observe))
        runner.sample(1)
        tracemalloc.start()
        buffer, rollout = et.ReplayBuffer(2000), runner.sample(2000)
        buffer.add(rollout)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    held(10)  # loads the kernels
    assert 1 < held(1000) / held(10) < 1.5
