"""Single-agent environments side by side, in lanes, giving arrays rather than dicts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from everyturn.envs.adapter import RESET, STEP, Info, Pool, copy_info, unpack
from everyturn.envs.sharing import require_distinct
from everyturn.errors import EnvError, UsageError
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array, Tree, objects, snapshot
from everyturn.spaces.masks import MASK

_FINAL = ("final_obs", "final_info")
_SeedOf: TypeAlias = Callable[[int], int | None]


class Seen(NamedTuple):
    """The observations of some lanes: a sequence of values, or one batch if `batched`."""

    obs: Sequence[Tree] | Tree
    batched: bool
    infos: Sequence[Info]  # one per lane, or none at all


class Lanes(ABC):
    size: int
    spaces: AgentSpaces
    objects: list[Any]  # the user's environments that live in this process

    @abstractmethod
    def reset(self, seeds: Sequence[int | None]) -> Seen: ...

    @abstractmethod
    def step(self, lanes: Array, actions: list[Array]) -> tuple[Seen, Any, Array, Array]:
        """Step `lanes`, which are all that are in an episode, with one array per action leaf.

        Returns observations (final ones at an end), rewards, terminated and truncated.
        """

    @abstractmethod
    def restart(self, ended: Array, seed_of: _SeedOf) -> tuple[Array, Seen] | None:
        """Called after each step. Returns the lanes that begin an episode now, if any.

        A vector environment restarts its lanes itself, with no seed.
        """

    @abstractmethod
    def close(self) -> None: ...


class GymLanes(Lanes):
    """Plain environments: a pool of `GymAdapter`s."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.size, self.objects = pool, pool.size, pool.objects
        self.spaces = AgentSpaces(*pool.spaces(0, None))

    def reset(self, seeds: Sequence[int | None]) -> Seen:
        return self._start(enumerate(seeds))

    def step(self, lanes: Array, actions: list[Array]) -> tuple[Seen, Any, Array, Array]:
        results = self.pool.call("advance", enumerate(self.spaces.actions.unstack(actions)))
        obs, rewards, terminated, truncated, infos = zip(*results, strict=True)
        return (
            Seen(obs, False, infos),
            rewards,
            np.array(terminated, bool),
            np.array(truncated, bool),
        )

    def restart(self, ended: Array, seed_of: _SeedOf) -> tuple[Array, Seen] | None:
        if not len(ended):
            return None
        return ended, self._start((lane, seed_of(lane)) for lane in ended.tolist())

    def close(self) -> None:
        self.pool.close()

    def _start(self, seeds: Iterable[tuple[int, int | None]]) -> Seen:
        obs, infos = zip(*self.pool.call("start", seeds), strict=True)
        return Seen(obs, False, infos)


