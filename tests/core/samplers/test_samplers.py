"""Each source gives each shape, and a sampler can ask for views, infos and whose a row is."""

from collections import Counter
from typing import Any

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from tests.toys import Toy, counting

LENGTH, EPISODES = 5, 6


class Pair:
    """Two agents act at once, five times. Each sees 100 * episode + 10 * its place + the time."""

    possible_agents = ("a", "b")
    observation_spaces = dict.fromkeys("ab", spaces.Box(0, 1e6, (1,)))
    action_spaces = dict.fromkeys("ab", spaces.Discrete(2))
    episode = -1

    def _see(self):
        return {x: np.float32([100 * self.episode + 10 * i + self.t]) for i, x in enumerate("ab")}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self._see(), {}

    def step(self, actions):
        self.t += 1
        infos = {"a": {"cost": self.t}, "b": {"cost": -self.t}}
        return self._see(), {"a": self.t, "b": 1}, {"__all__": self.t == LENGTH}, {}, infos


EVERY_STEP = [100 * e + 10 * i + t for e in range(EPISODES) for i in (0, 1) for t in range(LENGTH)]


class Watching(et.Algorithm):
    """Keeps each batch, and learns nothing."""

    sampler: Any
    seen: Any
    lstm: int = 0
    gamma: tk.Share = 0.5

    def data(self):
        return self.sampler

    def network(self, spec):
        return tk.StochasticNetwork(spec, self.lstm)

    def loss(self, net, batch, update):
        self.seen(batch)
        return 0 * sum(each.sum() for each in net.parameters())


def batches_of(sampler, folder, steps=LENGTH * EPISODES, lstm=0, env=Pair, **settings):
    found = []
    if isinstance(sampler, tk.Offline):
        settings["dataset"], steps = et.record(env, folder, EPISODES, state=True), len(EVERY_STEP)
    else:
        settings["num_envs"] = 1
    algorithm = Watching(sampler=sampler, seen=lambda batch: found.append(batch), lstm=lstm)
    et.Trainer(env, algorithm, **{"teams": "all"} | settings).train(steps)
    return found


def sampler_of(source, shape):
    columns = ("obs", "rewards", "discounts")
    if source is tk.Replay:
        length = 2 if shape == "sequences" else None
        settings = {"learning_starts": LENGTH * EPISODES, "batch_size": 4000}
        return source(columns=columns, sequence_length=length, joint=shape == "joint", **settings)
    sizes = {"batch_size": 8} if source is tk.Offline else {"steps": 3, "minibatch_size": 4}
    shapes = {"sequences": shape == "sequences", "joint": shape == "joint"}
    return source(columns=columns, sequence_length=2, **shapes, **sizes)


def real(batch, name="obs"):
    return batch[name][batch["weights"] > 0].flatten().tolist()


@pytest.mark.parametrize("shape", ["steps", "sequences", "joint"])
@pytest.mark.parametrize("source", [tk.Rollouts, tk.Replay, tk.Offline])
def test_each_source_gives_each_step_in_each_shape(source, shape, tmp_path):
    counts = Counter()
    for batch in batches_of(sampler_of(source, shape), tmp_path):
        assert batch["weights"].sum().item() == pytest.approx(1)
        steps = batch.policies[0] if shape == "joint" else batch
        counts.update(real(steps))
        if shape == "sequences":
            first, second = steps["obs"].view(2, -1)
            assert (second == first + 1)[steps["weights"].view(2, -1)[1] > 0].all()
        if shape == "joint":
            seen = batch.by_member([steps["obs"][:, 0]])
            assert (seen[:, 1] == seen[:, 0] + 10).all()
            assert batch["rewards"].equal(seen[:, 0] % 10 + 2)
            assert batch["discounts"].equal(0.5 * (seen[:, 0] % 10 < LENGTH - 1))
            mine = steps["weights"] > 0
            assert (seen[steps["joint_row"], 0] % 10 == steps["obs"][:, 0] % 10)[mine].all()
    assert sorted(counts) == EVERY_STEP
    assert source is tk.Replay or set(counts.values()) == {1}


