"""The first episode of an evaluation, to look at: as a GIF, or as each agent's decisions."""

import dataclasses
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.collecting.actors import Actor
from everyturn.core.envs.ids import Factory
from everyturn.core.envs.infos import numbers_in
from everyturn.core.envs.tick import Envs
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.log import Log
from everyturn.core.models.policy import Policy
from everyturn.core.policies.players import TRAINED
from everyturn.core.spaces.layout import Array, leaf_name
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, require
from everyturn.parts.evaluation.matches import opened, play_first
from everyturn.parts.evaluation.positions import game_in, openspiel_in
from everyturn.parts.evaluation.seating import Seating

MOST_FRAMES = 1000
_MOST_DECISIONS = 5000


def drawing(factory: Factory) -> Factory:
    return dataclasses.replace(factory, args=factory.args | {"render_mode": "rgb_array"})


def picture_of(envs: Envs, longest_side: int) -> Any:
    pixels = envs.render()
    if not (isinstance(pixels, np.ndarray) and pixels.ndim == 3):
        raise UsageError('A GIF needs an environment that draws with render_mode="rgb_array".')
    if pixels.dtype.kind == "f" and pixels.max() <= 1:  # as MinAtar draws
        pixels = pixels * 255
    picture = require("PIL.Image", "plot").fromarray(pixels.astype(np.uint8))
    picture.thumbnail((longest_side, longest_side))
    return picture


def text_of(envs: Envs) -> str | None:
    """The whole position as the environment prints it, with anything that is hidden."""
    if adapter := openspiel_in(envs):
        return str(adapter.position)
    env = getattr(envs.objects[0], "unwrapped", envs.objects[0])
    if "ansi" in getattr(env, "metadata", {}).get("render_modes", ()):
        env.render_mode = "ansi"
    draws = hasattr(env, "render") or game_in(envs) is not None
    with suppress(NotImplementedError):
        if draws and getattr(env, "render_mode", "ansi") == "ansi":
            return text if isinstance(text := envs.render(), str) else None
    return None


def record_video(seating: Seating, factory: Factory, path: Path, seed: int) -> None:
    frames: list[Any] = []
    with opened(seating, drawing(factory), seed) as (collector, _):
        play_first(collector, lambda _: frames.append(picture_of(collector.envs, 480)), MOST_FRAMES)
    rate = getattr(collector.envs.objects[0], "metadata", {}).get("render_fps") or 10
    path.parent.mkdir(parents=True, exist_ok=True)
    frames[0].save(
        path, "GIF", save_all=True, append_images=frames[1:], duration=max(20, 1000 / rate), loop=0
    )


def probabilities_of(actor: Actor, log: Log, rows: Array) -> Array | None:
    """[N, n], for a policy with one `Discrete` action."""
    discrete = isinstance(actor.spaces.actions.space, spaces.Discrete)
    return actor.probabilities(log, rows) if isinstance(actor, Policy) and discrete else None


def _values_of(actor: Actor, log: Log, rows: Array) -> Array | None:
    with suppress(UsageError):  # not every algorithm has a value
        if isinstance(actor, Policy):
            return actor.values(log, rows) * actor.reward_scale()
    return None


def trace(
    seating: Seating, factory: Factory, seed: int, frame_of: Callable[[Envs], Any]
) -> dict[str, Any]:
    """The `decisions` of the first episode, a frame for each tick, and any final `returns`."""
    decisions: list[dict[str, Any]] = []
    places: list[tuple[Log, int]] = []
    frames: list[Any] = []

    def watcher(actor: Actor, log: Log, rows: Array) -> Any:
        if not len(rows := rows[: _MOST_DECISIONS - len(decisions)]):
            return None
        odds, values = probabilities_of(actor, log, rows), _values_of(actor, log, rows)
        leaves = [
            (x, y)
            for x, y in zip(log.obs_layout.leaves, log.obs, strict=True)
            if MASK not in x.path
        ]

        def note(sent: list[Array]) -> None:
            actions = actor.spaces.actions.unstack(sent, len(rows))
            for i, row in enumerate(rows.tolist()):
                places.append((log, row))
                decision = {
                    "tick": len(frames) - 1,
                    "agent": log.agent_id(row),
                    "judged": actor.name == TRAINED,
                    "obs": {
                        leaf_name("obs", x.path): y[row : row + 1].copy()[0] for x, y in leaves
                    },
                    "action": actions[i],
                    "first_action": getattr(actor.spaces.actions.space, "start", 0),
                    "probabilities": None if odds is None else odds[i],
                    "value": None if values is None else float(values[i]),
                    "info": numbers_in(log.extras[INFOS][row]) if INFOS in log.extras else {},
                }
                decisions.append(decision)

        return note

    with opened(seating, factory, seed, watcher=watcher) as (collector, _):
        result = play_first(
            collector, lambda _: frames.append(frame_of(collector.envs)), MOST_FRAMES
        )
    for decision, (log, row) in zip(decisions, places, strict=True):
        decision["reward"] = float(log.rewards[row])
    whole = result is not None and len(decisions) < _MOST_DECISIONS
    return {
        "decisions": decisions,
        "frames": frames,
        "returns": result and result.returns,
        "whole": whole,
    }


def can_draw(factory: Factory) -> bool:
    """Whether the environment declares that it draws pictures."""
    env = factory()
    with closing(env) if hasattr(env, "close") else nullcontext():
        return "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ())