class VectorLanes(Lanes):
    """A Gymnasium vector environment, in any autoreset mode."""

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        self.env, self.size, self.keep_infos = env, env.num_envs, keep_infos
        self.objects = [env]
        require_distinct(self.objects)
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
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            inner = env.unwrapped.envs  # Gymnasium resets them without copying the ending first
            inner[:] = map(_Copying, inner)
        self._flags: Any = ()  # the end flags of the latest step
        self._asks_masks = _has_mask_method(env)
        self._all = np.arange(self.size)
        self._actions = self.spaces.actions.zeros(self.size)

    def reset(self, seeds: Sequence[int | None]) -> Seen:
        self._use_up_dummy_steps()
        self._waiting = self._all[:0]  # the lanes whose next step is a dummy
        # Only environments made of sub-environments take a seed for each.
        each = hasattr(self.env.unwrapped, "env_fns") and seeds[0] is not None
        self._keep(*unpack(self.env.reset(seed=list(seeds) if each else seeds[0]), "reset", RESET))
        return self._seen(self._all)

    def step(self, lanes: Array, actions: list[Array]) -> tuple[Seen, Any, Array, Array]:
        for sent, chosen in zip(self._actions, actions, strict=True):
            sent[lanes] = chosen  # a lane in its dummy step repeats an action, which is ignored
        obs, rewards, terminated, truncated, infos = self._step()
        terminated = self._checked_flags(terminated, "terminated")[lanes]
        truncated = self._checked_flags(truncated, "truncated")[lanes]
        self._keep(obs, infos)
        seen = self._seen(lanes)
        if self._mode is AutoresetMode.SAME_STEP and (terminated | truncated).any():
            seen = self._with_endings(seen, (terminated | truncated).nonzero()[0])
        return seen, np.asarray(rewards)[lanes], terminated, truncated

    def restart(self, ended: Array, seed_of: _SeedOf) -> tuple[Array, Seen] | None:
        if self._mode is AutoresetMode.NEXT_STEP:
            ended, self._waiting = self._waiting, ended
        elif self._mode is AutoresetMode.DISABLED and len(ended):
            self._keep(*self.env.reset(options={"reset_mask": np.isin(self._all, ended)}))
        return (ended, self._seen(ended)) if len(ended) else None

    def close(self) -> None:
        self.env.close()

    def _step(self) -> Any:
        result = self.env.step(self.spaces.actions.join(snapshot(self._actions)))
        _, _, terminated, truncated, _ = unpack(result, "step", STEP)
        self._flags = terminated, truncated
        return result

    def _checked_flags(self, given: Any, name: str) -> Array:
        flags = np.asarray(given)
        if flags.dtype != bool and flags.dtype.kind in "iuf" and np.isin(flags, (0, 1)).all():
            flags = flags.astype(bool)
        if flags.dtype != bool or flags.shape != (self.size,):
            raise EnvError(
                f"The vector environment's {name} is {given!r:.60}, not True or False for each of "
                f"its {self.size} environments."
            )
        return flags

    def _use_up_dummy_steps(self) -> None:
        """Without shared memory, an AsyncVectorEnv would still take them after a reset."""
        if self._mode is AutoresetMode.NEXT_STEP and type(self.env.unwrapped) is AsyncVectorEnv:
            for _ in range(1000):
                if not np.any(self._flags):
                    return
                self._step()

    def _keep(self, obs: Tree, infos: Info) -> None:
        self._obs, self._infos = obs, infos
        self._masks = self.env.unwrapped.call("action_masks") if self._asks_masks else None

    def _seen(self, lanes: Array) -> Seen:
        """A copy of the latest observations and infos of `lanes`."""
        layout = self.spaces.obs
        parts = zip(layout.leaves, layout.split(self._obs), strict=True)
        obs = [(np.asarray if leaf.numeric else objects)(part)[lanes] for leaf, part in parts]
        infos = self._split(self._infos, lanes)
        if self._masks is not None:
            pairs = zip(infos or [{}] * len(lanes), lanes, strict=True)
            infos = [{**info, MASK: snapshot(self._masks[lane])} for info, lane in pairs]
        return Seen(layout.join(obs), True, infos)

    def _split(self, infos: Any, lanes: Array) -> list[Info]:
        """`infos` is a dict of arrays, or a list of dicts as `DictInfoToList` gives."""
        if isinstance(infos, list | tuple):
            rows = ({k: v for k, v in infos[lane].items() if k not in _FINAL} for lane in lanes)
            return [copy_info(row, self.keep_infos) for row in rows]
        wanted = (
            infos if self.keep_infos else {k: infos[k] for k in (MASK, "_" + MASK) if k in infos}
        )
        return [copy_info(_row(wanted, lane), True) for lane in lanes.tolist()] if wanted else []

    def _with_endings(self, seen: Seen, ended: Array) -> Seen:
        """In same-step mode `seen` already shows the next episode for the lanes that `ended`."""
        obs = self.spaces.obs.unstack(self.spaces.obs.split(seen.obs))
        infos = list(seen.infos) or [{}] * self.size
        final: Any = self._infos
        if isinstance(final, list | tuple):
            final = {key: [each.get(key, {}) for each in final] for key in _FINAL}
        endings = self._split(final.get("final_info", {}), ended) or [{}] * len(ended)
        for lane, info in zip(ended.tolist(), endings, strict=True):
            obs[lane], infos[lane] = final["final_obs"][lane], info
        return Seen(obs, False, infos)


class _Copying(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return snapshot(obs), reward, terminated, truncated, copy_info(info, True)


def _row(infos: Info, lane: int) -> Info:
    """One lane's part of a dict of arrays, in which `_key` marks the lanes that have `key`."""
    row = {}
    for key, values in infos.items():
        marker = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        marks = infos.get(f"_{key}")
        if not marker and key not in _FINAL and (marks is None or marks[lane]):
            if isinstance(values, Mapping):
                row[key] = _row(values, lane)
            else:
                row[key] = values[lane] if isinstance(values, np.ndarray | list | tuple) else values
    return row


def _has_mask_method(env: Any) -> bool:
    inner = env.unwrapped
    return hasattr(inner, "env_fns") and all(inner.call("has_wrapper_attr", "action_masks"))
