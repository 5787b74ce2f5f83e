"""Clients for the tests: bare requests, and episodes in threads."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
from gymnasium import spaces

import everyturn as et

CHOICE = spaces.Discrete(3)
JSON = {"Content-Type": "application/json"}


def sent(url, path, message, headers=JSON, method="POST"):
    """A connection whose request is on its way."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    connection.request(method, path, body, headers)
    return connection


def reply_on(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def post(*request, **more):
    return reply_on(sent(*request, **more))


class Bare:
    """An episode whose requests a test writes by hand."""

    def __init__(self, url):
        self.url, self.step = url, -1
        self.id_ = post(url, "/v1/begin", {})[1]["episode"]

    def send(self, *calls, **more):
        self.step += 1
        self.message = {"episode": self.id_, "step": self.step, "calls": calls} | more
        return sent(self.url, "/v1/step", self.message)

    def __call__(self, *calls, **more):
        return reply_on(self.send(*calls, **more))

    def again(self):
        return post(self.url, "/v1/step", self.message)


def act(obs, agent="a", **more):
    return {"call": "act", "agent": agent, "obs": obs} | more


def pay(amount, agent="a", **more):
    return {"call": "reward", "agent": agent, "amount": amount} | more


def end(agent="a", **more):
    return {"call": "end", "agent": agent} | more


def counting(sim, first=0, length=3):
    """It observes `first`, `first + 1` and so on, and each step is paid its observation."""
    for obs in range(first, first + length):
        sim.act("a", [obs])
        sim.reward("a", obs)
    sim.end("a", [first + length])


def play(url, function, episodes=1, **options):
    with et.Client(url, **{"wait": 0} | options) as client:
        return client.run(function, episodes)


def sampled_during(runner, *scripts, lengths=(1, 2, 50)):
    """The runner's rollouts until all `scripts` have returned, each in a thread of its own."""
    envs, rollouts = runner._collector.envs, []
    with ThreadPoolExecutor(len(scripts)) as pool, runner:
        running = [pool.submit(each) for each in scripts]
        while not all(each.done() for each in running) or envs.sessions.ready:
            envs.until = time.monotonic() + 0.02
            rollouts.append(runner.sample(lengths[len(rollouts) % len(lengths)]))
    for each in running:
        each.result()
    return rollouts


def steps_in(batches):
    """Sorted rows of the observation, reward, next observation, and the two end flags."""
    names = "obs", "rewards", "new_obs", "terminateds", "truncateds"
    tables = (np.column_stack([x[name] for name in names]) for x in batches if len(x["t"]))
    return sorted(tuple(row) for table in tables for row in table.tolist())


def whole(first, length=3):
    """What `steps_in` gives for an episode of `counting`."""
    return [(x, x, x + 1, x == first + length - 1, 0) for x in range(first, first + length)]
