"""Several policies, leagues, central critics and evaluation."""

import functools
import hashlib
import tracemalloc
from collections import Counter, defaultdict

import numpy as np
import pyspiel
import pytest
import torch
from gymnasium import spaces
from open_spiel.python.algorithms import exploitability
from open_spiel.python.policy import TabularPolicy

import everyturn as et
from everyturn import toolkit as tk
from everyturn.parts.evaluation.intervals import wilson
from tests.toys import QUICK, Crowd, fix_outputs, keeper, loaded, network_of, weights_of

TAG, GAME = "pettingzoo:mpe/simple_tag-v4", "openspiel:tic_tac_toe"


class Latecomer:
    """Agent q first observes at step 50. It has p's spaces."""

    possible_agents = ("p", "q")
    observation_spaces = dict.fromkeys("pq", spaces.Discrete(100))
    action_spaces = dict.fromkeys("pq", spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"p": 0}, {}

    def step(self, actions):
        self.t += 1
        obs = dict.fromkeys("pq" if self.t >= 50 else "p", self.t)
        return obs, actions, {"__all__": self.t == 60}, {}, {}


@pytest.mark.parametrize("other", [et.PPO(**QUICK), et.DQN(learning_starts=0)])
def test_a_policy_with_no_rows_is_left_untouched(other):
    trainer = et.Trainer(
        Latecomer, {"P": et.PPO(**QUICK), "Q": other}, assign=str.upper, num_envs=1
    )
    before = {name: weights_of(trainer, name) for name in "PQ"}
    policies = trainer.train(20)["policies"]
    assert (
        policies["P"]["agent_steps"],
        policies["Q"]["agent_steps"],
        policies["Q"]["updates"],
    ) == (20, 0, 0)
    assert [weights_of(trainer, name) == before[name] for name in "PQ"] == [False, True]
    assert not trainer._learners["Q"].updater.tensors[-1].any()
    assert trainer.train(40)["policies"]["Q"]["agent_steps"] == 10
    assert weights_of(trainer, "Q") != before["Q"]


def test_unequal_spaces_get_policies_of_their_own(tmp_path):
    trainer = et.Trainer(TAG, et.PPO(**QUICK, normalize_obs=True), num_envs=1)
    policies = trainer.train(25)["policies"]
    assert {name: each["agent_steps"] for name, each in policies.items()} == {
        "adversary": 75,
        "agent": 25,
    }
    assert loaded(trainer, tmp_path, name="agent").observation_space.shape == (14,)
    assert et.Trainer.load(tmp_path).evaluate(2) == trainer.evaluate(2)
    with pytest.raises(et.UsageError, match="name="):
        et.load_policy(tmp_path)


def test_frozen_policies_play_and_are_stored_with_the_run(tmp_path):
    first = et.Trainer(TAG, et.PPO(**QUICK))
    first.save(tmp_path / "first")
    asked = Counter()

    def still(agent, obs):
        asked[agent] += 1
        return 0

    players = {"prey": et.DQN(), "old": tmp_path / "first", "still": still, "any": "random"}
    assign = {"agent_*": "prey", "adversary_*": "old", "adversary_1": "still", "adversary_2": "any"}
    trainer = et.Trainer(TAG, players, assign=assign, views={"prey": {"last": et.View(shift=-1)}})
    metrics = trainer.train(25)
    assert asked == {"adversary_1": 25}
    assert metrics["return"] == metrics["policies"]["prey"]["return"]
    assert metrics["policies"]["old"]["agent_steps"] == 25
    trainer.save(tmp_path / "second")
    (tmp_path / "first" / "checkpoint.json").unlink()
    with pytest.raises(et.UsageError, match="still"):
        et.Trainer.load(tmp_path / "second")
    assert et.Trainer.load(tmp_path / "second", algorithm={"still": still}).evaluate(
        1
    ) == trainer.evaluate(1)