class Waiting(Pair):
    """After its first step, b waits until the end, so the team's joint steps wait too."""

    def step(self, actions):
        obs, _, ends, *rest = super().step(actions)
        return obs if ends["__all__"] else {"a": obs["a"]}, {"a": 1, "b": 1}, ends, *rest


def test_joint_steps_of_rollouts_wait_across_rounds_and_come_once(tmp_path):
    sampler = tk.Rollouts(joint=True, steps=1, columns="obs")
    batches = batches_of(sampler, tmp_path, env=Waiting)
    found = [each for batch in batches for each in real(batch.policies[0])]
    assert sorted(found) == [x for x in EVERY_STEP if x % 100 <= 10]
    assert {reward for batch in batches for reward in real(batch, "rewards")} == {2}


def test_a_team_of_several_policies_gets_whole_joint_steps_from_a_dataset(tmp_path):
    (batch,) = batches_of(tk.Offline(joint=True, columns="obs"), tmp_path, assign=str)
    seen = batch.by_member([steps["obs"][:, 0] for steps in batch.policies.values()])
    assert sorted(seen.flatten().tolist()) == EVERY_STEP
    assert (seen[:, 1] == seen[:, 0] + 10).all()


@pytest.mark.parametrize("source", [tk.Rollouts, tk.Replay, tk.Offline])
def test_a_loss_gets_views_infos_and_whose_each_row_is(source, tmp_path):
    views = {"before": et.View("obs", shift=-1, fill=-1)}
    sampler = sampler_of(source, "steps").with_columns("info/cost", "agent", "t", "tick")
    batches = batches_of(sampler.replace(views=views), tmp_path)
    for batch in batches:
        obs = batch["obs"][:, 0]
        t, agent = obs % 10, obs // 10 % 10
        assert batch["inputs"]["flat"].shape[1] == 1  # the model does not read the view
        assert batch["before"][:, 0].equal((obs - 1).where(t > 0, -1))
        assert batch["info/cost"].equal((t + 1) * (1 - 2 * agent))
        assert batch["agent"].equal(agent.long())
        assert batch["t"].equal(t.long()) and batch["tick"].equal(t.long())
    assert batches


def test_an_info_that_a_step_lacks_is_named(tmp_path):
    with pytest.raises(et.UsageError, match=r"number 'costs' in the info.*mean 'cost'"):
        batches_of(tk.Rollouts(columns="info/costs"), tmp_path)


def test_a_group_has_the_rows_of_one_tick_when_acting_and_when_learning():
    acting, learning = [], []

    class Grouped(Watching):
        def actor(self, net):
            def act(decision):
                acting.append(decision.batch)
                return decision.uniform()

            return act

    sampler = tk.Rollouts(joint=True, steps=LENGTH, columns=("obs", "group", "env"))
    algorithm = Grouped(sampler=sampler, seen=lambda batch: learning.append(batch.policies[0]))
    et.Trainer(Pair, algorithm, num_envs=3, teams="all").train(3 * LENGTH)
    assert sorted(acting[0]["group"].tolist()) == [0, 0, 1, 1, 2, 2]
    (steps,) = learning
    mine = steps["weights"] > 0
    ticks = (steps["env"] * 10 + steps["obs"][:, 0] % 10)[mine]
    groups = steps["group"][mine]
    assert (groups[:, None] == groups).equal(ticks[:, None] == ticks)
    assert not torch.isin(steps["group"][~mine], groups).any()


def test_groups_need_joint_steps(tmp_path):
    with pytest.raises(et.UsageError, match="'group', which needs joint=True"):
        batches_of(tk.Rollouts(columns="group"), tmp_path)


def test_a_recurrent_network_gets_the_states_that_it_would_have_had_in_a_dataset(tmp_path):
    def states(sampler):
        found = {}
        for batch in batches_of(sampler, tmp_path, lstm=3):
            firsts = batch["obs"][: len(batch["state_in"]), 0].tolist()
            found |= dict(zip(firsts, batch["state_in"], strict=True))
        return found

    played = states(tk.Rollouts(columns="obs", sequence_length=1))
    torch.testing.assert_close(states(tk.Offline(columns="obs", sequence_length=1)), played)
    assert played[3].any() and not played[10].any()


