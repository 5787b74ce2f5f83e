"""TD3 (Fujimoto et al. 2018): twin critics, a smoothed target action, and a delayed actor.

From this folder, it also trains with: everyturn train Pendulum-v1 --algo td3:TD3
"""

import numpy as np
import torch

import everyturn as et
from everyturn import toolkit as tk


class TD3Network(tk.Network):
    def __init__(self, spec):
        size = spec.require_bounded()
        super().__init__(spec, outputs=size)
        self.critics = spec.head(self.width + size, 1, copies=2)
        self.scale = spec.return_scale()  # so that the rewards may have any units

    def pi(self, features, batch):
        return self.outputs_from(features, batch).tanh()

    def q(self, features, actions, frozen=False):
        """[2, N]. With `frozen`, gradients pass through the critics and leave them as they are."""
        return self.scale(self.critics(torch.cat([features, actions], dim=1), frozen).squeeze(2))


class TD3(tk.OffPolicy):
    pure_loss = True  # so that a long run compiles

    tau: tk.Share = 0.005
    policy_delay: tk.Count = 2
    exploration: tk.Schedule = 0.1  # the deviation of the noise on actions
    smoothing: tk.Share = 0.2  # and of that on the target's actions
    smoothing_limit: tk.Share = 0.5

    def data(self):
        return super().data().with_columns("noise")

    def network(self, spec):
        return TD3Network(spec)

    def optimizer(self, net):
        # The actor has its own, which stands still in the updates that leave out its loss.
        return [tk.Adam(net.actor.parameters()), tk.Adam()]

    def target(self):
        return tk.Polyak(self.tau, every=self.policy_delay)

    def loss(self, net, batch, update):
        net.scale.observe(batch)
        with torch.no_grad():
            target, limit = update.target, self.smoothing_limit
            features = target.features(batch.next)
            noise = (self.smoothing * batch["noise"]).clamp(-limit, limit)
            actions = (target.pi(features, batch.next) + noise).clamp(-1, 1)
            values = target.q(features, actions).amin(0)
            targets = batch["rewards"] + batch["discounts"] * values

        features = net.features(batch)
        errors = (net.q(features, batch["continuous"]) - targets) / net.scale.deviation
        critic_loss = batch.mean(errors.square().sum(0))
        loss = tk.Loss(critic_loss, {"critic_loss": critic_loss}, priorities=errors[0])

        if update.every(self.policy_delay):
            features = features.detach()
            values = net.q(features, net.pi(features, batch), frozen=True)[0]
            actor_loss = -batch.mean(net.scale.normalize(values))
            loss += tk.Loss(actor_loss, {"actor_loss": actor_loss})
        return loss

    def actor(self, net):
        def act(decision):
            if decision.explore and decision.scheduled["warm_up"]:
                return decision.uniform()
            actions = np.tanh(decision.outputs)
            if decision.explore:
                noise = decision.rng.normal(0, decision.scheduled["exploration"], actions.shape)
                actions = (actions + noise).clip(-1, 1)
            return {"continuous": actions}

        return act


def main(steps=20_000):
    trainer = et.Trainer("Pendulum-v1", TD3())
    trainer.train(steps)
    print("return", trainer.evaluate(episodes=10)["return"])


if __name__ == "__main__":
    main()
