"""Clients in other threads and processes give the steps that `step()` would, whatever befalls."""

import asyncio
import functools
import math
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.parts.remote import client as client_module
from everyturn.parts.remote import envs as envs_module
from everyturn.parts.remote.server import MOST_BYTES, Server
from tests.parts.adapters.test_simulation import own_loop
from tests.parts.remote.clients import (
    CHOICE,
    JSON,
    Bare,
    act,
    counting,
    end,
    pay,
    play,
    post,
    reply_on,
    sampled_during,
    sent,
    steps_in,
    whole,
)
from tests.schedules import ACTIONS, Schedule, Schedules, TimedSchedule, check_timed_row, keys_of
from tests.toys import LINE, QUICK, weights_of

SECRET = "a secret of some length"


def listening(*both, late_rewards=1000, policy=None, **options):
    remote = et.Remote(*both or (LINE, CHOICE), port=0, **options)
    return et.Runner(remote, policy, late_rewards=late_rewards), remote.url


def steps_during(runner, *scripts):
    return steps_in(each.batch() for each in sampled_during(runner, *scripts) if each.agent_steps)


@pytest.mark.parametrize("seed", range(8))
def test_the_random_schedules_give_the_steps_of_their_ledger(seed):
    kind = [{}, {"nested": True}, {"masks": "info"}, {"nested": True, "masks": "obs"}][seed % 4]
    envs, late = Schedules(seed, TimedSchedule, mixed_flags=True, **kind), seed < 4
    both = Schedule(**kind).get_observation_space(None), spaces.Discrete(ACTIONS)
    runner, url = listening(*both, late_rewards=late)
    functions = [functools.partial(own_loop, env=envs()) for _ in range(3)]
    rollouts = sampled_during(runner, *(functools.partial(play, url, x, 3) for x in functions))
    buffer, ledger = et.ReplayBuffer(9999), envs.ledger(late)
    for rollout in rollouts:
        buffer.add(rollout)
    delivered = [key for each in rollouts if each.agent_steps for key in keys_of(each.batch())]
    assert sorted(delivered) == sorted(ledger)
    assert sum(len(each._results) for each in rollouts) == 9
    batch = buffer.sample(200, 2, discount_by="time", horizon=3.0)
    for row, key in enumerate(keys_of(batch)):
        check_timed_row(batch, row, ledger[key], 3.0, 2)


