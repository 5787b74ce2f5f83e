"""Judging with no trainer: rules, mixtures, comparisons and payoffs."""

import csv
import io
import json
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import everyturn as et
from benchmarks.judging import Kuhn
from everyturn.parts.evaluation.intervals import wilson
from tests.game_toys import Nim
from tests.parts.evaluation.test_rankings import Numbers
from tests.toys import QUICK


class Shop(gymnasium.Env):
    """Each of three days pays its luck and the action. The info has a hint and a mask."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def __init__(self, luck=100, seeded=True):
        self.luck, self.seeded = luck, seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.day = self.sold = 0
        return self.look()

    def look(self):
        self.today = self.np_random.random(1, np.float32)
        info = {"hint": self.day % 2, "action_mask": np.int8([1, 1, 0]), "sold": self.sold}
        return self.today, info | {"busy": self.sold == 3}

    def step(self, action):
        reward = self.luck * self.today.item() + action
        self.day, self.sold = self.day + 1, self.sold + action
        obs, info = self.look()
        return obs, reward, self.day == 3, False, info


def idle(agent, obs):
    return 0


def keen(agent, obs):
    return 1


def says(number):
    return lambda agent, obs: number


def test_a_rule_reads_info_and_the_mask_and_keeps_state_for_one_episode():
    def counting(agent, obs, info, mask, state):
        assert mask.tolist() == [True, True, False]
        state["hints"] = [*state.get("hints", []), info["hint"]]
        return int(state["hints"] == [0, 1, 0])

    report = et.evaluate(Shop, counting, 9, env_args={"luck": 0})
    assert report["episode_returns"] == report["episode_info"]["sold"] == [1] * 9
    assert report["info_intervals"]["busy"] == wilson(0, 9)


class Told(Numbers):
    """Each agent's first info has its seat, and its last one the number that it named."""

    def __init__(self):
        super().__init__(lambda own, others, seat: own - others[0])

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"a": {"seat": 1}, "b": {"seat": 2}}

    def step(self, actions):
        infos = {
            agent: {"named": x} | ({"two": True} if x == 2 else {}) for agent, x in actions.items()
        }
        return *super().step(actions)[:4], infos


def seat_number(agent, obs, info):
    return info["seat"]


def test_a_rule_that_reads_info_is_a_frozen_policy_and_gets_a_reply(tmp_path):
    dqn = et.DQN(hidden=(4,), batch_size=4)
    with et.Trainer(Told, {"a": dqn, "b": seat_number}, num_envs=1, out=tmp_path) as trainer:
        trainer.train(8)
        report = trainer.evaluate(2)
    assert report["return"] == report["info"]["named"] - 2
    found = et.best_response(Told, seat_number, 8, episodes=2, reply=et.PPO(**QUICK))
    assert found["comparison"]["player"]["reports"][0]["returns"] == {"a": -1, "b": 1}


def test_numbers_and_wins_are_the_players_own_and_not_its_opponents():
    hooks = [lambda episode: {"sum": sum(x["named"] for x in episode.infos.values())}]
    report = et.evaluate(Told, keen, 4, says(2), hooks=hooks)
    assert report["info"] == {"named": 1, "sum": 3, "two": 1}
    with pytest.raises(et.UsageError, match="without 'two' in the player's own info"):
        et.evaluate(Told, keen, 2, says(2), win="two")


def test_runs_that_keep_different_frozen_policies_are_not_compared_in_silence():
    def notes(*rivals):
        runs = [et.Trainer(Told, {"a": et.PPO(**QUICK), "b": x}, num_envs=1) for x in rivals]
        return " ".join(et.compare(Told, runs, 1).notes)

    assert "frozen policies" in notes(idle, keen) and not notes(idle, idle)


def test_a_rules_state_is_new_where_episodes_are_played_in_waves():
    def counting(agent, obs, state):
        state["days"] = state.get("days", 0) + 1
        assert state["days"] <= 5
        return 0

    def env():
        return VectorWrapper(SyncVectorEnv([partial(gymnasium.make, "MountainCar-v0", 5)]))

    assert et.evaluate(env, counting, 3)["episode_length"] == 5


def test_equal_returns_give_an_interval_of_no_width_and_say_so():
    tenth = partial(Numbers, lambda own, others, seat: 0.1, "a")
    report = et.Trainer(tenth, et.PPO(**QUICK), num_envs=1).evaluate(3)
    assert report["return_interval"] == [report["return"]] * 2 and "no width" in report["notes"][0]
    table = et.compare(tenth, {"rule": idle, "seeds": [keen] * 3}, 7)
    assert table["seeds"]["return_interval"] == [table["seeds"]["return"]] * 2
    assert table["seeds"]["verdict"] == "not shown" and "seeds had the same return" in str(table)


