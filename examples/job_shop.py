"""A SimPy job shop learns to dispatch, and is compared with six priority rules.

Three products take different routes through three machines, and a machine needs a setup to change
its product. Each job costs money for every hour in the shop, and more once it is late. A machine
that is free picks the product to work on next, or keeps its setup and waits for the next job.
"""

import random
from collections import deque

import numpy as np
import simpy
from gymnasium import spaces

import everyturn as et

MACHINES = ("saw", "lathe", "drill")
ROUTES = ((0, 1, 2), (1, 0), (2, 1))  # the machines that each product visits
HOURS = ((0.8, 1.0, 0.0), (0.5, 0.7, 0.9), (0.9, 0.0, 0.7))  # by machine and product
SETUP = 1.0  # hours
ARRIVALS = (0.35, 0.3, 0.2)  # jobs per hour
COSTS = (3.0, 2.0, 1.0)  # for each hour in the shop
DUE, LATE = (9.0, 6.0, 12.0), 2.0  # hours after its arrival, and the further share once it is late
WAIT = len(ROUTES)

# A machine sees these rows, by product. Each machine's queues and each one's setups follow.
ROWS = ("queued", "waited", "due_in", "hours", "setup", "coming")
OBSERVATIONS = spaces.Box(-np.inf, np.inf, (len(ROWS) + 2 * len(MACHINES), len(ROUTES)))


class Shop:
    def __init__(self, sim):
        self.sim, self.env, self.rng = sim, simpy.Environment(), random.Random(sim.seed)
        self.queues = [[deque() for _ in ROUTES] for _ in MACHINES]
        self.setups = [[SETUP * (x != y) for y in range(3)] for x in range(3)]  # for each product
        self.coming = [[0] * 3 for _ in MACHINES]  # jobs whose operation before is under way
        self.news = [self.env.event() for _ in MACHINES]
        self.cost_rate = self.paid_until = 0.0
        for index in range(3):
            self.env.process(self.orders(index))
            self.env.process(self.machine(index))

    def charge(self, change=0.0):
        """Every machine pays the whole shop's costs, so that they work together."""
        now = self.env.now
        if cost := self.cost_rate * (now - self.paid_until):
            for name in MACHINES:
                self.sim.reward(name, -cost, time=now)
        self.cost_rate, self.paid_until = self.cost_rate + change, now

    def orders(self, product):
        while True:
            yield self.env.timeout(self.rng.expovariate(ARRIVALS[product]))
            hours = {x: HOURS[x][product] * self.rng.uniform(0.7, 1.3) for x in ROUTES[product]}
            done = self.env.process(self.job(product, hours))
            self.env.process(self.bill(product, done))

    def job(self, product, hours):
        due, route = self.env.now + DUE[product], [*hours]
        for index, following in zip(route, [*route[1:], None], strict=True):
            done = self.env.event()
            self.queues[index][product].append((self.env.now, due, hours[index], following, done))
            if not self.news[index].triggered:
                self.news[index].succeed()
            yield done

    def bill(self, product, done):
        self.charge(rate := COSTS[product])
        if done not in (yield done | self.env.timeout(DUE[product])):
            self.charge(LATE * rate)
            rate += LATE * rate
            yield done
        self.charge(-rate)

    def machine(self, index):
        while True:
            legal, product = [bool(queue) for queue in self.queues[index]], WAIT
            if any(legal):
                self.charge()
                obs, mask = self.observe(index), [*legal, True]
                product = self.sim.act(MACHINES[index], obs, mask=mask, time=self.env.now)
            if product == WAIT:
                self.news[index] = self.env.event()
                yield self.news[index]
                continue
            _, _, hours, following, done = self.queues[index][product].popleft()
            hours += self.setups[index][product]
            self.setups[index] = [SETUP * (each != product) for each in range(3)]
            coming = [0] * 3 if following is None else self.coming[following]
            coming[product] += 1
            yield self.env.timeout(hours)
            coming[product] -= 1
            done.succeed()

    def observe(self, index):
        now, queued = self.env.now, [[*map(len, each)] for each in self.queues]
        waited = [now - jobs[0][0] if jobs else 0 for jobs in self.queues[index]]
        due_in = [jobs[0][1] - now if jobs else 0 for jobs in self.queues[index]]
        own = queued[index], waited, due_in, HOURS[index], self.setups[index], self.coming[index]
        return np.array([*own, *queued, *self.setups], np.float32)


def run_shop(sim, hours=200.0):
    shop = Shop(sim)
    shop.env.run(until=hours)
    shop.charge()
    for index, name in enumerate(MACHINES):
        sim.end(name, shop.observe(index), truncated=True, time=hours)


SHOP = et.Simulation(run_shop, OBSERVATIONS, spaces.Discrete(WAIT + 1), agents=MACHINES)


def by_priority(priority):
    """A rule that starts the waiting job with the highest priority."""

    def rule(machine, obs):
        with np.errstate(divide="ignore", invalid="ignore"):  # for a product that never comes here
            found = priority(**dict(zip(ROWS, obs, strict=False)))
        return np.where(obs[0] > 0, found, -np.inf).argmax()

    return rule


def atcs(due_in, hours, setup, **_):
    """Apparent tardiness cost with setups. Its two scales are the best of a grid for this shop."""
    return COSTS / hours * np.exp(-np.maximum(due_in - hours, 0) / 3.0 - setup / 0.3)


RULES = {
    "ATCS": by_priority(atcs),
    "cost of a batch": by_priority(
        lambda queued, hours, setup, **_: COSTS * queued / (setup + queued * hours)
    ),
    "same setup": by_priority(lambda queued, setup, **_: COSTS * queued - 1000 * setup),
    "FIFO": by_priority(lambda waited, **_: waited),
    "SPT": by_priority(lambda hours, **_: -hours),
    "EDD": by_priority(lambda due_in, **_: -due_in),
}


def main(steps=3_000_000, seeds=1):
    policies = []
    for seed in range(seeds):
        ppo = et.PPO(discount_by="time", horizon=20.0)
        with et.Trainer(SHOP, ppo, budget=steps, seed=seed) as trainer:
            trainer.train(steps)
            policies.append(trainer.policy())
    print(et.compare(SHOP, RULES | {"PPO": policies}, episodes=min(100, 2 + steps // 5000)))


if __name__ == "__main__":
    main(seeds=3)
