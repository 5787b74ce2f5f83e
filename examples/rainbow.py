"""Rainbow (Hessel et al. 2018): a distributional, dueling, double DQN that explores with noisy
layers, and replays prioritized n-step returns.
"""

import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk


class NoisyLinear(nn.Linear):
    """Each weight has a learned deviation. The noise is factorised, and drawn anew for each row."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight_std = nn.Parameter(torch.full_like(self.weight, 0.5 / inputs**0.5))
        self.bias_std = nn.Parameter(torch.full_like(self.bias, 0.5 / inputs**0.5))

    def forward(self, x, noisy):
        mean = super().forward(x)
        if not noisy:
            return mean
        before, after = (n.sign() * n.abs().sqrt() for n in map(torch.randn_like, (x, mean)))
        return mean + after * nn.functional.linear(x * before, self.weight_std, self.bias_std)


class RainbowNetwork(nn.Module):
    def __init__(self, spec, width, atoms):
        super().__init__()
        self.encoder, outputs = spec.encoder(), (spec.require_discrete() + 1) * len(atoms)
        self.first = nn.Linear(self.encoder.width, width)
        self.second, self.last = NoisyLinear(width, width), NoisyLinear(width, outputs)
        self.register_buffer("atoms", atoms)

    def forward(self, batch, noisy):
        """[N, actions, atoms]: the log-probability of each return."""
        hidden = self.second(self.first(self.encoder(batch["inputs"])).relu(), noisy).relu()
        outputs = self.last(hidden, noisy).unflatten(1, (-1, len(self.atoms)))
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return (value + advantages - advantages.mean(1, keepdim=True)).log_softmax(2)

    def q(self, batch, noisy):
        return tk.masked(self(batch, noisy).exp() @ self.atoms, batch.get("action_mask"))


class Rainbow(tk.OffPolicy):
    n_step: tk.Count = 5
    prioritized: bool = True
    batch_size: tk.Count = 128
    lowest: float = 0.0  # of the returns
    highest: float = 100.0
    atoms: tk.Count = 51
    target_every: tk.Count = 100

    def network(self, spec):
        atoms = torch.linspace(self.lowest, self.highest, self.atoms)
        return RainbowNetwork(spec, self.hidden[0], atoms)

    def target(self):
        return tk.PeriodicCopy(self.target_every)

    def actor(self, net):
        @torch.no_grad()
        def act(decision):
            return decision.epsilon_greedy(net.q(decision.batch, noisy=decision.explore), 0)

        return act

    def loss(self, net, batch, update):
        rows, atoms = torch.arange(len(batch["rewards"])), net.atoms
        with torch.no_grad():
            best = net.q(batch.next, noisy=False).argmax(1)
            later = update.target(batch.next, noisy=False)[rows, best].exp()
            moved = batch["rewards"][:, None] + batch["discounts"][:, None] * atoms
            distances = (moved.clamp(self.lowest, self.highest)[:, :, None] - atoms).abs()
            shares = (1 - distances / (atoms[1] - atoms[0])).clamp(min=0)
            targets = (later[:, None] @ shares)[:, 0]
        errors = -(targets * net(batch, noisy=True)[rows, batch["discrete"][:, 0]]).sum(1)
        return tk.Loss(batch.mean(errors), {"loss": errors}, priorities=errors)


def trainer(**settings):
    algorithm = Rainbow(lr=2e-3, lr_decay=True, train_every=8, normalize_obs=True)
    return et.Trainer("CartPole-v1", algorithm, num_envs=8, **settings)


def main(steps=80_000, seed=0):
    with trainer(seed=seed) as run:
        run.train(steps)
        print("return", run.evaluate()["return"])


if __name__ == "__main__":
    main()
