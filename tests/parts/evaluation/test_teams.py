"""Teams in leagues, evaluation, round robins, checkpoints and the command line."""

import enum
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.core.experience.teams import Teams
from everyturn.core.policies.matches import Snapshot
from tests.toys import QUICK, Crowd, fix_outputs, keeper, network_of

PAIRS = [["a", "c"], ["b", "d"]]


def four():
    """Each agent is paid the number that it names, once."""
    return Crowd("abcd", actions=spaces.Discrete(5), length=1)


def side(agent):
    return "odd" if agent in "ac" else "even"


def always(numbers, teams=PAIRS, env=four, **settings):
    """A trainer with a policy for each agent, which names that agent's number."""
    trainer = et.Trainer(
        env, et.PPO(**QUICK), assign={x: x for x in numbers}, teams=teams, **settings
    )
    name_numbers(trainer, numbers)
    return trainer


def name_numbers(trainer, numbers):
    for name, number in numbers.items():
        fix_outputs(network_of(trainer, name).actor, [50.0 * (i == number) for i in range(5)])


class Undeclared:
    """Agent b first observes at step 40, and nobody is declared."""

    def get_observation_space(self, agent):
        return spaces.Discrete(1)

    def get_action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": 0, "c": 0}, {}

    def step(self, actions):
        self.t += 1
        obs = dict.fromkeys("abc" if self.t >= 40 else "ac", 0)
        return obs, actions, {"__all__": self.t == 42}, {}, {}


def test_a_team_wins_by_the_mean_of_those_who_took_part():
    teams = Teams([["a"], ["b", "c", "d"], ["e"]])
    returns = {"a": 3, "b": 4, "c": 1, "e": 2.5}  # the means are 3, 2.5 and 2.5
    assert [teams.result(returns, team) for team in range(3)] == [2, 0, 0]
    assert [teams.result(returns | {"a": 0}, team) for team in range(3)] == [0, 1, 1]
    assert [Teams().result(returns, agent) for agent in "abc"] == [0, 2, 0]


@pytest.mark.parametrize(
    ("teams", "names"),
    [(PAIRS, [0, 1]), (side, ["odd", "even"]), ({"x": ("a", "c"), "y": {"b", "d"}}, ["x", "y"])],
)
def test_the_opponent_plays_every_other_team_and_sides_change(teams, names):
    asked = []
    trainer = always({"a": 4, "c": 1, "b": 3, "d": 0}, teams)
    report = trainer.evaluate(3, lambda agent, obs: asked.append(agent) or 2)
    # As a and c it gets 2.5 against 2, twice. As b and d it gets 1.5 against 2, though b gets 3.
    assert (report["win_rate"], report["loss_rate"]) == (2 / 3, 1 / 3)
    assert report["return"] == pytest.approx((2.5 + 1.5 + 2.5) / 3)
    assert report["returns"] == {"a": 4, "c": 1, "b": 3, "d": 0}
    assert [report["seats"][name]["win_rate"] for name in names] == [1, 0]
    assert report["teams"] == dict(zip(names, PAIRS, strict=True))
    assert "".join(asked[:6]) == "bdacbd"


def test_teams_may_be_many_and_unequal():
    trainer = always({"a": 3, "b": 4, "c": 0, "d": 1}, [["a"], ["b", "c"], ["d"]])
    seats = trainer.evaluate(6, lambda *_: 2)["seats"]
    rates = [(each["win_rate"], each["draw_rate"], each["episodes"]) for each in seats.values()]
    assert rates == [(1, 0, 2), (0, 1, 2), (0, 0, 2)]


def test_teams_of_one_are_the_default():
    def results(teams):
        trainer = et.Trainer(four, et.PPO(**QUICK), teams=teams, league={"snapshot_every": 128})
        league, report = trainer.train(384)["league"], trainer.evaluate(8, "random")
        return league, {key: report[key] for key in report if key != "teams"}

    assert results(None) == results({agent: [agent] for agent in "abcd"})


