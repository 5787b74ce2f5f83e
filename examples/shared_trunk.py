"""Two policies on one trunk. Both train it, and a checkpoint holds it once."""

import tempfile

from torch import nn

import everyturn as et


class Trunk(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(29, 64), nn.ReLU())

    def forward(self, batch):
        return super().forward(batch["obs"]["observation"].float())


def main(steps=100_000):
    trainer = et.Trainer(
        "openspiel:tic_tac_toe",
        {"crosses": et.PPO(entropy=0.05), "noughts": et.PPO(entropy=0.05)},
        assign={"player_0": "crosses", "player_1": "noughts"},
        model=Trunk(),  # one module; the class would give each policy its own
    )
    trainer.train(steps // 2)
    with tempfile.TemporaryDirectory() as folder:
        trainer.save(folder)
        trainer = et.Trainer.load(folder, model=Trunk())
    trainer.train(steps // 2)
    print("wins against random", trainer.evaluate(200, opponent="random")["win_rate"])


if __name__ == "__main__":
    main()
