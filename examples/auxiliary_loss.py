"""PPO whose features must also predict the reward. It shapes an encoder or LSTM with weights."""

import everyturn as et
from everyturn import toolkit as tk


class PredictingPPO(et.PPO):
    pure_loss = True

    reward_weight: tk.Schedule = 0.1

    def data(self):
        return super().data().with_columns("rewards")

    def network(self, spec):
        net = super().network(spec)
        net.reward = spec.head(net.width, 1)
        return net

    def loss(self, net, batch, update):
        error = batch.mean((net.reward(net.features(batch))[:, 0] - batch["rewards"]).square())
        extra = tk.Loss(update.scheduled["reward_weight"] * error, {"reward_error": error})
        return super().loss(net, batch, update) + extra


def main(steps=50_000):
    metrics = et.Trainer("Pendulum-v1", PredictingPPO(lstm=16)).train(steps)
    print("reward_error", metrics["policies"]["policy"]["reward_error"])


if __name__ == "__main__":
    main()
