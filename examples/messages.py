"""Agents that exchange learned messages within a tick, as in CommNet (Sukhbaatar et al. 2016).

The column `group` says which rows act together, both when the network acts and when it learns.
"""

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import everyturn as et
from everyturn import toolkit as tk

WIDTH, WORDS, ANSWERS = 32, 8, 4


class TalkingNetwork(tk.StochasticNetwork):
    def __init__(self, spec, cut):
        super().__init__(spec)
        self.read, self.speak = nn.Linear(self.width, WIDTH), nn.Linear(WIDTH, WORDS)
        self.actor = spec.head(WIDTH + WORDS, spec.actions.logits, gain=0.01)
        self.critic, self.cut = spec.value_head(WIDTH + WORDS), cut

    def features(self, batch):
        own = self.read(super().features(batch)).tanh()
        messages, group = self.speak(own), batch["group"]
        heard = (group[:, None] == group).float() @ messages - messages
        return torch.cat([own, heard * (not self.cut)], dim=1)

    def value(self, batch, features=None):
        return self.critic(self.features(batch) if features is None else features)


class TalkingPPO(et.PPO):
    cut: bool = False  # whether the messages are lost

    def data(self):
        return super().data().replace(joint=True).with_columns("group")

    def network(self, spec):
        return TalkingNetwork(spec, self.cut)

    def loss(self, net, batch, update):
        steps = batch.policies[0]  # all agents share one policy
        loss = super().loss(net.policies[0], steps, update)
        return tk.Loss(loss.total, {name: steps.mean(x) for name, x in loss.metrics.items()})


class Secret:
    """One of three agents sees the answer. All get the share of the others who give it."""

    possible_agents = (0, 1, 2)
    observation_spaces = dict.fromkeys(possible_agents, spaces.Discrete(ANSWERS + 1))
    action_spaces = dict.fromkeys(possible_agents, spaces.Discrete(ANSWERS))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.seer, self.answer = self.rng.integers([3, ANSWERS]).tolist()
        return dict.fromkeys(self.possible_agents, ANSWERS) | {self.seer: self.answer}, {}

    def step(self, actions):
        right = [action == self.answer for agent, action in actions.items() if agent != self.seer]
        return {}, dict.fromkeys(actions, float(np.mean(right))), {"__all__": True}, {}, {}


def trainer(cut=False, **settings):
    algorithm = TalkingPPO(cut=cut, lr=3e-3, rollout_steps=32, epochs=4, minibatch_size=64)
    return et.Trainer(Secret, algorithm, **settings)


def main(steps=8_000, seed=0):
    for cut in (False, True):
        with trainer(cut, seed=seed) as run:
            run.train(steps)
            print("without" if cut else "with", "messages:", run.evaluate(1_000)["return"])


if __name__ == "__main__":
    main()
