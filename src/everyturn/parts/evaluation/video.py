"""A GIF of one episode."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.runner import mapping_of
from everyturn.core.envs.ids import EnvSource, factory_of
from everyturn.core.models.seeds import seed_for
from everyturn.core.policies.policy_set import PolicySet, player_of
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError, require
from everyturn.parts.evaluation import openspiel
from everyturn.parts.evaluation.reports import seats_against_opponent

MOST_FRAMES = 1000
_LONGEST_SIDE = 480  # pixels


@generators_restored()
def record_video(
    policy_set: PolicySet,
    env: EnvSource,
    args: Mapping[str, Any],
    path: Path,
    opponent: Any,
    explore: bool | None,
    seed: int,
) -> None:
    """With an opponent, the run plays its first team. It needs `render_mode="rgb_array"`."""
    images = require("PIL.Image", "plot")
    frames: list[Any] = []
    factory = factory_of(env, {**args, "render_mode": "rgb_array"})
    own = others = policy_set.seated(explore)

    def shoot() -> None:
        pixels = collector.envs.render()
        if not (isinstance(pixels, np.ndarray) and pixels.ndim == 3):
            raise UsageError('A GIF needs an environment that draws with render_mode="rgb_array".')
        if pixels.dtype.kind == "f" and pixels.max() <= 1:  # as MinAtar draws
            pixels = pixels * 255
        frames.append(images.fromarray(pixels.astype(np.uint8)))
        frames[-1].thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))

    def mapping(agent: Any, spaces: Any) -> Any:
        opposes = opponent is not None and policy_set.teams.of(agent) != seat
        return (others if opposes else own)(agent, spaces)

    seeds = seed_for(seed, "film")
    with closing(Collector(factory, lambda *_: mapping, 1, seeds, late_rewards=False)) as collector:
        if opponent is not None:
            seat = next(iter(seats_against_opponent(policy_set, collector, factory)))
        if openspiel.names_mcts(opponent):
            others = openspiel.searcher(opponent, collector)
        elif opponent is not None:
            others = mapping_of(player_of(opponent), "opponent", explore)
        collector.before_restart = shoot
        collector.advance(0)
        while not collector.results and len(frames) < MOST_FRAMES:
            shoot()
            collector.advance(1)
    rate = getattr(collector.envs.objects[0], "metadata", {}).get("render_fps") or 10
    path.parent.mkdir(parents=True, exist_ok=True)
    frames[0].save(
        path, "GIF", save_all=True, append_images=frames[1:], duration=max(20, 1000 / rate), loop=0
    )
