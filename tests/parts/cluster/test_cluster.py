"""Workers on real Ray: exact steps, seeds, lag, and faults."""

import hashlib
import os
import pickle
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import gymnasium
import pytest
import ray
from ray.cluster_utils import Cluster

import everyturn as et
from tests.drawn_spaces import EVERYTHING, assert_exact, showing
from tests.marks import first_in_ci
from tests.schedules import (
    Schedule,
    check_row,
    check_views,
    key_of,
    keys_of,
    steps_of,
    view_arguments,
)
from tests.toys import QUICK, Crowd, Levelled, Numbered, Toy, counting, keeper, weights_of

pytestmark = [
    pytest.mark.xdist_group("ray"),
    pytest.mark.filterwarnings("ignore:Worker . is being replaced"),
]
STORE = {"object_store_memory": 100 * 2**20}


@pytest.fixture(scope="class")
def cluster():
    ray.init(address="local", include_dashboard=False, num_cpus=4, **STORE)
    yield
    ray.shutdown()


def claim(folder):
    """0 for the first caller in any process, 1 for the next, and so on."""
    number = 0
    while True:
        try:
            Path(folder, f"claim-{number}").touch(exist_ok=False)
            return number
        except FileExistsError:
            number += 1


class Reporting(Schedule):
    """Leaves its transcripts in a folder."""

    def __init__(self, folder):
        super().__init__(0, claim(folder), nested=True, masks="info")
        self.folder = folder

    def close(self):
        Path(self.folder, f"{self.number}.transcripts").write_bytes(pickle.dumps(self.transcripts))


class Faulty(Toy):
    """In the first worker to get there, or in `every` one, the third reset goes wrong."""

    def __init__(self, folder, fault, every=False):
        super().__init__(observe=counting, length=12)
        self.folder, self.fault, self.every, self.resets = folder, fault, every, 0

    def reset(self, **options):
        self.resets += 1
        if self.resets == 3 and (self.every or claim(self.folder) == 0):
            Path(self.folder, "pid").write_text(str(os.getpid()))
            {
                "hang": threading.Event().wait,
                "raise": self.the_simulator_broke,
                "die": lambda: os._exit(1),
            }[self.fault]()
        return super().reset(**options)

    def the_simulator_broke(self):
        raise RuntimeError("no licence")


def ends(pid):
    for _ in range(200):
        stat = Path(f"/proc/{pid}/stat")
        if not stat.exists() or stat.read_text().rpartition(")")[2].split()[0] == "Z":
            return True
        time.sleep(0.05)
    return False


