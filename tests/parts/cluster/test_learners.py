"""Several learners on real Ray: equal updates, shards of replay, and faults."""

import functools
import importlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

import everyturn as et
from everyturn.core.experience.batch import read_batch, take_rows
from everyturn.core.experience.discounts import Discount
from examples.novelty_bonus import CuriousPPO
from tests.conformance import small, state_of, trainer_for
from tests.parts.algorithms.test_conformance import KINDS, moved, own
from tests.parts.cluster.test_cluster import STORE, claim, ends
from tests.toys import QUICK, Crowd, Toy, weights_of

pytestmark = [
    pytest.mark.xdist_group("ray"),
    pytest.mark.filterwarnings("ignore:(Worker|Learner) . is being replaced"),
]
slow = pytest.mark.slow
GAME = "openspiel:tic_tac_toe"


@pytest.fixture(scope="class")
def cluster():
    ray.init(address="local", include_dashboard=False, num_cpus=5, **STORE)
    yield
    ray.shutdown()


def pids_of(trainer):
    actors = [each.actor for each in trainer._learners._group.places.values()]
    return ray.get([each.__ray_call__.remote(lambda _: os.getpid()) for each in actors])


def assert_alike(one, other):
    first, second = (
        {n: x for n, x in state_of(each).items() if " " not in n} for each in (one, other)
    )
    torch.testing.assert_close(first, second, atol=2e-4, rtol=1e-3)


def stored_steps(trainer, name="policy"):
    """Each step of a trainer's own replay buffer, by its episode, agent and number."""
    buffer = trainer._learners[name].sampler.buffer
    batch = read_batch(buffer._ring.log, buffer._ring.rows[: len(buffer)], buffer._views)
    keys = list(zip(batch["eps_id"], batch["agent_id"], batch["t"], strict=True))
    assert len(set(keys)) == len(keys)
    return dict(zip(keys, np.hstack([batch["obs"], batch["new_obs"]]).tolist(), strict=True))


class Failing(et.PPO):
    """The first learner to reach its fifth update, or `every` one that does, goes wrong."""

    folder: str
    fault: str
    every: bool = False

    def loss(self, net, batch, update):
        loss = super().loss(net, batch, update)
        if update._number == 5 and (self.every or claim(self.folder) == 0):
            if self.fault == "nan":
                return loss.total * float("nan")
            if self.fault == "raise":
                raise KeyError("a mistake in the loss")
            os.kill(os.getpid(), signal.SIGKILL if self.fault == "die" else signal.SIGSTOP)
        return loss


