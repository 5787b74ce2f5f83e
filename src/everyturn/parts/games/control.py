"""Gymnasium's CartPole-v1 and Pendulum-v1 as compiled simulators, with the same dynamics."""

import math
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

import everyturn as et

_SIDE = 300  # pixels


@et.compiled
class CartPole:
    """A pole of 0.1 kg and 1 m stands on a cart of 1 kg, which is pushed left or right."""

    position: float
    speed: float
    angle: float
    spin: float

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 50}
    gravity, push, seconds = 9.8, 10.0, 0.02
    pole_mass, total_mass, half_length = 0.1, 1.1, 0.5
    farthest, steepest = 2.4, 12 * 2 * math.pi / 360

    def __init__(self, max_episode_steps: int = 500, render_mode: str = "rgb_array") -> None:
        self.max_episode_steps, self.render_mode = max_episode_steps, render_mode
        high = np.array([2 * self.farthest, np.inf, 2 * self.steepest, np.inf], np.float32)
        self.observation_space, self.action_space = spaces.Box(-high, high), spaces.Discrete(2)

    def reset(self, rng: np.random.Generator) -> None:
        self.position, self.speed = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)
        self.angle, self.spin = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)

    def step(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        sin, cos = math.sin(self.angle), math.cos(self.angle)
        moment, force = self.pole_mass * self.half_length, self.push if action else -self.push
        drive = (force + moment * self.spin * self.spin * sin) / self.total_mass
        inertia = self.half_length * (4 / 3 - self.pole_mass * cos * cos / self.total_mass)
        turning = (self.gravity * sin - cos * drive) / inertia
        self.position += self.seconds * self.speed
        self.speed += self.seconds * (drive - moment * turning * cos / self.total_mass)
        self.angle += self.seconds * self.spin
        self.spin += self.seconds * turning
        return 1.0, abs(self.position) > self.farthest or abs(self.angle) > self.steepest

    def observation(self) -> tuple[float, ...]:
        return self.position, self.speed, self.angle, self.spin

    def render(self) -> Any:
        x, tip = self.position / 3, (math.sin(self.angle) / 3, math.cos(self.angle) / 3)
        cart, pole = (x - 0.08, 0, x + 0.08, 0, 0.05), (x, 0, x + tip[0], tip[1], 0.015)
        return _picture((-1, 0, 1, 0, 0.004), cart, pole)


@et.compiled
class Pendulum:
    """A rod of 1 kg and 1 m must be swung up and held there. At an angle of 0 it is upright."""

    angle: float
    spin: float

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 30}
    strongest, fastest, seconds = 2.0, 8.0, 0.05

    def __init__(
        self, g: float = 10.0, max_episode_steps: int = 200, render_mode: str = "rgb_array"
    ) -> None:
        self.g, self.max_episode_steps, self.render_mode = float(g), max_episode_steps, render_mode
        high = np.array([1, 1, self.fastest], np.float32)
        self.observation_space = spaces.Box(-high, high)
        self.action_space = spaces.Box(-self.strongest, self.strongest, (1,))

    def reset(self, rng: np.random.Generator) -> None:
        self.angle, self.spin = rng.uniform(-math.pi, math.pi), rng.uniform(-1, 1)

    def step(self, action: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
        torque = min(max(action[0], -self.strongest), self.strongest)
        tilt = self.angle - 2 * math.pi * math.floor(self.angle / (2 * math.pi) + 0.5)
        cost = tilt * tilt + 0.1 * self.spin * self.spin + 0.001 * torque * torque
        spin = self.spin + (1.5 * self.g * math.sin(self.angle) + 3 * torque) * self.seconds
        self.spin = min(max(spin, -self.fastest), self.fastest)
        self.angle += self.spin * self.seconds
        return -cost, False

    def observation(self) -> tuple[float, ...]:
        return math.cos(self.angle), math.sin(self.angle), self.spin

    def render(self) -> Any:
        return _picture((0, 0, -0.7 * math.sin(self.angle), 0.7 * math.cos(self.angle), 0.05))


def _picture(*bars: tuple[float, ...]) -> Any:
    """An RGB array of the square from -1 to 1. A bar is x and y of both its ends, and a radius."""
    axis = np.linspace(-1, 1, _SIDE)
    points, picture = axis - 1j * axis[:, None], np.full((_SIDE, _SIDE, 3), 255, np.uint8)
    for x, y, other_x, other_y, radius in bars:
        offsets, bar = points - complex(x, y), complex(other_x - x, other_y - y)
        picture[abs(offsets - (offsets / bar).real.clip(0, 1) * bar) < radius] = 40, 60, 110
    return picture