@pytest.mark.parametrize("teams", [PAIRS, side, [["a"], ["b", "c"], ["d"]]])
def test_a_league_draws_whole_teams_of_several_policies(teams):
    kept, keep = keeper()
    league = et.League(snapshot_every=16, size=99, self_play=0)
    settings = {"assign": {"[ab]": "front", "[cd]": "back"}, "num_envs": 1, "learner": [keep]}
    trainer = et.Trainer(four, et.PPO(**QUICK), teams=teams, league=league, **settings)
    trainer.train(64)
    learners, lists = defaultdict(set), PAIRS if teams is side else teams
    for eps_id, agent in zip(kept.column("eps_id"), kept.column("agent_id"), strict=True):
        learners[int(eps_id.rpartition("-")[2])].add(agent)
    assert learners == {count: set(lists[count % len(lists)]) for count in range(64)}
    drawn = set()
    for result in trainer._source.collector.sample(40)._results:
        names = [x if type(x) is Snapshot else Snapshot(x, None) for x in result.actors.values()]
        (step,) = {name.step for name in names} - {None}
        drawn.add(step)
        assert [name.policy for name in names] == ["front", "front", "back", "back"]
    assert drawn == {0, 16, 32, 48, 64}


def test_ratings_go_by_team(tmp_path):
    twos = dict.fromkeys("abcd", 2)
    always(twos).save(tmp_path)
    trainer = always(twos, league={"self_play": 0}, num_envs=1, start_from=tmp_path)
    name_numbers(trainer, {"a": 1, "c": 4, "b": 1, "d": 4})  # the first of each team gets less
    rating = trainer.train(2)["league"]["rating"]
    assert rating == pytest.approx(1002 + 4 * (1 - 1 / (1 + 10 ** (-2 / 400))))  # two wins


def test_frozen_members_keep_their_seats():
    def trainer(frozen, **settings):
        players, assign = {"p": et.PPO(**QUICK), "f": lambda *_: 4}, {frozen: "f", "*": "p"}
        return et.Trainer(four, players, assign=assign, teams=PAIRS, num_envs=1, **settings)

    metrics = trainer("c", league={"self_play": 0}).train(16)["policies"]
    assert (metrics["f"]["agent_steps"], metrics["p"]["agent_steps"]) == (16, 8 * 1 + 8 * 2)
    assert trainer("c").evaluate(2, lambda *_: 0)["returns"]["c"] == 4
    assert trainer("[ac]").evaluate(2, "random")["teams"] == {1: ["b", "d"]}
    with pytest.raises(et.UsageError, match=r"frozen policies play \['a', 'c'\]"):
        trainer("[ac]", league=True)


def test_a_round_robin_goes_by_team(tmp_path):
    steady, uneven, alone, other = (tmp_path / name for name in "1234")
    always(dict.fromkeys("abcd", 2), None).save(alone)
    always(dict.fromkeys("abcd", 2), side).save(steady)
    always({"a": 3, "b": 3, "c": 0, "d": 0}).save(uneven)  # its mean is 1.5
    always(dict.fromkeys("abcd", 2), [["a", "b"], ["c", "d"]]).save(other)

    def score(one, **settings):
        return et.round_robin([one, uneven], 4, env=four, **settings)["scores"][str(one)]

    assert score(steady) == score(alone) == 1
    assert score(other, teams=[["a", "b"], ["c", "d"]]) == 0.5
    with pytest.raises(et.UsageError, match="trained with different teams"):
        score(other)


class Role(enum.Enum):
    KING = 1


@pytest.mark.parametrize("agents", [[1, 0, 3, np.int64(2)], [("x", 0), ("x", 1), Role.KING, "7"]])
def test_teams_are_stored_and_resumed_whatever_the_ids(agents, tmp_path):
    def env():
        return Crowd(agents)

    teams, league = [agents[:1], agents[1:]], et.League(self_play=0)
    trainer = et.Trainer(env, et.PPO(**QUICK), teams=teams, league=league)
    trainer.train(128)
    trainer.save(tmp_path)
    again = et.Trainer.load(tmp_path, env=env)
    assert again.evaluate(4, "random") == trainer.evaluate(4, "random")
    assert again.evaluate(2, "random")["teams"] == {0: agents[:1], 1: agents[1:]}
    steps = again.train(128)["policies"]["policy"]["agent_steps"]
    assert steps == 256 * (1 + 3) / 2
    assert "teams" not in et.Trainer.load(tmp_path, env=env, teams=None).evaluate(2, "random")


