"""The rarer forms of each protocol: flags, infos, masks, states, wrappers and game objects."""

from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pyspiel
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from pettingzoo.utils.wrappers import MultiEpisodeEnv

import everyturn as et
from tests.toys import QUICK, Toy


class Pair(gymnasium.Env):
    """Two agents in the dict protocol. `last` replaces parts of what the second step returns."""

    possible_agents = ("a", "b")

    def __init__(self, **last):
        self.last = last

    def get_observation_space(self, agent):
        return spaces.Discrete(9)

    def get_action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        self.t += 1
        result = {
            "obs": dict.fromkeys(actions, self.t),
            "rewards": dict.fromkeys(actions, 1.0),
            "terminateds": {"__all__": self.t == 2},
            "truncateds": {},
            "infos": {agent: {"t": self.t, "action_mask": np.int8([1, 0])} for agent in actions},
        }
        return tuple((result | self.last if self.t == 2 else result).values())


def first_episode(env, steps=2):
    return et.Runner(env).sample(steps).episodes()[0]


def test_an_agents_own_truncation_outranks_termination_for_all():
    batch = et.Runner(partial(Pair, truncateds={"a": True})).sample(2).batch()
    assert batch["agent_id"].tolist() == ["a", "a", "b", "b"]
    assert batch["truncateds"].tolist() == [False, True, False, False]
    assert batch["terminateds"].tolist() == [False, False, False, True]


def test_a_reward_of_none_is_no_reward():
    episode = first_episode(partial(Pair, rewards={"a": None, "b": 3}))
    assert episode.get_rewards() == {"a": [1, 0], "b": [1, 3]}


@pytest.mark.parametrize("terminateds", [{"__all__": True}, {"a": True, "b": True}])
def test_a_final_info_is_kept_without_a_final_observation(terminateds):
    infos = {"a": {"won": True}, "__common__": {"score": 7}}
    env = partial(Pair, obs={}, infos=infos, terminateds=terminateds)
    episode = first_episode(env)
    last = episode.get_infos(-1)
    assert [last[agent].pop("action_mask").tolist() for agent in "ab"] == [[1, 0], [1, 0]]
    common = {"__common__": {"score": 7}}
    assert last == {"a": {"won": True, **common}, "b": common}
    assert episode.agent_episodes["a"].get_infos(-2)["t"] == 1


def test_a_parallel_environments_final_info_is_kept_without_a_final_observation():
    class Blind(BaseParallelWrapper):
        def step(self, actions):
            *result, _ = super().step(actions)
            return {}, *result[1:], {"player_0": {"won": True}}

    env = lambda: Blind(pettingzoo.make("parallel", "classic/rps-v2", max_cycles=1))  # noqa: E731
    assert first_episode(env, 1).get_infos(-1)["player_0"] == {"won": True}


@pytest.mark.parametrize("state", [3, "calm", {"wind": 2}, None])
def test_an_environment_may_have_its_own_info_called_global_state(state):
    episode = first_episode(partial(Toy, info=lambda t: {"global_state": state} if t else {}))
    assert episode.get_infos() == [{}, {"global_state": state}, {"global_state": state}]


class Flagging(gymnasium.Wrapper):
    def __init__(self, place, flag):
        super().__init__(Toy())
        self.place, self.flag = place, flag

    def step(self, action):
        result = list(super().step(action))
        result[self.place] = self.flag
        return tuple(result)


