"""Each protocol gives the same steps, and a broken contract gets an error that names the cause."""

import sys
import warnings
from functools import partial
from itertools import product

import gymnasium
import numpy as np
import pettingzoo
import pyspiel
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

import everyturn as et
from tests.toys import TAXI, Toy, counting


def vector_of(kind, one, mode):
    """A bare SyncVectorEnv is taken apart, so only the other kinds reset themselves."""
    if kind == "async":  # shared memory would let it be reset at once
        return AsyncVectorEnv(one, autoreset_mode=mode, shared_memory=False, context="fork")
    env = SyncVectorEnv(one, autoreset_mode=mode)
    return {"sync": lambda env: env, "wrapped": VectorWrapper, "listed": DictInfoToList}[kind](env)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("plain", None), *product(["sync", "wrapped", "listed", "async"], AutoresetMode)],
)
def test_no_step_leads_into_the_next_episode(kind, mode):
    makers = [partial(Toy, length=n, observe=counting, end="truncated") for n in (2, 3)]
    env = partial(vector_of, kind, makers, mode) if mode else lambda: makers.pop(0)()
    runner = et.Runner(env, num_envs=1 if mode else 2)
    rollouts = [runner.sample(steps) for steps in (1, 4, 7)]
    runner.close()
    batches = [rollout.batch() for rollout in rollouts]
    assert (
        sum(len(batch["t"]) for batch in batches) == sum(each.env_steps for each in rollouts) >= 24
    )
    for batch in batches:
        assert (
            batch["obs"][:, 0].tolist()
            == batch["t"].tolist()
            == (batch["new_obs"][:, 0] - 1).tolist()
        )
        lengths_here = [2 + int(id_.split("-")[1]) for id_ in batch["eps_id"]]
        assert batch["truncateds"].tolist() == (batch["t"] + 1 == lengths_here).tolist()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_may_give_its_infos_as_a_list(mode):
    def info(t):
        return {"action_mask": np.int8(np.arange(3) == t % 3), "t": t}

    makers = [partial(Toy, length=n, info=info) for n in (2, 4)]
    rollout = et.Runner(partial(vector_of, "listed", makers, mode)).sample(20)
    batch = rollout.batch()
    assert batch["actions"].tolist() == (batch["t"] % 3).tolist()
    assert batch["new_action_mask"].argmax(1).tolist() == ((batch["t"] + 1) % 3).tolist()
    for episode in rollout.episodes():
        assert [each["t"] for each in episode.get_infos()] == list(range(len(episode) + 1))
        assert all(each.keys() == {"action_mask", "t"} for each in episode.get_infos())


def test_a_native_vector_environment_is_taken_as_it_is():
    runner = et.Runner(lambda: gymnasium.make_vec("CartPole-v1", 32, "vector_entry_point"))
    batch = runner.sample(60).batch()
    assert runner.num_envs == 32
    assert (batch["rewards"] == 1).all()  # a dummy step would pay 0
    fallen = (abs(batch["new_obs"][:, 2]) > 0.2094) | (abs(batch["new_obs"][:, 0]) > 2.4)
    assert fallen.tolist() == batch["terminateds"].tolist()


def test_the_two_forms_of_a_pettingzoo_game_pay_alike():
    def rock_or_paper(agent, obs):
        return int(agent == "player_1")

    for form in ("aec", "parallel"):
        runner = et.Runner(
            lambda form=form: pettingzoo.make(form, "classic/rps-v2", max_cycles=3), rock_or_paper
        )
        episode = runner.sample(6).episodes()[0]
        assert episode.get_rewards() == {"player_0": [-1] * 3, "player_1": [1] * 3}
        assert episode.is_truncated


def test_a_mask_in_the_info_is_obeyed():
    batch = et.Runner(TAXI).sample(300).batch()
    assert batch["action_mask"][np.arange(300), batch["actions"]].all()
    assert not batch["action_mask"].all()


GAMES = [
    "tic_tac_toe", "connect_four", "kuhn_poker(players=3)", "leduc_poker", "goofspiel(num_cards=4)",
    "matrix_rps", "pig(winscore=10)", "2048", "catch", "cliff_walking", "liars_dice",
    "tiny_hanabi", "dots_and_boxes", "markov_soccer(horizon=20)",
]  # fmt: skip