@pytest.mark.parametrize(
    ("assign", "message"),
    [
        ({"adversary_*": "a"}, r"'agent_0' has no policy.*\['a', 'b'\]"),
        ({"*": "a"}, "Agent 'agent_0'.*policy 'a'"),
        ({"*": "aa"}, "unknown policy 'aa'. Did you mean 'a'"),
        (lambda agent: None, "agent 'adversary_0'.*unknown policy None"),
    ],
)
def test_a_bad_assignment_names_agent_and_policy(assign, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(TAG, {"a": et.PPO(), "b": et.PPO()}, assign=assign)


def test_a_pattern_that_matches_nobody_is_refused():
    with pytest.raises(et.UsageError, match=r"'playr_0' of policy 'b' matches none.*player_0"):
        et.Trainer(GAME, {"a": et.PPO(), "b": et.PPO()}, assign={"playr_0": "b", "*": "a"})


def test_a_stored_run_goes_on_without_the_agent_of_a_pattern(tmp_path):
    et.Trainer(lambda: Crowd("abc"), et.PPO(**QUICK), assign={"c": "p", "*": "p"}).save(tmp_path)
    with pytest.warns(UserWarning, match="'c' of policy 'p' matches none"):
        assert et.Trainer.load(tmp_path, env=Crowd).train(8)["env_steps"] == 8


@pytest.mark.parametrize("player", [{}, {"a": 1}, {"lr": 0.1}, {"policies": {}}])
def test_a_dict_is_no_frozen_policy(player):
    with pytest.raises(et.UsageError, match=r"cannot play.*For a table of actions"):
        et.Trainer(Crowd, {"a": et.PPO(), "b": player})


def test_a_view_may_have_the_name_of_a_policy():
    for view in (et.View(shift=-1), {"shift": -1}):
        trainer = et.Trainer(Crowd, {"a": et.PPO(), "b": et.PPO()}, views={"a": view})
        assert [list(trainer._policy_set.policies[name].views) for name in "ab"] == [["a"], ["a"]]


class Unannounced:
    reset, step = Latecomer.reset, Latecomer.step

    def get_observation_space(self, agent):
        return spaces.Discrete(100)

    def get_action_space(self, agent):
        return spaces.Discrete(2)


def test_an_evaluation_builds_no_policy_for_training():
    trainer = et.Trainer(Unannounced, et.PPO(**QUICK), assign=str.upper, num_envs=1)
    assert list(trainer.evaluate(1)["returns"]) == ["p", "q"]
    assert list(trainer.train(1)["policies"]) == ["P"]


def snapshot_hashes(pool):
    states = {step: each["policy"]["weights"] for step, each in pool.snapshots.items()}
    return {
        step: hashlib.sha256(b"".join(map(bytes, each.values()))).digest()
        for step, each in states.items()
    }


def test_snapshots_never_change_and_the_pool_is_bounded_and_saved(tmp_path):
    trainer = et.Trainer(
        GAME, et.PPO(**QUICK), num_envs=2, league=et.League(size=9, snapshot_every=32)
    )
    pool, early = trainer._builder.matches, {}
    for _ in range(3):
        steps = trainer.train(32)["env_steps"]
        early[steps] = hashlib.sha256(weights_of(trainer)).digest()
    trainer.train(5 * 32)
    assert {step: snapshot_hashes(pool)[step] for step in early} == early
    assert len(set(snapshot_hashes(pool).values())) == 9
    for step, actors in list(pool._actors.items()):
        live = b"".join(
            each.numpy().tobytes() for each in actors["policy"].network.state_dict().values()
        )
        assert hashlib.sha256(live).digest() == snapshot_hashes(pool)[step]
    league = trainer.train(64)["league"]
    assert [each["step"] for each in league["snapshots"]] == list(range(64, 321, 32))
    trainer.save(tmp_path)
    again = et.Trainer.load(tmp_path)
    assert (again.train(0)["league"], snapshot_hashes(again._builder.matches)) == (
        league,
        snapshot_hashes(pool),
    )


def test_the_learner_takes_each_seat_in_turn_and_learns_from_its_own_steps_alone():
    kept, keep = keeper()
    trainer = et.Trainer(
        GAME,
        et.PPO(**QUICK),
        num_envs=2,
        league={"snapshot_every": 64, "size": 99, "self_play": 0},
        learner=[keep],
    )
    metrics, seats = trainer.train(640), defaultdict(set)
    for eps_id, agent in zip(kept.column("eps_id"), kept.column("agent_id"), strict=True):
        seats[tuple(map(int, eps_id.split("-")[1:]))].add(agent)
    assert seats == {(env, count): {f"player_{(env + count) % 2}"} for env, count in seats}
    games = sum(
        each[key] for each in metrics["league"]["snapshots"] for key in ("wins", "draws", "losses")
    )
    assert games == metrics["episodes"]
    assert metrics["policies"]["policy"]["agent_steps"] == len(kept.column("t"))


def test_hard_opponents_are_drawn_more_often_and_ratings_follow_results():
    trainer = et.Trainer(
        GAME, et.PPO(**QUICK), league={"opponents": "hardest", "snapshot_every": 1, "self_play": 0}
    )
    league, rng = trainer._builder.matches.matchmaker, np.random.default_rng(0)
    assert league.keep(1) == [0, 1]

    def play(step, score):
        league.record(tk.Match({"x": score, "o": -score}, {"o": step}, ["x"]))

    play(0, 1)
    assert league.rating == 1002
    for _ in range(100):
        play(0, 1), play(1, -1)
    assert Counter(league.pick(0, rng)["player_1"] for _ in range(500))[1] > 450


class Relay:
    """a waits while b acts, and c leaves after one step. Each observes the time."""

    possible_agents = ("a", "b", "c")
    observation_spaces = dict.fromkeys("abc", spaces.Box(0, 9, (1,)))
    action_spaces = dict.fromkeys("abc", spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.t = 1
        return {"a": [1], "c": [1]}, {}

    def step(self, actions):
        self.t += 1
        return {"ab"[self.t in (2, 3)]: [self.t]}, {}, {"c": True}, {"__all__": self.t == 5}, {}


class RelayWithState(Relay):
    def state(self):
        return [10 * self.t, 0]


@pytest.mark.parametrize("env", [Relay, RelayWithState])
def test_the_central_critic_reads_the_state_of_each_moment(env, tmp_path):
    kept, keep = keeper()
    trainer = et.Trainer(env, et.PPO(**QUICK, central_critic=True), num_envs=1, learner=[keep])
    trainer.train(4)
    (batch,) = kept
    moments = list(zip(batch["agent_id"], batch["obs"][:, 0], strict=True))
    assert moments == [("a", 1), ("a", 4), ("c", 1), ("b", 2), ("b", 3)]
    if env is RelayWithState:
        assert batch["global_state"][:, 0].tolist() == [10, 40, 10, 20, 30]
        assert batch["new_global_state"][:2, 0].tolist() == [40, 50]
    else:
        # For a, b and c: whether it is in the episode, and its latest observation.
        assert batch["global_state"].tolist() == [
            [1, 1, 0, 0, 1, 1],
            [1, 4, 1, 3, 0, 0],
            [1, 1, 0, 0, 1, 1],
            [1, 1, 1, 2, 0, 0],
            [1, 1, 1, 3, 0, 0],
        ]
    assert loaded(trainer, tmp_path).act([3], "a") in (0, 1)


class Higher:
    """Both name a number at once, and the higher wins."""

    possible_agents = ("left", "right")
    observation_spaces = dict.fromkeys(possible_agents, spaces.Discrete(1))
    action_spaces = dict.fromkeys(possible_agents, spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        return {"left": 0, "right": 0}, {}

    def step(self, actions):
        result = float(np.sign(actions["left"] - actions["right"]))
        return {}, {"left": result, "right": -result}, {"__all__": True}, {}, {}


def always(number):
    trainer = et.Trainer(Higher, et.PPO())
    fix_outputs(network_of(trainer).actor, [50.0 * (i == number) for i in range(3)])
    return trainer


def test_evaluation_takes_every_seat_in_turn():
    report = always(1).evaluate(10, opponent=lambda agent, obs: 0 if agent == "left" else 2)
    assert (report["win_rate"], report["draw_rate"], report["loss_rate"], report["return"]) == (
        0.5,
        0,
        0.5,
        0,
    )
    assert report["returns"] == {"left": -1, "right": 1}
    assert (report["seats"]["right"]["win_rate"], report["seats"]["left"]["episodes"]) == (1, 5)
    assert report["win_rate_interval"] == pytest.approx([0.2366, 0.7634], abs=1e-4)
    assert wilson(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)
    report = always(2).evaluate(600, "random")
    assert report["win_rate_interval"][0] < 2 / 3 < report["win_rate_interval"][1]


def test_evaluation_changes_nothing_about_training():
    def result(episodes):
        trainer = et.Trainer(GAME, et.PPO(**QUICK, normalize_obs=True))
        for _ in range(2):
            trainer.train(128)
            assert trainer.evaluate(episodes, "random")["episodes"] == episodes
        return weights_of(trainer)

    assert result(1) == result(7)


def test_a_round_robin_ranks_runs(tmp_path):
    for number in range(3):
        always(number).save(tmp_path / str(number))
    result = et.round_robin({str(n): tmp_path / str(n) for n in range(3)}, 4, env=Higher)
    assert list(result["scores"].items()) == [("2", 1), ("1", 0.5), ("0", 0)]
    with pytest.raises(et.UsageError, match=r"Agent 'player_\d'.*not trained.*policy 'policy'"):
        et.Trainer(GAME, et.PPO()).evaluate(2, tmp_path / "0")


def test_mcts_beats_an_untrained_policy():
    trainer = et.Trainer(GAME, et.PPO())
    report = trainer.evaluate(20, "mcts:200", explore=True)
    assert report["win_rate"] == 0 < 0.6 < report["loss_rate"]
    with pytest.raises(et.UsageError, match="nothing hidden"):
        et.Trainer("openspiel:kuhn_poker", et.PPO()).evaluate(2, "mcts")


@pytest.mark.parametrize(("name", "uniform"), [("kuhn_poker", 0.4583), ("leduc_poker", 2.3736)])
def test_exploitability_is_openspiels(name, uniform, tmp_path):
    trainer = et.Trainer(f"openspiel:{name}", et.PPO())
    fix_outputs(network_of(trainer).actor, 0.0)
    assert trainer.evaluate(1, exploitability=True)["exploitability"] == pytest.approx(
        uniform, abs=1e-4
    )
    trainer.train(2048)
    policy, table = loaded(trainer, tmp_path), TabularPolicy(game := pyspiel.load_game(name))
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        row[:] = policy.probabilities(
            {
                "observation": state.information_state_tensor(),
                "action_mask": state.legal_actions_mask(),
            }
        )
    found = trainer.evaluate(1, exploitability=True)["exploitability"]
    assert found == pytest.approx(exploitability.exploitability(game, table), abs=1e-6)


def test_dqn_plays_itself_with_legal_moves_only():
    algorithm = et.DQN(learning_starts=50, batch_size=16)
    assert et.Trainer(GAME, algorithm, league=True).train(300)["policies"]["policy"]["updates"] > 50


class Wide(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 7)

    def forward(self, batch):
        return super().forward(batch["obs"])


@pytest.mark.parametrize("assign", [str.upper, {"a": "A", "b": "B"}])
def test_settings_by_policy_reach_their_own_policy(assign, tmp_path):
    (first, keep_first), (second, keep_second) = keeper(), keeper()
    code = {
        "model": {"A": Wide},
        "env_to_module": {"A": [keep_first], "B": [et.FlattenObservations(), keep_second]},
    }
    settings = {
        "views": {"B": {"last": et.View("rewards", shift=-1)}},
        "learner": {"A": "ClipRewards"},
    }
    trainer = et.Trainer(Crowd, et.PPO(**QUICK), assign=assign, **code, **settings)
    trainer.train(16)
    assert [set(each.column("agent_id")) for each in (first, second)] == [{"a"}, {"b"}]
    assert ["last" in each[-1] for each in (first, second)] == [False, True]
    assert ["ClipRewards" in str(trainer.pipelines[name]) for name in "AB"] == [True, False]
    assert [network_of(trainer, name).encoder.width for name in "AB"] == [7, 2]
    assert loaded(trainer, tmp_path, name="A", **code).act([0.5], "a") in (0, 1)
    assert et.Trainer.load(tmp_path, env=Crowd, assign=assign, **code).train(8)["env_steps"] == 24


@pytest.mark.parametrize("assign", [str.upper, {"a": "A", "b": "B"}, None])
@pytest.mark.parametrize(
    "setting", [{"model": {"C": Wide}}, {"learner": {"C": []}}, {"views": {"C": {"v": et.View()}}}]
)
def test_a_setting_for_a_policy_that_does_not_exist_is_refused(assign, setting):
    with pytest.raises(et.UsageError, match="there is no policy 'C'"):
        et.Trainer(Crowd, et.PPO(), assign=assign, **setting)


def test_a_league_plays_beside_a_frozen_seat_if_that_leaves_it_two():
    def trainer(agents):
        players, assign = {"0": et.PPO(**QUICK), "still": lambda *_: 0}, {"a": "still", "*": "0"}
        league = et.League(self_play=0.5)
        return et.Trainer(lambda: Crowd(agents), players, assign=assign, league=league, num_envs=1)

    metrics = trainer("abc").train(160)
    (snapshot,) = metrics["league"]["snapshots"]
    games = sum(snapshot[result] for result in ("wins", "draws", "losses"))
    assert 0 < games < 40  # in the others the learner has both seats
    assert metrics["policies"]["0"]["agent_steps"] == 4 * (games + 2 * (40 - games))
    with pytest.raises(et.UsageError, match=r"frozen policies play \['a'\]"):
        trainer("ab")


class Stateful(Crowd):
    def state(self):
        return np.float32([1000 + self.t])


def test_the_global_state_is_normalised_and_its_statistics_are_saved(tmp_path):
    kept, keep = keeper()
    algorithm = et.PPO(**QUICK, central_critic=True, normalize_obs=True)
    trainer = et.Trainer(Stateful, algorithm, learner=[keep])
    trainer.train(128)
    deviation = np.std([0, 1, 2, 3])
    for column, ahead in (("global_state", 0), ("new_global_state", 1)):
        expected = (kept[0]["t"] + ahead - 1.5) / deviation
        np.testing.assert_allclose(kept[0][column][:, 0], expected, atol=1e-4)
    assert loaded(trainer, tmp_path).act([0.5]) in (0, 1)
    et.Trainer.load(tmp_path, env=Stateful, learner=[keep]).train(8)  # its steps all have t = 0
    assert kept[1]["global_state"][0, 0] < -1


def test_a_central_critic_does_not_copy_the_state_for_each_agent():
    agents, floats, ticks = 100, 20, 16

    def peak(central):
        algorithm = et.PPO(rollout_steps=ticks, epochs=1, hidden=4, central_critic=central)
        env = functools.partial(Crowd, range(agents), spaces.Box(0, 1, (floats,)), length=8)
        trainer = et.Trainer(env, algorithm, num_envs=1)
        tracemalloc.start()
        try:
            trainer.train(ticks)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    one_copy_per_row = ticks * agents * (4 * agents * floats)
    assert peak(True) - peak(False) < one_copy_per_row / 4
