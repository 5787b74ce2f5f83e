"""The live positions of games, for whoever looks at more than an observation."""

from typing import Any

from everyturn.core.envs.game import Game
from everyturn.core.envs.slots import SlottedEnvs
from everyturn.core.envs.tick import Envs
from everyturn.parts.adapters.openspiel import OpenSpielAdapter
from everyturn.parts.simulators.envs import CompiledEnvs


def adapter_in(envs: Envs, env: int = 0) -> Any:
    return envs.group.adapters[env] if isinstance(envs, SlottedEnvs) else None


def openspiel_in(envs: Envs, env: int = 0) -> OpenSpielAdapter | None:
    return adapter if isinstance(adapter := adapter_in(envs, env), OpenSpielAdapter) else None


def game_in(envs: Envs, env: int = 0) -> Any:
    """A copy of the position of an `et.Game`, or None for any other environment."""
    if not isinstance(envs.objects[0], Game):
        return None
    if isinstance(envs, CompiledEnvs):
        return envs.program.ordinary(envs.records["state"][env])
    return envs.objects[env].copy()