@pytest.mark.usefixtures("cluster")
class TestOnOneNode:
    @pytest.mark.parametrize(
        "settings",
        [
            {"learners": 2},
            pytest.param({"learners": 3}, marks=slow),
            pytest.param({"learners": 2, "compile": True}, marks=slow),
        ],
    )
    def test_their_updates_equal_those_of_one_on_the_joined_rows(self, settings):
        """The players' rows differ in number, and minibatches of 7 do not divide evenly."""
        common = QUICK | {"minibatch_size": 7, "normalize_obs": True, "normalize_rewards": True}
        second = {} if "compile" in settings else {"lstm": 4, "sequence_length": 4}
        algorithms = {
            "player_0": et.APPO(**common | {"target_kl": 2e-4, "epochs": 2}),
            "player_1": et.PPO(**common | second),  # one sequence in a minibatch, so one sits idle
        }
        alone = et.Trainer(GAME, algorithms, num_envs=21)
        with et.Trainer(GAME, algorithms, num_envs=21, **settings) as shared:
            expected, found = (each.train(2 * 21 * 16)["policies"] for each in (alone, shared))
            assert_alike(alone, shared)
            for name in algorithms:
                assert found[name]["updates"] == expected[name]["updates"] > 2
                one, other = (x._policy_set.policies[name].pipelines for x in (alone, shared))
                np.testing.assert_equal(one.get_state(), other.get_state())
            pids = pids_of(shared)
        assert all(map(ends, pids))

    @slow
    def test_what_a_users_prepare_keeps_in_the_network_counts_every_step(self, tmp_path):
        alone = trainer_for(CuriousPPO, tmp_path)
        with trainer_for(CuriousPPO, tmp_path, learners=2) as shared:
            alone.train(108), shared.train(108)
            assert_alike(alone, shared)

    @slow
    @pytest.mark.parametrize("kind", KINDS)
    def test_every_algorithm_learns_and_resumes_without_them(self, kind, tmp_path):
        with trainer_for(kind, tmp_path, learners=2) as trainer:
            before, metrics = state_of(trainer), trainer.train(120)["policies"]["policy"]
            assert moved(before["policy"], state_of(trainer)["policy"])
            trainer.save(tmp_path / "run")
            env = trainer._env
        expected = trainer_for(kind, tmp_path).train(120)["policies"]["policy"]["updates"]
        # AlphaZero waits for whole games, and shards draw other batches, so it plays other games.
        assert metrics["updates"] == pytest.approx(expected, abs=6 * (kind is et.AlphaZero))
        again = et.Trainer.load(tmp_path / "run", env=env, learners=0, **own(kind))
        kept = again.train(0)["policies"]["policy"]
        assert [kept.get(x) for x in ("updates", "buffer_steps")] == [
            metrics.get(x) for x in ("updates", "buffer_steps")
        ]
        assert again.train(60)["policies"]["policy"]["updates"] > metrics["updates"]

    @slow
    @pytest.mark.parametrize("counts", [[2], [3, 3, 2, 1]])
    def test_replay_is_sharded_outlives_close_and_is_dealt_anew(self, counts, tmp_path):
        algorithms = {"team": small(et.QMIX, prioritized=True), "lone": small(et.DQN)}
        env = functools.partial(Crowd, "abc")
        assign = {"c": "lone", "*": "team"}
        first = et.Trainer(env, algorithms, assign=assign, num_envs=2, teams="all")
        first.train(80), first.save(tmp_path)
        for count in counts:
            with et.Trainer.load(tmp_path, env=env, learners=count) as trainer:
                shards = trainer._learners.buffers()["lone"]["shards"]
                sizes = [len(each["ring"]["rows"]) for each in shards]
                assert (len(sizes), sum(sizes)) == (count, 80)
            trainer.save(tmp_path)  # the learners have gone
        last = et.Trainer.load(tmp_path, env=env, learners=0)
        for name in algorithms:
            assert stored_steps(last, name) == stored_steps(first, name)

        def joint_steps(trainer):
            (team,), log = (
                trainer._learners.teams,
                trainer._learners["team"].sampler.buffer._ring.log,
            )
            entries = np.arange(1, len(team.steps) + 1)
            _, rows, rewards, discounts, *_ = team.steps.read(entries[None], None, Discount(0.5))
            later = team.steps.read(
                team.steps._entries["next"][entries][None], None, Discount(0.5)
            ).rows
            seen = log.obs[0][np.hstack([*rows, later[0]])][..., 0]
            columns = seen, rewards[0], discounts[0], team.steps._priorities.values[entries - 1]
            return sorted(np.column_stack(columns).tolist())

        assert joint_steps(last) == joint_steps(first)

    @slow
    def test_a_closed_trainer_goes_on_with_its_replay(self):
        with et.Trainer(Toy, small(et.DQN), num_envs=1, learners=1) as trainer:
            trainer.train(64)
        with trainer:
            assert trainer.train(32)["policies"]["policy"]["buffer_steps"] == 64 + 32

    @slow
    def test_a_learner_that_is_missed_at_a_periodic_save_is_replaced(self, tmp_path):
        def kill_one(trainer, metrics):
            if metrics["env_steps"] == 32:
                os.kill(pid := pids_of(trainer)[0], signal.SIGKILL)
                assert ends(pid)
                trainer._saver._checkpoint_due = 0

        settings = {"num_envs": 1, "learners": 1, "out": tmp_path, "report_every": 1}
        with et.Trainer(Toy, small(et.DQN), **settings) as trainer:
            assert trainer.train(96, kill_one)["learner_restarts"] == 1

    @slow
    def test_connectors_that_draw_rows_draw_the_same_ones_in_each_learner(self):
        class Checking(et.PPO):
            def prepare(self, net, batch):
                assert torch.equal(batch.map(lambda rows: rows["t"]), batch["t"])
                return super().prepare(net, batch)

        def most(batch):
            return take_rows(batch, torch.randperm(len(batch["t"]))[10:].sort()[0].numpy())

        def unseeded(batch):
            return take_rows(batch, np.random.default_rng().permutation(len(batch["t"])))

        with et.Trainer(Toy, Checking(**QUICK), num_envs=16, learner=[most], learners=2) as trainer:
            assert trainer.train(512)["policies"]["policy"]["updates"] == 2
        with (
            et.Trainer(Toy, et.PPO(**QUICK), learner=[unseeded], learners=2) as trainer,
            pytest.raises(et.UsageError, match="left other rows in each learner"),
        ):
            trainer.train(128)

    @slow
    def test_an_endless_episode_fills_all_shards_and_their_loss_spares_the_checkpoint(
        self, tmp_path
    ):
        env, algorithm = functools.partial(Toy, length=10**6), small(et.DQN, train_every=256)
        settings = {"num_envs": 1, "learners": 2, "max_restarts": 0, "out": tmp_path}
        with et.Trainer(env, algorithm, **settings) as trainer:
            trainer.train(2048)
            shards = trainer._learners.buffers()["policy"]["shards"]
            assert [len(each["ring"]["rows"]) for each in shards] == [1024, 1024]
            pid = pids_of(trainer)[1]
            with pytest.raises(et.UsageError, match="2,048 of the 4,096 steps taken are saved"):
                trainer.train(10**4, lambda *_: os.kill(pid, signal.SIGKILL))
        assert len(stored_steps(et.Trainer.load(tmp_path, env=env, learners=0))) == 2048

    @slow
    def test_they_meet_again_after_one_died_while_they_met(self):
        def die_on_joining(host):
            host._guest._peers.join = lambda *_: os._exit(1)

        with et.Trainer(Toy, et.PPO(**QUICK), learners=2, learner_timeout=8) as trainer:
            trainer.train(128)
            ray.get(trainer._learners._group.places[1].actor.__ray_call__.remote(die_on_joining))
            trainer._learners._in_step = False
            assert trainer.train(128)["learner_restarts"] == 1

    @slow
    def test_a_dataset_fills_their_buffers(self, tmp_path):
        et.record(Toy, tmp_path, 12)
        algorithm = small(et.DQN, normalize_obs=True)
        with et.Trainer(Toy, algorithm, dataset=tmp_path, learners=2) as trainer:
            assert trainer.train(20)["policies"]["policy"]["buffer_steps"] == 80
            (state,) = trainer._policy_set.policies["policy"].pipelines.get_state()["env_to_module"]
            assert state["obs"]["count"] == 80

    @slow
    def test_one_worker_that_overlaps_gives_the_weights_of_the_run_in_order(self):
        def run(**settings):
            with et.Trainer("CartPole-v1", et.APPO(**QUICK), num_envs=2, **settings) as trainer:
                trainer.train(96), trainer.train(64)
                return weights_of(trainer)

        assert run(workers=1) == run() != run(overlap=False)

    @slow
    def test_one_seed_gives_one_run_although_a_worker_is_slow(self):
        class Dawdling(Toy):
            def __init__(self, config):
                super().__init__(pay=lambda obs, action: float(obs[0] * action))
                self.pause = config["pause"] * (config.worker_index == 1)

            def step(self, action):
                time.sleep(self.pause)
                return super().step(action)

        def run(pause):
            settings = {"workers": 2, "learners": 2, "num_envs": 2, "env_args": {"pause": pause}}
            with et.Trainer(Dawdling, et.APPO(**QUICK), **settings) as trainer:
                learn, logs = trainer._learners.learn, []
                trainer._learners.learn = lambda rollouts, now: (
                    logs.extend(log for each in rollouts for log in each.logs)
                    or learn(rollouts, now)
                )
                assert trainer.train(320)["policies"]["policy"]["agent_steps"] == 320
                assert not logs  # the trainer never held them
                return weights_of(trainer)

        assert run(0) == run(0.01)

    @pytest.mark.parametrize("fault", ["die", pytest.param("hang", marks=slow)])
    def test_a_failed_learner_is_replaced_and_the_run_is_as_without_the_fault(
        self, fault, tmp_path
    ):
        """Evaluations cut each rollout in two, so steps wait in the learners when one fails."""
        sizes = QUICK | {"epochs": 2, "normalize_obs": True}
        settings = {"num_envs": 2, "eval_every": 16, "eval_episodes": 1}
        alone = et.Trainer("CartPole-v1", et.PPO(**sizes), **settings)
        settings |= {"learners": 2, "learner_timeout": 10 if fault == "hang" else 600}
        failing = Failing(folder=str(tmp_path), fault=fault, **sizes)
        with et.Trainer("CartPole-v1", failing, **settings) as shared:
            alone.train(128), shared.train(32)
            pids = pids_of(shared)
            assert shared.train(96)["learner_restarts"] == 1
            (gone,) = set(pids) - set(pids_of(shared))
            assert ends(gone)
            assert_alike(alone, shared)

    @slow
    def test_those_who_survive_keep_their_replay_and_store_no_step_twice(self, tmp_path):
        env = functools.partial(Crowd, length=6)
        with et.Trainer(env, small(et.QMIX), num_envs=2, learners=3, teams="all") as trainer:
            trainer.train(100)
            lost = len(trainer._learners.buffers()["policy"]["shards"][0]["ring"]["rows"])
            os.kill(pids_of(trainer)[0], signal.SIGKILL)
            metrics = trainer.train(100)
            trainer.save(tmp_path)
        assert metrics["learner_restarts"] == 1
        again = et.Trainer.load(tmp_path, env=env, learners=0)
        assert len(stored_steps(again)) == metrics["agent_steps"] - lost
        assert Counter(agent for _, agent, _ in stored_steps(again))["a"] == 200 - lost // 2

    @slow
    @pytest.mark.parametrize(
        ("fault", "error", "message"),
        [
            ("nan", et.UsageError, "diverged"),
            ("raise", KeyError, "a mistake in the loss"),
            ("die", et.UsageError, "failed 2 times in a row.*learner . was lost"),
        ],
    )
    def test_an_error_stops_all_and_the_last_whole_update_is_saved(
        self, fault, error, message, tmp_path
    ):
        failing = Failing(folder=str(tmp_path), fault=fault, every=fault == "die", **QUICK)
        settings = {"num_envs": 2, "learners": 2, "max_restarts": 1, "out": tmp_path / "run"}
        with et.Trainer("CartPole-v1", failing, **settings) as trainer:
            trainer.train(32)
            pids = pids_of(trainer)
            with pytest.raises(error, match=message):
                trainer.train(320)
        assert all(map(ends, pids))
        alone = et.Trainer("CartPole-v1", et.PPO(**QUICK), num_envs=2)
        alone.train(128)
        assert_alike(alone, et.Trainer.load(tmp_path / "run", algorithm=Failing, learners=0))

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"learners": 6}, "learners=6 would reserve 6 of the resource 'CPU', .* has 5"),
            ({"learners": 2, "workers": 4}, "and workers=4 would reserve 6 .* has 5"),
            ({"learners": 64, "learner_resources": {"CPU": 0}, "device": "cuda"}, "64 .*'GPU'"),
            ({"learners": 2, "device": "cuda:1"}, "Ray gives each learner its GPU"),
            ({"learners": 2, "device": "cuda", "learner_resources": {"GPU": 0.5}}, "share a GPU"),
            ({"learner_timeout": 5}, "no effect without learners"),
            ({"max_restarts": 5}, "no effect without workers or learners"),
        ],
    )
    def test_what_cannot_be_had_is_refused(self, settings, message):
        with pytest.raises(et.UsageError, match=message), et.Trainer(Toy, **settings) as trainer:
            trainer.train(8)


