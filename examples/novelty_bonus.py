"""PPO with a bonus from random network distillation (Burda et al. 2018).

A predictor learns to imitate a fixed random network. It errs where the agent has seldom been, and
that error is added to the reward.
"""

import copy

import gymnasium
import numpy as np
import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk


class Novelty(nn.Module):
    def __init__(self, spec, encoder):
        super().__init__()

        def tower():
            return nn.Sequential(copy.deepcopy(encoder), spec.head(encoder.width, 16, gain=1.0))

        self.fixed, self.predictor = tower().requires_grad_(False), tower()
        self.register_buffer("usual", torch.zeros(()))  # a running mean of the error

    def forward(self, batch):
        return (self.predictor(batch["inputs"]) - self.fixed(batch["inputs"])).square().mean(1)


class CuriousPPO(et.PPO):
    bonus: tk.Schedule = 0.01  # what a step of usual novelty earns

    def network(self, spec):
        net = super().network(spec)
        net.novelty = Novelty(spec, net.encoder)
        return net

    def optimizer(self, net):
        return [super().optimizer(net), tk.Adam(net.novelty.parameters(), lr=self.lr / 10)]

    def prepare(self, net, batch):
        novelty, usual = batch.next.map(net.novelty), net.novelty.usual
        usual.lerp_(novelty.mean(), 0.1 if usual else 1.0)
        rewards = batch["rewards"] + batch.scheduled["bonus"] * novelty / (usual + 1e-12)
        return super().prepare(net, batch | {"rewards": rewards}) | {"novelty": novelty.mean()}

    def loss(self, net, batch, update):
        return super().loss(net, batch, update) + batch.mean(net.novelty(batch))


class DeepSea(gymnasium.Env):
    """A diver sinks through a square grid, and at each row goes left or right (Osband et al. 2019).

    Only a diver who goes right every time finds the treasure, which pays 1. Going right costs a
    little, and which action does it differs from cell to cell.
    """

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size=20):
        self.size, self.right = size, np.random.default_rng(0).integers(2, size=(size, size))
        self.observation_space = gymnasium.spaces.Discrete(size * (size + 1) + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return 0, {}

    def step(self, action):
        right = action == self.right[self.row, self.column]
        self.row, self.column = self.row + 1, self.column + 1 if right else max(self.column - 1, 0)
        reward = (self.column == self.size) - 0.01 / self.size * right
        return self.row * self.size + self.column, reward, self.row == self.size, False, {}


def main(steps=50_000):
    for algorithm in (et.PPO(entropy=0.01), CuriousPPO(entropy=0.01)):
        trainer = et.Trainer(DeepSea, algorithm)
        trainer.train(steps)
        print(type(algorithm).__name__, "return", trainer.evaluate(episodes=1)["return"])


if __name__ == "__main__":
    main()
