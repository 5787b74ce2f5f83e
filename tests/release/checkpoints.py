"""The stored runs, and what their policies and replay buffers answer.

Folders are relative to the working directory, which holds the samples or a copy of them.
"""

import copy
import json
from dataclasses import dataclass, field

import torch
from gymnasium import spaces

import everyturn as et
from tests.release.golden import AtLeast, members_of, plain
from tests.schedules import row_of

PPO = {"hidden": (8,), "rollout_steps": 16, "epochs": 2, "lr": 0.01}
REPLAY = {"hidden": (8,), "batch_size": 8, "learning_starts": 16, "lr": 0.01}
DRAWS = 20_000  # enough to meet every step of a small buffer


class Features(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6))

    def forward(self, batch):
        return self.layers(batch["obs"])


drawn = []


def watch(batch):
    """A learner connector that shows what a replay buffer holds."""
    if len(batch["t"]) == DRAWS:
        drawn.append(copy.deepcopy(batch))
    return batch


@dataclass
class Run:
    env: str
    algorithm: object
    settings: dict = field(default_factory=dict)
    code: dict = field(default_factory=dict)  # the settings that loading needs again
    agents: dict = field(default_factory=lambda: {None: None})  # one for each policy's name


RUNS = {
    "ppo": Run("CartPole-v1", et.PPO(**PPO, normalize_obs=True, normalize_rewards=True)),
    "ppo-box-actions": Run("Pendulum-v1", et.PPO(**PPO)),
    "lstm": Run("CartPole-v1", et.PPO(**PPO, lstm=4, sequence_length=4)),
    "dqn-prioritized": Run(
        "CartPole-v1",
        et.DQN(**REPLAY, buffer_size=40, prioritized=True, n_step=3, target_every=5),
        {"views": {"frames": et.View("obs", shift=[-2, -1]), "last": et.View("actions", shift=-1)}},
        {"learner": [watch]},
    ),
    "dqn-turns": Run(
        "openspiel:tic_tac_toe", et.DQN(**REPLAY, buffer_size=128), code={"learner": [watch]}
    ),
    "sac": Run(
        "Pendulum-v1",
        et.SAC(**REPLAY, buffer_size=128, train_every=4),
        {"env_args": {"max_episode_steps": 20}},
        {"learner": [watch]},
    ),
    "several-policies": Run(
        "pettingzoo:mpe/simple_tag-v4",
        {"hunter": et.PPO(**PPO), "prey": et.DQN(**REPLAY, buffer_size=32), "idle": "random"},
        {
            "assign": {"adversary_0": "hunter", "adversary_1": "idle", "agent_*": "prey"},
            "env_args": {"num_adversaries": 2, "num_obstacles": 0, "max_cycles": 10},
        },
        agents={"hunter": "adversary_0", "prey": "agent_0"},
    ),
    "league": Run(
        "openspiel:kuhn_poker", et.PPO(**PPO), {"league": et.League(size=2, snapshot_every=32)}
    ),
    "central-critic": Run(
        "pettingzoo:mpe/simple_spread-v4",
        et.PPO(**PPO, central_critic=True),
        {"env_args": {"N": 2, "max_cycles": 10}},
    ),
    "own-model": Run("CartPole-v1", et.PPO(**PPO), code={"model": Features}),
    "bc": Run(
        "CartPole-v1", et.BC(hidden=(8,), batch_size=16), {"dataset": "dataset-single-agent"}
    ),
    "run-folder": Run(
        "CartPole-v1",
        et.PPO(**PPO),
        {"out": "run-folder", "report_every": 32, "eval_every": 32, "eval_episodes": 2},
    ),
}
FOLDERS = [*RUNS, "run-folder/best"]
BUFFERED = [name for name, run in RUNS.items() if "learner" in run.code]


def run_of(folder):
    return RUNS[folder.partition("/")[0]]


def write(name):
    run = RUNS[name]
    torch.manual_seed(0)
    with et.Trainer(run.env, run.algorithm, num_envs=2, **run.settings, **run.code) as trainer:
        trainer.train(96)
        trainer.save(name)


def answers(folder, saved_in=None):
    """What each policy does with the observations of some random episodes."""
    run, found = run_of(folder), {}
    with et.Runner(run.env, seed=1, env_args=run.settings.get("env_args")) as runner:
        chunks = runner.sample(12).episodes()
    for name, only in run.agents.items():
        policy = et.load_policy(saved_in or folder, name, model=run.code.get("model"))
        found[name] = said = []
        for chunk in chunks:
            policy.reset()
            for agent, member in sorted(members_of(chunk).items()):
                for obs in member.get_observations(slice(0, len(member))):
                    if only in (None, agent):
                        discrete = isinstance(policy.action_space, spaces.Discrete)
                        odds = policy.probabilities(obs, agent) if discrete else None
                        said.append([odds, policy.act(obs, agent)])
    return found


def progress(metrics):
    """A row of metrics without its times and its evaluation."""
    counts = ("env_steps", "agent_steps", "episodes", "return", "episode_length")
    return {
        **{name: metrics[name] for name in counts},
        "policies": {name: AtLeast(each) for name, each in metrics["policies"].items()},
        "league": AtLeast(metrics.get("league", {})),
    }


def resumed(folder, scratch):
    """The metrics before and after some more training, which reads optimisers and targets."""
    with et.Trainer.load(folder, **run_of(folder).code) as trainer:
        before, after = progress(trainer.train(0)), progress(trainer.train(32))
        trainer.save(scratch)
    return {"before": before, "after": after, "answers": answers(folder, scratch)}


def replayed(folder, seed):
    """The importance weight of each step in the buffer, one step after resuming."""
    drawn.clear()
    every_step = {"batch_size": DRAWS, "n_step": 1, "train_every": 1, "num_envs": 1}
    with et.Trainer.load(folder, seed=seed, **every_step, **run_of(folder).code) as trainer:
        trainer.train(1)
    batch, run = drawn[0], run_of(folder)
    seen = ["obs", *run.settings.get("views", ()), *{"action_mask"} & batch.keys()]
    names = [*seen, *(f"new_{name}" for name in seen), "actions", "rewards", "discounts"]
    names += ["terminateds", "truncateds", "durations", "t", "agent_id", "eps_id"]
    rows = {index: row for row, index in enumerate(batch["indexes"].tolist())}.values()
    return {
        json.dumps(plain([row_of(batch[name], row) for name in names]), sort_keys=True): float(
            batch["weights"][row]
        )
        for row in rows
    }
