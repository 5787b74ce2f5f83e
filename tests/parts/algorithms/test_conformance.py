"""Each algorithm class, ours or an example's, gets all that the manual promises it."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import optree
import pytest
import ray
import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk
from examples.auxiliary_loss import PredictingPPO
from examples.discrete_sac import DiscreteSAC
from examples.novelty_bonus import CuriousPPO
from examples.td3 import TD3
from tests.conformance import (
    BOXES,
    GAME,
    OBS,
    SMALL,
    VIEWS,
    Cued,
    actions_for,
    assert_learned_alike,
    env_for,
    is_offline,
    searches,
    small,
    state_of,
    trainer_for,
)
from tests.marks import first_in_ci
from tests.toys import Crowd

BUILT_IN = [et.PPO, et.APPO, et.DQN, et.SAC, et.BC, et.IQL, et.AlphaZero, et.QMIX, et.MMD]
KINDS = [*BUILT_IN, TD3, DiscreteSAC, CuriousPPO, PredictingPPO]
# Their compiled updates add little to those of the others.
every_kind = pytest.mark.parametrize("kind", KINDS)
# Search takes only games, as they are. test_alphazero.py tries its learning and its export.
WITHOUT_SEARCH = [each for each in KINDS if not searches(each)]
without_search = pytest.mark.parametrize("kind", WITHOUT_SEARCH)


def own(kind):
    """What loading needs again."""
    return {} if kind in BUILT_IN else {"algorithm": kind}


def moved(before, after):
    return any(not torch.equal(before[key], after[key]) for key in before)


def episode(policy, kind, explore=False):
    """The observations, infos and actions of one seeded episode."""
    env, found, reward = Cued(actions_for(kind)), [], 0.0
    obs, info = env.reset(seed=0)
    policy.reset()
    for _ in range(env.length):
        found.append((obs, info, policy.act(obs, reward=reward, info=info, explore=explore)))
        obs, reward, _, _, info = env.step(found[-1][2])
    return found


@without_search
def test_it_learns_under_masks_with_nested_spaces_and_views(kind, tmp_path):
    """The environment refuses illegal actions. Guessing earns 2 at most, of 4."""
    settings = {"gamma": 0.5} if not is_offline(kind) else {}
    settings |= {"epsilon": 0.3} if "epsilon" in kind.model_fields else {}
    if kind is TD3:  # or else its tanh saturates before the critics have learned to read the cue
        settings |= {"exploration": 1.0, "policy_delay": 20, "updates": 3, "learning_starts": 60}
    algorithm = small(kind, hidden=(32,), **settings)
    trainer = trainer_for(kind, tmp_path, algorithm, views=VIEWS)
    trainer.train(900)
    assert trainer.evaluate(20)["return"] > 3.5


class Trunk(nn.Linear):
    def __init__(self):
        super().__init__(2, 3)

    def forward(self, batch):
        return super().forward(batch["obs"]["more"][0])


@without_search
def test_policies_of_many_agents_share_a_trunk_across_a_resume(kind, tmp_path):
    env = functools.partial(Crowd, "abc", OBS, actions_for(kind))
    algorithms = {"pair": small(kind), "single": small(kind, lr=0)}
    settings = {"assign": {"a": "pair", "b": "pair", "c": "single"}, "model": Trunk()}
    settings["teams"] = [["a", "b"], ["c"]]
    trainer = trainer_for(kind, tmp_path, algorithms, env, **settings)
    trainer.train(48)
    trainer.save(tmp_path / "run")
    again = et.Trainer.load(tmp_path / "run", env=env, model=Trunk(), **own(kind))
    before, metrics, after = state_of(again), again.train(360), state_of(again)
    assert all(each["updates"] for each in metrics["policies"].values())
    key = "encoder.model.weight"
    assert torch.equal(after["single"][key], after["pair"][key])
    assert not torch.equal(after["single"][key], before["single"][key])
    assert torch.equal(after["single"]["actor.weight0"], before["single"]["actor.weight0"])


@every_kind
def test_one_compiled_update_equals_the_eager_one(kind, tmp_path):
    settings = {"prioritized": True} if issubclass(kind, tk.OffPolicy) else {}
    algorithm = small(kind, lr=[(0, 0.01), (199, 0)], **settings)

    def trained(compile):
        trainer = trainer_for(kind, tmp_path, algorithm, compile=compile)
        trainer.train(81)
        return trainer

    compiled = trained(True)
    assert_learned_alike(trained(False), compiled)
    graphs = compiled._learners["policy"].updater.graph._graphs
    assert len(graphs) <= (2 if kind in (TD3, et.SAC) else 1) * (
        1 if settings else 2
    )  # though rows varied


@pytest.fixture(scope="module")
def cluster():
    ray.init(address="local", include_dashboard=False, num_cpus=1, object_store_memory=10**8)
    yield
    ray.shutdown()


# Starting a worker takes seconds, so CI has one algorithm each for rollouts, replay and datasets.
FAMILIES = et.PPO, et.DQN, et.BC


@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize(
    "kind", [x if x in FAMILIES else pytest.param(x, marks=pytest.mark.slow) for x in KINDS]
)
def test_a_worker_samples_for_it(kind, tmp_path, cluster):
    if is_offline(kind):
        with pytest.raises(et.UsageError, match="no workers"):
            trainer_for(kind, tmp_path, workers=1)
        return
    with trainer_for(
        kind, tmp_path, workers=1, model=None if searches(kind) else Trunk()
    ) as trainer:
        before, metrics = state_of(trainer), trainer.train(192)
        assert (metrics["env_steps"], metrics["restarts"]) == (192, 0)
        assert moved(before["policy"], state_of(trainer)["policy"])


@every_kind
def test_a_checkpoint_holds_its_settings_and_all_of_its_state(kind, tmp_path):
    algorithm, views = small(kind, max_grad_norm=3), None if searches(kind) else VIEWS
    trainer = trainer_for(kind, tmp_path, algorithm, views=views)
    trainer.train(60)
    trainer.save(tmp_path / "run")
    env = env_for(kind)
    again = et.Trainer.load(tmp_path / "run", env=env, **own(kind))
    assert dict(again._learners["policy"].algorithm) == dict(algorithm)
    torch.testing.assert_close(state_of(again), state_of(trainer), atol=0, rtol=0)
    states = [each._learners.get_state() for each in (again, trainer)]
    np.testing.assert_equal(*optree.tree_map(np.asarray, states))  # torch's optimizers have tensors
    again.train(60)
    assert moved(state_of(trainer)["policy"], state_of(again)["policy"])
    retuned = et.Trainer.load(tmp_path / "run", env=env, lr=0.5, **own(kind))
    assert retuned.train(0)["policies"]["policy"]["lr"] == 0.5


@pytest.mark.parametrize("kind", first_in_ci(WITHOUT_SEARCH, 5))
def test_its_live_and_loaded_policies_and_its_onnx_graph_agree(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path)
    live = trainer.policy(seed=1)  # it follows the training
    trainer.train(120)
    trainer.save(tmp_path / "run")
    loaded = et.load_policy(tmp_path / "run", seed=1, **own(kind))
    np.testing.assert_equal(episode(loaded, kind, True), episode(live, kind, True))
    np.testing.assert_equal(steps := episode(loaded, kind), episode(live, kind))

    live.export(tmp_path / "policy.onnx")
    inputs = {
        "obs.cue": np.array([obs["cue"] for obs, _, _ in steps]),
        "obs.more.0": np.stack([obs["more"][0] for obs, _, _ in steps]),
    }
    if actions_for(kind) != BOXES:
        masks = (np.concatenate(optree.tree_leaves(info)) for _, info, _ in steps)
        inputs["action_mask"] = np.stack(list(masks)).astype(bool)
    outputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    expected = zip(*(optree.tree_leaves(action) for _, _, action in steps), strict=True)
    for found, leaf in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(found, np.stack(leaf), atol=1e-5)


@every_kind
def test_the_command_line_and_configs_take_it(kind, cli):
    name = kind.__name__.lower() if kind in BUILT_IN else f"{kind.__module__}:{kind.__name__}"
    code = [] if kind in BUILT_IN else ["--set", f"algorithm={name}"]
    settings = {k: v for k, v in SMALL.items() if k in kind.model_fields}
    if searches(kind):
        env, settings["num_envs"] = GAME, 2
    else:
        env = "Pendulum-v1" if actions_for(kind) == BOXES else "CartPole-v1"
    if is_offline(kind):
        settings |= {"dataset": "data"}
        cli("record", env, "--episodes", 3, "--out", "data")
    settings["lr_decay"] = False
    lines = [f"{key} = {json.dumps(value)}" for key, value in {"algo": name, **settings}.items()]
    Path("own.toml").write_text("\n".join(lines))
    said = cli(
        "train", env, "--config", "own.toml", "--steps", 48, "--set", "lr=0.25", "--out", "r"
    )
    assert " ".join(["everyturn eval r", *code]) in said
    cli("resume", "r", "--steps", 48, *code)
    last = json.loads(Path("r/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["env_steps"], last["policies"]["policy"]["lr"]) == (96, 0.25)
    assert json.loads(cli("eval", "r", "--episodes", 1, "--json", *code))["episodes"] == 1
    assert "0.25" in cli("inspect", "r")
    if code:
        with pytest.MonkeyPatch.context() as patch:
            patch.delitem(sys.modules, kind.__module__)
            for command in ("eval", "resume", "export"):
                assert "--set algorithm=MODULE:CLASS" in cli(command, "r", fails=True)
            assert kind.__module__ not in sys.modules


def test_a_subclass_for_teams_adds_a_network_an_optimizer_columns_and_metrics(tmp_path):
    """As below. Its head is part of the central network, and it reads columns by member."""

    class Extended(et.QMIX):
        def data(self):
            return super().data().with_columns("one")

        def central_network(self, members, state_width):
            mixer = super().central_network(members, state_width)
            mixer.guess = nn.Linear(1, 1, bias=False)
            return mixer

        def optimizer(self, net):
            return [torch.optim.SGD(net.central.guess.parameters(), 0.2, 0.1), tk.Adam()]

        def actor(self, net):
            act = super().actor(net)
            return lambda decision: act(decision) | {"one": np.ones(len(decision))}

        def prepare(self, net, batch):
            return {"three": 3 * batch["one"], "q_of_target": batch.target.q(batch).mean()}

        def loss(self, net, batch, update):
            sixes = batch.by_member([steps["three"] for steps in batch.policies.values()]).sum(1)
            guesses = net.central.guess.weight[0].expand_as(sixes)
            error = batch.mean((guesses - sixes).square())
            return super().loss(net, batch, update) + tk.Loss(error, {"guess": guesses})

    et.Trainer(Crowd, small(Extended, max_grad_norm=None), out=tmp_path, teams="all").train(120)
    metrics = et.Trainer.load(tmp_path, env=Crowd, algorithm=Extended).train(8)["policies"]
    assert metrics["policy"]["guess"] == pytest.approx(6, abs=0.01)
    assert "q_of_target" in metrics["policy"]


@pytest.mark.parametrize("kind", [each for each in KINDS if each is not et.QMIX])
def test_a_subclass_adds_a_network_an_optimizer_columns_and_metrics(kind, tmp_path):
    """Its own head learns the number 3, which reaches the loss from the actor and `prepare`."""
    offline = is_offline(kind)

    class Extended(kind):
        def data(self):
            return super().data().with_columns(*[] if offline else ["one"])

        def network(self, spec):
            net = super().network(spec)
            net.guess = nn.Linear(1, 1, bias=False)
            return net

        def optimizer(self, net):
            return [torch.optim.SGD(net.guess.parameters(), 0.2, 0.1), super().optimizer(net)]

        def actor(self, net):
            act = super().actor(net)
            return lambda decision: act(decision) | {"one": np.ones(len(decision))}

        def prepare(self, net, batch):
            one = torch.ones_like(batch["rewards"]) if offline else batch["one"]
            return super().prepare(net, batch) | {"three": 3 * one, "rows": len(one)}

        def loss(self, net, batch, update):
            guesses = net.guess.weight[0].expand_as(batch["three"])
            error = batch.mean((guesses - batch["three"]).square())
            return super().loss(net, batch, update) + tk.Loss(error, {"guess": guesses})

    trainer = trainer_for(kind, tmp_path, small(Extended, max_grad_norm=None))
    trainer.train(600 if kind is et.MMD else 300)  # it makes one update for each rollout
    trainer.save(tmp_path / "run")
    env = env_for(kind)
    again = et.Trainer.load(tmp_path / "run", env=env, algorithm=Extended)
    momenta = (each._learners.get_state()["policy"]["optimizer"] for each in (trainer, again))
    torch.testing.assert_close(*(each["optimizers"][0]["state"] for each in momenta))
    metrics = again.train(120)["policies"]["policy"]
    assert metrics["guess"] == pytest.approx(3, abs=0.01)
    assert metrics["rows"] > 0
