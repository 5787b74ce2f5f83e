"""Networks and spaces past the stated limits are refused before their memory is taken."""

import sys
from pathlib import Path

import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.core.spaces.layout import DEEPEST
from tests.toys import LINE, QUICK, Toy, loaded


def nested(depth, space=LINE):
    for level in range(depth):
        space = spaces.Dict(a=space) if level % 2 else spaces.Tuple([space])
    return space


def trainer(algorithm="ppo", obs=LINE, actions=None, **settings):
    def env():
        toy = Toy(actions=actions)
        toy.observation_space = obs
        return toy

    return et.Trainer(env, algorithm, num_envs=1, **settings)


HUGE = spaces.Discrete(10**10)
TOO_LARGE = {
    "hidden": (lambda: trainer(et.PPO(hidden=(65536, 65536))), "limit is 1,000,000,000"),
    "lstm": (lambda: trainer(et.PPO(lstm=65536)), "limit is 1,000,000,000"),
    "layers": (lambda: et.PPO(hidden=[8] * 10**6), "at most 1000"),
    "batch": (lambda: et.DQN(batch_size=10**12), "10000000"),
    "observation": (lambda: trainer(obs=HUGE), "limit is 1,000,000,000"),
    "one-hot": (
        lambda: trainer(obs=HUGE, env_to_module="FlattenObservations"),
        "limit is 10,000,000",
    ),
    "bits": (lambda: trainer(obs=spaces.MultiBinary(10**10)), "limit is 10,000,000"),
    "action": (lambda: trainer("dqn", actions=HUGE), "limit is 10,000,000"),
    "random action": (lambda: et.Runner(lambda: Toy(actions=HUGE)), "limit is 10,000,000"),
    "deep observation": (lambda: trainer(obs=nested(1000)), "64 levels"),
    "deep action": (lambda: trainer(actions=nested(1000)), "64 levels"),
}


def report():
    import resource

    trainer()  # imports torch, whose address space does not count
    most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 20
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    for name, (make, message) in TOO_LARGE.items():
        with pytest.raises(et.UsageError, match=message):
            make()
        print(name)


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory with RLIMIT_AS")
def test_what_is_too_large_is_refused_within_a_gigabyte_and_seconds(python):
    assert python(f"from {__name__} import report; report()").splitlines() == list(TOO_LARGE)


def test_the_deepest_space_is_trained_stored_and_acted_on(tmp_path):
    space = nested(DEEPEST)
    deep = et.Trainer(lambda: Toy(space, space), et.PPO(**QUICK), num_envs=1)
    deep.train(4)
    assert loaded(deep, tmp_path).act(space.sample()) in space
