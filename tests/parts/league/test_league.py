"""A league's outside players, weights, exploiters and snapshots."""

import json
import shutil
from collections import Counter
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from everyturn.parts.cluster.plans import pickled
from tests.game_toys import Nim
from tests.toys import QUICK, Crowd

SMALL = et.PPO(**QUICK)
WITH_HUNTER = {"algorithm": {"main": SMALL, "hunter": SMALL}, "assign": {"*": "main"}}


def idle(agent, obs):
    return 0


def busy(agent, obs):
    return 1


def trainer_of(env=Crowd, algorithm=SMALL, assign=None, out=None, **league):
    league = et.League(**{"self_play": 0} | league)
    return et.Trainer(env, algorithm, assign=assign, league=league, num_envs=2, out=out)


def games(standing):
    return standing["wins"] + standing["draws"] + standing["losses"]


def shares(trainer, draws=4000):
    league, rng = trainer._builder.matches.matchmaker, np.random.default_rng(0)
    picks = Counter(next(iter(league.pick(0, rng).values()), None) for _ in range(draws))
    return {key: count / draws for key, count in picks.items()}


def test_outside_players_meet_the_learner_which_learns_from_its_own_steps_alone():
    metrics = trainer_of(size=0, players={"idle": idle, "busy": busy}).train(160)
    found = metrics["league"]["players"]
    assert games(found["idle"]) + games(found["busy"]) == metrics["episodes"] == 40
    assert (found["idle"]["losses"], found["busy"]["wins"]) == (0, 0)  # each is paid its actions
    assert found["idle"]["score"] > 0.5 > found["busy"]["score"]
    assert (metrics["policies"]["policy"]["agent_steps"], metrics["agent_steps"]) == (160, 320)


def test_all_snapshots_together_weigh_1_and_a_function_gives_a_factor():
    told = set()

    def factor(opponent):
        told.add(opponent[:2])
        return {None: 2, "idle": 1, "busy": 0}[opponent.name]

    settings = {"players": {"idle": idle, "busy": busy}, "weights": {"idle": 3}}
    for more, expected in [
        ({}, {0: 0.1, 32: 0.1, "idle": 0.6, "busy": 0.2}),
        ({"opponents": factor, "self_play": 0.5}, {None: 0.5, 0: 0.1, 32: 0.1, "idle": 0.3}),
    ]:
        trainer = trainer_of(snapshot_every=32, **settings, **more)
        trainer.train(32)
        assert shares(trainer) == pytest.approx(expected, abs=0.04)
    assert told == {(None, 0), (None, 32), ("idle", None), ("busy", None)}


def test_a_mixture_is_drawn_once_for_all_its_seats_and_a_frozen_policy_keeps_its_own():
    paid = set()

    def hook(episode):
        paid.add((episode.returns["d"], *sorted(episode.returns[x] for x in "abc")))
        return {}

    def env():
        return Crowd("abcd", actions=spaces.Discrete(1000), length=1)

    mixture = et.Mixture({lambda agent, obs, info: 0: 1, lambda agent, obs: 999: 1})
    league = et.League(size=0, self_play=0, players={"either": mixture})
    players, assign = {"main": SMALL, "seven": lambda *_: 7}, {"d": "seven", "*": "main"}
    et.Trainer(env, players, assign=assign, league=league, hooks=hook).train(64)
    assert {(d, middle) for d, _, middle, _ in paid} == {(7, 0), (7, 999)}


def test_players_that_search_play_in_a_league(tmp_path):
    with et.Trainer(Nim, et.AlphaZero(hidden=(4,)), num_envs=1) as searcher:
        searcher.save(tmp_path)
    players = {"uct": "mcts:4", "zero": f"{tmp_path}@2"}
    trainer = trainer_of(Nim, size=0, players=players)
    assert all(map(games, trainer.train(128)["league"]["players"].values()))
    actors = [each.actor for each in trainer._source.collector.writers.values()]
    assert [x._simulations for x in actors if getattr(x, "_simulator", None)] == [2]


