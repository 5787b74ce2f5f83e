"""Self-imitation (Oh et al. 2018): PPO also imitates the steps that earned more than it expects.

The sampler keeps the best steps so far. They are saved and restored with the run.
"""

import torch

import everyturn as et
from everyturn import toolkit as tk


class RolloutsAndBest(tk.Rollouts):
    capacity: tk.Count = 2048

    def start(self):
        super().start()
        self.best = None

    def add(self, new):
        super().add(new)
        if steps := new.batch():
            steps = tk.Batch.cat([steps, self.best] if self.best else [steps])
            self.best = steps.rows(steps["earned"].argsort(descending=True)[: self.capacity])

    def get_state(self):
        return self.best

    def set_state(self, state):
        self.best = state


class SelfImitation(et.PPO):
    imitation: tk.Positive = 0.1

    def data(self):
        return RolloutsAndBest.like(super().data(), whole_episodes=True)

    def prepare(self, net, batch):
        rewards, discounts, continues = batch["rewards"], batch["discounts"], batch["continues"]
        earned = tk.td_lambda(rewards, torch.zeros_like(rewards), discounts, continues, 1)
        return super().prepare(net, batch) | {"earned": earned}

    def learn(self, net, batches, step):
        super().learn(net, batches, step)
        sampler = batches.sampler
        step(self.imitation_loss, sampler.minibatches(sampler.best, self.minibatch_size))

    def imitation_loss(self, net, batch, update):
        excess = (net.critic.normalize(batch["earned"]) - net.value(batch)).clamp(min=0)
        gain = net.distribution(batch).log_prob(batch) * excess.detach()
        total = self.imitation * batch.mean(0.005 * excess.square() - gain)
        return tk.Loss(total, {"imitated": (excess > 0).float()})


def trainer(**settings):
    return et.Trainer("CartPole-v1", SelfImitation(), **settings)


def main(steps=60_000, seed=0):
    with trainer(seed=seed) as run:
        run.train(steps)
        print("return", run.evaluate()["return"])


if __name__ == "__main__":
    main()