@pytest.mark.parametrize("algorithm", [et.BC(lstm=2), et.QMIX(mixer="vdn")])
def test_memory_and_teams_refuse_a_dataset_of_cut_episodes(algorithm, tmp_path):
    runner = et.Runner(Pair)
    runner.sample(2)
    dataset = et.write_dataset(runner.sample(2).episodes(), tmp_path)
    with pytest.raises(et.UsageError, match="each episode in one piece"):
        et.Trainer(Pair, algorithm, dataset=dataset).train(1)


def test_qmix_fills_its_buffer_from_a_dataset_that_has_the_global_state(tmp_path):
    with pytest.raises(et.UsageError, match=r"record\(\.\.\., state=True\)"):
        et.Trainer(Pair, et.QMIX(), dataset=et.record(Pair, tmp_path / "bare", 1))
    dataset = et.record(Pair, tmp_path / "data", EPISODES, state=True)
    with pytest.raises(et.UsageError, match="more joint steps than buffer_size"):
        et.Trainer(Pair, et.QMIX(buffer_size=8), dataset=dataset, teams="all")
    (team,) = et.Trainer(Pair, et.QMIX(), dataset=dataset, teams="all")._learners.teams
    assert len(team.steps) == LENGTH * EPISODES


class Everything(tk.Sampler):
    """Keeps all steps, and gives them as one batch."""

    steps: tk.Count = 2

    def start(self):
        self.kept = []

    def add(self, new):
        self.kept.append(new.batch())

    def batches(self):
        yield tk.Batch.cat(self.kept)

    def get_state(self):
        return self.kept

    def set_state(self, state):
        self.kept = state


def test_a_sampler_of_ones_own_is_saved_and_restored_with_the_run(tmp_path):
    seen = []

    class Keeping(et.Algorithm):
        def data(self):
            return Everything(columns="obs", num_envs=1)

        def loss(self, net, batch, update):
            seen.append(real(batch))
            return batch.mean(net(batch)[:, 0])

    def env():
        return Toy(observe=counting)

    with et.Trainer(env, Keeping(), out=tmp_path) as trainer:
        trainer.train(4)
    et.Trainer.load(tmp_path, env=env, algorithm=Keeping).train(2)
    assert seen == [[0, 1], [0, 1, 2, 3], [0, 1, 2, 3, 0, 1]]


@pytest.mark.usefixtures("raw_units")
def test_a_sampler_of_ones_own_may_use_a_replay_buffer(tmp_path):
    class Buffered(tk.Sampler):
        def start(self):
            self.buffer = et.ReplayBuffer()

        def add(self, new):
            self.buffer.add(new)

        def batches(self):
            yield self.for_loss(self.buffer.sample(4000, n_step=2, gamma=1))

        def get_state(self):
            pass

        def set_state(self, state):
            pass

    (batch,) = batches_of(Buffered(), tmp_path)
    gaps = batch["new_inputs"]["flat"] - batch["inputs"]["flat"]
    assert sorted(set(gaps.flatten().tolist())) == [1, 2]


def test_a_setting_that_a_source_ignores_is_refused(tmp_path):
    with pytest.raises(et.UsageError, match="steps has no effect on Replay"):
        batches_of(tk.Replay(steps=4), tmp_path)


def nothing(*_):
    pass


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"get_state": nothing}, "defines get_state, so it needs both"),
        ({"start": nothing}, "defines start, so it needs both"),
        (dict.fromkeys(["start", "get_state", "set_state"], nothing), r"super\(\).start"),
        ({"add": nothing}, r"super\(\).add"),
    ],
)
def test_a_subclass_that_would_lose_steps_is_refused(methods, message, tmp_path):
    with pytest.raises(et.UsageError, match=message):
        batches_of(type("Mine", (tk.Rollouts,), methods | {"__module__": __name__})(), tmp_path)


