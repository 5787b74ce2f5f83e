"""What each method of `et.Algorithm` is given, what becomes of its result, and its mistakes."""

import inspect

import numpy as np
import pytest
import torch
from gymnasium import spaces
from safetensors.numpy import load_file
from torch import nn

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.policies.policy_set import load_policy_set
from everyturn.core.training.settings import RunSettings
from tests.conformance import small, state_of
from tests.schedules import Schedules
from tests.toys import QUICK, Crowd, Toy, counting, network_of, target_of


class Reinforce(et.Algorithm):
    def loss(self, net, batch, update):
        return -batch.mean(net.distribution(batch).log_prob(batch) * batch["rewards"])


def variant(base=Reinforce, **methods):
    return type("Mine", (base,), {"__module__": __name__, **methods})


def test_a_loss_alone_is_an_algorithm():
    trainer = et.Trainer(lambda: Toy(pay=lambda _, action: action == 2), Reinforce(lr=0.01))
    metrics = trainer.train(4096)["policies"]["policy"]
    assert (metrics["updates"], trainer.evaluate(1)["return"]) == (16, 5)
    assert metrics["loss"] > 0


def test_any_module_is_a_network_and_an_actor_may_use_torch(tmp_path):
    class Plain(nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.encoder = spec.encoder()
            self.scores = nn.Sequential(nn.Dropout(), nn.Linear(self.encoder.width, 3))

    def actor(self, net):
        return lambda x: {"discrete": net.scores(net.encoder(x.batch["inputs"])).argmax(1)}

    def loss(self, net, batch, update):
        assert net.scores.training
        return -batch.mean(net.scores(net.encoder(batch["inputs"])).log_softmax(1)[:, 1])

    kind = variant(network=lambda self, spec: Plain(spec), actor=actor, loss=loss)
    trainer = et.Trainer(lambda: Toy(observe=counting, pay=lambda _, x: x == 1), kind(lr=0.3))
    trainer.train(2048)
    assert trainer.policy().probabilities(counting(2)).tolist() == [0, 1, 0]
    ports = trainer.policy().export(tmp_path / "a.onnx")
    assert [row[1] for row in ports] == ["obs", "action_mask", "action"]


@pytest.mark.filterwarnings("ignore:.*late_rewards")
@pytest.mark.parametrize("data", [tk.Rollouts(steps=3), tk.Replay(learning_starts=10**6)])
def test_whole_episodes_reach_prepare_once_and_in_order(data):
    envs, batches = Schedules(0, nested=True, masks="info"), []

    def prepare(self, net, batch):
        batches.append({k: np.asarray(batch[k]) for k in ("eps_id", "agent_id", "t", "continues")})
        ended = batch["terminateds"] | batch["truncateds"]
        assert (batch["continues"] != ended).all()
        return {}

    kind = variant(
        data=lambda _: data.replace(whole_episodes=True, columns="rewards"), prepare=prepare
    )
    metrics = et.Trainer(envs, kind(hidden=4), num_envs=2).train(200)
    keys = [key for x in batches for key in zip(x["eps_id"], x["agent_id"], x["t"], strict=True)]
    assert len(set(keys)) == len(keys) > 0.8 * metrics["agent_steps"]
    episodes = [each for batch in batches for each in set(batch["eps_id"])]
    assert len(set(episodes)) == len(episodes) <= metrics["episodes"]


@pytest.mark.parametrize("discount_by", ["own_step", "env_step"])
def test_replay_keeps_the_rewards_and_columns_of_prepare(discount_by, tmp_path):
    seen = []

    class Outcomes(et.DQN):
        def data(self):
            return super().data().replace(whole_episodes=True).with_columns("t")

        def prepare(self, net, batch):
            batch["rewards"] += 1
            zeros = torch.zeros_like(batch["rewards"])
            steps = batch["rewards"], zeros, batch["discounts"], batch["continues"]
            return {"outcome": tk.td_lambda(*steps, 1)}

        def loss(self, net, batch, update):
            seen.extend(zip(*(batch[x].tolist() for x in ("t", "rewards", "outcome")), strict=True))
            return super().loss(net, batch, update)

    def env():
        return Toy(length=3)

    trainer = et.Trainer(
        env, small(Outcomes, cut_traces=False, gamma=0.5, n_step=2, discount_by=discount_by)
    )
    trainer.train(30)
    trainer.save(tmp_path)
    assert set(seen) == {(0, 2 + 1, 2 + 1 + 0.5), (1, 2 + 1, 2 + 1), (2, 2, 2)}
    assert trainer.train(0)["return"] == 3  # the environment's own
    seen.clear()
    et.Trainer.load(tmp_path, env=env, algorithm=Outcomes, train_every=1).train(1)
    assert len(seen) == 16


@pytest.mark.usefixtures("raw_units")
def test_a_loss_on_replay_reads_the_global_state_before_and_after():
    class Central(et.DQN):
        def data(self):
            return super().data().with_columns("global_state")

        def loss(self, net, batch, update):
            assert batch["global_state"].shape == batch.next["global_state"].shape == (16, 4)
            assert (batch["global_state"] == batch["inputs"]["flat"]).any(1).all()
            return super().loss(net, batch, update)

    assert et.Trainer(Crowd, small(Central)).train(30)["policies"]["policy"]["updates"] == 7


@pytest.mark.usefixtures("raw_units")
def test_a_dataset_alone_feeds_a_loss_that_bootstraps(tmp_path):
    class Fitted(et.DQN):
        def data(self):
            return tk.Offline(columns=["new_inputs", "rewards", "discounts"])

    et.record(lambda: Toy(length=2, observe=counting), tmp_path / "data", 50)
    algorithm = Fitted(gamma=0.5, lr=0.01, hidden=16, target_every=10)
    trainer = et.Trainer(None, algorithm, dataset=tmp_path / "data")
    trainer.train(10_000)
    values = network_of(trainer).q(tk.Batch(inputs={"flat": torch.tensor([[0.0], [1.0]])}))
    assert values.tolist() == [pytest.approx([x] * 3, abs=0.02) for x in (1 + 0.5, 1)]


def test_defaults_are_read_like_given_settings():
    class Mine(Reinforce):
        hidden: tk.Hidden = 8
        weight: tk.Schedule = 1
        fading: tk.Schedule | None = [[0, 4], [8, 0]]  # noqa: RUF012

    assert (Mine().hidden, Mine().schedules(2)) == ((8,), {"lr": 1e-3, "weight": 1, "fading": 3})
    assert "fading" not in Mine(fading=None).schedules(2)


def test_groups_keep_their_own_rates_and_follow_the_schedule():
    """Each weight's gradient is 1, so SGD and Adam both move it by their rate."""

    def optimizer(self, net):
        groups = [{"params": [net["a"]]}, {"params": [net["b"]], "lr": 4}]
        return [torch.optim.SGD(groups, self.lr), tk.Adam([net["c"]], lr=8), tk.Adam()]

    kind = variant(
        network=lambda *_: nn.ParameterDict({name: torch.zeros(()) for name in "abcd"}),
        actor=lambda *_: tk.Decision.uniform,
        loss=lambda self, net, *_: sum(net.values()),
        optimizer=optimizer,
    )
    trainer = et.Trainer(Toy, kind(lr=[(0, 2), (16, 0)]))
    trainer.train(8)
    weights = [each.item() for each in network_of(trainer).values()]
    assert weights == pytest.approx([-1, -2, -4, -1])


def test_an_optimizer_and_a_target_stand_still_between_their_updates():
    def loss(self, net, batch, update):
        return net["a"] + net["b"] if update.every(3) else net["a"] + 0

    kind = variant(
        tk.OffPolicy,
        network=lambda *_: nn.ParameterDict({name: torch.zeros(()) for name in "ab"}),
        actor=lambda *_: tk.Decision.uniform,
        optimizer=lambda self, net: [tk.Adam([net["b"]]), tk.Adam()],
        target=lambda self: tk.Polyak(0.5, every=2),
        loss=loss,
    )
    trainer = et.Trainer(Toy, kind(lr=1, learning_starts=0))
    trainer.train(5)
    assert [each.item() for each in network_of(trainer).values()] == pytest.approx([-5, -1])
    assert [each.item() for each in target_of(trainer).values()] == pytest.approx([-2.5, -0.5])


def masked_toy():
    return Toy(info=lambda t: {"action_mask": np.int8([0, 1, 1])})


def acting(**columns):
    return {"actor": lambda *_: lambda x: {k: make(len(x)) for k, make in columns.items()}}


def ones(rows):
    return np.ones(rows, int)


def losing(loss):
    return {"loss": lambda self, net, batch, update: loss(net(batch)[:, 0], batch)}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (losing(lambda x, b: x), r"Mine.loss must give a scalar.*not the shape \[8\]"),
        (losing(lambda x, b: None), "Mine.loss must give a scalar.*not None"),
        (losing(lambda x, b: x.sum() * np.nan), "Mine.loss is no longer finite"),
        (losing(lambda x, b: x.detach().sum()), "Mine.loss reaches no parameter"),
        (losing(lambda x, b: torch.ones((), requires_grad=True)), "Mine.loss reaches no parameter"),
        (losing(lambda x, b: b["returns"]), "Mine.loss read the column 'returns'.*in data"),
        (losing(lambda x, b: b.next), "Mine.loss read the column 'new_inputs'"),
        (losing(lambda x, b: b.mean(x[:, None])), r"Mine.loss gave batch.mean the shape \[8, 1\]"),
        (losing(lambda x, b: tk.Loss(x.sum(), {"m": x[:2]})), "Mine.loss.*the metric 'm'"),
        (losing(lambda x, b: tk.Loss(x.sum(), {"return": x})), "Mine reports the metric 'return'"),
        (
            losing(lambda x, b: tk.Loss(x.sum(), {}, x[:2])),
            "Mine.loss gave priorities of the shape",
        ),
        ({"prepare": lambda _, net, b: b["value"]}, "Mine.prepare read the column 'value'"),
        ({"prepare": lambda *_: None}, "Mine.prepare must return a dict"),
        ({"prepare": lambda *_: {"x": [1, 2]}}, "Mine.prepare gave 'x' 2 rows, not 8"),
        ({"prepare": lambda _, net, b: {"weights": b["t"]}}, "Mine.prepare.*'weights', whose name"),
        ({"prepare": lambda _, net, b: b.target(b)}, r"Mine.prepare read the target.*target\(\)"),
        ({"loss": lambda _, net, b, u: u.target(b)}, r"Mine.loss read the target.*target\(\)"),
        (losing(lambda x, b: tk.masked(torch.ones(8, 3, 5), b["action_mask"])), r"mask\[:, :, N"),
        ({"metrics": lambda *_: {"x": torch.ones(2)}}, "Mine.metrics must return a dict of num"),
        ({"data": lambda _: "replay"}, "Mine.data must return Rollouts"),
        ({"data": lambda _: tk.Rollouts(columns="reward")}, "Mine.data asks.*mean 'rewards'"),
        ({"data": lambda _: tk.Rollouts(epochs=0)}, "Rollouts cannot take epochs=0"),
        ({"data": lambda _: tk.Offline()}, "Mine needs dataset="),
        (
            {"data": lambda _: tk.Replay(prioritized=True, learning_starts=0)},
            "Mine.loss gives no priorities",
        ),
        ({"network": lambda *_: None}, "Mine.network must return a torch.nn.Module"),
        ({"network": lambda _, spec: tk.Network(spec, 5)}, r"Mine.actor.*\[8, 5\].*\[8, 3\]"),
        ({"network": lambda _, spec: spec.require_bounded()}, "Mine needs bounded Box"),
        ({"target": lambda _: 0.005}, "Mine.target must return Polyak"),
        ({"optimizer": lambda *_: "adam"}, "Mine.optimizer must return Adam or torch"),
        ({"optimizer": lambda *_: [tk.Adam(), tk.Adam()]}, "Mine.optimizer gave two Adams"),
        ({"optimizer": lambda *_: tk.Adam([torch.ones(1)])}, "Mine.optimizer.*no part of the net"),
        ({"optimizer": lambda *_: tk.Adam([])}, "Mine.optimizer.*'actor.weight0' to no optimizer"),
        (
            {"optimizer": lambda _, net: [tk.Adam(net.parameters()) for _ in "ab"]},
            "Mine.optimizer.*to two optimizers",
        ),
        (
            {"optimizer": lambda _, net: torch.optim.LBFGS(net.parameters())},
            "Mine.optimizer gave LBFGS, whose step needs a closure",
        ),
        ({"actor": lambda *_: None}, "Mine.actor must return a function"),
        ({"actor": lambda *_: len}, "Mine.actor must give a dict"),
        (acting(), "Mine.actor gave no 'discrete'"),
        (
            acting(discrete=lambda n: ones((n, 2))),
            r"Mine.actor gave 'discrete'.*\[8, 2\].*\[8, 1\]",
        ),
        (acting(discrete=np.ones), "Mine.actor gave 'discrete'.*not as indices"),
        (acting(discrete=lambda n: 3 * ones(n)), r"Mine.actor.*not as indices below \[3\]"),
        (acting(discrete=lambda n: 0 * ones(n)), "Mine.actor chose an action that decision.mask"),
        (acting(discrete=ones, value=lambda n: 1.0), r"Mine.actor gave 'value' of the shape \[\]"),
        (acting(discrete=ones, rewards=ones), "Mine.actor gave the column 'rewards', whose name"),
    ],
)
def test_a_mistake_names_the_class_and_the_method(methods, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(masked_toy, variant(**methods)()).train(8)


def test_a_model_that_the_network_would_ignore_is_refused():
    kind = variant(network=lambda *_: nn.Linear(1, 3))
    with pytest.raises(et.UsageError, match=r"model= has no effect, since Mine\.network"):
        et.Trainer(Toy, kind(), model=Trunk())


def test_a_setting_cannot_hide_a_method():
    with pytest.raises(et.UsageError, match="Mine cannot have a setting 'target'"):
        variant(__annotations__={"target": float}, target=0.1)


def test_a_run_resumes_only_with_its_class_and_its_optimizer(tmp_path):
    trainer = et.Trainer("CartPole-v1", Reinforce(hidden=3))
    trainer.train(8)
    trainer.save(tmp_path)
    other = variant(optimizer=lambda self, net: torch.optim.SGD(net.parameters(), self.lr))
    for load in (et.Trainer.load, et.load_policy):
        with pytest.raises(et.UsageError, match=r"your own algorithm \(Reinforce\)"):
            load(tmp_path)
        with pytest.raises(et.UsageError, match="no algorithm of your class Mine"):
            load(tmp_path, algorithm=other)
    with pytest.raises(et.UsageError, match=r"Adam for 23 weights, but Mine.optimizer.*torch SGD"):
        et.Trainer.load(tmp_path, algorithm=other(hidden=3))


class Trunk(nn.Linear):
    def __init__(self):
        super().__init__(1, 77)

    def forward(self, batch):
        return super().forward(batch["obs"])


def trunks_in(folder):
    (file,) = folder.glob("policies-*")
    return sum(each.shape == (77, 1) for each in load_file(file).values())


def test_a_shared_trunk_is_stored_once_and_must_stay_shared(tmp_path):
    trainer = et.Trainer(Crowd, {"a": et.PPO(**QUICK), "b": small(et.DQN)}, model=Trunk())
    trainer.train(64)
    trainer.save(tmp_path)
    assert trunks_in(tmp_path) == 1
    alone = et.load_policy(tmp_path, "b", model=Trunk)._actor.network
    assert torch.equal(alone.encoder.model.weight, network_of(trainer, "a").encoder.model.weight)
    with pytest.raises(et.UsageError, match="were trained as one module"):
        et.Trainer.load(tmp_path, env=Crowd, model=Trunk)


def test_trunks_that_were_trained_apart_stay_apart(tmp_path):
    trainer = et.Trainer(Crowd, dict.fromkeys("ab", et.PPO(**QUICK)), model=Trunk)
    trainer.save(tmp_path)
    assert trunks_in(tmp_path) == 2
    again = et.Trainer.load(tmp_path, env=Crowd, model=(trunk := Trunk()))
    torch.testing.assert_close(state_of(again), state_of(trainer), atol=0, rtol=0)
    with pytest.raises(et.UsageError, match="were trained apart"):
        et.Trainer.load(tmp_path, env=Crowd, model=lambda: trunk)


def test_actor_and_critic_share_a_module_or_get_one_each(tmp_path):
    class TwoTowers(et.PPO):
        def network(self, spec):
            net = super().network(spec)
            net.second = spec.encoder()
            return net

        def loss(self, net, batch, update):
            return super().loss(net, batch, update) + net.second(batch["inputs"]).square().mean()

    for model, count in ((Trunk(), 1), (Trunk, 2)):
        trainer = et.Trainer(Toy, TwoTowers(**QUICK), model=model)
        trainer.train(128)
        trainer.save(tmp_path)
        assert trunks_in(tmp_path) == count
        net = network_of(et.Trainer.load(tmp_path, env=Toy, algorithm=TwoTowers, model=model))
        assert len({net.encoder.model, net.second.model}) == count


def test_a_leagues_snapshots_leave_a_shared_trunk_alone():
    trunk = Trunk()
    first = trunk.weight.detach().clone()
    trainer = et.Trainer(Crowd, et.PPO(**QUICK), model=lambda: trunk, league={"self_play": 0})
    trainer.train(256)
    snapshot = trainer._builder.matches._actors[0]["policy"].network.encoder.model
    assert torch.equal(snapshot.weight, first)
    assert not torch.equal(trunk.weight, first)


def test_the_live_policy_is_picked_by_name():
    trainer = et.Trainer(Crowd, {"a": et.PPO(**QUICK), "b": et.PPO(**QUICK)})
    policy = trainer.policy("b")
    assert policy.probabilities(counting(0))[1] == 0.5
    trainer.train(512)
    assert policy.probabilities(counting(0))[1] > 0.5
    with pytest.raises(et.UsageError, match=r"policies \['a', 'b'\]. Pick one"):
        trainer.policy()
    with pytest.raises(et.UsageError, match=r"no trained policy 'bb'\. Did you mean 'b'"):
        trainer.policy("bb")


def test_the_trainers_signature_has_each_setting_with_its_default():
    keywords = list(inspect.signature(et.Trainer).parameters.values())[2:]
    assert {each.name: each.default for each in keywords} == dict(RunSettings())
    assert all(each.kind is each.KEYWORD_ONLY for each in keywords)


def test_an_export_never_replaces_a_file_of_a_run(tmp_path):
    with et.Trainer(Toy, et.PPO(**QUICK), out=tmp_path) as trainer:
        trainer.train(8)
    for policy in (trainer.policy(), et.load_policy(tmp_path)):
        for name in ("checkpoint.json", "metrics.jsonl", "best/checkpoint.json"):
            with pytest.raises(et.UsageError, match="belongs to the run"):
                policy.export(tmp_path / name)
        policy.export(tmp_path / "policy.onnx")  # the run's own graph
    et.Trainer.load(tmp_path, env=Toy)


def test_the_agents_1_and_text_1_stay_apart(tmp_path):
    def env():
        crowd = Crowd([1, "1"])
        crowd.action_spaces["1"] = spaces.Discrete(3)
        return crowd

    def by_type(agent):
        return type(agent).__name__

    for assign, names in [
        (None, ["1", "'1'"]),
        ({1: "int", "1": "str"}, ["int", "str"]),
        (by_type, ["int", "str"]),
    ]:
        trainer = et.Trainer(env, et.PPO(**QUICK), assign=assign)
        policies = trainer.train(32)["policies"]
        assert {name: each["agent_steps"] for name, each in policies.items()} == dict.fromkeys(
            names, 32
        )
        trainer.save(tmp_path)
        assert et.load_policy(tmp_path, names[1]).action_space == spaces.Discrete(3)
        again = et.Trainer.load(tmp_path, env=env, **{"assign": assign} if callable(assign) else {})
        assert again.train(32)["policies"].keys() == policies.keys()
        stored = load_policy_set(tmp_path)
        assert assign is None or [stored.assigned(1), stored.assigned("1")] == names


def test_prepare_gets_whole_episodes_of_a_dataset_in_a_new_order_each_pass(tmp_path):
    seen = []

    def prepare(self, net, batch):
        zeros = torch.zeros_like(batch["rewards"])
        returns = tk.td_lambda(batch["rewards"], zeros, batch["discounts"], batch["continues"], 1)
        assert returns.tolist() == [5, 4, 3, 2, 1] * (len(returns) // 5)
        seen.append(set(batch["eps_id"]))
        return {}

    et.record(Toy, tmp_path / "data", 64)
    kind = variant(data=lambda _: tk.Offline(batch_size=1, columns="rewards"), prepare=prepare)
    trainer = et.Trainer(None, kind(gamma=1, hidden=()), dataset=tmp_path / "data")
    assert [trainer.train(64)["env_steps"] for _ in range(3)] == [160, 320, 480]
    assert len(seen[0] | seen[1]) == 64
    assert seen[2] not in seen[:2]


def test_a_dataset_must_have_the_actors_columns(tmp_path):
    et.record(Toy, tmp_path / "data", 2)
    kind = variant(data=lambda _: tk.Replay(columns=["t", "action_logp", "noise", "mu"]))
    with pytest.raises(et.UsageError, match=r"Mine\.data.*'mu', which the dataset lacks"):
        et.Trainer(Toy, kind(), dataset=tmp_path / "data")


def test_an_actors_column_is_never_rounded():
    values = iter([0, 0.5])
    kind = variant(**acting(discrete=ones, c=lambda n: np.full(n, next(values))))
    with pytest.raises(et.UsageError, match=r"Mine\.actor gave 'c' as float64.*int64"):
        et.Trainer(Toy, kind()).train(16)


class Late(Crowd):
    """The agent b joins in the third episode, unannounced."""

    def __init__(self):
        super().__init__()
        self.episodes, self.observation_space = 0, lambda _: self.obs
        self.action_space = lambda _: spaces.Discrete(2)
        del self.possible_agents, self.observation_spaces, self.action_spaces

    def reset(self, **options):
        self.episodes += 1
        self.agents = ["a", "b"] if self.episodes > 2 else ["a"]
        return super().reset(**options)

    def _see(self):
        return {agent: self.obs.sample() for agent in self.agents}

    def step(self, actions):
        obs, rewards, ended, *_ = super().step(actions)
        self.agents = [] if ended["__all__"] else self.agents
        return obs, rewards, dict.fromkeys(obs, ended["__all__"]), dict.fromkeys(obs, False), {}


def test_start_from_gives_a_shared_trunk_its_weights_once(tmp_path):
    kind = variant(
        data=lambda _: tk.Rollouts(steps=4, num_envs=1),
        loss=lambda self, net, *_: net.encoder.model.bias.sum(),
        optimizer=lambda self, net: torch.optim.SGD(net.parameters(), 1),
    )
    et.Trainer(Crowd, kind(), assign=str, model=(stored := Trunk())).save(tmp_path / "one")
    trunk = Trunk()
    trainer = et.Trainer(Late, kind(), assign=str, model=trunk, start_from=tmp_path / "one")
    assert list(trainer._learners) == ["a"]
    updates = [each["updates"] for each in trainer.train(12)["policies"].values()]
    assert updates == [3, 1]
    torch.testing.assert_close(trunk.bias, stored.bias - 4)
    (two := et.Trainer(Crowd, kind(), assign=str, model=Trunk)).save(tmp_path / "two")
    apart = et.Trainer(Crowd, kind(), assign=str, model=Trunk(), start_from=tmp_path / "two")
    for name in "ab":
        torch.testing.assert_close(*(network_of(x, name).state_dict() for x in (two, apart)))
    with pytest.raises(et.UsageError, match=r"start_from.*'a' and 'b' were trained apart"):
        et.Trainer(Crowd, kind(), assign=str, model=lambda: trunk, start_from=tmp_path / "two")


def test_a_trunk_that_starts_from_two_runs_becomes_two(tmp_path):
    runs = {name: tmp_path / name for name in "ab"}
    trunks = {name: Trunk() for name in runs}
    for name, run in runs.items():
        et.Trainer(Crowd, et.PPO(), model=trunks[name]).save(run)
    trainer = et.Trainer(Crowd, et.PPO(), assign=str, model=Trunk(), start_from=runs)
    for name, trunk in trunks.items():
        torch.testing.assert_close(
            network_of(trainer, name).encoder.model.state_dict(), trunk.state_dict()
        )
    with pytest.raises(et.UsageError, match="'a' and 'b' were trained apart"):
        et.Trainer(Crowd, et.PPO(), assign=str, model=lambda: trunk, start_from=runs)


def test_start_from_must_give_some_weight(tmp_path):
    et.Trainer(Toy, Reinforce()).save(tmp_path)
    with pytest.raises(et.UsageError, match=r"start_from.*none of those names.*'weight', 'bias'"):
        et.Trainer(Toy, variant(network=lambda *_: nn.Linear(1, 3))(), start_from=tmp_path)


class Assigning(torch.optim.SGD):
    def step(self):
        for part in self.param_groups[0]["params"]:
            part.data = part.data - part.grad


@pytest.mark.parametrize("optimizer", [lambda _: tk.Adam(lr=1), Assigning])
def test_parameters_whose_data_is_replaced_go_on_learning(optimizer):
    kind = variant(
        tk.OffPolicy,
        network=lambda *_: nn.ParameterDict({"a": torch.zeros(1)}),
        actor=lambda *_: tk.Decision.uniform,
        optimizer=lambda self, net: optimizer(net.parameters()),
        target=lambda self: tk.Polyak(1),
        loss=lambda self, net, *_: net["a"].sum(),
    )
    trainer = et.Trainer(Toy, kind(learning_starts=0))
    nn.utils.vector_to_parameters(torch.tensor([10.0]), network_of(trainer).parameters())
    trainer.train(3)
    found = [each(trainer)["a"].item() for each in (network_of, target_of)]
    assert found == pytest.approx([7, 7])


def test_a_targets_value_head_keeps_its_predictions_when_the_units_move():
    scales, values = iter([1, 100, 1, 1]), []

    class Following(et.PPO):
        def target(self):
            return tk.Polyak(0.005)

        def prepare(self, net, batch):
            values.append([x.critic.denormalize(x.value(batch)) for x in (net, batch.target)])
            return super().prepare(net, batch | {"rewards": batch["rewards"] * next(scales)})

    algorithm = Following(lr=0, rollout_steps=4, epochs=1)
    et.Trainer(lambda: Toy(observe=counting), algorithm, num_envs=1).train(16)
    assert values[-1][0].abs().min() > 0.1
    for online, target in values:
        torch.testing.assert_close(target, online, atol=1e-3, rtol=0)


@pytest.mark.parametrize("lost", ["source", "episode"])
def test_the_steps_of_an_abandoned_episode_stop_waiting(lost, monkeypatch):
    kind = variant(data=lambda _: tk.Rollouts(steps=2, whole_episodes=True, columns="rewards"))
    trainer = et.Trainer(lambda: Toy(length=99), kind(), num_envs=2)

    def waiting():
        logs = trainer._learners["policy"]._unfinished
        return [each for log in logs for each in log.eps_id(log.closed())]

    trainer.train(4)
    first = waiting()[0]
    if lost == "source":
        monkeypatch.setattr(trainer._source, "sample", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.train(4)
    else:
        monkeypatch.setattr(trainer._source, "abandoned", lambda: [first])
    trainer.train(4)
    assert len(waiting()) == 4
    assert lost == "source" or first not in waiting()


def test_metrics_are_floats_and_true_means_under_priorities():
    class Ones(et.DQN):
        weight: tk.Schedule = 1

        def loss(self, net, batch, update):
            loss = super().loss(net, batch, update)
            metrics = {"ones": torch.ones_like(batch["rewards"]), "sum": batch["weights"].sum()}
            return loss + tk.Loss(0 * loss.total, metrics)

        def metrics(self, net, scheduled):
            return {"weight": scheduled["weight"] + 0 * net.actor.bias0.sum()}

    row = et.Trainer(Toy, small(Ones, prioritized=True, lr=0.25)).train(60)["policies"]["policy"]
    assert row["sum"] < 0.99
    assert (row["ones"], row["lr"], row["weight"]) == (pytest.approx(1), 0.25, 1)
    assert type(row["weight"]) is float