def test_a_parameter_with_a_value_of_its_own_keeps_it():
    assert et.evaluate(Shop, lambda agent, obs, state=1: state, 2)["info"]["sold"] == 3


@pytest.mark.parametrize(
    ("action", "cause"), [(lambda: 1 // 0, "ZeroDivisionError"), (lambda: 2, "illegal action")]
)
def test_a_rule_that_fails_is_named_with_a_seed_and_step_that_repeat_it(action, cause):
    def fussy(agent, obs, info):
        return action() if obs[0] > 0.9 and info["hint"] else 0

    with pytest.raises(et.UsageError, match=f"rule fussy failed at step 1 .*{cause}") as error:
        et.evaluate(Shop, fussy)
    env = Shop()
    env.reset(seed=int(str(error.value).split("seed is ")[1].split(".")[0]))
    assert env.step(0)[0][0] > 0.9


def test_a_paired_difference_shows_what_the_means_hide(tmp_path):
    names = ["idle", "=keen|<b>", "again"]
    table = et.compare(Shop, dict(zip(names, (idle, keen, idle), strict=True)), 30)
    first, better, same = table.values()
    assert first["return_interval"][1] > better["return"] and first["difference"] is None
    assert better["difference"] == pytest.approx(3) and better["difference_interval"][0] > 2
    assert (better["verdict"], same["verdict"]) == ("better", "not shown")
    assert better["measures"]["info/busy"]["difference"] == 1
    assert "No difference between again and idle is shown" in str(table) and not table.notes
    for suffix in ("md", "csv", "json"):
        table.save(tmp_path / f"table.{suffix}")
    assert r"| =keen\|\<b\> |" in (tmp_path / "table.md").read_text()
    rows = list(csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text())))
    (row,) = (x for x in rows if (x["player"], x["measure"]) == ("'=keen|<b>", "return"))
    assert float(row["difference_low"]) == better["difference_interval"][0]
    assert list(json.loads((tmp_path / "table.json").read_text())["players"]) == names
    with pytest.raises(et.UsageError, match=r"ends in \.md"):
        table.save(tmp_path / "table.xls")


class ShopArrays(et.ArrayEnv):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def start(self, num_envs, seed):
        self.rng, self.obs = np.random.default_rng(seed), np.zeros((num_envs, 1, 1), np.float32)

    def reset(self, envs):
        self.obs[envs] = self.rng.random((len(envs), 1, 1))
        return et.ArrayTick(self.obs.copy())

    def step(self, actions):
        return et.ArrayTick(self.obs.copy(), np.zeros(actions.shape), actions == 1)


KINDS = {
    "Gymnasium": (Shop, False),
    "vector": (lambda: VectorWrapper(SyncVectorEnv([Shop] * 3)), False),
    "compiled": ("everyturn:cartpole", False),
    "Game": (Kuhn, False),
    "OpenSpiel": ("openspiel:leduc_poker", False),
    "PettingZoo": ("pettingzoo:mpe/simple-v3", False),
    "arrays": (ShopArrays, True),
    "one seed": (lambda: gymnasium.make_vec("CartPole-v1", 3), True),
}


@pytest.mark.parametrize(("env", "one_seed"), KINDS.values(), ids=KINDS)
def test_every_player_gets_the_same_starts_whatever_it_draws(env, one_seed):
    def starts(episodes, draws):
        def rule(agent, obs, rng, state):
            if not state:
                state["seen"] = seen.add(str(obs))
            return int(rng.random(draws)[-1] < 0.5 or "leduc" in str(env))

        seen = set()
        notes = et.compare(env, [rule, "random"], episodes).notes
        assert any("one seed" in each for each in notes) == one_seed
        assert not any("ignore its seed" in each for each in notes)
        return seen

    assert starts(2, 1) & starts(9, 5)  # in one copy and in three


def test_a_policys_draws_do_not_depend_on_the_number_of_copies():
    trainer = et.Trainer(Shop, et.PPO(**QUICK), num_envs=1, stochastic=True)
    few, many = (et.evaluate(Shop, trainer, n)["episode_info"]["sold"] for n in (15, 36))
    assert few == many[:15] and len(set(few)) > 1


def test_an_environment_that_ignores_its_seed_is_named():
    assert (
        "ignore its seed" in et.compare(Shop, [idle, keen], 4, env_args={"seeded": False}).notes[0]
    )


