"""Two algorithms in one environment: three hunters share PPO, and the prey learns with DQN."""

import everyturn as et


def main(steps=100_000):
    trainer = et.Trainer(
        "pettingzoo:mpe/simple_tag-v4",
        {"hunter": et.PPO(entropy=0.01), "prey": et.DQN(train_every=16)},
        assign={"adversary_*": "hunter", "agent_*": "prey"},
    )
    for name, metrics in trainer.train(steps)["policies"].items():
        print(f"{name}: {metrics['agent_steps']:,} steps, return {metrics['return']:.1f}")


if __name__ == "__main__":
    main()
