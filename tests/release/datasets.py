"""The stored datasets, and what they hold."""

import numpy as np
from gymnasium import spaces

import everyturn as et
from tests.release.golden import columns_of, contents_of, members_of
from tests.release.rollouts import choose, swing
from tests.schedules import Schedules

NAMES = ["dataset-box-actions", "dataset-turns", "dataset-schedules"]


def write(folder):
    et.record("Pendulum-v1", folder / NAMES[0], 4, policy=swing, env_args={"max_episode_steps": 9})
    et.record("openspiel:kuhn_poker", folder / NAMES[1], 3, policy=choose)
    runner = et.Runner(Schedules(6, nested=True, masks="info"), num_envs=2, late_rewards=False)
    chunks = [chunk for steps in (7, 12) for chunk in runner.sample(steps).episodes()]
    et.write_dataset([*game_in_two_chunks(), *chunks], folder / NAMES[2])


def game_in_two_chunks():
    """Two pairs of spaces, with open steps, lookback, and delayed and stray rewards."""
    line = spaces.Box(-9, 9, (1,))
    game = et.MultiAgentEpisode(
        "game",
        observation_space={"ann": spaces.Discrete(9), "bob": spaces.Dict(at=line)},
        action_space={"ann": spaces.Discrete(3), "bob": line},
    )
    at = [{"at": np.float32([place])} for place in range(3)]
    game.add_env_reset(observations={"ann": 0}, infos={"ann": {"note": "é"}})
    game.add_env_step({"ann": 1}, {"ann": 2}, {"ann": 0.5, "bob": 7.0})  # Bob has not acted yet
    game.add_env_step({"bob": at[0]}, {"ann": 1}, {"ann": 1.0})
    game.add_env_step({"bob": at[1]}, {"bob": np.float32([0.25])}, {"ann": 2.0, "bob": -1.0})
    rest = game.cut(len_lookback_buffer=2)
    rest.add_env_step({"ann": 2}, {"bob": np.float32([-3])}, {"ann": 4.0})
    rest.add_env_step({"bob": at[2]}, {"ann": 0}, {"bob": 3.0}, terminateds={"bob": True})
    rest.add_env_step({"ann": 3}, {}, {"bob": 5.0})  # Bob has left
    rest.add_env_step({}, {"ann": 1}, {"ann": 0.25})
    rest.custom_data["round"] = 2
    return game, rest


def described(space):
    """The text of a `Box` depends on the version of NumPy."""
    if isinstance(space, spaces.Dict):
        return {key: described(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return [described(part) for part in space]
    return [space.low, space.high, str(space.dtype)] if hasattr(space, "low") else str(space)


def held(folder):
    dataset, numbers = et.read_dataset(folder), {}
    return {
        "facts": [len(dataset), dataset.agent_steps, dataset.env_id],
        "spaces": [[described(each) for each in pair] for pair in dataset.spaces],
        "chunks": [
            {
                "id": chunk.id_,
                "custom_data": chunk.custom_data,
                "getters": contents_of(chunk, numbers),
                "batches": {
                    agent: columns_of(et.to_batch([chunk], agent_ids=[agent]), numbers)
                    for agent, member in members_of(chunk).items()
                    if len(member)
                },
            }
            for chunk in dataset
        ],
    }
