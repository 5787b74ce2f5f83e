"""A small recurrent world model, whose actor learns only from imagined steps, as in Dreamer
(Hafner et al. 2020). It takes a vector as the observation, one discrete action, and rewards from 0
to 1.

Imagination goes on past an episode's end, into states that no data constrains. So rewards and
values are bounded, and each imagined step counts only by the chance that it is reached.
"""

import numpy as np
import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk

MEMORY, LENGTH = 16, 8
CHANGE = 0.1  # the usual size of a step in the standardised observation


class World(nn.Module):
    def __init__(self, spec, size, actions):
        super().__init__()
        self.cell = nn.GRUCell(size + actions, MEMORY)
        self.register_buffer("one_hot", torch.eye(actions))
        self.head = spec.head(size + actions + MEMORY, size + 2)

    def forward(self, obs, action, memory):
        """The next observation and memory, the reward, and the logit of going on."""
        seen = torch.cat([obs, self.one_hot[action]], dim=1)
        outputs = self.head(torch.cat([seen, memory], dim=1))
        later = obs + CHANGE * outputs[:, 2:]
        return later, self.cell(seen, memory), outputs[:, 0], outputs[:, 1]


class Dreamer(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.encoder, actions = spec.encoder(), spec.require_discrete()
        self.world, width = World(spec, self.encoder.width, actions), self.encoder.width + MEMORY
        self.actor, self.critic = spec.head(width, actions, gain=0.01), spec.head(width, 1)


class WorldModel(tk.OffPolicy):
    pure_loss = True

    horizon: tk.Count = 20
    entropy: tk.Positive = 0.02

    def data(self):
        return super().data().replace(sequence_length=LENGTH).with_columns("state")

    def network(self, spec):
        return Dreamer(spec)

    def optimizer(self, net):
        return {"world": tk.Adam(net.world.parameters(), lr=3 * self.lr), "agent": tk.Adam()}

    def initial_state(self, net):
        return np.zeros(MEMORY, np.float32)

    def actor(self, net):
        @torch.no_grad()
        def act(decision):
            obs = net.encoder(decision.batch["inputs"])
            memory = torch.as_tensor(decision.state, device=obs.device)
            chosen = decision.sample(net.actor(torch.cat([obs, memory], dim=1)).numpy(force=True))
            action = torch.as_tensor(chosen["discrete"][:, 0], device=obs.device)
            return chosen | {"state": net.world(obs, action, memory)[1]}

        return act

    def learn(self, net, batches, step):
        for batch in batches:
            step(self.loss, batch, optimizer="world")
            step(self.agent_loss, batch, optimizer="agent")

    def replay(self, net, batch):
        """Each real step's observation and memory, and the model's three predictions for it."""
        obs = net.encoder(batch["inputs"]).unflatten(0, (LENGTH, -1))
        memory, found = batch["state"][: obs.shape[1]], []
        for seen, action in zip(obs, batch["discrete"].view(LENGTH, -1), strict=True):
            later, new_memory, reward, going_on = net.world(seen, action, memory)
            found.append((seen, memory, later, reward, going_on))
            memory = new_memory
        return map(torch.cat, zip(*found, strict=True))

    def loss(self, net, batch, update):
        _, _, later, reward, going_on = self.replay(net, batch)
        obs_error = ((later - net.encoder(batch["new_inputs"])) / CHANGE).square().mean(1)
        alive = (batch["discounts"] > 0).float()
        end_error = nn.functional.binary_cross_entropy_with_logits(
            going_on, alive, reduction="none"
        )
        errors = obs_error + end_error + (reward - batch["rewards"]).square()
        return tk.Loss(batch.mean(errors), {"obs_error": obs_error, "end_error": end_error})

    @torch.no_grad()
    def imagine(self, net, batch):
        """From each real step: features [H + 1, N, width], and actions, rewards and discounts."""
        obs, memory, *_ = self.replay(net, batch)
        features, steps = [torch.cat([obs, memory], dim=1)], []
        uniform = torch.rand(self.horizon, len(obs), len(net.world.one_hot), device=obs.device)
        for gumbel in -(-uniform.log()).log():
            action = (net.actor(features[-1]) + gumbel).argmax(1)
            obs, memory, reward, going_on = net.world(obs, action, memory)
            features.append(torch.cat([obs, memory], dim=1))
            steps.append((action, reward.clamp(0, 1), self.gamma * going_on.sigmoid()))
        return torch.stack(features), *map(torch.stack, zip(*steps, strict=True))

    def agent_loss(self, net, batch, update):
        features, actions, rewards, discounts = self.imagine(net, batch)
        highest = 1 / (1 - self.gamma)
        scores = net.critic(features.flatten(0, 1)).view(self.horizon + 1, -1)
        values = highest * scores.detach().sigmoid()
        linked = torch.ones_like(actions, dtype=torch.bool)
        returns = tk.td_lambda(rewards, values[1:], discounts, linked, 0.95)
        reached = torch.cat([torch.ones_like(discounts[:1]), discounts[:-1]]).cumprod(0)
        log_probs = net.actor(features[:-1].flatten(0, 1)).log_softmax(1)
        taken = log_probs.gather(1, actions.view(-1, 1)).view_as(actions)
        entropy = -(log_probs.exp() * log_probs).sum(1).view_as(actions)
        advantages = returns - values[:-1]
        spread = ((reached * advantages.square()).sum() / reached.sum()).sqrt()
        # The floor keeps noise from being magnified once every imagined episode survives.
        gain = taken * advantages / spread.clamp(min=1) + self.entropy * entropy
        errors = nn.functional.binary_cross_entropy_with_logits(
            scores[:-1], returns / highest, reduction="none"
        )
        metrics = {"imagined_return": returns[0], "entropy": entropy[0]}
        return tk.Loss(batch.mean((reached * (errors - gain)).mean(0)), metrics)


def trainer(**settings):
    algorithm = WorldModel(lr=2e-3, lr_decay=True, hidden=(32, 32), batch_size=128, train_every=16)
    return et.Trainer("CartPole-v1", algorithm, num_envs=4, **settings)


def main(steps=30_000, seed=0):
    with trainer(seed=seed) as run:
        run.train(steps)
        print("return", run.evaluate()["return"])


if __name__ == "__main__":
    main()
