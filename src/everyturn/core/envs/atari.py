"""The standard preprocessing of Atari games, which one environment argument turns on."""

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from everyturn.core.experience.views import View
from everyturn.errors import UsageError, require

PREPROCESSING = "atari_preprocessing"


def make_atari(make: Callable[..., Any], args: Mapping[str, Any]) -> Any:
    """With the preprocessing, the wrapper skips the frames, since it pools the last two."""
    args = dict(args)
    wanted = args.pop(PREPROCESSING, False)
    if not isinstance(wanted, bool):
        raise UsageError(f"{PREPROCESSING} is True or False, not {wanted!r:.100}.")
    if not wanted:
        return make(**args)
    require("cv2", "atari")
    if "obs_type" in args:
        raise UsageError(f"{PREPROCESSING} gives grayscale frames, so it takes no obs_type.")
    skip, limit = args.pop("frameskip", 4), args.pop("max_episode_steps", None)
    env = AtariPreprocessing(make(frameskip=1, obs_type="grayscale", **args), frame_skip=skip)
    return env if limit in (None, -1) else TimeLimit(env, limit)  # it counts steps, not frames


def default_views(env: Any, args: Mapping[str, Any]) -> dict[str, View] | None:
    """The last four frames. As a view, the stack costs the log and replay nothing."""
    if isinstance(env, str) and args.get(PREPROCESSING):
        return {"frames": View("obs", shift=[-3, -2, -1, 0])}
    return None
