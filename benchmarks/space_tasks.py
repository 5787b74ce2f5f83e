"""Tasks of one step whose observations change in size, or whose actions depend on each other."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Question(gymnasium.Env):
    """`ask` gives an observation and the right action, which is paid 1."""

    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.answer = self.ask(self.np_random)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}


class AnyPasses(Question):
    """Is there, among up to 10 points, one in the corner where both coordinates are above 0.3?"""

    observation_space = spaces.Sequence(spaces.Box(-1, 1, (2,)), stack=True)

    def ask(self, rng):
        points = rng.uniform(-1, 1, (rng.integers(11), 2)).astype(np.float32)
        return points, int((points > 0.3).all(axis=1).any())


class Largest(Question):
    """Which of `least` to `most` numbers is the largest?"""

    observation_space = spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True)

    def __init__(self, least=1, most=10):
        self.sizes, self.action_space = (least, most + 1), spaces.Discrete(most)

    def ask(self, rng):
        numbers = rng.random((rng.integers(*self.sizes), 1), np.float32)
        return numbers, int(numbers.argmax())


class TwoHops(Question):
    """What colour has the node two edges on from the marked one, in a ring of 7 to 11 nodes?

    Both colours are equally common among the other nodes, so without `edges` one can only guess.
    """

    observation_space = spaces.Graph(spaces.Discrete(3), spaces.Discrete(1))

    def __init__(self, edges=True):
        self.edges = edges

    def ask(self, rng):
        kinds = rng.permutation([2, *[0, 1] * rng.integers(3, 6)])
        ring = rng.permutation(len(kinds))
        links = np.stack([ring, np.roll(ring, -1)], axis=1)[: len(ring) * self.edges]
        goal = ring[(kinds[ring].argmax() + 2) % len(ring)]
        return spaces.GraphInstance(kinds, np.zeros(len(links), int), links), int(kinds[goal])