SCRIPT = """
import sys, gymnasium, numpy as np, ray, everyturn as et

class Coin(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.side, {}

    def step(self, action):
        return self.side, float(action == self.side), True, False, {}

class Mine(et.APPO):
    def loss(self, net, batch, update):
        return super().loss(net, batch, update) + 1e-6 * net.actor.weight0.square().sum()

settings = dict(workers=2, learners=2, learner_resources={"slot": 1}, worker_resources={"seat": 1})
with et.Trainer(Coin, Mine(), ray_address=sys.argv[1], out="run", **settings) as trainer:
    assert trainer.train(12_000)["return"] > 0.9
    where = lambda _: ray.get_runtime_context().get_node_id()
    actors = [each.actor for each in trainer._learners._group.places.values()]
    assert len(set(ray.get([each.__ray_call__.remote(where) for each in actors]))) == 2
"""


@slow
@pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="a node that joins may use any network, so run this where there is only loopback",
)
def test_two_nodes_need_no_shared_folder_and_get_the_scripts_classes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{(port := probe.getsockname()[1])}"
    program = Path(sys.executable).with_name("ray")
    subprocess.run([program, "get-auth-token", "--generate"], check=True, capture_output=True)
    start = [program, "start", "--block", "--num-cpus=2"]
    start += ['--resources={"slot": 1, "seat": 1}', f"--object-store-memory={10**8}"]
    head = ["--head", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
    nodes = []
    try:
        for name, options in {"head": head, "other": [f"--address={address}"]}.items():
            (tmp_path / name).mkdir()
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            env = os.environ | {"PYTHONUNBUFFERED": "1"}
            if name == "other":  # with the fixture's 0, `ray start` refuses to join
                env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
            nodes.append(subprocess.Popen(start + options, cwd=tmp_path / name, env=env, **pipes))
            assert any("Ray runtime started" in line for line in nodes[-1].stdout)
        (folder := tmp_path / "driver").mkdir()
        (folder / "script.py").write_text(SCRIPT)
        command = [sys.executable, "script.py", address]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert (folder / "run" / "checkpoint.json").exists()
        assert not [*(tmp_path / "head").iterdir(), *(tmp_path / "other").iterdir()]
    finally:
        for node in reversed(nodes):
            node.terminate()
            node.communicate()


OWN_LOOPS = ["happo", "self_imitation", "messages", "attention", "rainbow", "world_model"]


@pytest.mark.usefixtures("cluster")
class TestOwnLoops:
    @slow
    @pytest.mark.parametrize("name", OWN_LOOPS)
    def test_an_example_trains_with_workers_and_resumes(self, name, tmp_path):
        """The first two also share their updates among learners."""
        example = importlib.import_module(f"examples.{name}")
        learners = 2 * (name in OWN_LOOPS[:2])
        with example.trainer(workers=1, learners=learners, out=tmp_path) as trainer:
            first = trainer.train(1024)["policies"]
            code = {
                "env": trainer._env,
                "algorithm": type(trainer._builder.algorithms["policy"]),
            }
        if name == "happo":
            code["assign"] = str
        again = et.Trainer.load(tmp_path, workers=0, learners=0, **code).train(512)["policies"]
        assert all(again[x]["updates"] > first[x]["updates"] > 0 for x in first)
