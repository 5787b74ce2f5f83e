"""A user's module keeps its meaning in training: buffers, frozen parts and shared parts."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import everyturn as et
from tests.toys import QUICK, Crowd, Toy, target_of

PPO = et.PPO(**QUICK, lr=0)
SAC = et.SAC(learning_starts=8, batch_size=8, hidden=4)
DQN = et.DQN(learning_starts=8, batch_size=8, hidden=4, train_every=1, target_every=1)


def near_100(algorithm):
    actions = spaces.Box(-1, 1, (1,)) if isinstance(algorithm, et.SAC) else None
    return lambda: Toy(spaces.Box(99, 101, (2,)), actions)


class Counting(nn.Module):
    """It has running statistics, a buffer that it writes to, and one that it replaces."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("written", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()), persistent=False)

    def forward(self, batch):
        if self.training:
            self.written += 1
            self.replaced = self.replaced + 1
        return self.norm(batch["obs"]) / (1 + self.written + self.replaced)


@pytest.mark.parametrize("algorithm", [SAC, DQN])
def test_the_target_follows_the_buffers(algorithm):
    trainer = et.Trainer(near_100(algorithm), algorithm, model=(model := Counting()))
    trainer.train(48)
    target = target_of(trainer).encoder.model
    assert target.norm.running_mean.tolist() == pytest.approx([100, 100], abs=1)
    assert target.written == target.replaced >= model.written - 2 > 70


def test_buffers_move_in_a_compiled_update_as_they_do_eagerly():
    def buffers(compile):
        trainer = et.Trainer(near_100(SAC), SAC, model=(model := Counting()), compile=compile)
        trainer.train(20)
        return (
            dict(model.named_buffers()),
            dict(target_of(trainer).named_buffers()),
            model.norm.bias,
        )

    eager = buffers(False)
    assert eager[0]["replaced"] == 26  # two passes in each of 13 updates
    torch.testing.assert_close(buffers(True), eager, atol=1e-3, rtol=1e-3)


class Pretrained(nn.Module):
    def __init__(self, frozen=True):
        super().__init__()
        self.trunk = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).requires_grad_(not frozen)
        self.trunk.eval()
        self.head = nn.BatchNorm1d(2)

    def forward(self, batch):
        return self.head(self.trunk(batch["obs"]))


@pytest.mark.parametrize("algorithm", [SAC, DQN])
@pytest.mark.parametrize(
    "make", [Pretrained, lambda: Pretrained().eval(), lambda: Pretrained(frozen=False)]
)
def test_a_part_that_was_left_in_eval_mode_stays_there(algorithm, make):
    model = make()
    for _ in range(2):  # the second trainer gets it as the first one left it
        before = model.head.num_batches_tracked.item()
        et.Trainer(near_100(algorithm), algorithm, model=model).train(16)
        assert model.trunk[0].running_mean.tolist() == [0, 0]
        assert model.head.num_batches_tracked > before


class With(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, batch):
        return self.layer(batch["obs"])


@pytest.mark.parametrize("kind", [et.PPO, et.APPO])
@pytest.mark.parametrize(
    "make", [nn.Dropout, lambda: nn.BatchNorm1d(2), lambda: nn.TransformerEncoderLayer(2, 1, 2)]
)
def test_a_ratio_of_probabilities_needs_the_function_that_acted(kind, make):
    with pytest.raises(et.UsageError, match=r"layer 'layer.* something else"):
        et.Trainer(near_100(PPO), kind(**QUICK), model=With(make()))


def test_such_layers_may_be_off_and_a_stored_run_keeps_them(tmp_path):
    off = nn.Sequential(Pretrained().trunk, nn.Dropout(0))
    trainer = et.Trainer(near_100(PPO), PPO, model=With(off))
    assert trainer.train(16)["policies"]["policy"]["kl"] == pytest.approx(0, abs=1e-7)
    trainer.save(tmp_path)
    on = With(nn.Sequential(Pretrained().trunk, nn.Dropout()))
    assert et.Trainer.load(tmp_path, env=near_100(PPO), model=on).train(16)["env_steps"] == 32


class Trunk(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["obs"])


def test_each_policys_updates_reach_a_shared_trunk():
    def moves(*rates):
        trunk = Trunk(1, 3)
        before = trunk.weight.detach().numpy().copy()
        algorithms = {name: et.PPO(**QUICK, lr=lr) for name, lr in zip("ab", rates, strict=True)}
        et.Trainer(Crowd, algorithms, model=lambda: trunk).train(128)
        return not np.array_equal(trunk.weight.detach().numpy(), before)

    assert [moves(0.01, 0), moves(0, 0.01), moves(0, 0)] == [True, True, False]