@pytest.mark.parametrize("flag", [{"agent": False}, "False", [False], 0.5, np.nan, np.zeros(2)])
def test_a_flag_that_is_no_boolean_is_refused_in_every_protocol(flag):
    class Turns(BaseWrapper):
        def last(self, observe=True):
            obs, reward, _, truncated, info = super().last(observe)
            return obs, reward, flag, truncated, info

    class Together(BaseParallelWrapper):
        def step(self, actions):
            obs, rewards, terminateds, _, infos = super().step(actions)
            return obs, rewards, terminateds, {"player_1": flag}, infos

    class Many(VectorWrapper):
        def step(self, actions):
            obs, rewards, _, truncated, infos = super().step(actions)
            return obs, rewards, [flag], truncated, infos

    rps = partial(pettingzoo.make, id="classic/rps-v2")
    messages = {
        "'agent' at step 1 .* terminated is": lambda: Flagging(2, flag),
        "'agent' at step 1 .* truncated is": lambda: Flagging(3, flag),
        "'b' at step 2 .* terminated is": lambda: Pair(terminateds={"b": flag}),
        "'__all__' at step 2 .* truncated is": lambda: Pair(truncateds={"__all__": flag}),
        "'player_0' at step 0 .* terminated is": lambda: Turns(rps("aec")),
        "'player_1' at step 1 .* truncated is": lambda: Together(rps("parallel")),
        "vector environment's terminated is": lambda: Many(SyncVectorEnv([Toy])),
    }
    for message, env in messages.items():
        with pytest.raises(et.UsageError, match=f"{message} .*not True or False"):
            et.Runner(env).sample(2)


@pytest.mark.parametrize("flag", [1, 1.0, np.True_, np.int8(1), np.array([True]), 0, None])
def test_zero_and_one_count_as_flags(flag):
    batch = et.Runner(lambda: Flagging(2, flag)).sample(2).batch()
    assert batch["terminateds"].tolist() == [bool(flag)] * 2


@pytest.mark.parametrize("mistake", [lambda env: env.possition, lambda env: len(env.t)])
def test_an_error_inside_state_reaches_the_user(mistake):
    class Mistaken(Pair):
        state = mistake

    with pytest.raises((AttributeError, TypeError), match=r"possition|has no len"):
        et.Trainer(Mistaken, et.PPO(central_critic=True, **QUICK))


@pytest.mark.parametrize("name", ["classic/rps-v2", "classic/tictactoe-v3"])
def test_a_game_without_a_state_still_gets_a_central_critic(name):
    trainer = et.Trainer(f"pettingzoo:{name}", et.PPO(central_critic=True, **QUICK), num_envs=1)
    assert trainer.train(16)["env_steps"] == 16


def first_free_cell(agent, obs):
    return int(np.flatnonzero(obs["action_mask"])[0])


@pytest.mark.parametrize(
    "wrap", [partial(MultiEpisodeEnv, num_episodes=2), turn_based_aec_to_parallel]
)
def test_pettingzoos_wrappers_give_the_steps_of_the_bare_game(wrap):
    game = partial(pettingzoo.make, "aec", "classic/tictactoe-v3")
    bare, wrapped = (
        et.Runner(env, first_free_cell).sample(30).batch() for env in (game, lambda: wrap(game()))
    )
    assert bare["terminateds"].sum() == 8  # four games of seven moves
    for name in ("agent_id", "t", "actions", "rewards", "terminateds", "durations", "action_mask"):
        assert wrapped[name].tolist() == bare[name].tolist()


def test_a_multi_agent_environment_may_come_from_gymnasium_make(monkeypatch):
    class Spaced(Pair):  # Gymnasium's checker wants these
        observation_space = action_space = spaces.Dict(a=spaces.Discrete(9), b=spaces.Discrete(9))

    for spec in EnvSpec("Pair-v0", Pair), EnvSpec("Spaced-v0", Spaced):
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for env in "Pair-v0", lambda: gymnasium.make("Spaced-v0"):
        assert first_episode(env).get_rewards() == {"a": [1, 1], "b": [1, 1]}
    limited = et.Runner("Pair-v0", env_args={"max_episode_steps": 1}).sample(1).batch()
    assert limited["truncateds"].tolist() == [True, True]


def test_a_wrapper_may_make_one_agent_of_several():
    class Solo(gymnasium.Wrapper):
        observation_space, action_space = spaces.Discrete(9), spaces.Discrete(2)

        def reset(self, **options):
            return self.env.reset(**options)[0]["a"], {}

        def step(self, action):
            obs, rewards, terminateds, _, _ = self.env.step({"a": action, "b": 0})
            return obs["a"], rewards["a"], terminateds["__all__"], False, {}

    assert first_episode(lambda: Solo(Pair())).get_rewards() == [1, 1]