def test_each_loop_over_minibatches_is_a_new_pass():
    sampler = et.Trainer(Toy)._learners["policy"].sampler
    batches = sampler.minibatches({"x": torch.arange(5)}, 2)
    for _ in range(2):
        assert sorted(each for batch in batches for each in real(batch, "x")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("learner", [[], [lambda batch: batch]])
def test_the_next_observation_of_an_n_step_row_has_its_own_step_number(learner, tmp_path):
    sampler = sampler_of(tk.Replay, "steps").replace(n_step=3).with_columns("t", "new_obs")
    (batch,) = batches_of(sampler, tmp_path, learner=learner)
    assert batch.next["t"].equal(batch["new_obs"][:, 0].long() % 10)
    assert set((batch.next["t"] - batch["t"]).tolist()) == {1, 2, 3}


def test_a_members_weights_add_up_to_one_and_its_last_row_has_its_own_time(tmp_path):
    class Truncated(Waiting):
        def step(self, actions):
            obs, rewards, ends, _, infos = super().step(actions)
            return {"a": obs["a"]}, rewards, {"b": ends["__all__"]}, ends, infos

    sampler = tk.Rollouts(joint=True, steps=LENGTH, columns=("obs", "t", "tick"))
    (batch,) = batches_of(sampler, tmp_path, LENGTH, env=Truncated)
    steps = batch.policies[0]
    assert steps["weights"].sum().item() == pytest.approx(1)
    seen, t, tick = (batch.next.by_member([steps[x].flatten()])[:, 0] for x in ("obs", "t", "tick"))
    assert sorted(seen.tolist()) == [1, 2, 3, 4, 5]
    assert t.equal(seen.long()) and tick.equal(t)


def test_an_error_in_a_round_leaves_no_joint_step_to_come_twice():
    found = []

    def seen(batch):
        found.append(real(batch.policies[0]))
        if len(found) == 1:
            raise ZeroDivisionError

    sampler = tk.Rollouts(joint=True, steps=LENGTH, columns="obs")
    trainer = et.Trainer(Pair, Watching(sampler=sampler, seen=seen), num_envs=1, teams="all")
    with pytest.raises(ZeroDivisionError):
        trainer.train(LENGTH)
    trainer.train(LENGTH)
    assert sorted(found[1]) == EVERY_STEP[: 2 * LENGTH]  # those of a new environment


def test_what_a_team_cannot_obey_is_refused(tmp_path):
    with pytest.raises(et.UsageError, match="plays in several teams"):
        batches_of(tk.Rollouts(joint=True, columns="group"), tmp_path, teams=[["a"], ["b"]])
    mine = type("Mine", (tk.Rollouts,), {"due": nothing, "__module__": __name__})
    with pytest.raises(et.UsageError, match="overrides due, which joint steps do not call"):
        batches_of(mine(joint=True), tmp_path)


def test_new_steps_hold_only_tensors_that_a_checkpoint_can_store(tmp_path):
    (batch,) = batches_of(Everything(columns="global_state"), tmp_path, 2)
    trainer = et.Trainer(Pair, Watching(sampler=Everything(columns="global_state"), seen=id))
    trainer.train(16)
    assert type(trainer._learners["policy"].sampler.kept[0]["global_state"]) is torch.Tensor
    assert batch["global_state"].shape == (4, 4)


def test_a_replay_buffer_of_a_samplers_own_is_saved_with_the_run(tmp_path):
    class Keeping(tk.Sampler):
        def start(self):
            self.buffer = et.ReplayBuffer(40, alpha=0.5)

        def add(self, new):
            self.buffer.add(new)

        def batches(self):
            yield self.for_loss(self.buffer.sample(8))

        def get_state(self):
            return self.buffer.get_state()

        def set_state(self, state):
            self.buffer.set_state(state)

    class Own(et.DQN):
        def data(self):
            return Keeping(num_envs=2, steps=5)

    trainer = et.Trainer("CartPole-v1", Own(hidden=(4,)), out=tmp_path)
    trainer.train(60)
    trainer.close()
    again = et.Trainer.load(tmp_path, algorithm=Own)
    samples = [each._learners["policy"].sampler.buffer.sample(30, 3) for each in (trainer, again)]
    np.testing.assert_equal(*samples)
    assert again.train(10)["policies"]["policy"]["updates"] == 7
