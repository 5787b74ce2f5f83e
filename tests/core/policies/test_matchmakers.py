"""A matchmaker of the user's own picks snapshots and named policies, and is saved with the run."""

import pytest
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from tests.toys import QUICK, Crowd


class Rotating(tk.Matchmaker):
    """Agent b is played by each of `players` in turn."""

    players: tuple[int | str, ...]

    def start(self):
        self.paid = {}

    def keep(self, env_steps):
        return [0]

    def pick(self, turn, rng):
        return {"b": self.players[turn % len(self.players)]}

    def record(self, match):
        assert match.learners == ["a"]
        self.paid.setdefault(str(match.opponents["b"]), []).append(match.returns["b"])

    def metrics(self):
        return self.paid

    def get_state(self):
        return self.paid

    def set_state(self, state):
        self.paid = state


FROZEN = {"idle": lambda agent, obs: 0, "busy": lambda agent, obs: 1}


def trainer_with(*players, **settings):
    algorithms, league = {"main": et.PPO(**QUICK), **FROZEN}, Rotating(players=players)
    return et.Trainer(
        Crowd, algorithms, assign={"*": "main"}, league=league, num_envs=1, **settings
    )


def test_it_seats_frozen_policies_and_snapshots_and_goes_on_after_a_resume(tmp_path):
    with trainer_with("idle", "busy", 0, out=tmp_path) as trainer:
        metrics = trainer.train(24)
    paid = metrics["league"]
    assert (paid["idle"], paid["busy"], len(paid["0"])) == ([0, 0], [4, 4], 2)
    assert metrics["policies"]["main"]["agent_steps"] == 24
    code = {"env": Crowd, "algorithm": FROZEN}
    with pytest.raises(et.UsageError, match="pass league= again"):
        et.Trainer.load(tmp_path, **code)
    with pytest.raises(et.UsageError, match="another kind of league"):
        et.Trainer.load(tmp_path, league=True, **code)
    again = et.Trainer.load(tmp_path, league=Rotating(players=["busy"]), **code)
    assert again.train(4)["league"]["busy"] == [4, 4, 4]


def test_a_stand_in_learns_only_in_the_seats_that_it_is_given():
    class Sparring(tk.Matchmaker):
        def stand_ins(self):
            return ["partner"]

        def pick(self, turn, rng):
            return {"b": "partner"} if turn % 2 else {}

    algorithms = {"main": et.PPO(**QUICK), "partner": et.PPO(**QUICK)}
    trainer = et.Trainer(Crowd, algorithms, assign={"*": "main"}, league=Sparring(), num_envs=1)
    found = trainer.train(16)["policies"]
    # Four episodes of four steps: the partner has b in two, and main the other six seats.
    assert (found["partner"]["agent_steps"], found["main"]["agent_steps"]) == (8, 24)
    assert found["partner"]["updates"] > 0


@pytest.mark.parametrize(
    ("player", "message"), [("bussy", "unknown policy 'bussy'.*'busy'"), (7, "the snapshot 7")]
)
def test_an_unknown_player_is_named(player, message):
    with pytest.raises(et.UsageError, match=f"Rotating.pick gave.*{message}"):
        trainer_with(player).train(4)


def test_a_resume_does_not_ask_again_which_snapshots_to_keep(tmp_path):
    asked = []

    class Asked(Rotating):
        def keep(self, env_steps):
            asked.append(env_steps)
            return [0]

    with et.Trainer(Crowd, et.PPO(**QUICK), league=Asked(players=[0]), out=tmp_path) as trainer:
        trainer.train(8)
    et.Trainer.load(tmp_path, env=Crowd, league=Asked(players=[0])).train(8)
    assert asked == [0, 8, 16]


def test_a_policy_of_joint_steps_keeps_its_own_agents():
    league = Rotating(players=["a"])
    trainer = et.Trainer(
        Crowd, et.QMIX(), assign=str, teams={"a": ["a"], "b": ["b"]}, league=league
    )
    with pytest.raises(et.UsageError, match="cannot give it the agent 'b'"):
        trainer.train(64)


@pytest.mark.parametrize(
    ("algorithm", "stochastic", "varies"),
    [
        (et.DQN(hidden=(8,), epsilon=1.0), None, False),
        (et.DQN(hidden=(8,), epsilon=1.0), True, True),
        (et.PPO(**QUICK), None, True),
    ],
)
def test_a_snapshot_makes_no_moves_that_only_explore(algorithm, stochastic, varies):
    def env():
        return Crowd(obs=spaces.Discrete(1), length=1)

    league = Rotating(players=[0])
    trainer = et.Trainer(env, algorithm, league=league, num_envs=1, stochastic=stochastic)
    assert len(set(trainer.train(64)["league"]["0"])) == 1 + varies  # each is paid its action