def test_the_user_says_what_a_win_is():
    assert et.evaluate(Shop, keen, 4, win="busy")["win_rate"] == 1
    game = partial(Numbers, lambda own, others, seat: own)
    report = et.evaluate(game, says(2), 4, says(0), win=lambda _, seat: 0.5 * (seat == "a"))
    assert (report["draw_rate"], report["seats"]["b"]["loss_rate"], report["info"]) == (0.5, 1, {})
    for win, message in (("bussy", "Did you mean 'busy'"), ("sold", "not True, False")):
        with pytest.raises(et.UsageError, match=message):
            et.evaluate(Shop, keen, 2, win=win)


def test_a_mixture_is_drawn_once_for_each_episode_and_apart_from_its_opponent():
    mixture = et.Mixture({idle: 1, keen: 3})
    sold = et.evaluate(Shop, mixture, 200)["episode_info"]["sold"]
    assert set(sold) == {0, 3} and np.mean(sold) / 3 == pytest.approx(0.75, abs=0.13)
    assert et.evaluate(Shop, mixture, 20)["episode_info"]["sold"] == sold[:20]
    game = partial(Numbers, lambda own, others, seat: own)
    assert et.evaluate(game, mixture, 200, mixture)["draw_rate"] == pytest.approx(0.625, abs=0.14)
    for weights in ({}, {idle: -1, keen: 2}, {idle: float("nan")}, {idle: "1"}, 3):
        with pytest.raises(et.UsageError, match="weights of at least 0"):
            et.Mixture(weights)


def test_a_dict_seats_players_by_agent_team_or_pattern():
    game = partial(Numbers, lambda own, others, seat: own, "abcd")
    players, teams = (
        {"*": says(0), "red": says(1), "b": says(2)},
        {"red": ["a", "b"], "blue": ["c", "d"]},
    )
    assert et.evaluate(game, players, 1, teams=teams)["returns"] == {"a": 1, "b": 2, "c": 0, "d": 0}
    assert list(et.evaluate(game, {"c": keen}, 2, "random")["seats"]) == ["c"]
    with pytest.raises(et.UsageError, match="Agent 'b' has no player"):
        et.evaluate(game, {"a": keen}, 1)
    with pytest.raises(et.UsageError, match="no agent or team 'e'"):
        et.evaluate(game, {"e": keen, "*": keen}, 1)
    with pytest.raises(et.UsageError, match="cannot be compared"):
        et.compare(game, {"one": {"a": keen}, "all": keen}, 1, "random")


def test_payoffs_have_an_axis_for_each_seat():
    game = partial(Numbers, lambda own, others, seat: 10 * own + sum(others) + seat / 2, "abc")
    result = et.payoffs(game, {"zero": says(0), "two": says(2)}, 2)
    assert (result["players"], result["seats"]) == (["zero", "two"], ["a", "b", "c"])
    assert result["returns"][1, 0, 1].tolist() == [22, 4.5, 23]
    by_team = et.payoffs(game, [says(0), says(2)], 2, teams=[["a", "b"], ["c"]])
    assert by_team["returns"][1, 0].tolist() == [22.25, 5]
    with pytest.raises(et.UsageError, match="27,000 line-ups"):
        et.payoffs(game, [idle] * 30)


@pytest.mark.parametrize("count", range(2, 7))
def test_a_player_against_itself_scores_the_same_in_every_place_of_the_list(count):
    game = f"openspiel:kuhn_poker(players={count})"
    returns = et.payoffs(game, ["random"] * 2, 1)["returns"].reshape(-1, count)
    assert returns.any() and (returns == returns[0]).all()
    table = et.compare(game, ["random"] * count, 6, "random")
    assert len({str(row["reports"]) for row in table.values()}) == 1


def test_mcts_plays_a_users_game_and_refuses_hidden_cards():
    assert et.evaluate(Nim, "mcts:60", 12, "random")["win_rate"] >= 0.75
    with pytest.raises(et.UsageError, match="nothing hidden"):
        et.evaluate(Kuhn, "mcts", 1)


