"""Round robins and a league's ratings, for any number of players and any stakes."""

import itertools
import json

import pytest
from gymnasium import spaces

import everyturn as et
from tests.toys import QUICK, Crowd, fix_outputs, network_of


class Numbers(Crowd):
    """Each agent names a number once. `pay(own, others, seat)` is its reward."""

    def __init__(self, pay, agents="ab"):
        super().__init__(agents, spaces.Discrete(1), spaces.Discrete(3), length=1)
        self.pay = pay

    def step(self, actions):
        named = [int(actions[agent]) for agent in self.possible_agents]
        rewards = {
            agent: self.pay(named[seat], named[:seat] + named[seat + 1 :], seat)
            for seat, agent in enumerate(self.possible_agents)
        }
        return {}, rewards, {"__all__": True}, {}, {}


def always(number, env, **settings):
    trainer = et.Trainer(env, et.PPO(**QUICK), **settings)
    fix_outputs(network_of(trainer).actor, [50.0 * (i == number) for i in range(3)])
    return trainer.policy()


def test_a_run_scores_a_half_against_itself_with_three_players(tmp_path):
    et.Trainer("openspiel:kuhn_poker(players=3)", et.PPO(**QUICK)).save(tmp_path)
    result = et.round_robin({"one": tmp_path, "other": tmp_path}, 12)
    assert result["scores"] == {"one": 0.5, "other": 0.5}
    assert result["returns"]["one"] == result["returns"]["other"]
    assert len(et.round_robin([tmp_path, tmp_path], 2)["scores"]) == 2


def test_the_order_of_the_runs_decides_nothing():
    def env():  # a later seat has a bonus, which outweighs a lead of 1 over the first seat
        return Numbers(lambda own, others, seat: own + 0.75 * seat, "abc")

    runs = {str(number): always(number, env) for number in range(3)}
    first, *others = (
        et.round_robin({name: runs[name] for name in order}, 6, env=env)
        for order in itertools.permutations(runs)
    )
    assert all(each == first for each in others)
    # Alone against two 0s, a 1 beats five of the six: all but the last seat, from the first.
    assert first["table"]["1"]["0"] == pytest.approx(5 / 6)
    assert list(first["scores"]) == ["2", "1", "0"]


def test_a_run_that_trained_in_one_seat_plays_all_seats(tmp_path):
    def env():  # the first seat wins 1, whatever is played
        return Numbers(lambda own, others, seat: 1 - 2 * seat)

    one_seat = et.Trainer(env, {"a": et.PPO(**QUICK), "b": "random"})
    one_seat.save(tmp_path)
    runs = {"live": one_seat, "saved": tmp_path, "both": always(0, env)}
    result = et.round_robin(runs, 4, env=env)
    assert result["scores"] == dict.fromkeys(runs, 0.5)
    assert result["return_table"] == dict.fromkeys(runs, dict.fromkeys(runs, 0))


def test_a_run_that_cannot_play_every_seat_is_refused():
    env = "pettingzoo:mpe/simple_speaker_listener-v4"
    runs = {
        own: et.Trainer(env, {own: et.PPO(**QUICK), other: "random"}, num_envs=1)
        for own, other in itertools.permutations(["speaker_0", "listener_0"])
    }
    with pytest.raises(et.UsageError, match=r"listener_0 cannot play as 'speaker_0'"):
        et.round_robin(runs, 2, env=env)


class Gamble(Numbers):
    """The higher number wins 1 three times in four, and otherwise loses 9."""

    def __init__(self):
        super().__init__(lambda own, others, seat: (own - others[0]) * self.stake)

    def reset(self, *, seed=None, options=None):
        self.stake = 1 if (seed or 0) % 4 else -9
        return super().reset(seed=seed)


def test_returns_rank_where_stakes_vary():
    runs = {"bold": always(1, Gamble), "careful": always(0, Gamble)}
    result = et.round_robin(runs, 400, env=Gamble)
    wins = result["scores"]["bold"]
    assert wins > 0.5 and list(result["scores"]) == list(result["returns"]) == ["careful", "bold"]
    assert result["return_table"]["bold"] == pytest.approx(
        {"careful": wins - 9 * (1 - wins), "bold": 0}
    )


@pytest.mark.parametrize("teams", [None, [["a", "b"]]])
def test_partners_rank_by_what_they_earn_together(teams):
    def env():
        return Numbers(lambda own, others, seat: own + others[0])

    runs = {name: always(number, env, teams=teams) for name, number in (("idle", 0), ("keen", 2))}
    result = et.round_robin(runs, 2, env=env)
    assert result["return_table"] == {
        "idle": {"idle": 0, "keen": 2},
        "keen": {"idle": 2, "keen": 4},
    }
    assert list(result["returns"].items()) == [("keen", 3), ("idle", 1)]


def test_a_folder_may_have_the_name_that_a_loaded_policy_gets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (trainer := et.Trainer(Crowd, et.PPO(**QUICK))).save("policy_1")
    result = et.round_robin(["policy_1", trainer.policy(), trainer.policy()], 2, env=Crowd)
    assert len(result["scores"]) == 3


def league_of(agents, algorithm=None, league=None, **settings):
    """Each seat's reward is its place, whatever it does."""
    return et.Trainer(
        lambda: Numbers(lambda own, others, seat: seat, agents),
        algorithm or et.PPO(**QUICK),
        league=league or {"self_play": 0},
        **{"num_envs": 1} | settings,
    )


@pytest.mark.parametrize("agents", ["ab", "abc", "abcde"])
def test_a_learner_as_good_as_its_snapshots_keeps_its_rating(agents):
    league = league_of(agents).train(120)["league"]
    assert league["rating"] == pytest.approx(1000, abs=4)
    assert league["snapshots"][0]["wins"] == 120 / len(agents)


def test_a_frozen_winner_does_not_count_for_the_snapshots():
    players = {"p": et.PPO(**QUICK), "f": "random"}
    league = league_of("abc", players, assign={"c": "f", "*": "p"}).train(120)["league"]
    assert league["rating"] == pytest.approx(1000, abs=4)
    assert league["snapshots"][0]["wins"] == league["snapshots"][0]["losses"] == 60


@pytest.mark.parametrize("names", [("v@0", "v@0"), ("v", "v@0")])
def test_a_policy_may_have_a_name_like_a_snapshots(names):
    assign, league = dict(zip("ab", names, strict=True)), et.League(snapshot_every=16, self_play=0)
    metrics = league_of("ab", league=league, assign=assign).train(64)
    results = [x[key] for x in metrics["league"]["snapshots"] for key in ("wins", "losses")]
    assert sum(results) == sum(x["agent_steps"] for x in metrics["policies"].values()) == 64


def test_a_large_league_does_not_lengthen_the_rows_of_the_file(tmp_path):
    algorithm, league = et.PPO(**QUICK | {"rollout_steps": 1}), et.League(size=99, snapshot_every=1)
    with league_of("ab", algorithm, league, out=tmp_path, report_every=1) as trainer:
        snapshots = trainer.train(20)["league"]["snapshots"]
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert len(snapshots) == 21 and last["league"]["snapshots"] == snapshots[-8:]


def test_a_smaller_league_keeps_the_newest_snapshots_at_once(tmp_path):
    trainer = et.Trainer(Crowd, et.PPO(**QUICK), league={"snapshot_every": 16}, num_envs=1)
    trainer.train(48)
    trainer.save(tmp_path)
    league = et.Trainer.load(tmp_path, env=Crowd, league={"size": 2}).train(0)["league"]
    assert [each["step"] for each in league["snapshots"]] == [32, 48]