def test_a_function_is_asked_for_again_only_where_it_is_needed(cli):
    for name, env in {"declared": four, "undeclared": Undeclared}.items():
        et.Trainer(env, et.PPO(**QUICK), teams=side).save(name)
    with pytest.raises(et.UsageError, match=r"your own teams \(side\)"):
        et.Trainer.load("declared", env=four)
    versus = "--opponent", "random", "--episodes", 2, "--json", "--env"
    report = json.loads(cli("eval", "declared", *versus, f"{__name__}:four"))
    assert report["teams"] == {"odd": ["a", "c"], "even": ["b", "d"]}
    command = "eval", "undeclared", *versus, f"{__name__}:Undeclared"
    assert "--set teams=MODULE:NAME" in cli(*command, fails=True)
    assert json.loads(cli(*command, "--set", 'teams=[["a", "c"], ["b"]]'))["episodes"] == 2


def test_teams_come_from_configs_and_flags(cli):
    env = "--env", f"{__name__}:four"
    Path("a.toml").write_text(f'env = "{env[1]}"\nsteps = 8\nteams = {json.dumps(PAIRS)}\n')
    cli("train", "--config", "a.toml", "--out", "lists")
    cli("train", "--config", "a.toml", "--out", "function", "--set", f"teams={__name__}:side")
    text = cli("eval", "function", *env, "--opponent", "lists", "--episodes", 2)
    assert [line.split()[4::2] for line in text.splitlines() if "as team" in line] == [
        ["odd", "a,"],
        ["even", "b,"],
    ]
    assert "vs 2" in cli("tournament", "lists", "function", *env, "--episodes", 2)
    colons = "--set", 'teams=[["a", "c"], ["b", "d", "os:sep"]]'
    assert "names 'os:sep'" in cli("train", "--config", "a.toml", *colons, fails=True)


def test_listed_agents_need_not_be_declared():
    trainer = et.Trainer(
        Undeclared, et.PPO(**QUICK), teams=[["a", "c"], ["b"]], league={"self_play": 0}, num_envs=1
    )
    steps = [trainer.train(42)["policies"]["policy"]["agent_steps"] for _ in range(3)]
    assert np.diff(steps).tolist() == [2, 2 * 42]
    assert list(trainer.evaluate(2, "random")["seats"]) == [0, 1]


@pytest.mark.parametrize(
    ("env", "teams", "message"),
    [
        (four, [["a", "b"], ["b", "c", "d"]], "agent 'b' in teams 0 and 1"),
        (four, [["a", "a", "b"], ["c", "d"]], "agent 'a' in one team twice"),
        (four, [["a", "b"], ["c", "dd"]], "Agent 'd' is in no team.*Did you mean 'dd'"),
        (four, [["a", "b"], ["c", "d", "e"]], "names 'e', but the environment neither"),
        (four, {"a": 0, "b": 1}.get, "For agent 'c', teams= gives the team None"),
        (four, ["a", "b"], "Team 0 of teams= is 'a', not a list of ids"),
        (four, [list("abcd"), []], "Team 1 of teams= is empty"),
        (four, [[{"a": 1}]], "cannot be an agent's id"),
        (four, "[[a, b], [c, d]]", "takes a list of ids for each team"),
        (four, [], "takes a list of ids for each team"),
        (Undeclared, [["a", "c"], ["b", "z"]], "names 'z', but the environment neither"),
        (Undeclared, [["a", "c"], ["bb"]], "Agent 'b' is in no team"),
    ],
)
def test_bad_teams_get_an_error_that_names_the_cause(env, teams, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(env, et.PPO(**QUICK), teams=teams)


def test_a_latecomer_needs_a_team_too():
    trainer = et.Trainer(Undeclared, et.PPO(**QUICK), teams=[["a"], ["c"]], num_envs=1)
    with pytest.raises(et.UsageError, match="Agent 'b' is in no team"):
        trainer.train(42)


def test_one_team_has_no_opponent():
    with pytest.raises(et.UsageError, match="two or more teams"):
        et.Trainer(four, et.PPO(), teams=[list("abcd")], league=True)
    with pytest.raises(et.UsageError, match="only one team"):
        et.Trainer(four, et.PPO(), teams=[list("abcd")]).evaluate(1, "random")