KILLED = """
import os, random, runpy, signal, sys, time
Client = runpy.run_path(sys.argv[1])["Client"]
for batch in range(0, 100, 20):
    children = []
    for number in range(batch, batch + 20):
        began, tell = os.pipe()
        if not (child := os.fork()):
            with Client(sys.argv[2]).episode() as sim:
                for step in range(9999):
                    sim.act("a", [10000 * number + step])
                    sim.reward("a", 10000 * number + step)
                    step == 1 and os.write(tell, b".")
                    time.sleep(0.005)
        children.append((child, began))
    for child, began in children:
        os.read(began, 1)
        time.sleep(random.random() / 500)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
assert "torch" not in sys.modules and "everyturn" not in sys.modules
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks its clients.")
def test_a_hundred_killed_clients_leave_only_whole_steps_and_each_of_those_once():
    runner, url = listening()
    sessions, seen = runner._collector.envs.sessions, []
    check = sessions._check
    sessions._check = lambda *given: (seen.append(getattr(given[1], "obs", None)), check(*given))

    def kill():
        subprocess.run([sys.executable, "-c", KILLED, client_module.__file__, url], check=True)
        sessions._timeout = 0.01
        while sessions._running:
            threading.Event().wait(0.01)

    rollouts = sampled_during(runner, kill)
    observed = {obs[0] for obs in seen if obs}
    expected = [(x, x, x + 1, 0) for x in sorted(observed) if x + 1 in observed]
    assert [x[:4] for x in steps_in(x.batch() for x in rollouts if x.agent_steps)] == expected
    assert {x // 10000 for x, *_ in expected} == set(range(100))
    chunks = [chunk for each in rollouts for chunk in each.episodes()]
    assert sum(chunk.is_truncated for chunk in chunks) == sessions.faults["lost_episodes"] == 100
    assert not any(each._results for each in rollouts)


def test_a_stalled_client_holds_nobody_up_and_is_told_to_begin_anew():
    runner, url = listening(max_clients=2)
    sessions = runner._collector.envs.sessions

    def script():
        stalled = Bare(url)
        stalled(act([0]), act([10], "b"), act([20], "c"))
        stalled(pay(7), pay(8, "b"), pay(9, "c"), end("c", obs=[21]), act([1]), act([30], "d"))
        stalled(pay(99), pay(3, "d"), end("d", truncated=True))
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as half:
            head = "POST /v1/step HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
            half.sendall(f"{head}Content-Type: application/json\r\n\r\n{{".encode())
            play(url, functools.partial(counting, first=100))
        Bare(url)
        assert post(url, "/v1/begin", {})[0] == 429
        sessions._timeout = 0.01
        while sessions._running:
            threading.Event().wait(0.01)
        sessions._timeout = 60
        status, reply = stalled(act([2]))
        assert (status, reply["error"][-20:]) == (410, "Begin a new episode.")
        play(url, functools.partial(counting, first=200))

    (first, *others) = steps_during(runner, script)
    assert first[:4] == (0, 7, 1, 0)  # "b" has no whole step, and the 99 has no outcome
    assert others == [(20, 9, 21, 1, 0), (30, 3, 30, 0, 1), *whole(100), *whole(200)]


def test_a_request_that_is_sent_again_is_answered_and_counted_once():
    runner, url = listening(LINE, spaces.Discrete(10**6))

    def script():
        client = Bare(url)
        for calls, done in [
            ([act([0])], False),
            ([pay(1)], False),
            ([pay(2), act([1])], False),
            ([pay(4), end(obs=[2])], True),
        ]:
            both = client.send(*calls, done=done), sent(url, "/v1/step", client.message)
            replies = [*map(reply_on, both), client.again()]
            assert replies == [(200, replies[0][1])] * 3
            if not done:
                assert post(url, "/v1/step", client.message | {"step": client.step + 2})[0] == 409

    assert steps_during(runner, script) == [(0, 3, 1, 0, 0), (1, 4, 2, 1, 0)]


def test_a_client_that_keeps_asking_a_paused_trainer_begins_one_episode(monkeypatch):
    monkeypatch.setattr(client_module, "_RESEND_AFTER", 0.05)
    (runner, url), asked = listening(max_clients=1), threading.Semaphore(0)
    with ThreadPoolExecutor(1) as pool, et.Client(url, wait=1) as client:
        request = client._connection.request
        client._connection.request = lambda *given: (request(*given), asked.release())
        playing = pool.submit(client.run, counting, 1, first=7)
        assert all(asked.acquire(timeout=60) for _ in range(3))
        assert steps_during(runner, playing.result) == whole(7)


def test_a_nonce_gets_one_episode_and_a_client_that_asks_is_told_to_go_on():
    (runner, url), message = listening(), {"nonce": SECRET}

    def script():
        first = post(url, "/v1/begin", message)
        assert first == post(url, "/v1/begin", message) != post(url, "/v1/begin", {})
        post(
            url, "/v1/step", {"episode": first[1]["episode"], "step": 0, "calls": [], "done": True}
        )
        assert post(url, "/v1/begin", message)[0] == 410
        waits = JSON | {"Content-Length": "2", "Expect": "100-continue"}
        connection = sent(url, "/v1/begin", b"", waits)
        assert connection.sock.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.send(b"{}")
        assert reply_on(connection)[0] == 200

    sampled_during(runner, script)


def test_the_client_sends_again_when_a_reply_is_lost(monkeypatch):
    runner, url = listening()

    def script():
        with et.Client(url, wait=60) as client:
            read, count = client._connection.getresponse, iter(range(99))

            def lossy():
                response = read()
                if next(count) % 2:
                    raise ConnectionResetError
                return response

            client._connection.getresponse = lossy
            client.run(counting, 1)

    assert steps_during(runner, script) == whole(0)


def test_a_client_of_a_restarted_server_begins_anew():
    remote, begun = et.Remote(LINE, CHOICE, port=0), iter(range(0, 999, 100))
    with ThreadPoolExecutor(1) as pool:
        with et.Runner(remote) as runner:
            playing = pool.submit(play, remote.url, lambda x: counting(x, next(begun)), wait=60)
            assert steps_in([runner.sample(1).batch()]) == whole(0)[:1]
        assert steps_during(et.Runner(remote), playing.result) == whole(100)


BAD = [
    ([act([0, 1])], r"Agent 'a': obs has shape (2,), but its space has shape (1,)"),
    ([act([math.nan])], "obs holds NaN"),
    ([act([None])], "obs is not numeric"),
    ([act([[0], 1])], "obs is ragged"),
    ([act([1e99])], "NaN or infinity"),
    ([act([0], mask=[0, 0, 0])], "allows no legal action"),
    ([act([0], mask=[1, 1])], "has 2 entries"),
    ([act([0], mask=[1, [1]])], "Agent 'a'"),
    ([act([0], info={"action_mask": "abc"})], "Agent 'a'"),
    ([act([0], time=4)], "The clock ran backward, from 5.0 to 4.0"),
    ([act([0], time="noon")], "calls.0.act.time"),
    ([pay(math.nan)], "calls.0.reward.amount"),
    ([pay(6e14), pay(-6e14)], "is paid over 1e+15 in one step"),
    ([pay(1, "__all__")], "That id is reserved"),
    ([pay(1, "gone")], "over late_rewards=0"),
    ([act([0], "gone")], "Agent 'gone' has ended"),
    ([end("b")], "Agent 'b' has not acted"),
    ([end(obs=[1, 2])], "obs has shape"),
    ([act([0]), act([1])], "different agents"),
    ([act([0]), pay(1)], "must come before"),
    ([act([0], x) for x in range(9)], "8 agents at once"),
    ([act([0], "x" * 257)], "at most 256 characters"),
    ([act([0], speed=3)], "calls.0.act.speed"),
    ([{"call": "jump"}], "'jump'"),
    ([], "still open"),
]


def test_a_bad_call_is_named_and_ends_only_its_own_episode(monkeypatch):
    monkeypatch.setattr(envs_module, "MOST_AGENTS", 8)
    runner, url = listening(late_rewards=0)

    def script():
        good = Bare(url)
        for step, (calls, message) in enumerate(BAD):
            good(*[pay(99 + step)] * bool(step), act([100 + step]))
            bad = Bare(url)
            bad(end("gone", obs=[0], time=0), act([0]))
            bad(pay(1), act([1], time=5))
            status, reply = bad(*calls, done=not calls)
            assert (status, message in reply["error"]) == (400, True), reply
            assert bad.again() == (status, reply)
            assert bad(act([2]))[0] == 410
        for body in (b"{", b"\xff", b"[]", b"[" * 10_000, b'{"episode": 1}'):
            assert post(url, "/v1/step", body)[1]["error"].startswith("The message is malformed")
        good(pay(100 + step), end(obs=[101 + step]), done=True)

    steps = steps_during(runner, script)
    assert [each[:4] for each in steps[: len(BAD)]] == [(0, 1, 1, 0)] * len(BAD)
    assert steps[len(BAD) :] == whole(100, len(BAD))


def test_no_web_page_can_call_and_no_oversized_message_is_read():
    runner, url = listening()
    port = url.rpartition(":")[2]

    def script():
        for status, headers in [
            (403, JSON | {"Origin": f"http://127.0.0.1:{port}"}),
            (403, JSON | {"Origin": "null"}),
            (403, JSON | {"Host": f"rebound.example:{port}"}),
            (403, JSON | {"Host": "127.0.0.1.example"}),
            (415, {"Content-Type": "text/plain; application/json"}),
            (415, {}),
            (413, JSON | {"Content-Length": str(MOST_BYTES + 1)}),
        ]:
            assert post(url, "/v1/begin", {}, headers)[0] == status, headers
        assert post(url, "/v1/begin", {}, method="OPTIONS")[0] == 404
        assert "/v1/step" in post(url, "/v2/step", {})[1]["error"]

    sampled_during(runner, script)
    assert not runner._collector.envs.sessions._running


def test_it_runs_within_a_notebooks_event_loop():
    async def cell():
        runner, url = listening()
        return steps_during(runner, lambda: play(url, counting))

    assert asyncio.run(cell()) == whole(0)


def test_any_other_address_needs_a_token(monkeypatch):
    monkeypatch.delenv("EVERYTURN_TOKEN", raising=False)
    monkeypatch.setattr(Server, "__init__", None)  # so nothing is bound
    for host in ("0.0.0.0", "::", "", "plant.example", "127.0.0.1.example"):
        with pytest.raises(et.UsageError, match="needs a token"):
            et.Remote(LINE, CHOICE, host=host)
    with pytest.raises(et.UsageError, match="16 ASCII"):
        et.Remote(LINE, CHOICE, token="short")
    assert et.Remote(LINE, CHOICE).url == "http://127.0.0.1:7878"


def test_a_token_is_required_of_every_client(monkeypatch):
    monkeypatch.setenv("EVERYTURN_TOKEN", SECRET)
    runner, url = listening()

    def script():
        assert post(url, "/v1/begin", {})[0] == 401
        with pytest.raises(ValueError, match="Authorization"):
            play(url, counting, token=SECRET + "!")
        play(url, counting)

    assert steps_during(runner, script) == whole(0)


def test_actions_arrive_in_the_structure_of_their_spaces():
    nested = spaces.Dict(move=spaces.Tuple([CHOICE, spaces.Box(2, 3, (2, 2))]), aim=CHOICE)
    runner, url = listening(LINE, {7: nested, "7": spaces.MultiDiscrete([2, 2])})

    def episode(sim):
        actions = sim.act_all({7: np.zeros(1), "7": [np.float32(1)]})
        (choice, box), pair = actions[7]["move"], actions["7"]
        assert (type(choice), box.shape, pair.shape, pair.dtype.kind) == (int, (2, 2), (2,), "i")
        with pytest.raises(ValueError, match="There is no agent 8"):
            sim.act(8, [0])

    def script():
        with (
            pytest.raises(et.Client.EpisodeLost),
            et.Client(url) as client,
            client.episode() as sim,
        ):
            episode(sim)

    sampled_during(runner, script)


def trained(remote, algorithm, function, clients=1, steps=96, **settings):
    with ThreadPoolExecutor(clients) as pool:
        with et.Trainer(remote, algorithm, compile=False, **{"num_envs": 2} | settings) as trainer:
            running = [pool.submit(play, remote.url, function, None) for _ in range(clients)]
            row = trainer.train(steps)
        assert [each.result() for each in running] == [[]] * clients
    return trainer, row


def guessing(sim):
    for step, obs in enumerate(np.random.default_rng(sim.seed).integers(3, size=5)):
        sim.reward("a", sim.act("a", [obs], mask=[1, 1, obs == 2], time=step) == obs)
    sim.end(info={"guessed": 5})


def test_with_one_client_a_seed_fixes_the_run():
    def weights(seed):
        trainer, row = trained(
            et.Remote(LINE, CHOICE, port=0), et.PPO(**QUICK), guessing, seed=seed
        )
        assert (row["env_steps"], row["info"]["guessed"]) == (96, 5)
        return weights_of(trainer)

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.parametrize(
    "algorithm",
    [
        et.PPO(**QUICK, central_critic=True, discount_by="time", horizon=2.0),
        et.PPO(**QUICK, lstm=4),
        et.DQN(hidden=(4,), learning_starts=16, batch_size=8),
        et.QMIX(hidden=(4,), learning_starts=16, batch_size=8),
    ],
    ids=["central", "lstm", "dqn", "qmix"],
)
def test_a_trainer_learns_from_clients_that_come_and_fail(algorithm):
    def unreliable(sim):
        for step in range(4):
            sim.act_all({"a": [step], "b": [0]}, time=step)
            sim.reward("a", 1), sim.reward("b", 1)
        if sim.seed % 2:
            sim.reward("a", 99)
            raise et.Client.EpisodeLost
        sim.end()

    remote = et.Remote(LINE, CHOICE, agents=["a", "b"], port=0)
    _, row = trained(remote, algorithm, unreliable, 3, 160)
    assert (row["env_steps"], row["return"]) == (160, 4)
    assert row["lost_episodes"] > 0 < row["policies"]["policy"]["updates"]


def test_what_a_trainers_policy_cannot_take_is_refused_to_the_client():
    items = spaces.Dict(jobs=spaces.Sequence(LINE), note=spaces.Text(5, charset="ab"))
    remote, good = et.Remote(items, CHOICE, port=0), {"jobs": [[0], [1]], "note": "ab"}

    def episode(sim):
        for call, message in [
            (act(good), "needs a time"),
            (act(good | {"jobs": []}, time=0), "Agent 'a'"),
            (act(good | {"note": "z"}, time=0), "the character 'z'"),
            (act(good, "stranger", time=0), "has no policy"),
        ]:
            assert message in Bare(remote.url)(call)[1]["error"]
        for step in range(99):
            assert sim.act("a", good, time=step) < 2

    algorithm = et.PPO(**QUICK, discount_by="time", horizon=2.0)
    _, row = trained(remote, algorithm, episode, 1, 32, pointer="jobs", assign={"a": "policy"})
    assert row["refused_requests"] == 4


class ReadsHeat(et.DQN):
    def data(self):
        return super().data().replace(columns=("info/heat",))


def test_what_would_stop_a_learner_is_refused_to_the_client():
    remote, warm = et.Remote(LINE, CHOICE, port=0), {"heat": 1}

    def episode(sim):
        for calls, message in [
            ([act([1])], "the number 'heat'"),
            ([act([1], info={"heat": "high"})], "the number 'heat'"),
            ([act([1], info={"heat": 1e99})], "the number 'heat'"),
            ([end(obs=[1])], "the number 'heat'"),
            ([end()], "the number 'heat'"),
            ([end(None)], "the number 'heat'"),
            ([act([1e20], info=warm)], "with normalize_obs=False"),
            ([pay(1e20), act([1], info=warm)], "is paid over"),
        ]:
            (bad := Bare(remote.url))(act([0]))
            assert message in bad(*calls)[1]["error"]
        sim.act("a", [0])
        for _ in range(99):
            sim.reward("a", 0), sim.act("a", [1], info=warm)

    algorithm = ReadsHeat(hidden=(4,), learning_starts=16, batch_size=8, normalize_obs=False)
    _, row = trained(remote, algorithm, episode, 1, 32)
    assert row["refused_requests"] == 8 and row["policies"]["policy"]["updates"]


def test_what_needs_episodes_of_its_own_is_refused(tmp_path):
    remote = et.Remote(LINE, CHOICE, port=0)
    for message, call in [
        ("everyturn serve", lambda: et.evaluate(remote, "random")),
        ("everyturn serve", lambda: et.record(remote, tmp_path)),
        ("needs an eval_env", lambda: et.Trainer(remote, eval_every=5)),
        ("no constraints", lambda: et.Trainer(remote, constraints={"cost": 1})),
        ("no processes", lambda: et.Trainer(remote, processes=2)),
        ("no workers", lambda: et.Trainer(remote, workers=2)),
        ("no env_args", lambda: et.Trainer(remote, env_args={"speed": 2})),
        ("not a Gymnasium space", lambda: et.Remote({"a": LINE}, {"b": CHOICE})),
    ]:
        with pytest.raises(et.UsageError, match=message):
            call()
    with et.Runner(remote), pytest.raises(et.UsageError, match="Cannot listen at"):
        et.Runner(remote)
