"""Attention over the episode so far. The actor's state is a cache of keys and values.

The loss computes them again from whole episodes, so no step stores the cache.
"""

import gymnasium
import numpy as np
import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk

WIDTH, DELAY = 16, 50


class AttentionNetwork(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.encoder, self.actions = spec.encoder(), spec.actions
        self.read = nn.Linear(self.encoder.width, 4 * WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = spec.head(2 * WIDTH, spec.require_discrete() + 1, gain=0.01)

    def parts(self, inputs):
        """Each step's own features, query, key and value, all [N, WIDTH]."""
        return self.read(self.encoder(inputs)).chunk(4, dim=1)

    def attend(self, own, queries, keys, values, visible):
        """Logits and values [S, Q, n + 1], for Q queries of each of S episodes."""
        heard = nn.functional.scaled_dot_product_attention(queries, keys, values, visible)
        return self.head(torch.cat([own, self.norm(heard)], dim=2).flatten(0, 1)).view(
            *own.shape[:2], -1
        )


class AttentionAgent(et.Algorithm):
    """A policy gradient on Monte Carlo returns, for episodes of up to `length` steps."""

    length: tk.Count = 64

    def data(self):
        return tk.Rollouts(
            steps=self.length,
            minibatch_size=8 * self.length,
            epochs=2,
            whole_episodes=True,
            sequences=True,
            sequence_length=self.length,
            columns="t",
        )

    def network(self, spec):
        return AttentionNetwork(spec)

    def initial_state(self, net):
        return {name: np.zeros((self.length, WIDTH), np.float32) for name in ("keys", "values")}

    def actor(self, net):
        @torch.no_grad()
        def act(decision):
            batch, rows = decision.batch, torch.arange(len(decision))
            own, query, key, value = (each.cpu() for each in net.parts(batch["inputs"]))
            cache = {name: torch.from_numpy(each) for name, each in decision.state.items()}
            t = batch["t"].cpu()
            cache["keys"][rows, t], cache["values"][rows, t] = key, value
            visible = torch.arange(self.length) <= t[:, None, None]
            parts = own[:, None], query[:, None], cache["keys"], cache["values"], visible
            outputs = net.attend(*(each.to(batch["t"].device) for each in parts))
            return decision.sample(outputs[:, 0, :-1].numpy(force=True)) | {"state": cache}

        return act

    def prepare(self, net, batch):
        rewards, discounts, continues = batch["rewards"], batch["discounts"], batch["continues"]
        return {
            "returns": tk.td_lambda(rewards, torch.zeros_like(rewards), discounts, continues, 1)
        }

    def loss(self, net, batch, update):
        parts = (x.view(self.length, -1, WIDTH).transpose(0, 1) for x in net.parts(batch["inputs"]))
        visible = batch["t"].new_ones(self.length, self.length, dtype=torch.bool).tril()
        outputs = net.attend(*parts, visible).transpose(0, 1).flatten(0, 1)
        policy = tk.Distribution(net.actions, outputs[:, :-1], batch.get("action_mask"))
        errors = batch["returns"] - outputs[:, -1]
        gain = errors.detach() * policy.log_prob(batch) + 0.05 * policy.entropy()
        return batch.mean(0.5 * errors.square() - gain)


class Recall(gymnasium.Env):
    """The first observation is a cue, 0 or 1. Repeating it 50 steps later pays 1."""

    observation_space = gymnasium.spaces.Discrete(4)  # 2 while it waits, and 3 when it is asked
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        asked, self.t = self.t == DELAY, self.t + 1
        return 2 + (self.t == DELAY), float(asked and action == self.cue), asked, False, {}


def trainer(**settings):
    return et.Trainer(Recall, AttentionAgent(lr=3e-3, gamma=0.5, hidden=(32,)), **settings)


def main(steps=60_000, seed=0):
    with trainer(seed=seed) as run:
        run.train(steps)
        print("return", run.evaluate(200)["return"])


if __name__ == "__main__":
    main()
