"""The stored runs, and what their policies and replay buffers answer.

Folders are relative to the working directory, which holds the samples or a copy of them.
"""

import copy
import json
from dataclasses import dataclass, field

import torch
from gymnasium import spaces

import everyturn as et
from tests.release.golden import FIRST, SECOND, AtLeast, members_of, plain
from tests.release.toys import Bonus, Features, Race, Reach, stay
from tests.schedules import row_of

PPO = {"hidden": (8,), "rollout_steps": 16, "epochs": 2, "lr": 0.01}
REPLAY = {"hidden": (8,), "batch_size": 8, "learning_starts": 16, "lr": 0.01}
SEARCH = {"width": 8, "blocks": 1, "simulations": 4, "batch_size": 8, "train_every": 32}
BC = et.BC(hidden=(8,), batch_size=16)
SPREAD = "pettingzoo:mpe/simple_spread-v4"
TAG = "pettingzoo:mpe/simple_tag-v4"
TWO = {"N": 2, "max_cycles": 10}
DRAWS = 20_000  # enough to meet every step of a small buffer

drawn = []


def watch(batch):
    """A learner connector that shows what a replay buffer holds."""
    if len(batch["t"]) == DRAWS:
        drawn.append(copy.deepcopy(batch))
    return batch


@dataclass
class Run:
    env: object
    algorithm: object
    settings: dict = field(default_factory=dict)
    code: dict = field(default_factory=dict)  # the settings that loading needs again
    agents: dict = field(default_factory=lambda: {None: None})  # one for each policy's name
    own: object = None  # what loading needs again as `algorithm=`
    calls: tuple = ()  # the arguments of a `call_envs` before training
    exact: bool = True  # whether further training has to repeat the release's


_FIRST = {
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
        TAG,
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
    "central-critic": Run(SPREAD, et.PPO(**PPO, central_critic=True), {"env_args": TWO}),
    "own-model": Run("CartPole-v1", et.PPO(**PPO), code={"model": Features}),
    # The releases drew a batch from one file of a dataset at a time, and so in another order.
    "bc": Run("CartPole-v1", BC, {"dataset": "dataset-single-agent"}, exact=False),
    "run-folder": Run(
        "CartPole-v1",
        et.PPO(**PPO),
        {"out": "run-folder", "report_every": 32, "eval_every": 32, "eval_episodes": 2},
    ),
}
_SECOND = {
    "ppo-decay": Run("CartPole-v1", et.PPO(**PPO, lr_decay=True, normalize_rewards=True)),
    "mappo": Run(SPREAD, et.PPO(**PPO, central_critic=True), {"env_args": TWO, "observe_id": True}),
    "appo": Run("Pendulum-v1", et.APPO(**PPO), {"overlap": True}),
    "dqn": Run("CartPole-v1", et.DQN(**REPLAY, buffer_size=128), code={"learner": [watch]}),
    "dqn-lstm": Run("CartPole-v1", et.DQN(**REPLAY, buffer_size=128, lstm=4)),
    "sac-normalized": Run(
        "Pendulum-v1",
        et.SAC(**REPLAY, buffer_size=128, train_every=4, normalize_obs=True),
        {"env_args": {"max_episode_steps": 20}},
    ),
    "sac-hindsight": Run(Reach, et.SAC(**REPLAY, buffer_size=128, train_every=4, hindsight=0.8)),
    "qmix": Run(SPREAD, et.QMIX(**REPLAY, buffer_size=48), {"env_args": TWO}),
    "vdn": Run(SPREAD, et.QMIX(**REPLAY, buffer_size=48, mixer="vdn"), {"env_args": TWO}),
    # A search turns the least change in a value, such as another processor's, into another game.
    "alphazero": Run("everyturn:connect_four", et.AlphaZero(**SEARCH, buffer_size=64), exact=False),
    "alphazero-chance": Run(Race, et.AlphaZero(**SEARCH, buffer_size=64), exact=False),
    "bc-box-actions": Run("Pendulum-v1", BC, {"dataset": "dataset-box-actions"}, exact=False),
    "league-of-teams": Run(
        SPREAD,
        et.PPO(**PPO),
        {
            "env_args": {"N": 4, "max_cycles": 5},
            "teams": {"red": ["agent_0", "agent_1"], "blue": ["agent_2", "agent_3"]},
            "league": et.League(size=2, snapshot_every=32),
        },
    ),
    "curriculum": Run(
        Reach,
        et.PPO(**PPO),
        {"out": "curriculum", "report_every": 32, "eval_every": 32, "eval_episodes": 2},
        calls=("set_spread", 3.0),
    ),
    "own-code": Run(
        TAG,
        {
            "hunter": Bonus(**PPO, bonus=0.5),
            "prey": et.DQN(**REPLAY, buffer_size=32),
            "idle": stay,
        },
        _FIRST["several-policies"].settings,
        agents={"hunter": "adversary_0", "prey": "agent_0"},
        own={"hunter": Bonus, "idle": stay},
    ),
}
RUNS = _FIRST | _SECOND
NAMES = {FIRST: list(_FIRST), SECOND: list(_SECOND)}
FOLDERS = {FIRST: [*_FIRST, "run-folder/best"], SECOND: [*_SECOND, "curriculum/best"]}
BUFFERED = [name for name, run in RUNS.items() if "learner" in run.code]


def run_of(folder):
    return RUNS[folder.partition("/")[0]]


def repeat_calls(folder, trainer):
    """These releases stored only a description of a call."""
    if calls := run_of(folder).calls:
        trainer.call_envs(*calls)


def write(name):
    run = RUNS[name]
    torch.manual_seed(0)
    settings = run.settings if "dataset" in run.settings else run.settings | {"num_envs": 2}
    with et.Trainer(run.env, run.algorithm, **settings, **run.code) as trainer:
        repeat_calls(name, trainer)
        trainer.train(96)
        trainer.save(name)


def load(folder, **settings):
    run = run_of(folder)
    code = {"env": run.env} if callable(run.env) else {}
    code |= {"algorithm": run.own} if run.own else {}
    return et.Trainer.load(folder, **run.code, **code, **settings)


def answers(folder, saved_in=None):
    """What each policy does with the observations of some random episodes."""
    run, found = run_of(folder), {}
    with et.Runner(run.env, seed=1, env_args=run.settings.get("env_args")) as runner:
        chunks = runner.sample(12).episodes()
    for name, only in run.agents.items():
        code = {"model": run.code.get("model"), "algorithm": (run.own or {}).get(name)}
        policy = et.load_policy(saved_in or folder, name, **code)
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
    with load(folder) as trainer:
        repeat_calls(folder, trainer)
        before, after = progress(trainer.train(0)), progress(trainer.train(32))
        trainer.save(scratch)
    found = {"before": before, "after": after, "answers": answers(folder, scratch)}
    return found if run_of(folder).exact else inexact(found)


def inexact(found):
    """What stays the same even where the training differs."""
    return {"before": found["before"], "after": {"env_steps": found["after"]["env_steps"]}}


def replayed(folder, seed):
    """The importance weight of each step in the buffer, one step after resuming."""
    drawn.clear()
    every_step = {"batch_size": DRAWS, "n_step": 1, "train_every": 1, "num_envs": 1}
    with load(folder, seed=seed, **every_step) as trainer:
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
