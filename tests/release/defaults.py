"""The defaults that differ on purpose from those that a release pinned."""

from typing import NamedTuple


class Change(NamedTuple):
    then: str  # the line of `interface.txt`
    now: str | None  # None for a flag that has no fixed default
    undone_by: str  # what gives the old behaviour, as the changelog must show it


CHANGES = [
    Change("AlphaZero(gamma=0.98)", "AlphaZero(gamma=1.0)", "gamma=0.98"),
    Change("League(self_play=0.0)", "League(self_play=0.8)", "League(self_play=0)"),
    Change("PPO(gae_lambda=0.95)", "PPO(gae_lambda=0.92)", "gae_lambda=0.95"),
    Change("APPO(gae_lambda=0.95)", "APPO(gae_lambda=0.98)", "gae_lambda=0.95"),
    *(Change(f"{x}(log_std=-0.5)", f"{x}(log_std=-1.0)", "log_std=-0.5") for x in ("PPO", "APPO")),
    *(
        Change(f"{x}(normalize_obs=False)", f"{x}(normalize_obs=None)", "normalize_obs=False")
        for x in ("PPO", "APPO", "DQN", "QMIX", "SAC", "BC", "AlphaZero", "Algorithm")
    ),
    Change("SAC(gamma=0.99)", "SAC(gamma=0.995)", "SAC(gamma=0.99,"),
    Change("SAC(batch_size=256)", "SAC(batch_size=128)", "batch_size=256, tau"),
    Change("SAC(temperature=1.0)", "SAC(temperature=0.1)", "temperature=1,"),
    Change("SAC(tau=0.005)", "SAC(tau=0.05)", "tau=0.005"),
    Change("Trainer(late_rewards=False)", "Trainer(late_rewards=1000)", "late_rewards=False"),
    Change("Runner(late_rewards=False)", "Runner(late_rewards=1000)", "late_rewards=False"),
    Change("record(late_rewards=False)", "record(late_rewards=True)", "late_rewards=False"),
    Change("record(explore=False)", "record(explore=None)", "explore=False"),
    Change("policy.act(explore=False)", "policy.act(explore=None)", "explore=False"),
    Change("policy.act_batch(explore=False)", "policy.act_batch(explore=None)", "explore=False"),
    Change("everyturn play --explore=False", None, "--greedy"),
    Change("everyturn record --explore=False", None, "--greedy"),
]
