"""A small recurrent world model, whose actor learns only from imagined steps, as in Dreamer
(Hafner et al. 2020). It takes a vector as the observation, and one discrete action.
"""

import numpy as np
import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk

MEMORY, LENGTH = 16, 8
CHANGE, VALUE = 0.1, 50.0  # the usual sizes of a step in the observation, and of a return


class World(nn.Module):
    def __init__(self, spec, size, actions):
        super().__init__()
        self.choices, self.cell = actions, nn.GRUCell(size + actions, MEMORY)
        self.head = spec.head(size + actions + MEMORY, size + 2)

    def forward(self, obs, action, memory):
        """The next observation and memory, the reward, and the logit of going on."""
        seen = torch.cat([obs, nn.functional.one_hot(action, self.choices)], dim=1)
        outputs = self.head(torch.cat([seen, memory], dim=1))
        return obs + CHANGE * outputs[:, 2:], self.cell(seen, memory), *outputs[:, :2].unbind(1)


class Dreamer(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.encoder, actions = spec.encoder(), spec.require_discrete()
        self.world, width = World(spec, self.encoder.width, actions), self.encoder.width + MEMORY
        self.actor, self.critic = spec.head(width, actions, gain=0.01), spec.head(width, 1)


class WorldModel(tk.OffPolicy):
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
        for _ in range(self.horizon):
            action = net.actor(features[-1]).softmax(1).multinomial(1)[:, 0]
            obs, memory, reward, going_on = net.world(obs, action, memory)
            features.append(torch.cat([obs, memory], dim=1))
            steps.append((action, reward, self.gamma * going_on.sigmoid()))
        return torch.stack(features), *map(torch.stack, zip(*steps, strict=True))

    def agent_loss(self, net, batch, update):
        features, actions, rewards, discounts = self.imagine(net, batch)
        values = VALUE * net.critic(features.flatten(0, 1)).view(self.horizon + 1, -1)
        linked = torch.ones_like(actions, dtype=torch.bool)
        returns = tk.td_lambda(rewards, values[1:].detach(), discounts, linked, 0.95)
        reached = torch.cat([torch.ones_like(discounts[:1]), discounts[:-1]]).cumprod(0)
        logits = net.actor(features[:-1].flatten(0, 1)).unflatten(0, actions.shape)
        policy, errors = torch.distributions.Categorical(logits=logits), returns - values[:-1]
        advantages = errors.detach() / (errors.detach().std() + 1e-6)
        gain = policy.log_prob(actions) * advantages + self.entropy * policy.entropy()
        losses = reached * ((errors / VALUE).square() - gain)
        return tk.Loss(batch.mean(losses.mean(0)), {"imagined_return": returns[0]})


def trainer(**settings):
    algorithm = WorldModel(
        lr=2e-3, lr_decay=True, batch_size=128, train_every=8, normalize_obs=True
    )
    return et.Trainer("CartPole-v1", algorithm, num_envs=4, **settings)


def main(steps=30_000, seed=0):
    with trainer(seed=seed) as run:
        run.train(steps)
        print("return", run.evaluate()["return"])


if __name__ == "__main__":
    main()
