"""Single-agent environments side by side, in lanes, giving arrays rather than dicts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from everyturn.envs.adapter import RESET, STEP, Info, copy_info, unpack
from everyturn.envs.gym import GymAdapter
from everyturn.errors import UsageError
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array, Tree, snapshot, tree_map
from everyturn.spaces.masks import MASK


class Seen(NamedTuple):
    """The observations of some lanes: a sequence of values, or one batch if `batched`."""

    obs: Sequence[Tree] | Tree
    batched: bool
    infos: Sequence[Info]  # one per lane, or none at all


class Lanes(ABC):
    size: int
    spaces: AgentSpaces

    @abstractmethod
    def reset(self, seeds: Sequence[int | None]) -> Seen: ...

    @abstractmethod
    def step(self, lanes: Array, actions: list[Array]) -> tuple[Seen, Any, Array, Array]:
        """Step `lanes`, which are all that are in an episode, with one array per action leaf.

        Returns observations (final ones at an end), rewards, terminated and truncated.
        """

    @abstractmethod
    def restart(self, ended: Array) -> tuple[Array, Seen] | None:
        """Called after each step. Returns the lanes that begin an episode now, if any."""

    @abstractmethod
    def close(self) -> None: ...


class GymLanes(Lanes):
    """Plain environments, stepped in turn."""

    def __init__(self, adapters: Sequence[GymAdapter]) -> None:
        self.adapters, self.size = list(adapters), len(adapters)
        self.spaces = AgentSpaces(*adapters[0].spaces(None))
        self._advances = [adapter.advance for adapter in adapters]

    def reset(self, seeds: Sequence[int | None]) -> Seen:
        pairs = zip(self.adapters, seeds, strict=True)
        obs, infos = zip(*[adapter.start(seed) for adapter, seed in pairs], strict=True)
        return Seen(obs, False, infos)

    def step(self, lanes: Array, actions: list[Array]) -> tuple[Seen, Any, Array, Array]:
        pairs = zip(self._advances, self.spaces.actions.unstack(actions), strict=True)
        results = [advance(action) for advance, action in pairs]
        obs, rewards, terminated, truncated, infos = zip(*results, strict=True)
        return (
            Seen(obs, False, infos),
            rewards,
            np.array(terminated, bool),
            np.array(truncated, bool),
        )

    def restart(self, ended: Array) -> tuple[Array, Seen] | None:
        if not len(ended):
            return None
        obs, infos = zip(*[self.adapters[lane].start(None) for lane in ended.tolist()], strict=True)
        return ended, Seen(obs, False, infos)

    def close(self) -> None:
        for adapter in self.adapters:
            adapter.close()


class VectorLanes(Lanes):
    """A Gymnasium vector environment, in any autoreset mode."""

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        self.env, self.size, self.keep_infos = env, env.num_envs, keep_infos
        self.spaces = AgentSpaces(env.single_observation_space, env.single_action_space)
        # Before Gymnasium 1.4, vector environments of one class overwrite each other's metadata.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise UsageError(
                "The vector environment does not say when it resets. Set its "
                'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        self._mode = AutoresetMode(mode)
        if (
            type(env) is AsyncVectorEnv
            and env.shared_memory
            and self._mode is AutoresetMode.NEXT_STEP
        ):
            self._mode = AutoresetMode.DISABLED  # resetting at once spares the dummy step
        self._asks_masks = _has_mask_method(env)
        self._all = np.arange(self.size)
        self._actions = self.spaces.actions.zeros(self.size)

    def reset(self, seeds: Sequence[int | None]) -> Seen:
        self._waiting = self._all[:0]
        # Only environments made of sub-environments take a seed for each.
        each = hasattr(self.env.unwrapped, "env_fns") and seeds[0] is not None
        self._keep(*unpack(self.env.reset(seed=list(seeds) if each else seeds[0]), "reset", RESET))
        return self._seen(self._all)

    def step(self, lanes: Array, actions: list[Array]) -> tuple[Seen, Any, Array, Array]:
        for sent, chosen in zip(self._actions, actions, strict=True):
            sent[lanes] = chosen  # a lane in its dummy step repeats an action, which is ignored
        result = self.env.step(self.spaces.actions.join(snapshot(self._actions)))
        obs, rewards, terminated, truncated, infos = unpack(result, "step", STEP)
        terminated, truncated = (
            np.asarray(terminated, bool)[lanes],
            np.asarray(truncated, bool)[lanes],
        )
        self._keep(obs, infos)
        seen = self._seen(lanes)
        if self._mode is AutoresetMode.SAME_STEP and (terminated | truncated).any():
            seen = self._with_endings(seen, (terminated | truncated).nonzero()[0])
        return seen, np.asarray(rewards)[lanes], terminated, truncated

    def restart(self, ended: Array) -> tuple[Array, Seen] | None:
        if self._mode is AutoresetMode.NEXT_STEP:
            ended, self._waiting = self._waiting, ended
        elif self._mode is AutoresetMode.DISABLED and len(ended):
            self._keep(*self.env.reset(options={"reset_mask": np.isin(self._all, ended)}))
        return (ended, self._seen(ended)) if len(ended) else None

    def close(self) -> None:
        self.env.close()

    def _keep(self, obs: Tree, infos: Info) -> None:
        self._obs, self._infos = obs, infos
        self._masks = self.env.unwrapped.call("action_masks") if self._asks_masks else None

    def _seen(self, lanes: Array) -> Seen:
        """A copy of the latest observations and infos of `lanes`."""
        layout = self.spaces.obs
        parts = zip(layout.leaves, layout.split(self._obs), strict=True)
        obs = [np.asarray(part, None if leaf.numeric else object)[lanes] for leaf, part in parts]
        infos = self._split(self._infos, lanes)
        if self._masks is not None:
            pairs = zip(infos or [{}] * len(lanes), lanes, strict=True)
            infos = [{**info, MASK: snapshot(self._masks[lane])} for info, lane in pairs]
        return Seen(layout.join(obs), True, infos)

    def _split(self, infos: Info, lanes: Array) -> list[Info]:
        wanted = (
            infos if self.keep_infos else {k: infos[k] for k in (MASK, "_" + MASK) if k in infos}
        )
        return [copy_info(_row(wanted, lane), True) for lane in lanes.tolist()] if wanted else []

    def _with_endings(self, seen: Seen, ended: Array) -> Seen:
        """In same-step mode `seen` already shows the next episode for the lanes that `ended`."""
        obs = [tree_map(lambda leaf, i=lane: leaf[i], seen.obs) for lane in range(self.size)]
        infos = list(seen.infos) or [{}] * self.size
        endings = self._split(self._infos.get("final_info", {}), ended) or [{}] * len(ended)
        for lane, info in zip(ended.tolist(), endings, strict=True):
            obs[lane], infos[lane] = self._infos["final_obs"][lane], info
        return Seen(obs, False, infos)


def _row(infos: Info, lane: int) -> Info:
    """One lane's part of a dict of arrays, in which `_key` marks the lanes that have `key`."""
    row = {}
    for key, values in infos.items():
        marker = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        marks = infos.get(f"_{key}")
        if not marker and key not in ("final_obs", "final_info") and (marks is None or marks[lane]):
            if isinstance(values, Mapping):
                row[key] = _row(values, lane)
            else:
                row[key] = values[lane] if isinstance(values, np.ndarray | list | tuple) else values
    return row


def _has_mask_method(env: Any) -> bool:
    inner = env.unwrapped
    return hasattr(inner, "env_fns") and all(inner.call("has_wrapper_attr", "action_masks"))
