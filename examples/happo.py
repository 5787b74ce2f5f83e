"""HAPPO (Kuba et al. 2022): the agents improve one after another, in a random order.

Each one's advantages are weighted by how much the policies before it have changed.
"""

import functools

import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk


class HAPPO(et.PPO):
    def data(self):
        return super().data().replace(joint=True)

    def optimizer(self, net):
        return [tk.Adam(policy.parameters(), eps=1e-5) for policy in net.policies]

    def learn(self, net, batches, step):
        batches = [batch | {"factor": torch.ones_like(batch["weights"])} for batch in batches]
        for member in step.rng.permutation(len(net.policies)).tolist():
            for _ in range(self.epochs):
                step(functools.partial(self.loss, member=member), batches, optimizer=member)
            for batch in batches:
                batch["factor"] = batch["factor"] * self.ratio(net, batch, member)

    @torch.no_grad()
    def ratio(self, net, batch, member):
        """[N]: how much likelier this policy's part of each joint action has become."""
        log_ratios = [
            net.policies[i].distribution(steps).log_prob(steps) - steps["action_logp"]
            if i == member
            else torch.zeros_like(steps["action_logp"])
            for i, steps in batch.policies.items()
        ]
        return batch.by_member(log_ratios).sum(1).exp()

    def loss(self, net, batch, update, member):
        steps = batch.policies[member]
        advantages = steps["advantages"] * batch["factor"][steps["joint_row"]]
        loss = super().loss(net.policies[member], steps | {"advantages": advantages}, update)
        return tk.Loss(loss.total, {name: steps.mean(x) for name, x in loss.metrics.items()})


class TwoHalves:
    """All get 1 if a and b take one action and c and d the other. One shared policy earns 1/8."""

    possible_agents = tuple("abcd")
    observation_spaces = dict.fromkeys(possible_agents, spaces.Discrete(1))
    action_spaces = dict.fromkeys(possible_agents, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.possible_agents, 0), {}

    def step(self, actions):
        a, b, c, d = (actions[agent] for agent in self.possible_agents)
        return {}, dict.fromkeys(actions, float(a == b != c == d)), {"__all__": True}, {}, {}


def trainer(**settings):
    algorithm = HAPPO(hidden=(16,), lr=3e-3, rollout_steps=32, epochs=5)
    return et.Trainer(TwoHalves, algorithm, assign=str, **settings)


def main(steps=8_000, seed=0):
    with trainer(seed=seed) as run:
        run.train(steps)
        print("return", run.evaluate()["return"])


if __name__ == "__main__":
    main()