@pytest.mark.parametrize("game", GAMES)
def test_credited_rewards_add_up_to_openspiels_returns(game, monkeypatch):
    from everyturn.parts.adapters.openspiel import OpenSpielAdapter

    finals, reset = [], OpenSpielAdapter.reset

    def noting(adapter, seed):
        finals.extend([adapter.position.returns()] if adapter.position else [])
        return reset(adapter, seed)

    monkeypatch.setattr(OpenSpielAdapter, "reset", noting)
    runner, credited = et.Runner(f"openspiel:{game}"), {}
    while len(finals) < 6:
        batch = runner.sample(3).batch()
        for eps_id, agent, reward in zip(
            batch["eps_id"], batch["agent_id"], batch["rewards"], strict=True
        ):
            key = int(eps_id.split("-")[2]), agent
            credited[key] = credited.get(key, 0) + reward
    for number, returns in enumerate(finals):
        found = [credited.get((number, f"player_{seat}")) for seat in range(len(returns))]
        assert any(each is not None for each in found)
        assert [
            r if f is None else f for f, r in zip(found, returns, strict=True)
        ] == pytest.approx(returns)


def test_the_seat_is_added_only_where_the_tensor_hides_it():
    widths = {
        game: et.Runner(f"openspiel:{game}").sample(1).batch()["obs"]["observation"].shape[1]
        for game in ("tic_tac_toe", "kuhn_poker")
    }
    assert widths == {
        "tic_tac_toe": 27 + 2,
        "kuhn_poker": pyspiel.load_game("kuhn_poker").information_state_tensor_size(),
    }


CAMERA = spaces.Dict(camera=spaces.Box(0, 1, (2,)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"obs": CAMERA, "observe": lambda t: {"camera": np.zeros(2 + t // 2)}},
            r"obs\['camera'\] has shape \(3,\)",
        ),
        (
            {"obs": CAMERA, "observe": lambda t: {"camera": [0, np.nan if t == 2 else 0]}},
            r"obs\['camera'\] holds NaN",
        ),
        (
            {"obs": CAMERA, "observe": lambda t: {} if t == 2 else {"camera": [0, 0]}},
            r"obs\['camera'\] is missing",
        ),
        (
            {"observe": counting, "pay": lambda obs, _: np.inf if obs == 1 else 0},
            "the reward is inf",
        ),
        ({"info": lambda t: {"action_mask": np.int8([t < 2, 0, 0])}}, "action_mask is empty"),
    ],
)
def test_a_broken_contract_names_agent_leaf_and_step_and_writes_nothing_of_it(options, message):
    runner = et.Runner(lambda: Toy(**options))
    with pytest.raises(et.UsageError, match=f"'agent' at step 2 .*{message}"):
        runner.sample(3)
    assert runner.sample(0).batch()["t"].tolist() == [0]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("pettingzoo:classic/conect_four-v3", "connect_four-v3"),
        ("openspiel:leduk_poker", "leduc_poker"),
        ("no_such_module:Env", "Cannot import 'no_such_module'"),
        (lambda: 3, "is not an environment"),
    ],
)
def test_an_unknown_environment_gets_the_nearest_names(env, message):
    with pytest.raises(et.UsageError, match=message):
        et.Runner(env)


def test_a_class_that_a_module_lacks_is_not_taken_for_an_id(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(gymnasium.registry, "CartPole-v0", gymnasium.registry["CartPole-v0"])
    (tmp_path / "short_poles.py").write_text(
        "from gymnasium import register, spec\n"
        "for id in 'ShortPole-v0', 'CartPole-v0':\n"
        "    register(id, spec('CartPole-v1').entry_point, max_episode_steps=2)"
    )
    with warnings.catch_warnings(action="ignore"):  # about replacing an id
        for name in ("ShortPole-v0", "CartPole-v0"):
            batch = et.Runner(f"short_poles:{name}").sample(4).batch()
            assert batch["t"].tolist() == [0, 1, 0, 1]
    with pytest.raises(et.UsageError, match=r"has no 'Acrobot'.* short_poles:Acrobot-v1"):
        et.Runner("short_poles:Acrobot")
    assert et.Runner("gymnasium:CartPole-v1").sample(1).env_steps == 1


def test_the_data_layer_imports_neither_torch_nor_ray(python):
    code = (
        "import sys, everyturn as et; et.to_batch(et.Runner('CartPole-v1').sample(9).episodes()); "
    )
    assert python(code + "print({'torch', 'ray'} & set(sys.modules))") == "set()\n"


def test_a_missing_extra_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspiel", None)
    with pytest.raises(et.UsageError, match=r"pip install .*\[openspiel\]"):
        et.Runner("openspiel:kuhn_poker")
