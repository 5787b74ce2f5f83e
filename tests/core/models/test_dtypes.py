"""Each parameter and buffer keeps its dtype, and trains and saves in it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import everyturn as et
from everyturn import toolkit as tk
from tests.toys import LINE, QUICK, Toy, counting, network_of, target_of

BOX = spaces.Box(-1, 1, (1,))
SMALL = {"hidden": (8,), "learning_starts": 8, "batch_size": 8}


class Motley(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(1, 4).bfloat16().requires_grad_(False)
        self.scale = nn.Parameter(torch.ones(4, dtype=torch.float64) + 2**-40)
        self.fine, self.coarse = nn.Linear(4, 4).half(), nn.Linear(4, 4).bfloat16()
        self.register_buffer("turn", torch.tensor([0.6 + 0.8j]))

    def forward(self, batch):
        x = self.frozen(batch["obs"].bfloat16()) * self.scale * self.turn.imag
        return self.coarse(self.fine(x.half()).bfloat16())


class WithTorchAdam(et.PPO):
    def optimizer(self, net):
        return torch.optim.Adam(net.parameters(), self.lr, eps=1e-4)


def paying(obs=LINE, actions=None, observe=counting):
    return lambda: Toy(obs, actions, observe=observe, pay=lambda _, x: float(np.sum(x)))


def dtypes(module):
    return {name: each.dtype for name, each in module.state_dict().items()}


def require_trains_and_resumes(trainer, folder, **code):
    network = network_of(trainer)
    before = {name: x.detach().clone() for name, x in network.named_parameters()}
    trainer.train(32)
    for name, each in network.named_parameters():
        assert each.dtype == before[name].dtype
        assert each.isfinite().all()
        assert each.equal(before[name]) != each.requires_grad, name
    trainer.save(folder)
    again = et.Trainer.load(folder, **code)
    torch.testing.assert_close(network_of(again).state_dict(), network.state_dict(), rtol=0, atol=0)
    states = [each._learners["policy"].updater.get_state() for each in (trainer, again)]
    assert repr(states[0]) == repr(states[1])
    again.train(16)


@pytest.mark.parametrize(
    "algorithm",
    [et.PPO(**QUICK, lr=0.02), WithTorchAdam(**QUICK, lr=0.02), et.SAC(**SMALL, lr=0.02)],
)
def test_a_model_of_many_dtypes_trains_and_resumes(algorithm, tmp_path):
    code = {"env": paying(actions=BOX), "algorithm": algorithm, "model": Motley}
    trainer = et.Trainer(**code)
    assert dtypes(network_of(trainer).encoder.model) == dtypes(Motley())
    assert {*dtypes(network_of(trainer).actor).values()} == {torch.float32}
    require_trains_and_resumes(trainer, tmp_path, **code)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_whole_default_network_may_have_another_dtype(dtype, tmp_path):
    class Cast(et.PPO):
        def network(self, spec):
            return super().network(spec).to(dtype)

    picture, graph = spaces.Box(0, 255, (16, 16), np.uint8), spaces.Graph(BOX, BOX)
    obs = spaces.Dict(picture=picture, graph=graph, word=spaces.Discrete(2000), line=BOX)
    for space, lstm in ((BOX, 0), (obs, 2)):
        algorithm = Cast(**QUICK, lstm=lstm, lr=0.02)
        code = {"env": paying(space, BOX, None), "algorithm": algorithm}
        trainer = et.Trainer(**code, num_envs=2)
        assert {each.dtype for each in network_of(trainer).parameters()} == {dtype}
        require_trains_and_resumes(trainer, tmp_path / str(lstm), **code)


class Descending(et.Algorithm):
    """Its gradient is always 1, so Adam lowers `level` by `lr` in each update."""

    def data(self):
        return tk.Rollouts(steps=1, num_envs=1, epochs=100)

    def network(self, spec):
        net = tk.StochasticNetwork(spec)
        net.level = nn.Parameter(torch.ones((), dtype=torch.bfloat16))
        return net

    def target(self):
        return tk.Polyak(0.01)

    def loss(self, net, batch, update):
        return net.level * 1


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_steps_too_small_for_bfloat16_add_up(compile):
    # Just below 1, bfloat16 has a number every 0.0039, so each step of 0.001 alone rounds to none.
    trainer = et.Trainer(paying(), Descending(lr=0.001, hidden=()), compile=compile)
    trainer.train(1)
    assert network_of(trainer).level.dtype == target_of(trainer).level.dtype == torch.bfloat16
    assert network_of(trainer).level.item() == pytest.approx(0.9, abs=0.004)
    target = 1.0
    for update in range(1, 101):
        target += 0.01 * (1 - 0.001 * update - target)
    assert target_of(trainer).level.item() == pytest.approx(target, abs=0.004)  # 0.963


def test_a_complex_parameter_and_a_late_change_of_dtype_are_refused():
    model = Motley()
    model.scale = nn.Parameter(torch.ones(4, dtype=torch.complex64))
    model.forward = lambda batch: batch["obs"] * model.scale.real
    with pytest.raises(et.UsageError, match=r"complex parameter.*view_as_complex"):
        et.Trainer(paying(), et.PPO(**QUICK), model=model)
    trainer = et.Trainer(paying(), et.PPO(**QUICK))
    network_of(trainer).double()
    with pytest.raises(et.UsageError, match=r"must keep the shape.*and the dtype torch\.float32"):
        trainer.train(16)