def test_a_player_that_does_not_fit_is_refused_before_anything_is_written(tmp_path):
    et.Trainer(lambda: Crowd(actions=spaces.Discrete(3)), SMALL).save(other := tmp_path / "other")
    for player, message in [
        (other, "not trained for them"),
        (et.Mixture({"random": 1000, other: 1}), "not trained for them"),
        (lambda agent, obs: 5, "bad action"),
        ("mcts:10", "nothing hidden"),
        ({"a": idle}, "'b' has no player"),
    ]:
        with pytest.raises(et.UsageError, match=f"player 'odd' does not fit.*{message}"):
            trainer_of(players={"odd": player}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"players": ["random"]}, "a dict by name"),
        ({"players": {"old": "no/such/run"}}, "not a saved run"),
        ({"players": {"old": 3}}, "3 cannot play"),
        ({"players": {"idle": idle}, "weights": {"idel": 2}}, "Did you mean 'idle'"),
        ({"players": {"idle": idle}, "weights": {"idle": -1}}, "cannot take weights"),
        ({"size": 0}, "needs players"),
        ({"size": 0, "players": {"idle": idle}, "weights": {"idle": 0}}, "a weight above 0"),
        ({"players": {"idle": idle}, "self_play": 1}, r"never draw \['idle'\]"),
        ({"opponents": "weakest"}, "or a function"),
        ({"opponents": lambda opponent: np.nan}, "gave nan"),
        (WITH_HUNTER | {"players": {"hunter": idle}}, "names both"),
        (WITH_HUNTER | {"exploiters": "huntr"}, "Did you mean 'hunter'"),
        (WITH_HUNTER | {"exploiters": "main"}, "has no agents"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(et.UsageError, match=message):
        trainer_of(**settings)


def test_an_exploiter_takes_one_seat_against_the_learner_and_its_snapshots_join_the_pool():
    trainer = trainer_of(lambda: Crowd("abc"), exploiters="hunter", size=1, **WITH_HUNTER)
    third = pytest.approx(1 / 3, abs=0.04)
    assert shares(trainer) == {0: third, "hunter": third, ("hunter", 0): third}
    metrics, league = trainer.train(320), trainer._builder.matches.matchmaker
    met = {key: sum(each.results) for key, each in league.standings.items()}
    assert min(met.values()) > 0 and sum(met.values()) == metrics["episodes"]
    steps = {name: each["agent_steps"] for name, each in metrics["policies"].items()}
    assert steps == {"hunter": 4 * met["hunter"], "main": 320 + 4 * met["hunter"]}
    assert metrics["policies"]["hunter"]["updates"]
    rating = league.rating
    league.record(tk.Match({"a": 1, "b": 0, "c": 0}, {"a": "hunter"}, ["a", "b", "c"]))
    assert league.rating == rating and sum(league.standings["hunter"].results) == met["hunter"] + 1


def test_a_snapshot_loads_as_the_policy_that_it_was(tmp_path):
    trainer, obs, then = trainer_of(snapshot_every=32), np.float32([0.5]), {}
    for _ in range(2):
        step = trainer.train(32)["env_steps"]
        then[step] = trainer.policy().probabilities(obs).tolist(), trainer.evaluate(9, explore=True)
    trainer.save(tmp_path)
    assert then[32][0] != then[64][0]
    for step, (odds, report) in then.items():
        assert et.load_policy(tmp_path, snapshot=step).probabilities(obs).tolist() == odds
        assert et.evaluate(Crowd, f"{tmp_path}#{step}", 9, explore=True) == report
    with pytest.raises(et.UsageError, match=r"no snapshot of step 7.*\[0, 32, 64\]"):
        et.load_policy(tmp_path, snapshot=7)


def test_a_league_resumes_whole_even_if_its_outside_runs_are_gone(tmp_path):
    old, run = tmp_path / "old", tmp_path / "run"
    et.Trainer(Crowd, SMALL, seed=5).save(old)
    players = {"old": old, "mixed": et.Mixture({old: 1, "random": 1}), "idle": idle}
    settings = {"exploiters": "hunter", "snapshot_every": 32, "opponents": "hardest"}
    with trainer_of(players=players, out=run, **WITH_HUNTER, **settings) as trainer:
        before = trainer.train(96)["league"]
    shutil.rmtree(old)
    described = json.loads((run / "settings.json").read_text())["settings"]["league"]
    assert described["players"]["old"] == str(old)
    with pytest.raises(et.UsageError, match=r"your own league \(idle\)"):
        et.Trainer.load(run, env=Crowd)
    again = et.Trainer.load(run, env=Crowd, league={"players": {"idle": idle}})
    assert again.train(0)["league"] == before
    assert shares(again) == shares(trainer)
    stored = (x._builder.matches.stored()["players"] for x in (again, trainer))
    np.testing.assert_equal(*stored)
    assert again.train(64)["env_steps"] == 160


def test_a_trainer_among_the_players_can_be_sent_to_a_worker():
    trainer = et.Trainer(Crowd, SMALL)
    league = et.League(players={"mixed": et.Mixture({trainer: 1, idle: 1})})
    (sent,) = cloudpickle.loads(pickled(league)).players["mixed"].entrant().sets
    np.testing.assert_equal(sent.record(), trainer._policy_set.record())


def test_the_command_line_names_outside_players(cli):
    rule = "--set", "league.players.idle=tests.parts.league.test_league:idle"
    dice = "--set", "league.players.dice=random", "--set", "epochs=1"
    cli("train", "openspiel:kuhn_poker", "--steps", 64, "--out", "run", *rule, *dice)
    cli("resume", "run", "--steps", 64, *rule)
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["league"]["players"].keys() == {"idle", "dice"}
