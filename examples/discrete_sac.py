"""SAC for one Discrete action (Christodoulou 2019), with sums over the legal actions alone."""

import torch
from torch import nn

import everyturn as et
from everyturn import toolkit as tk


class DiscreteSAC(tk.OffPolicy):
    pure_loss = True  # so that a long run compiles

    batch_size: tk.Count = 64
    train_every: tk.Count = 4
    tau: tk.Share = 0.01
    temperature: tk.Positive = 0.1
    entropy_share: tk.Share = 0.3  # the target, as a share of the most that the mask allows

    def network(self, spec):
        net = tk.StochasticNetwork(spec)  # the default actor samples from it
        net.critics = spec.head(net.width, spec.require_discrete(), copies=2)
        net.log_temperature = nn.Parameter(torch.tensor(self.temperature).log())
        return net

    def target(self):
        return tk.Polyak(self.tau)

    def loss(self, net, batch, update):
        temperature = net.log_temperature.detach().exp()

        def soft_value(policy, values):
            """[N]. Illegal actions have the probability 0."""
            return (policy.log_probs[:, 0].exp() * values).sum(1) + temperature * policy.entropy()

        with torch.no_grad():
            values = update.target.critics(update.target.features(batch.next)).amin(0)
            new_values = soft_value(net.distribution(batch.next), values)
            targets = batch["rewards"] + batch["discounts"] * new_values

        features = net.features(batch)
        values = net.critics(features)  # [2, N, n]
        errors = values.gather(2, batch["discrete"].expand(2, -1, -1)).squeeze(2) - targets
        critic_loss = batch.mean(errors.square().sum(0))

        policy = net.distribution(batch, features.detach())
        actor_loss = -batch.mean(soft_value(policy, values.detach().amin(0)))

        uniform = tk.Distribution(
            net.actions, torch.zeros_like(values[0]), batch.get("action_mask")
        )
        entropy = policy.entropy().detach()
        excess = batch.mean(entropy - self.entropy_share * uniform.entropy())
        return tk.Loss(
            critic_loss + actor_loss + net.log_temperature * excess,
            {"critic_loss": critic_loss, "entropy": entropy, "temperature": temperature},
            priorities=errors[0],
        )


def main(steps=50_000):
    trainer = et.Trainer("openspiel:tic_tac_toe", DiscreteSAC())
    trainer.train(steps)
    print("wins against random", trainer.evaluate(200, opponent="random")["win_rate"])


if __name__ == "__main__":
    main()
