"""QMIX, VDN, and DQN with memory: their targets by hand, what they learn, and what they refuse."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from mpe2.simple_spread.simple_spread import parallel_env
from pettingzoo.utils import BaseParallelWrapper

import everyturn as et
from benchmarks.environments import TwoStep
from everyturn import toolkit as tk
from tests.conformance import small
from tests.core.experience.test_history import Cue
from tests.core.replay.test_replay_sequences import Recorder, Tally
from tests.core.training.test_every_setting import Turns
from tests.release.golden import SAMPLES, SECOND
from tests.schedules import Schedule
from tests.toys import LINE, Crowd, Toy, counting, fix_outputs, network_of, target_of

FOUR = functools.partial(Crowd, "abcd")


def central_weights(trainer):
    return [team.network.central.state_dict() for team in trainer._learners.teams]


@pytest.mark.parametrize(("mixer", "score"), [("qmix", 8), ("vdn", 7)])
def test_the_two_step_game_under_full_exploration(mixer, score):
    """The best sum of two values gives 6.5 for the pair that pays 8, which is less than 7."""
    settings = {"lr": 0.005, "batch_size": 64, "sequence_length": 2, "target_every": 20}
    algorithm = et.QMIX(mixer=mixer, epsilon=1, learning_starts=200, **settings)
    trainer = et.Trainer(TwoStep, algorithm)
    trainer.train(3200)
    assert 2 * trainer.evaluate(1)["return"] == score


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(
    ("settings", "targets"),
    [
        # The legal best actions of the online network are worth 10 + 20, and then 10 alone.
        ({}, [1 + (30 + 7) / 4, 2 + 10 / 2]),
        ({"td_lambda": 0}, [1 + 30 / 2, 7]),
        ({"double": False}, [1 + 40 / 2, 2 + 20 / 2]),  # by the target network, a's 0 is not greedy
        ({"double": False, "cut_traces": False}, [1 + (40 + 12) / 4, 12]),
    ],
)
def test_the_targets_of_a_team_by_hand(settings, targets):
    """Two joint steps of a and b. The second time b may not take 0, and after that it is gone."""
    settings = {"td_lambda": 0.5, "dueling": False, "prioritized": True} | settings
    algorithm = et.QMIX(mixer="vdn", sequence_length=2, **settings)
    updater = et.Trainer(Crowd, algorithm)._learners["policy"].updater
    fix_outputs(updater.weights.network.policies[0].actor, [2.0, 1.0])
    fix_outputs(updater.target.network.policies[0].actor, [10.0, 20.0])
    masks = torch.ones(6, 2).bool()
    masks[3, 0] = False
    steps = {"inputs": {"flat": torch.zeros(6, 1)}, "action_mask": masks}
    steps["discrete"] = torch.tensor([[0], [0], [0], [1], [0], [0]])
    places, acting = torch.arange(6).view(3, 2), torch.arange(6).view(3, 2) < 5
    batch = tk.Batch(policies={0: steps}, places=places[:2], acting=acting[:2])
    batch |= {"new_places": places[1:], "new_acting": acting[1:], "weights": torch.ones(2)}
    batch |= {"rewards": torch.tensor([1.0, 2.0]), "discounts": torch.full((2,), 0.5)}
    batch["continues"] = torch.tensor([True, False])
    errors = algorithm.loss(updater.weights.network, batch, updater.context).priorities
    assert (torch.tensor([2 + 2, 2 + 1]) - errors).tolist() == targets


def test_the_mixer_rises_with_each_members_value():
    torch.manual_seed(0)
    values = torch.randn(200, 3, requires_grad=True)
    batch = tk.Batch(global_state=torch.randn(200, 5), acting=torch.rand(200, 3) < 0.8)
    et.QMIX().central_network(3, 5)(values, batch).sum().backward()
    assert (values.grad > 0).all()


@pytest.mark.usefixtures("raw_units")
def test_dqn_adds_up_n_steps_within_each_sequence():
    """Two sequences side by side. The second ends after one step, and the rest is padding."""
    algorithm = et.DQN(sequence_length=3, n_step=2, dueling=False, prioritized=True)
    trainer = et.Trainer(Toy, algorithm)
    fix_outputs(network_of(trainer).actor, [0.0, 0.0, 0.0])
    fix_outputs(target_of(trainer).actor, [16.0, 16.0, 16.0])
    inputs = {"flat": torch.zeros(6, 1)}
    batch = tk.Batch(inputs=inputs, new_inputs=inputs, discrete=torch.zeros(6, 1).long())
    batch |= {"rewards": torch.tensor([1.0, 3, 2, 99, 4, 99]), "weights": torch.ones(6)}
    batch["discounts"] = torch.full((6,), 0.5)
    batch["continues"] = torch.tensor([1, 0, 1, 0, 0, 0]).bool()
    loss = algorithm.loss(network_of(trainer), batch, trainer._learners["policy"].updater.context)
    assert (-loss.priorities[[0, 2, 4, 1]]).tolist() == [1 + 1 + 4, 2 + 2 + 4, 4 + 8, 3 + 8]


class Signal:
    """The speaker sees a cue, says a word and leaves. The listener joins, and hears it once.

    Two ticks later, the listener alone is paid: 1 if the word was the cue, and 1 if it repeats it.
    """

    possible_agents = ("speaker", "listener")
    observation_spaces = {"speaker": spaces.Discrete(3), "listener": spaces.Box(-1, 1, (2,))}  # noqa: RUF012
    action_spaces = {"speaker": spaces.Discrete(2), "listener": spaces.Discrete(3)}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.cue, self.t, self.word = int(self.rng.integers(2)), 0, None
        return {"speaker": self.cue}, {}

    def state(self):
        return np.float32([self.word == self.cue, self.t == 1, self.t == 2])

    def step(self, actions):
        self.t += 1
        self.word = actions["speaker"] if self.t == 1 else self.word
        heard = np.float32([(2 * self.word - 1) * (self.t == 1), self.t == 2])
        score = float(self.word == self.cue) + (actions.get("listener") == self.word)
        paid = {"listener": score} if self.t == 3 else {}
        return {"listener": heard}, paid, {"speaker": self.t == 1, "__all__": self.t == 3}, {}, {}


def test_a_speaker_that_leaves_unpaid_learns_to_tell_a_listener_that_joins(tmp_path):
    settings = {"lr": 0.01, "hidden": 16, "batch_size": 96, "learning_starts": 200, "lstm": 8}
    algorithm = et.QMIX(epsilon=0.3, sequence_length=3, target_every=10, **settings)
    trainer = et.Trainer(Signal, algorithm, teams="all")
    trainer.train(2400)
    trainer.save(tmp_path)
    speaker, listener = (et.load_policy(tmp_path, name=name) for name in Signal.possible_agents)
    for cue in (0, 1):
        speaker.reset(), listener.reset()
        assert speaker.act(cue) == cue
        listener.act(np.float32([2 * cue - 1, 0]))
        assert listener.act(np.float32([0, 1])) == cue


def test_dqn_with_an_lstm_remembers_a_cue():
    settings = {"lr": 0.01, "hidden": 16, "learning_starts": 200, "target_every": 10}
    algorithm = et.DQN(lstm=16, epsilon=0.3, train_every=16, prioritized=True, **settings)
    trainer = et.Trainer(Cue, algorithm, num_envs=8)
    trainer.train(3200)
    assert trainer.evaluate(20)["return"] > 0.9


def test_each_team_has_its_own_mixer_which_a_checkpoint_keeps(tmp_path):
    teams, assign = [["a", "b", "c"], ["d"]], {"a": "one", "*": "two"}
    algorithm = small(et.QMIX, prioritized=True, lstm=2)
    trainer = et.Trainer(FOUR, algorithm, teams=teams, assign=assign, num_envs=3)
    before = [each["first.weight"].clone() for each in central_weights(trainer)]
    metrics = trainer.train(36)["policies"]
    assert [len(each) for each in before] == [3 * 32, 32]
    assert (metrics["one"]["updates"], metrics["two"]["updates"]) == (9, 18)
    for old, new in zip(before, central_weights(trainer), strict=True):
        assert not torch.equal(old, new["first.weight"])
    trainer.save(tmp_path)

    again = et.Trainer.load(tmp_path, env=FOUR)
    torch.testing.assert_close(central_weights(again), central_weights(trainer), atol=0, rtol=0)
    for name, stored in trainer._learners.buffers().items():
        np.testing.assert_equal(again._learners.buffers()[name]["joint"], stored["joint"])
    assert [len(team.steps) for team in again._learners.teams] == [36, 36]
    smaller = et.Trainer.load(tmp_path, env=FOUR, buffer_size=5, prioritized=False)
    assert smaller.train(3)["policies"]["one"]["updates"] == 10
    with pytest.raises(et.UsageError, match="trained with other teams"):
        et.Trainer.load(tmp_path, env=FOUR, teams=[["a", "b"], ["c", "d"]])
    with pytest.raises(et.UsageError, match="mixer=qmix, and do not fit mixer=vdn"):
        et.Trainer.load(tmp_path, env=FOUR, mixer="vdn")


def test_resuming_refuses_other_members_in_teams_of_the_same_size(tmp_path):
    et.Trainer(FOUR, et.QMIX(), teams=[["a", "b"], ["c", "d"]]).save(tmp_path)
    et.Trainer.load(tmp_path, env=FOUR, teams={"red": ["b", "a"], "blue": ["c", "d"]})
    with pytest.raises(et.UsageError, match="trained with other teams"):
        et.Trainer.load(tmp_path, env=FOUR, teams=[["a", "c"], ["b", "d"]])
    with pytest.raises(et.UsageError, match="lstm=0, and do not fit lstm=2"):
        et.Trainer.load(tmp_path, env=FOUR, lstm=2)


def test_a_run_without_its_buffer_warms_up_again(tmp_path):
    trainer = et.Trainer(Crowd, small(et.QMIX), save_buffer=False, num_envs=3, teams="all")
    updates = trainer.train(24)["policies"]["policy"]["updates"]
    trainer.save(tmp_path)
    again = et.Trainer.load(tmp_path, env=Crowd)
    assert again.train(15)["policies"]["policy"]["updates"] == updates
    assert again.train(3)["policies"]["policy"]["updates"] == updates + 1


def test_a_team_learns_beside_other_algorithms_and_in_a_league():
    players = {"team": small(et.QMIX), "c": small(et.PPO), "d": "random"}
    trainer = et.Trainer(FOUR, players, assign={"c": "c", "d": "d", "*": "team"}, teams="all")
    assert trainer.train(48)["policies"]["team"]["updates"] > 0
    assert [list(team.members) for team in trainer._learners.teams] == [["a", "b"]]

    teams = [["a", "b"], ["c", "d"]]
    trainer = et.Trainer(FOUR, small(et.QMIX), teams=teams, league={"self_play": 0}, num_envs=2)
    trainer.train(48)
    assert [len(team.steps) for team in trainer._learners.teams] == [24, 24]


def test_a_team_is_compiled_by_default_only_if_each_members_model_would_be():
    assign, teams = {"a": "own", "b": "b", "*": "others"}, [["a", "b"], ["c", "d"]]
    learners = et.Trainer(
        FOUR, et.QMIX(), assign=assign, teams=teams, model={"own": Tally}
    )._learners
    assert [bool(team.updater.planned_graph) for team in learners.teams] == [False, True]


def test_connectors_see_the_teams_reward_and_state():
    seen = []

    class Watching(et.QMIX):
        def loss(self, net, batch, update):
            seen.append(batch)
            return super().loss(net, batch, update)

    algorithm = small(Watching, epsilon=1, batch_size=400, normalize_obs=True)
    et.Trainer(FOUR, algorithm, learner=et.ClipRewards(2.5), teams="all").train(96)
    real = seen[-1]["weights"] > 0
    assert set(seen[-1]["rewards"][real].tolist()) == {0, 1, 2, 2.5}  # each member earns 0 or 1
    assert not seen[-1]["global_state"][:, 0].any()  # the 1 that says that "a" is there


def test_connectors_may_change_the_teams_discount():
    seen = set()

    class Watching(et.QMIX):
        def loss(self, net, batch, update):
            seen.update(batch["discounts"][batch["weights"] > 0].tolist())
            return super().loss(net, batch, update)

    def halve(batch):
        return batch | {"discounts": batch["discounts"] / 2}

    et.Trainer(FOUR, small(Watching, gamma=0.5), learner=halve, assign=str, teams="all").train(48)
    assert seen == {0, 0.25}


class Script:
    """At each tick, the agents of `turns` observe the tick, and the next step pays `pay`.

    After the last one, all observe and are truncated. `leaves` truncates agents earlier, by tick.
    """

    possible_agents = ("a", "b")
    observation_spaces = dict.fromkeys("ab", LINE)
    action_spaces = dict.fromkeys("ab", spaces.Discrete(2))

    def __init__(self, turns, pay=(), leaves=()):
        self.turns, self.pay, self.leaves = turns, dict(pay), dict(leaves)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(self.turns[0], counting(0)), {}

    def step(self, actions):
        self.t += 1
        over, leaving = self.t == len(self.turns), self.leaves.get(self.t, "")
        staying = {*"ab"} - {*self.leaves.values()}
        obs = dict.fromkeys(
            [*(staying if over else self.turns[self.t]), *leaving], counting(self.t)
        )
        truncated = dict.fromkeys(leaving, True) | {"__all__": over}
        return obs, self.pay.get(self.t - 1, {}), {"__all__": False}, truncated, {}


def joint_batch(env, steps, columns=(), **settings):
    """A batch of single joint steps, which is large enough to hold each one."""
    batches = []
    replay = tk.Replay(joint=True, learning_starts=steps, columns=("obs", *columns))
    algorithm = Recorder(replay=replay, watch=lambda net, batch: batches.append(batch), gamma=0.5)
    et.Trainer(env, algorithm, **settings).train(steps)
    return batches[0]


@pytest.mark.parametrize(
    ("turns", "leaves", "expected"),
    [
        (["ab", "ab"], {}, {0: "ab", 1: "ab"}),
        (["a", "b", "a", "b"], {}, {0: "b", 1: "a", 2: "b"}),  # nothing says who is next at the end
        (["ab", "a", "ab"], {}, {0: "a", 1: "ab"}),
        (["ab", "a"], {1: "b"}, {0: "ab", 1: "a"}),  # b would have gone on
        (["a", "b", "a", "a"], {3: "b"}, {0: "b", 1: "a", 3: "a"}),
    ],
)
def test_a_truncated_team_bootstraps_from_who_would_act_next_or_not_at_all(turns, leaves, expected):
    batch = joint_batch(lambda: Script(turns, leaves=leaves), len(turns))
    now, later = (x.by_member([batch.policies[0]["obs"][:, 0]]) for x in (batch, batch.next))
    found = {
        (int(ticks.max()), "".join(np.array(["a", "b"])[acting.numpy()]))
        for ticks, acting in zip(now, batch.next["acting"], strict=True)
    }
    assert found == set(expected.items()) and (batch["discounts"] == 0.5).all()
    assert (later == (now.amax(1, keepdim=True) + 1) * batch.next["acting"]).all()


@pytest.mark.parametrize(
    ("turns", "pay", "message"),
    [
        (["ab"] * 2, {0: {"a": 3, "b": -1}, 1: {"b": 5}}, "step 'a' got 3 and 'b' got -1"),
        (["a", "b", "b", "b"], {1: {"a": 3, "b": -1}, 2: {"b": 5}}, "'a' got 3 and 'b' got -1"),
        (["a", "b"], {0: {"a": 3}}, "over one episode 'a' got 3 and 'b' got 0"),
        # Rivals whose rewards have one sign: a prize for the winner, shares of a pie, and costs.
        (["ab"] * 99, {0: {"a": 1}}, "step 'a' got 1 and 'b' got 0"),
        (["ab"], {0: {"a": 3, "b": 7}}, "'b' got 7 and 'a' got 3"),
        (["ab"], {0: {"a": -3, "b": -7}}, "'a' got -3 and 'b' got -7"),
    ],
)
@pytest.mark.parametrize("assign", [None, str])
def test_agents_that_are_paid_differently_need_teams(turns, pay, message, assign):
    def train(**settings):
        algorithm = small(et.QMIX, mixer="vdn", train_every=1)
        et.Trainer(lambda: Script(turns, pay), algorithm, assign=assign, **settings).train(32)

    with pytest.raises(et.UsageError, match=f'{message}.*teams="all"'):
        train()
    train(teams="all")
    train(teams=[["a"], ["b"]])


def test_a_team_that_shares_its_reward_needs_no_declaration():
    pay = {tick: dict.fromkeys("ab", reward) for tick, reward in enumerate([2, -1, 0.1])}
    batch = joint_batch(lambda: Script(["ab", "a", "ab", "ab"], pay), 4)
    assert sorted(set(batch["rewards"].tolist())) == pytest.approx([-2, 0.2, 4])


def test_a_dataset_in_which_only_the_mover_wins_needs_teams(tmp_path):
    env = functools.partial(Script, ["a", "b", "a", "b"], {2: {"a": 1}})
    with pytest.raises(et.UsageError, match="'a' got 1 and 'b' got 0"):
        et.Trainer(env, small(et.QMIX, mixer="vdn"), dataset=et.record(env, tmp_path, 1))


def test_a_run_of_a_release_goes_on_as_one_team_whatever_its_rewards(tmp_path):
    class Unequal(BaseParallelWrapper):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, rewards | {"agent_0": 1.0}, *rest

    def env(**settings):
        return Unequal(parallel_env(**settings))

    shutil.copytree(SAMPLES / SECOND / "vdn", tmp_path / "old")
    et.Trainer.load(tmp_path / "old", env=env).save(tmp_path / "new")
    trainer = et.Trainer.load(tmp_path / "new", env=env)
    before = trainer.train(0)["policies"]["policy"]["updates"]
    assert trainer.train(32)["policies"]["policy"]["updates"] > before


def test_a_run_that_stopped_at_rivals_resumes_as_one_team(tmp_path):
    env = functools.partial(Script, ["ab"], {0: {"a": 3, "b": -1}})
    trainer = et.Trainer(env, small(et.QMIX))
    with pytest.raises(et.UsageError, match="rivals"):
        trainer.train(32)
    trainer.save(tmp_path)
    et.Trainer.load(tmp_path, env=env, teams="all").save(tmp_path)
    assert et.Trainer.load(tmp_path, env=env).train(32)["policies"]["policy"]["updates"]


@pytest.mark.parametrize(
    ("learner", "own", "team"), [([], [1, 4], 5), (et.ClipRewards(3), [1, 3], 3)]
)
def test_a_member_has_its_own_reward_if_that_column_is_asked_for(learner, own, team):
    env = functools.partial(Script, ["ab"], {0: {"a": 1, "b": 4}})
    batch = joint_batch(env, 1, ["rewards", "discounts"], learner=learner, teams="all")
    assert batch.by_member([batch.policies[0]["rewards"]]).unique(dim=0).tolist() == [own]
    assert batch.by_member([batch.policies[0]["discounts"]]).unique().tolist() == [0.5]
    assert batch["rewards"].unique().tolist() == [team]


class Stranger(Crowd):
    def __init__(self):
        super().__init__("abc")
        self.possible_agents, self._see = ["a", "b"], lambda: dict.fromkeys("abc", np.zeros(1))


def with_data(**settings):
    class Mine(et.DQN):
        def data(self):
            return super().data().replace(**settings)

    return small(Mine)


def favour_b(batch):
    return batch | {"rewards": batch["rewards"] + (batch["agent_id"] == "b")}


PAIR = {"assign": {"a": "one", "b": "two"}, "teams": "all"}
REFUSED = [
    (lambda: Turns(spaces.Box(-1, 1, (1,))), et.QMIX(), {}, r"QMIX needs discrete .* Box"),
    (Schedule, et.QMIX(mixer="vdn"), {}, "must declare its agents as possible_agents"),
    (Schedule, et.QMIX(), {}, "mixer needs possible_agents in any case"),
    (Stranger, et.QMIX(), {}, "does not declare 'c'"),
    (Crowd, et.QMIX(n_step=3), {}, "n_step has no effect on QMIX"),
    (Crowd, et.QMIX(), {"league": True}, "Name the sides with teams="),
    (Crowd, {"one": et.QMIX(), "two": et.QMIX(gamma=0.5)}, PAIR, "gamma of their algorithms"),
    (Crowd, et.QMIX(normalize_rewards=True), PAIR, "takes no normalize_rewards"),
    (Crowd, et.QMIX(), {"learner": et.OnEpisodes(list)}, "OnEpisodes would break"),
    (
        Crowd,
        small(et.QMIX),
        {"learner": favour_b, "teams": "all"},
        "gave 'a' and 'b' different rewards",
    ),
    (Crowd, small(et.QMIX), PAIR | {"learner": {"two": et.ClipRewards(0.5)}}, "different rewards"),
    (Crowd, et.DQN(burn_in=2), {}, "burn_in has no effect without lstm"),
    (Crowd, et.DQN(lstm=2, n_step=9), {}, "sequence_length of at least 9, not 8"),
    (Crowd, with_data(burn_in=2), {}, "burn_in has no effect without sequence_length"),
    (Crowd, with_data(sequence_length=2), {}, "n_step=5, but the rows of a sequence"),
    (
        Crowd,
        small(et.DQN, sequence_length=2),
        {"learner": lambda batch: {name: column[1:] for name, column in batch.items()}},
        "must keep all rows",
    ),
]


@pytest.mark.parametrize(("env", "algorithm", "settings", "message"), REFUSED)
def test_what_cannot_be_learned_rightly_is_refused(env, algorithm, settings, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(env, algorithm, **settings).train(24)


def test_the_command_line_trains_a_team_of_different_spaces(cli):
    env, few = "pettingzoo:mpe/simple_speaker_listener-v4", ["--set", "learning_starts=32"]
    cli("train", env, "--algo", "qmix", "--steps", 64, *few, "--out", "run")
    cli("resume", "run", "--steps", 32)
    with open("run/metrics.jsonl") as lines:
        policies = json.loads(lines.readlines()[-1])["policies"]
    assert {name: each["updates"] for name, each in policies.items()} == {
        "speaker": 5,
        "listener": 5,
    }


def test_a_team_in_turns_that_is_paid_only_at_its_truncation_is_refused():
    def train(pay):
        algorithm = small(et.QMIX, mixer="vdn")
        return et.Trainer(lambda: Script("abab", pay), algorithm, teams="all").train(256)

    with pytest.raises(et.UsageError, match="paid only when its episode is truncated"):
        train({3: {"b": 1}})
    assert train({0: {"a": 1}, 3: {"b": 1}})["return"] == 1