@pytest.mark.parametrize("mask", [[0, 1, 2], [1, 0, 0, 1, 1, 1]], ids=["gymnasium", "sb3-contrib"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_multibinary_mask_has_one_entry_per_bit_or_two(mask, nested):
    nest = (lambda part: (part,)) if nested else (lambda part: part)
    bits = spaces.Tuple([spaces.MultiBinary(3)]) if nested else spaces.MultiBinary(3)
    env = partial(Toy, actions=bits, info=lambda t: {"action_mask": nest(np.int8(mask))})
    actions = et.Runner(env).sample(40).batch()["actions"]
    assert np.unique(actions[0] if nested else actions, axis=0).tolist() == [[0, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize("mask", [[0, 1, 3], [True, False, True]])
def test_a_mask_with_one_entry_per_bit_holds_0_1_or_2(mask):
    env = partial(Toy, actions=spaces.MultiBinary(3), info=lambda t: {"action_mask": mask})
    with pytest.raises(et.UsageError, match="one entry per bit"):
        et.Runner(env).sample(1)


def test_an_illegal_move_of_a_function_does_not_reach_the_environment():
    actions = spaces.Tuple([spaces.Box(0, 1), spaces.MultiDiscrete([2, 3], start=[0, 5])])
    env = Toy(actions=actions, info=lambda t: {"action_mask": np.int8([1, 1, 1, 1, t < 2])})
    runner = et.Runner(lambda: env, lambda agent, obs: (np.float32([0]), np.array([1, 7])))
    with pytest.raises(et.UsageError, match="agent 'agent' an illegal action at step 2"):
        runner.sample(3)
    assert len(env.got) == 2


@pytest.mark.parametrize(
    "game", ["negotiation", "negotiation(rng_seed=4)", "misere(game=negotiation())"]
)
def test_the_seed_reaches_an_openspiel_games_own_generator(game):
    def deals(seed):
        batch = et.Runner(f"openspiel:{game}", num_envs=4, seed=seed).sample(2).batch()
        first = (batch["t"] == 0) & (batch["agent_id"] == "player_0")
        return [row.tobytes() for row in batch["obs"]["observation"][first]]

    assert len({*deals(0), *deals(1), *deals(2)}) == 12
    assert deals(0) == deals(0)


@pytest.mark.parametrize(
    ("env", "returns"),
    [
        (lambda: pyspiel.create_matrix_game([[3, 0], [5, 1]], [[4, 5], [0, 1]]), [3, 4]),
        (lambda: pyspiel.create_repeated_game("matrix_pd", {"num_repetitions": 3}), [15, 15]),
        (lambda: pyspiel.load_efg_game(pyspiel.get_kuhn_poker_efg_data()), [-1, 1]),
        ("openspiel:python_kuhn_poker", [-1, 1]),
    ],
)
def test_any_openspiel_game_object_can_be_played(env, returns):
    episode = et.Runner(env, first_free_cell).sample(3).episodes()[0]
    assert sorted(each.get_return() for each in episode.agent_episodes.values()) == returns


def test_inspect_tells_an_unknown_id_from_a_missing_folder(cli, monkeypatch):
    error = cli("inspect", "mine/Toy-v0", fails=True)
    assert "Unknown environment 'mine/Toy-v0'" in error
    assert "no run or dataset at mine/Toy-v0" in error
    monkeypatch.setitem(gymnasium.registry, "mine/Toy-v0", EnvSpec("mine/Toy-v0", Toy))
    assert "Environment mine/Toy-v0: Gymnasium" in cli("inspect", "mine/Toy-v0")


def test_inspect_says_when_an_environment_ignores_its_seed(cli, monkeypatch):
    careless = partial(Toy, observe=lambda t: np.float32([np.random.random()]))
    monkeypatch.setitem(gymnasium.registry, "Careless-v0", EnvSpec("Careless-v0", careless))
    assert "ignores its seed" in cli("inspect", "Careless-v0")
    assert "ignores its seed" not in cli("inspect", "CartPole-v1")
