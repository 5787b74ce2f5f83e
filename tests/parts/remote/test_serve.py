"""`everyturn serve` acts as the policy does, and its log is a dataset of what happened."""

import functools
import math
import queue
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.parts.datasets import parquet
from everyturn.parts.remote import service as service_module
from everyturn.parts.remote.server import Address
from everyturn.parts.remote.service import Service
from tests.parts.adapters.test_simulation import own_loop
from tests.parts.remote.clients import (
    CHOICE,
    Bare,
    act,
    counting,
    end,
    pay,
    play,
    post,
    reply_on,
    steps_in,
    whole,
)
from tests.schedules import Schedules, TimedSchedule, check_timed_row, keys_of
from tests.toys import LINE, QUICK, Toy, fix_outputs, network_of


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    """So that episodes span rounds and files."""
    monkeypatch.setattr(service_module, "ROUND_SECONDS", 0.05)
    monkeypatch.setattr(service_module, "_ROUND_STEPS", 20)
    monkeypatch.setattr(parquet, "ROWS_PER_FILE", 200)


def saved(folder, outputs=None, env=Toy, algorithm=None, **settings):
    with et.Trainer(env, algorithm or et.PPO(**QUICK), compile=False, **settings) as trainer:
        trainer.train(32)
        if outputs:
            fix_outputs(network_of(trainer).actor, outputs)
        trainer.save(folder, overwrite=True)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its probabilities are 1/6, 3/6 and 2/6."""
    return saved(tmp_path_factory.mktemp("run"), np.log([1, 3, 2]).tolist())


@contextmanager
def serving(folder, **options):
    service = Service(folder, address := Address(port=0), **{"seed": 0} | options)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(service.run)
        try:
            yield address.url
        finally:
            service.stopping.set()
            running.result()


def test_the_log_has_the_steps_of_the_random_schedules(tmp_path):
    saved(tmp_path / "run", env=Schedules(masks="info", nested=True), num_envs=1)
    envs = Schedules(3, TimedSchedule, mixed_flags=True, masks="info", nested=True)
    functions = [functools.partial(own_loop, env=envs()) for _ in range(3)]
    for _ in range(2):  # the second server adds to the dataset, with the same ids
        server = serving(tmp_path / "run", log=tmp_path / "log", epsilon=0.5)
        with server as url, ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda each: play(url, each, 2), functions))
    dataset, ledger = et.read_dataset(tmp_path / "log"), envs.ledger()
    assert len(dataset) == 12 < pandas.read_parquet(tmp_path / "log")["episode"].nunique()
    assert len(dataset._files) > 2 and dataset.has_probabilities
    assert sorted(keys_of(et.to_batch(dataset))) == sorted(ledger)
    assert all(episode.is_done for episode in dataset)
    (buffer := et.ReplayBuffer(9999)).add(dataset)
    batch = buffer.sample(400, 3, discount_by="time", horizon=3.0)
    for row, key in enumerate(keys_of(batch)):
        check_timed_row(batch, row, ledger[key], 3.0, 3)
    et.Trainer(None, et.BC(lstm=4, hidden=(4,)), dataset=dataset, compile=False).train(64)


def crowd(sim):
    sim.act_all(dict.fromkeys(range(600), (0,)), masks=dict.fromkeys(range(300), (1, 0, 1)))
    sim.end()


@pytest.mark.parametrize(
    ("options", "masked", "free"),
    [
        ({}, [0, 0, 1], [0, 1, 0]),
        ({"explore": True}, [1 / 3, 0, 2 / 3], [1 / 6, 3 / 6, 2 / 6]),
        ({"epsilon": 0.6}, [0.3, 0, 0.7], [0.2, 0.6, 0.2]),
    ],
)
def test_the_logged_probabilities_are_those_of_the_draws(run, tmp_path, options, masked, free):
    with serving(run, log=tmp_path, **options) as url:
        play(url, crowd)
    batch = et.to_batch(dataset := et.read_dataset(tmp_path))
    assert dataset.has_probabilities == bool(options)
    for rows, odds in ((slice(300), masked), (slice(300, None), free)):
        actions = batch["actions"][rows]
        assert np.exp(batch["action_logp"][rows]) == pytest.approx(np.take(odds, actions), 1e-5)
        assert np.bincount(actions, minlength=3) / 300 == pytest.approx(odds, abs=0.13)


def test_noise_is_a_share_of_half_the_range_and_the_log_has_what_was_sent(tmp_path):
    saved(tmp_path / "run", [0.2], functools.partial(Toy, actions=spaces.Box(10, 20, (1,))))

    def episode(sim):
        actions = sim.act_all(dict.fromkeys(range(400), (0,)))
        sim.end()
        return np.concatenate([*actions.values()])

    with serving(tmp_path / "run", log=tmp_path / "log", noise=0.1) as url:
        (sent,) = play(url, episode)
    batch = et.to_batch(et.read_dataset(tmp_path / "log"))
    assert batch["actions"][:, 0].tolist() == sent.tolist()
    assert (sent.mean(), sent.std()) == pytest.approx((16, 0.5), abs=0.12)
    density = -(((sent - 16) / 0.5) ** 2) / 2 - math.log(0.1 * math.sqrt(2 * math.pi))
    assert batch["action_logp"] == pytest.approx(density, abs=1e-3)


def test_each_client_has_its_own_history(tmp_path):
    env = functools.partial(Toy, actions=spaces.Box(-9, 9, (1,)))
    views = {"paid": et.View("rewards", shift=-1), "did": et.View("actions", shift=[-2, -1])}
    policy = et.load_policy(saved(tmp_path, None, env, et.PPO(**QUICK, lstm=4), views=views))
    with serving(tmp_path) as url:
        clients = Bare(url), Bare(url)
        for step in range(25):
            asked = [x.send(pay(step * i), act([step % 3 - i])) for i, x in enumerate(clients)]
            for i, reply in enumerate(map(reply_on, asked)):
                expected = policy.act([step % 3 - i], i, step * i)
                assert reply[1]["actions"][0] == pytest.approx(expected, 1e-4, 1e-6)
        assert "only in an episode" in post(url, "/v1/act", {"obs": [0]})[1]["error"]


def test_a_plain_call_neither_explores_nor_is_logged(run, tmp_path):
    with serving(run, log=tmp_path, epsilon=1) as url:
        for _ in range(10):
            assert post(url, "/v1/act", {"obs": [0]}) == (200, {"action": 1})
        assert post(url, "/v1/act", {"obs": [0], "mask": [1, 0, 1]}) == (200, {"action": 2})
        status, reply = post(url, "/v1/act", {"obs": [0, 1]})
        assert (status, "obs has shape (2,)" in reply["error"]) == (400, True)
    assert et.read_dataset(tmp_path).agent_steps == 0


def fussy(batch):
    assert not (batch["obs"] == 13).any(), "unlucky"
    return batch


def test_what_the_policy_cannot_answer_harms_no_other_client(tmp_path):
    masked = functools.partial(Toy, info=lambda t: {"action_mask": [1, 1, 1]})
    saved(tmp_path / "run", env=masked, env_to_module=[fussy])
    ask = functools.partial(act, mask=[1, 1, 1])
    service = Service(
        tmp_path / "run", Address(port=0), code={"env_to_module": [fussy]}, log=tmp_path / "log"
    )
    url, sessions = service._clients.address.url, service._remote.sessions
    with ThreadPoolExecutor(1) as pool:
        begun = pool.submit(lambda: [Bare(url) for _ in range(3)])
        while not begun.done():
            sessions.poll(0.01)
        clients = begun.result()
        asked = [
            x.send(call) for x, call in zip(clients, [ask([13]), ask([0]), act([0])], strict=True)
        ]
        while len(sessions.ready) < 3:  # so that they are one batch
            sessions.poll(0.01)
        running = pool.submit(service.run)
        try:
            unlucky, good, bare = map(reply_on, asked)
            clients[1](pay(0), end(obs=[1]), done=True)
        finally:
            service.stopping.set()
    running.result()
    assert (unlucky[0], good[0], bare[0]) == (400, 200, 400)
    assert "unlucky" in unlucky[1]["error"] and "needs a mask" in bare[1]["error"]
    assert steps_in([et.to_batch(et.read_dataset(tmp_path / "log"))]) == whole(0, 1)


def test_a_newer_checkpoint_is_taken_up_within_an_episode(run, tmp_path, monkeypatch):
    folder, news = shutil.copytree(run, tmp_path / "run"), queue.SimpleQueue()
    monkeypatch.setattr(service_module.warnings, "warn", lambda text, **_: news.put(text))

    def episode(sim):
        actions = []
        while len(actions) < 3 or actions[-1] == 1:
            actions.append(sim.act("a", [len(actions)]))
            sim.reward("a", len(actions) - 1)
            time.sleep(0.005)
        sim.end("a", [len(actions)])
        return actions

    with serving(folder, follow=True, log=tmp_path / "log", say=news.put) as url:
        with ThreadPoolExecutor(1) as pool:
            playing = pool.submit(play, url, episode)
            saved(folder, views={"last": et.View(shift=-1)})
            assert "needs a restart" in news.get(timeout=60)
            saved(folder, [0.0, 0.0, 1.0], algorithm=et.PPO(**QUICK | {"hidden": (3,)}))
            assert "Took up" in news.get(timeout=60)
        (actions,) = playing.result()
    assert actions == [1] * (len(actions) - 1) + [2]
    assert steps_in([et.to_batch(et.read_dataset(tmp_path / "log"))]) == whole(0, len(actions))


def test_each_agent_gets_its_own_policy(tmp_path):
    def pair(sim):
        actions = sim.act_all({"saw_1": [0], "drill": 1})
        sim.end()
        return actions

    env = et.Simulation(pair, {"saw_1": LINE, "drill": CHOICE}, {"saw_1": CHOICE, "drill": LINE})
    with serving(saved(tmp_path / "run", env=env), log=tmp_path / "log") as url:
        (actions,) = play(url, pair)
        assert "--name" in Bare(url)(act([0], "lathe"))[1]["error"]
    assert (np.shape(actions["saw_1"]), actions["drill"].shape) == ((), (1,))
    assert et.read_dataset(tmp_path / "log").agent_steps == 2


def test_a_stopped_server_logs_all_whole_steps_with_or_without_a_clock(run, tmp_path):
    with serving(run, log=tmp_path) as url:
        play(url, functools.partial(counting, first=100))
        client = Bare(url)
        client(act([0], time=1), act([10], "b"))
        client(pay(10, "b", time=2), end("b", obs=[11]), act([1]))
        play(url, functools.partial(counting, first=200))
        time.sleep(0.15)  # the last step of "b" waits for late rewards in later rounds
    dataset = et.read_dataset(tmp_path)
    steps = [(0, 0, 1, 0, 1), *whole(10, 1), *whole(100), *whole(200)]
    assert steps_in([et.to_batch(dataset)]) == steps
    assert sorted(each.is_truncated for each in dataset) == [False, False, True]


def test_bad_options_are_refused_before_anything_is_written(run, cli, monkeypatch, tmp_path):
    monkeypatch.delenv("EVERYTURN_TOKEN", raising=False)
    et.record("CartPole-v1", "other", 1)
    for options, message in [
        (["--host", "0.0.0.0", "--max-clients", 0], "needs a token"),
        (["--noise", 0.1], "--noise needs a Box action"),
        (["--epsilon", 2], "from 0 to 1"),
        (["--epsilon", 0.1, "--explore"], "Leave out --explore"),
        (["--log", "other"], "cannot be added"),
    ]:
        assert message in cli("serve", run, "--port", 0, "--log", "log", *options, fails=True)
    assert not (tmp_path / "log").exists()


@pytest.mark.slow
def test_a_killed_server_leaves_a_dataset_with_its_running_episodes(run, tmp_path):
    command = [sys.executable, "-m", "everyturn", "serve", run, "--port", "0", "--log", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert len(et.read_dataset(tmp_path)) == 0
            play(url, functools.partial(counting, first=100))
            client = Bare(url)
            for step in range(3):
                client(*[pay(step - 1)] * bool(step), act([step]))
            while et.read_dataset(tmp_path).agent_steps < 5 and server.poll() is None:
                time.sleep(0.1)
        finally:
            server.kill()
    expected = [(0, 0, 1, 0, 0), (1, 1, 2, 0, 1), *whole(100)]
    assert steps_in([et.to_batch(et.read_dataset(tmp_path))]) == expected
    with serving(run, log=tmp_path) as url:
        client.url = url
        assert "restarted" in client(act([3]))[1]["error"]
        play(url, functools.partial(counting, first=200))
    assert steps_in([et.to_batch(et.read_dataset(tmp_path))]) == expected + whole(200)
