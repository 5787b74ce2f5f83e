"""A GIF of one episode."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.collecting.collector import Collector
from everyturn.core.envs.ids import EnvSource, factory_of
from everyturn.core.models.seeds import seed_for
from everyturn.core.policies.players import SetPlayer
from everyturn.core.training.generators import generators_restored
from everyturn.errors import UsageError, require
from everyturn.parts.evaluation.seating import Seating, opponent_of

MOST_FRAMES = 1000
_LONGEST_SIDE = 480  # pixels


@generators_restored()
def record_video(
    player: SetPlayer,
    env: EnvSource,
    args: Mapping[str, Any],
    path: Path,
    opponent: Any,
    seed: int,
) -> None:
    """With an opponent, the run plays its first team. It needs `render_mode="rgb_array"`."""
    images = require("PIL.Image", "plot")
    frames: list[Any] = []
    factory = factory_of(env, {**args, "render_mode": "rgb_array"})
    seating = Seating(player, opponent_of(opponent, player.style.explore))

    def shoot() -> None:
        pixels = collector.envs.render()
        if not (isinstance(pixels, np.ndarray) and pixels.ndim == 3):
            raise UsageError('A GIF needs an environment that draws with render_mode="rgb_array".')
        if pixels.dtype.kind == "f" and pixels.max() <= 1:  # as MinAtar draws
            pixels = pixels * 255
        frames.append(images.fromarray(pixels.astype(np.uint8)))
        frames[-1].thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))

    seeds = seed_for(seed, "film")
    collector = Collector(factory, lambda *_: seating.mapping(0), 1, seeds, late_rewards=False)
    with closing(collector):
        seating.meet(collector, factory)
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
