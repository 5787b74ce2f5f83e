"""Learning on a GPU agrees with the CPU. It needs only the core dependencies and pytest."""

import pickle

import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from torch import nn

import everyturn as et
from everyturn.parts.cluster.plans import pickled
from examples.novelty_bonus import CuriousPPO
from examples.td3 import TD3
from tests.conformance import assert_learned_alike, env_for, small, state_of
from tests.drawn_spaces import EVERYTHING, value_at
from tests.toys import Crowd, Toy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class SteppedInTorch(et.DQN):
    def optimizer(self, net):
        return torch.optim.SGD(net.parameters(), self.lr, momentum=0.5)


ALGORITHMS = {
    "ppo": small(et.PPO, entropy=0.1, lr=[(0, 0.01), (199, 0)]),  # with a ragged MultiDiscrete
    "ppo-lstm": small(et.PPO, lstm=4, sequence_length=4),
    "dqn": small(et.DQN, prioritized=True),
    "dqn-lstm": small(et.DQN, lstm=4, sequence_length=4),
    "qmix": small(et.QMIX, lstm=4, sequence_length=4, prioritized=True),
    "sac": small(et.SAC, tau=0.1),
    "bc": small(et.BC),
    "td3": small(TD3),
    "bonus": small(CuriousPPO),
    "torch-optimizer": small(SteppedInTorch),
}
LAST = f"cuda:{max(torch.cuda.device_count() - 1, 0)}"


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def trained(tmp_path):
    def train(name, **settings):
        algorithm = ALGORITHMS[name]
        if name == "bc":
            pytest.importorskip("pyarrow")
            if not (tmp_path / "data").exists():
                et.record(env_for(type(ALGORITHMS[name])), tmp_path / "data", 30)
        source = {"dataset": tmp_path / "data"} if name == "bc" else {"num_envs": 3}
        trainer = et.Trainer(env_for(type(ALGORITHMS[name])), algorithm, **source, **settings)
        trainer.train(81)
        return trainer

    return train


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_updates_on_the_gpu_equal_those_on_the_cpu(name, graph, trained):
    """On the last GPU, which is not the current one where there are several."""
    on_gpu = trained(name, device=LAST, compile=graph)
    assert bool(on_gpu._learners["policy"].updater.graph) == graph
    assert_learned_alike(trained(name, compile=False), on_gpu)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_sets_pointers_and_dependent_actions_learn_as_on_the_cpu(graph):
    def trained(**settings):
        actions = spaces.Dict(node=spaces.Discrete(4), force=spaces.Box(-1, 1, (1,)))
        space = spaces.Dict(EVERYTHING.spaces | {"menu": spaces.Sequence(spaces.Discrete(3))})

        def env():
            return Toy(space, actions, 6, lambda t: value_at(EVERYTHING, t) | {"menu": (0, t % 3)})

        settings |= {"pointer": "menu", "action_order": ["node", "force"], "num_envs": 3}
        trainer = et.Trainer(env, ALGORITHMS["ppo"], **settings)
        trainer.train(81)
        return trainer

    assert_learned_alike(trained(compile=False), trained(device=LAST, compile=graph))


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "td3"])
def test_a_compiled_update_on_the_cpu_equals_a_cuda_graph(name, trained):
    assert_learned_alike(trained(name, compile=True), trained(name, device="cuda", compile=True))


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("name", ["ppo-lstm", "sac", "td3", "torch-optimizer"])
def test_a_checkpoint_moves_between_devices(name, first, second, trained, tmp_path):
    trainer, run = trained(name, device=first), tmp_path / "run"
    trainer.save(run)
    code = {"algorithm": ALGORITHMS[name]}
    stayed, moved = (
        et.Trainer.load(run, env=env_for(type(ALGORITHMS[name])), device=each, **code)
        for each in (first, second)
    )
    torch.testing.assert_close(state_of(moved), state_of(trainer), atol=0, rtol=0)
    stayed.train(36), moved.train(36)
    assert_learned_alike(stayed, moved)
    obs, info = env_for(type(ALGORITHMS[name]))().reset(seed=0)
    live, loaded = trainer.policy(), et.load_policy(run, **code)
    actions = [each.act(obs, info=info) for each in (live, loaded)]
    leaves = (np.hstack(optree.tree_leaves(each)) for each in actions)
    np.testing.assert_allclose(*leaves, atol=1e-4)


class Trunk(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["obs"])


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_a_shared_trunk_and_a_league_on_the_gpu(graph):
    def state(**settings):
        torch.manual_seed(0)
        algorithms, league = dict.fromkeys("ab", small(et.PPO)), et.League(snapshot_every=24)
        settings |= {"model": Trunk(1, 3), "league": league, "num_envs": 2}
        trainer = et.Trainer(Crowd, algorithms, **settings)
        trainer.train(96)
        return state_of(trainer)

    torch.testing.assert_close(state(device="cuda", compile=graph), state(), atol=2e-4, rtol=1e-3)


def test_a_model_on_the_gpu_reaches_a_worker_on_the_cpu():
    model = nn.Sequential(Trunk(1, 3), nn.BatchNorm1d(3).eval())
    et.Trainer(Crowd, small(et.PPO), model=model, device="cuda").train(96)
    sent = pickle.loads(pickled(model))
    assert {each.device.type for each in sent.state_dict().values()} == {"cpu"}
    torch.testing.assert_close(sent.state_dict(), model.state_dict(), check_device=False)