@pytest.mark.usefixtures("cluster")
class TestOnOneNode:
    def test_calls_and_hooks_reach_workers_and_their_replacements(self):
        def where(episode):
            return {"elsewhere": os.getpid() != driver}

        driver, settings = os.getpid(), {"workers": 1, "num_envs": 2, "hooks": where}
        with et.Trainer(Levelled, et.PPO(**QUICK), **settings) as trainer:
            assert trainer.call_envs("raise_level", 2) == [2, 2]
            with pytest.raises(et.UsageError, match="no method 'rise_level'"):
                trainer.call_envs("rise_level")
            assert trainer.train(32)["info"] == {"elsewhere": 1, "level": 2}
            ray.kill(trainer._source._pool.places[0].actor)
            assert trainer.call_envs("raise_level", 1) == [3, 3]
            assert trainer.train(32)["restarts"] == 1

    @pytest.mark.slow
    def test_a_config_says_which_worker_it_is_on(self):
        paid, settings = set(), {"workers": 2, "num_envs": 2}
        settings["learner"] = [lambda batch: paid.update(batch["rewards"].tolist()) or batch]
        with et.Trainer(Numbered, et.PPO(**QUICK), **settings) as trainer:
            paid.clear()  # of the trial call that every connector gets
            trainer.train(64)
            assert trainer.evaluate(1)["return"] == 0
        assert paid == {102, 112, 202, 212}

    @pytest.mark.parametrize("max_lag", [0, 2])
    def test_the_ledger_holds_through_two_workers(self, tmp_path, max_lag):
        (kept, keep), views = keeper(), view_arguments(nested=True)
        settings = {
            "workers": 2,
            "num_envs": 2,
            "views": views,
            "learner": [keep],
            "max_lag": max_lag,
        }
        with et.Trainer(
            lambda: Reporting(tmp_path), et.PPO(**QUICK | {"rollout_steps": 3}), **settings
        ) as trainer:
            metrics = trainer.train(240)
        ledger = {
            key_of(step.obs): step
            for path in tmp_path.glob("*.transcripts")
            if path.stem != "0"  # the trainer's own look at the environment
            for ticks in pickle.loads(path.read_bytes())
            for step in steps_of(ticks)
            if step.closed
        }
        assert sorted(key for batch in kept for key in keys_of(batch)) == sorted(ledger)
        assert (metrics["agent_steps"], metrics["restarts"], len(kept) >= 10) == (
            len(ledger),
            0,
            True,
        )
        for batch in kept:
            for row, key in enumerate(keys_of(batch)):
                check_row(batch, row, ledger[key])
                check_views(batch, row, ledger[key])

    @pytest.mark.slow
    def test_every_stream_differs_and_one_seed_gives_one_run(self):
        def run(seed):
            kept, keep = keeper()
            with et.Trainer(
                Toy, et.PPO(**QUICK), workers=2, num_envs=2, seed=seed, learner=[keep]
            ) as trainer:
                trainer.train(128)
                return kept[0]["obs"][kept[0]["t"] == 0, 0].tolist(), weights_of(trainer)

        first, again, other = run(7), run(7), run(8)
        assert first == again
        assert len({*first[0], *other[0]}) == 32

    @pytest.mark.slow
    def test_replay_joins_a_workers_steps_and_statistics_take_in_all_workers(self):
        def env():
            return Toy(observe=counting, length=100)

        with et.Trainer(env, et.DQN(normalize_obs=True), workers=2) as trainer:
            trainer.train(200)
            batch = trainer._learners["policy"].sampler.buffer.sample(999, n_step=100, gamma=1)
            (statistics,) = trainer._policy_set.policies["policy"].get_state()["connectors"][
                "env_to_module"
            ]
        assert (batch["rewards"] == 100 - batch["t"]).all()
        assert (statistics["obs"]["count"], statistics["obs"]["mean"][0]) == (
            200,
            pytest.approx(49.5),
        )

    @pytest.mark.slow
    def test_snapshots_stay_as_they_were_on_workers(self):
        league = {"snapshot_every": 64, "size": 20, "self_play": 0}
        with et.Trainer(
            "openspiel:tic_tac_toe", et.PPO(**QUICK), workers=2, num_envs=2, league=league
        ) as trainer:
            hashes = {0: hashlib.sha256(weights_of(trainer)).digest()}
            for _ in range(8):
                steps = trainer.train(64)["env_steps"]
                hashes[steps] = hashlib.sha256(weights_of(trainer)).digest()

            def look(worker):
                states = {
                    step: each["policy"].get_state()
                    for step, each in worker._guest._builder.matches._actors.items()
                }
                return {
                    step: hashlib.sha256(b"".join(map(bytes, each["weights"].values()))).digest()
                    for step, each in states.items()
                }

            theirs = ray.get(trainer._source._pool.places[0].actor.__ray_call__.remote(look))
        assert len(theirs) >= 3
        assert theirs.items() <= hashes.items()
        assert len(set(hashes.values())) == 9

    @pytest.mark.slow
    def test_workers_give_the_learner_whole_teams(self):
        kept, keep = keeper()
        settings = {
            "teams": lambda agent: agent == "b",
            "league": {"self_play": 0},
            "learner": [keep],
        }
        mappo = et.PPO(**QUICK, central_critic=True, lstm=2)
        with et.Trainer(
            lambda: Crowd("abc"), mappo, observe_id=True, workers=1, **settings
        ) as trainer:
            (snapshot,) = trainer.train(128)["league"]["snapshots"]
        ids, agents = kept.column("eps_id"), kept.column("agent_id")
        assert Counter("".join(sorted({*agents[ids == x]})) for x in {*ids}) == {"ac": 16, "b": 16}
        assert snapshot["wins"] + snapshot["draws"] + snapshot["losses"] == 32

    @pytest.mark.slow
    def test_workers_deliver_spaces_of_changing_size_as_they_were(self):
        kept, keep = keeper()
        settings = {"learner": [keep], "workers": 1, "ordered_obs": True}
        with et.Trainer(showing(EVERYTHING), et.PPO(**QUICK), **settings) as trainer:
            trainer.train(128)
        assert sum(len(batch["t"]) for batch in kept) == 128
        for batch in kept:
            assert_exact(batch, EVERYTHING)

    @pytest.mark.slow
    def test_with_a_lag_fast_workers_go_on_and_no_step_of_the_slow_one_is_lost(self, tmp_path):
        class Gated(Toy):
            """The first worker takes no step until the others have taken 400."""

            def __init__(self):
                self.number = claim(tmp_path)
                super().__init__(observe=lambda t: counting(self.number))

            def step(self, action):
                while self.number == 1 and len(list(tmp_path.glob("step-*"))) < 400:
                    time.sleep(0.05)
                (tmp_path / f"step-{self.number}-{uuid.uuid4()}").touch()
                return super().step(action)

        kept, keep = keeper()
        settings = {
            "workers": 4,
            "num_envs": 1,
            "max_lag": 20,
            "learner": [keep],
            "worker_timeout": 60,
        }
        with et.Trainer(Gated, et.PPO(**QUICK), **settings) as trainer:
            assert trainer.train(640)["restarts"] == 0
        taken = Counter(int(path.name.split("-")[1]) for path in tmp_path.glob("step-*"))
        assert Counter(kept.column("obs")[:, 0].tolist()) == taken
        assert taken[1] >= 16

    @pytest.mark.parametrize("fault", first_in_ci(["die", "raise", "hang"]))
    def test_a_failed_worker_is_replaced_and_no_broken_episode_is_terminal(self, tmp_path, fault):
        kept, keep = keeper()
        timeout = 15 if fault == "hang" else 120  # a new worker's first round loads the kernels
        settings = {"workers": 2, "num_envs": 1, "worker_timeout": timeout, "learner": [keep]}
        with et.Trainer(lambda: Faulty(tmp_path, fault), et.PPO(**QUICK), **settings) as trainer:
            metrics = trainer.train(160)
            assert (metrics["restarts"], metrics["lost_steps"]) == (1, 16)
            assert ends(int((tmp_path / "pid").read_text()))
            while len({each[:16] for each in kept.column("eps_id")}) < 3:  # the new worker's steps
                trainer.train(640)
        assert kept.column("terminateds").tolist() == (kept.column("t") == 11).tolist()
        assert max(Counter(zip(kept.column("eps_id"), kept.column("t"), strict=True)).values()) == 1

    @pytest.mark.slow
    def test_repeated_failure_stops_with_the_traceback_after_a_checkpoint(self, tmp_path):
        settings = {"workers": 1, "num_envs": 1, "max_restarts": 1, "out": tmp_path / "run"}
        trainer = et.Trainer(lambda: Faulty(tmp_path, "raise", every=True), et.PPO(), **settings)
        trainer.train(16)
        with pytest.raises(
            et.UsageError, match=r"(?s)2 times in a row.*the_simulator_broke.*no licence"
        ):
            trainer.train(99)
        assert et.Trainer.load(tmp_path / "run", env=Toy).train(0)["restarts"] == 1

    def test_an_env_function_may_make_an_id_that_was_registered_here(self, monkeypatch):
        spec = gymnasium.envs.registration.EnvSpec("Here-v0", lambda: Toy(length=4))
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        settings = {"workers": 1, "ray_address": ray.get_runtime_context().gcs_address}
        with et.Trainer(lambda: gymnasium.make("Here-v0"), et.PPO(**QUICK), **settings) as trainer:
            assert trainer.train(128)["return"] == 4

    def test_another_address_than_that_of_the_connected_ray_is_refused(self):
        with pytest.raises(et.UsageError, match=r"'127.0.0.1:1', but .* connected to the Ray at"):
            et.Trainer(Toy, et.PPO(), workers=1, ray_address="127.0.0.1:1").train(9)

    @pytest.mark.parametrize("wanted", [{"GPU": 1.5}, {"GPU": 1e-9}, {"object_store_memory": 1}])
    def test_resources_that_ray_cannot_reserve_are_refused(self, wanted):
        with pytest.raises(et.UsageError, match="worker_resources"):
            et.Trainer(Toy, et.PPO(), workers=1, worker_resources=wanted).train(9)

    def test_what_a_cluster_cannot_give_is_named(self, tmp_path, monkeypatch):
        with pytest.raises(et.UsageError, match=r"room for 0 of 2 workers.*GPU"):
            et.Trainer(
                Toy, et.PPO(), workers=2, worker_resources={"GPU": 1}, placement_timeout=1
            ).train(9)
        lock = threading.Lock()
        with pytest.raises(et.UsageError, match=r"environment cannot be sent.*lock.*module:name"):
            et.Trainer(lambda: lock and Toy(), et.PPO(), workers=1).train(9)
        (tmp_path / "only_here.py").write_text("from tests.toys import Toy")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            trainer = et.Trainer("only_here:Toy", et.PPO(), workers=1)
        with pytest.raises(et.UsageError, match=r"only_here.*working_dir"):
            trainer.train(9)