def test_folders_of_seeds_on_the_command_line(cli):
    env, quick = f"{__name__}:Shop", [f"--set={key}={json.dumps(x)}" for key, x in QUICK.items()]
    cli("train", env, "--seeds", 2, "--steps", 8, "--out", "two", "--env-arg", "luck=0", *quick)
    line = "compare", f"rule={__name__}:keen", "two", "--env", env, "--episodes", 4, "--explore"
    rule, runs = json.loads(cli(*line, "--json", "--out", "table.md"))["players"].values()
    assert rule["return"] == 3  # the runs' luck=0 holds for the rule too
    by_seed = [
        et.evaluate(Shop, f"two/seed-{k}", 4, explore=True, env_args={"luck": 0}) for k in (0, 1)
    ]
    assert runs["measures"]["return"]["by_seed"] == [each["return"] for each in by_seed]
    assert runs["seeds"] == 2 and "| two | 2 |" in Path("table.md").read_text()
    assert "seeds" in cli("eval", "two", "--env", env, "--episodes", 2)
    assert "two has 2 seeds" in cli("inspect", "two")
    assert "The runs of" not in cli(*line)
    et.Trainer(env, et.PPO(lr=0.1, **QUICK), num_envs=1, seed=2, env_args={"luck": 0}).save(
        "two/seed-2"
    )
    assert "differ in more settings" in (out := cli(*line)) and "for 0 to " in out
    with pytest.raises(et.UsageError, match="No run was trained with your own model"):
        et.evaluate(Shop, "two", 1, model=Shop)
    assert "another task" in et.evaluate(Shop, "two/seed-0", 1)["notes"][0]
    with pytest.raises(et.UsageError, match="mine cannot play as 'player_0'"):
        et.compare(Kuhn, {"mine": "two"}, 1)


def test_a_run_with_the_name_of_a_player_is_not_taken_for_that(cli):
    et.Trainer("CartPole-v1", et.PPO(**QUICK), num_envs=1).save("random")
    assert "Write ./random" in cli("eval", "random", "--env", "CartPole-v1", fails=True)
    assert "return" in cli("eval", "./random", "--episodes", 1)


def test_runs_of_different_environments_are_not_compared_in_silence(tmp_path):
    runs = [tmp_path / name for name in ("CartPole-v1", "everyturn-cartpole")]
    for run, env in zip(runs, ("CartPole-v1", "everyturn:cartpole"), strict=True):
        et.Trainer(env, et.PPO(**QUICK), num_envs=1).save(run)
    with pytest.raises(et.UsageError, match=r"trained on CartPole-v1, but .* everyturn:cartpole"):
        et.compare(None, runs, 1)
    (note,) = et.compare("CartPole-v1", runs, 1).notes
    assert note == f"{runs[1]} was trained on another task: everyturn:cartpole."


def test_self_play_shows_its_strength_and_that_changes_nothing(capsys):
    trainers = [et.Trainer(Kuhn, et.PPO(**QUICK), num_envs=2) for _ in range(2)]
    row = trainers[0].train(64, progress=True)
    assert "against random: wins" in capsys.readouterr().out
    assert row["strength"]["return"] == trainers[0].evaluate(100, "random")["return"]
    assert trainers[1].train(64)["policies"] == row["policies"]
    assert "met only itself" in str(et.compare(Kuhn, trainers, 4))


def test_a_notebook_gets_one_line_that_is_rewritten(monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    et.Trainer(Shop, et.PPO(**QUICK), num_envs=1).train(64, progress=True)
    out = capsys.readouterr().out
    assert out.count("\n") == 1 and out.split("\r")[-1].startswith("█" * 20 + " steps 64/64")


@pytest.mark.parametrize("env", ["benchmarks.judging:Kuhn", "openspiel:kuhn_poker"])
def test_a_person_sees_no_other_cards_and_no_probabilities_that_tell_them(cli, monkeypatch, env):
    et.Trainer(env, et.PPO(**QUICK), num_envs=1).save("run")
    shown = set()
    for seed in range(12):
        monkeypatch.setattr(sys, "stdin", io.StringIO("0\n0\n"))
        out = cli("play", "run", "--env", env, "--probabilities", "--seed", seed, "--greedy")
        assert "In your place" in out
        shown.add(out.partition("You lose")[0].partition("You win")[0])
    assert len(shown) <= 3 * 2  # one's own card, and what the policy did


def test_probabilities_take_a_batch():
    policy = et.Trainer(Shop, et.PPO(**QUICK), num_envs=1).policy()
    obs, masks = np.float32([[0.1], [0.9]]), np.int8([[1, 1, 0], [0, 1, 1]])
    apart = [
        policy.probabilities(x, info={"action_mask": y}) for x, y in zip(obs, masks, strict=True)
    ]
    np.testing.assert_allclose(policy.probabilities(obs, info={"action_mask": masks}), apart, 1e-5)


def test_a_failure_while_showing_the_strength_does_not_stop_training(monkeypatch):
    trainer = et.Trainer(Kuhn, et.PPO(**QUICK), num_envs=2)
    monkeypatch.setattr(Kuhn, "__init__", lambda self: 1 // 0)  # as if it had only one port
    assert trainer.train(64, progress=True)["env_steps"] == 64
