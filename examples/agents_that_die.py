"""Knights and archers die one by one. The rest play on, and the dead can still be paid.

It needs: pip install pymunk
"""

import everyturn as et


def main(steps=50_000):
    env = "pettingzoo:butterfly/knights_archers_zombies-v11"
    trainer = et.Trainer(env, et.PPO(entropy=0.01, central_critic=True), num_envs=4)
    metrics = trainer.train(steps)
    print(f"{metrics['env_steps']:,} ticks gave {metrics['agent_steps']:,} agent steps")
    print(trainer.evaluate(episodes=2)["returns"])


if __name__ == "__main__":
    main()