@pytest.mark.slow
def test_training_goes_on_when_a_node_is_removed():
    nodes = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **STORE}
    )
    try:
        doomed, _ = (nodes.add_node(num_cpus=1, **STORE) for _ in range(2))
        nodes.wait_for_nodes()

        def remove(_, metrics):
            if metrics["env_steps"] == 64:
                nodes.remove_node(doomed)

        settings = {"workers": 2, "num_envs": 2, "report_every": 1, "ray_address": nodes.address}
        with et.Trainer("CartPole-v1", et.PPO(**QUICK), **settings) as trainer:
            metrics = trainer.train(640, remove)
        assert (metrics["env_steps"] >= 640, metrics["restarts"], ray.is_initialized()) == (
            True,
            1,
            False,
        )
    finally:
        ray.shutdown()
        nodes.shutdown()


def test_a_local_ray_is_started_and_no_process_outlives_the_trainer(python):
    code = """
import ray, psutil, everyturn as et  # Ray brings psutil
with et.Trainer("pettingzoo:mpe/simple_tag-v4", et.PPO(rollout_steps=4), workers=1) as trainer:
    assert trainer.train(64)["policies"]["agent"]["agent_steps"] == 64
    print(*(child.pid for child in psutil.Process().children(recursive=True)))
assert not ray.is_initialized()
"""
    pids = python(code).split()
    assert len(pids) > 3
    assert all(map(ends, pids))
