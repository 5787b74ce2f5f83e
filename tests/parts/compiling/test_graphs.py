"""When updates are compiled, and what becomes of one that cannot be."""

import random

import numpy as np
import pytest
import torch

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.training.learners import has_compiler
from everyturn.parts.compiling import cpp as compiling
from everyturn.parts.compiling import graphs
from tests.conformance import small, state_of
from tests.toys import QUICK, Crowd

needs_compiler = pytest.mark.skipif(not has_compiler(), reason="no C++ compiler")


@needs_compiler
def test_compiled_policies_share_a_trunk_and_step_a_torch_optimizer_as_eager_ones_do():
    class Momentum(et.DQN):
        def optimizer(self, net):
            return [torch.optim.SGD(net.actor.parameters(), self.lr, momentum=0.5), tk.Adam()]

        def target(self):
            return tk.Polyak(0.1)

    class Trunk(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["obs"])

    def trained(compile):
        torch.manual_seed(0)
        algorithms = dict.fromkeys("ab", small(Momentum))
        trainer = et.Trainer(Crowd, algorithms, model=Trunk(1, 3), compile=compile)
        trainer.train(60)
        return state_of(trainer)

    torch.testing.assert_close(trained(True), trained(False), atol=1e-4, rtol=1e-3)


@needs_compiler
@pytest.mark.parametrize(
    "leave", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, lambda _: random.random()]
)
def test_a_loss_that_is_not_pure_is_named_and_runs_eagerly(leave):
    class Peeking(et.PPO):
        pure_loss = True

        def loss(self, net, batch, update):
            return super().loss(net, batch, update).total * float(leave(batch["returns"].std()))

    trainer = et.Trainer("CartPole-v1", Peeking(**QUICK), report_every=1)
    with pytest.warns(UserWarning, match="Peeking.loss could not be compiled, so it runs eagerly"):
        assert trainer.train(10**9, lambda *_: True)["policies"]["policy"]["updates"] == 1
    with pytest.raises(et.UsageError, match=r"compile=True failed.*Peeking\.loss"):
        et.Trainer("CartPole-v1", Peeking(**QUICK), compile=True).train(128)


@needs_compiler
@pytest.mark.slow
def test_a_damaged_library_is_built_again(python, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERYTURN_CACHE", str(tmp_path))
    et.Trainer("CartPole-v1", et.PPO(hidden=()), compile=True).train(72)
    (library,) = tmp_path.iterdir()
    start = library.read_bytes()[:20_000]
    library.unlink()  # this process may still map it
    library.write_bytes(start)
    code = (
        "print(et.Trainer('CartPole-v1', et.PPO(hidden=()), compile=True).train(72)['env_steps'])"
    )
    assert python(f"import everyturn as et; {code}") == "72\n"
    assert [path.stat().st_size > 20_000 for path in tmp_path.iterdir()] == [True]


@needs_compiler
def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EVERYTURN_CACHE", str(tmp_path / "file"))
    run = compiling.compiled(lambda x: (x + 1,), [torch.zeros(2)])
    assert run([torch.ones(2)])[0].tolist() == [2, 2]


@pytest.fixture
def uncompiled(monkeypatch):
    """A graph that runs its function once when it is built, and then on each call."""

    def compiled(function, inputs):
        function(*compiling._copies(inputs))
        return lambda tensors: list(function(*tensors))

    monkeypatch.setattr(graphs, "compiled", compiled)


@needs_compiler
@pytest.mark.parametrize("first", [float, np.array, torch.tensor, lambda x: [x]])
def test_a_plain_attribute_that_changes_is_never_frozen(first, uncompiled):
    class Doubling(et.PPO):
        pure_loss = True

        def network(self, spec):
            net = super().network(spec)
            net.beta = first(1.0)
            return net

        def prepare(self, net, batch):
            net.beta *= 2
            return super().prepare(net, batch)

    trainer = et.Trainer("CartPole-v1", Doubling(**QUICK), report_every=1)
    with pytest.warns(UserWarning, match=r"runs eagerly.*\.beta has changed.*register_buffer"):
        trainer.train(10**9, lambda _, row: row["policies"]["policy"]["updates"] > 1)
    assert not trainer._learners["policy"].updater.graph
    with pytest.raises(et.UsageError, match=r"compile=True failed.*\.beta has changed"):
        et.Trainer("CartPole-v1", Doubling(**QUICK), compile=True).train(256)


@needs_compiler
def test_a_model_may_keep_what_it_last_computed(uncompiled):
    class Keeping(torch.nn.Linear):
        def forward(self, batch):
            self.last = super().forward(batch["obs"])
            return self.last

    algorithm = et.PPO(**QUICK, lstm=2)
    trainer = et.Trainer("CartPole-v1", algorithm, model=Keeping(4, 2), compile=True)
    assert trainer.train(256)["policies"]["policy"]["updates"] > 1


def test_without_a_compiler_the_default_is_eager_and_compile_true_says_so(monkeypatch):
    def mode(steps):
        trainer = et.Trainer("CartPole-v1", et.PPO())
        trainer._learners.plan(steps)
        return bool(trainer._learners["policy"].updater.graph)

    assert (mode(10_000), mode(10**8)) == (False, has_compiler())
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not mode(10**8)
    with pytest.raises(et.UsageError, match=r"needs a C\+\+ compiler"):
        et.Trainer("CartPole-v1", et.PPO(), compile=True)
