"""Players that are written by hand or planned from the rules, to set beside the trained ones."""

import functools
import itertools

import numpy as np
import torch

PUSHES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])  # MPE's five actions


def push_toward(target, velocity):
    """The MPE action that is nearest to `target` after two steps. The agent is at 0."""
    reached = 0.175 * velocity + 0.05 * PUSHES
    return int(np.square(reached - target).sum(axis=1).argmin())


def deaf(agent, obs):
    """The listener goes to the middle of the three landmarks, whatever is said."""
    if agent == "speaker_0":
        return 0
    return push_toward(obs[2:8].reshape(3, 2).mean(axis=0), obs[:2])


def talking(agent, obs):
    """The speaker names the goal, and the listener goes there once it has heard."""
    if agent == "speaker_0":
        return int(obs.argmax())
    landmarks, heard = obs[2:8].reshape(3, 2), obs[8:]
    return push_toward(heard @ landmarks if heard.any() else landmarks.mean(axis=0), obs[:2])


def covering(agent, obs):
    """In simple_spread, each takes its landmark in the shortest matching. None avoids another."""
    landmarks, agents = obs[4:10].reshape(3, 2), np.vstack([[0, 0], obs[10:14].reshape(2, 2)])
    matchings = (landmarks[list(order)] for order in itertools.permutations(range(3)))
    best = min(matchings, key=lambda goals: np.linalg.norm(goals - agents, axis=1).sum())
    return push_toward(best[0], obs[:2])


def _pendulum_costs(to_go, angle, speed):
    """The cost of each of 21 torques [..., 21], given the grid `to_go` of the later costs."""
    torque, angle, speed = torch.linspace(-2, 2, 21), angle[..., None], speed[..., None]
    now = angle**2 + 0.1 * speed**2 + 0.001 * torque**2
    speed = (speed + 0.75 * angle.sin() + 0.15 * torque).clamp(-8, 8)
    angle = (angle + 0.05 * speed + np.pi) % (2 * np.pi) - np.pi
    places = torch.stack([speed / 8, angle / np.pi], -1).reshape(1, 1, -1, 2)
    later = torch.nn.functional.grid_sample(to_go[None, None], places, align_corners=True)
    return now + later.reshape(now.shape)


@functools.cache
def _pendulum_plan():
    grid = torch.linspace(-np.pi, np.pi, 201), torch.linspace(-8, 8, 201)
    angles, speeds = torch.meshgrid(*grid, indexing="ij")
    to_go = torch.zeros_like(angles)
    for _ in range(100):  # any start is upright by then
        to_go = _pendulum_costs(to_go, angles, speeds).amin(-1)
    return to_go


def planned_swing(agent, obs):
    """Pendulum's torque, from value iteration on a grid of angles and speeds."""
    cos, sin, speed = torch.tensor(obs)
    costs = _pendulum_costs(_pendulum_plan(), torch.atan2(sin, cos), speed)
    return np.float32([int(costs.argmin()) / 5 - 2])


def most_wins(game):
    """The largest share of wins against a random player, over both seats of an OpenSpiel game."""
    known = {}

    def wins(state, seat):
        if state.is_terminal():
            return float(state.returns()[seat] > 0)
        if (key := (str(state), seat)) not in known:
            after = [wins(state.child(move), seat) for move in state.legal_actions()]
            known[key] = max(after) if state.current_player() == seat else np.mean(after)
        return known[key]

    return np.mean([wins(game.new_initial_state(), seat) for seat in (0, 1)])
