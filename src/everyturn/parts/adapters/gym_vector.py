"""Ticks from a Gymnasium vector environment, in any autoreset mode."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from everyturn.core.envs.adapter import RESET, STEP, copy_info, unpack, with_mask
from everyturn.core.envs.methods import MethodCall
from everyturn.core.envs.sharing import layers
from everyturn.core.envs.single_agent import SingleAgentEnvs
from everyturn.core.envs.tick import CLOCK, Actions, Info, SeedOf, Tick
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, Tree, objects, snapshot
from everyturn.core.spaces.masks import MASK, MASKS, stray_mask
from everyturn.errors import EnvError, UsageError

_FINAL = ("final_obs", "final_info")


class VectorEnvs(SingleAgentEnvs):
    """It restarts its environments itself, so only the first reset of all takes seeds."""

    one_seed = True

    def __init__(self, env: Any, keep_infos: bool) -> None:
        spaces = AgentSpaces(env.single_observation_space, env.single_action_space)
        super().__init__(env.num_envs, spaces, keep_infos)
        self.env, self.objects = env, [env]
        # Before Gymnasium 1.4, vector environments of one class overwrite each other's metadata.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            raise UsageError(
                "The vector environment does not say when it resets. Set its "
                'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        self._mode = AutoresetMode(mode)
        if getattr(env.unwrapped.spec, "kwargs", {}).get("life_loss_info"):
            raise UsageError(
                "With life_loss_info, ALE's vector environment terminates without a reset, which "
                "no autoreset mode allows. To end episodes with lives, use episodic_life=True."
            )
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
        self._action_masks = _method(env, MASKS)
        # In same-step mode, an episode's last time is gone before it can be read.
        self._clock: Any = self._mode is not AutoresetMode.SAME_STEP and _method(env, CLOCK)
        self.has_clock = bool(self._clock)
        self._actions = self._spaces.actions.zeros(self.size)

    def reset(self, seed_of: SeedOf) -> Tick:
        self._use_up_dummy_steps()
        self._waiting = self._all[:0]  # the environments whose next step is a dummy
        seeds = list(map(seed_of, range(self.size)))
        # Only environments made of sub-environments take a seed for each.
        each = hasattr(self.env.unwrapped, "env_fns") and seeds[0] is not None
        self._keep(*unpack(self.env.reset(seed=seeds if each else seeds[0]), "reset", RESET))
        return self._first(self._all, *self._seen(self._all), True)

    def step(self, envs: Array, actions: Sequence[Actions]) -> Tick:
        for _, places, columns in actions:
            for sent, chosen in zip(self._actions, columns, strict=True):
                sent[places] = chosen  # a dummy step repeats an action, which is ignored
        obs, rewards, terminated, truncated, infos = self._step()
        terminated = self._checked_flags(terminated, "terminated")
        truncated = self._checked_flags(truncated, "truncated")
        self._keep(obs, infos)
        (obs, infos), ended = self._seen(envs), (terminated | truncated).nonzero()[0]
        if replaced := self._mode is AutoresetMode.SAME_STEP and len(ended) > 0:
            obs, infos = self._with_endings(obs, infos, ended)
        paid = np.asarray(rewards)[envs]
        return self._later(envs, obs, infos, not replaced, paid, terminated, truncated)

    def restart(self, ended: Array, seed_of: SeedOf) -> Tick | None:
        if self._mode is AutoresetMode.NEXT_STEP:
            ended, self._waiting = self._waiting, ended
        elif self._mode is AutoresetMode.DISABLED and len(ended):
            self._keep(*self.env.reset(options={"reset_mask": np.isin(self._all, ended)}))
        return self._first(ended, *self._seen(ended), True) if len(ended) else None

    def last_infos(self, envs: Array, whole: bool) -> list[Any]:
        infos: Any = self._infos
        final = self._mode is AutoresetMode.SAME_STEP
        if isinstance(infos, list | tuple):
            rows = [infos[env].get("final_info", {}) if final else infos[env] for env in envs]
        else:
            infos = infos.get("final_info", {}) if final else infos
            rows = [_row(infos, env, self.size) for env in envs.tolist()]
        return [{SINGLE_AGENT: row} for row in rows]

    def times(self, envs: Array) -> list[Any]:
        if not _has_rows(times := self._clock(), self.size):
            raise EnvError(f"The vector environment's {CLOCK}() needs {self.size} numbers.")
        return [times[env] for env in envs.tolist()]

    def call(self, method: MethodCall) -> list[Any]:
        return method.answers(self.env)

    def close(self) -> None:
        self.env.close()

    def _step(self) -> Any:
        result = self.env.step(self._spaces.actions.join(snapshot(self._actions)))
        _, _, terminated, truncated, _ = unpack(result, "step", STEP)
        self._flags = terminated, truncated
        return result

    def _checked_flags(self, given: Any, name: str) -> Array:
        flags = np.array(given)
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
        self._masks = self._action_masks() if self._action_masks else None

    def _seen(self, envs: Array) -> tuple[Tree, list[Info]]:
        """A copy of the latest observations and infos of `envs`."""
        layout = self._spaces.obs
        parts = zip(layout.leaves, layout.split(self._obs), strict=True)
        obs = [(np.asarray if leaf.numeric else objects)(part)[envs] for leaf, part in parts]
        infos = self._split(self._infos, envs)
        if self._masks is not None:
            pairs = zip(infos or [{}] * len(envs), envs, strict=True)
            infos = [with_mask(info, self._masks[env]) for info, env in pairs]
        return layout.join(obs), infos

    def _split(self, infos: Any, envs: Array) -> list[Info]:
        """`infos` is a dict of arrays, or a list of dicts as `DictInfoToList` gives."""
        if isinstance(infos, list | tuple):
            rows = ({k: v for k, v in infos[env].items() if k not in _FINAL} for env in envs)
            return [copy_info(row, self.keep_infos) for row in rows]
        keys = [x for key in (MASK, *stray_mask(infos)[:1]) for x in (key, f"_{key}")]
        wanted = infos if self.keep_infos else {k: infos[k] for k in keys if k in infos}
        return (
            [copy_info(_row(wanted, env, self.size), True) for env in envs.tolist()]
            if wanted
            else []
        )

    def _with_endings(
        self, batch: Tree, infos: list[Info], ended: Array
    ) -> tuple[Tree, list[Info]]:
        """In same-step mode `batch` already shows the next episode where one has `ended`."""
        obs = self._spaces.obs.unstack(self._spaces.obs.split(batch), self.size)
        infos = infos or [{}] * self.size
        final: Any = self._infos
        if isinstance(final, list | tuple):
            final = {key: [each.get(key, {}) for each in final] for key in _FINAL}
        endings = self._split(final.get("final_info", {}), ended) or [{}] * len(ended)
        for env, info in zip(ended.tolist(), endings, strict=True):
            obs[env], infos[env] = final["final_obs"][env], info
        return obs, infos


class _Copying(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return snapshot(obs), reward, terminated, truncated, copy_info(info, True)


def _row(infos: Info, env: int, size: int) -> Info:
    """One environment's part of a dict of arrays, in which `_key` marks who has `key`."""
    row = {}
    for key, values in infos.items():
        marker = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        marks: Any = infos.get(f"_{key}")
        if not marker and key not in _FINAL and (not _has_rows(marks, size) or marks[env]):
            if isinstance(values, Mapping):
                row[key] = _row(values, env, size)
            else:
                row[key] = values[env] if _has_rows(values, size) else values
    return row


def _has_rows(values: Any, size: int) -> bool:
    if isinstance(values, list | tuple):
        return len(values) == size
    return isinstance(shape := getattr(values, "shape", ()), tuple) and shape[:1] == (size,)


def _method(env: Any, name: str) -> Callable[[], Any] | None:
    """What answers for each environment: its own method of that name, or those of its parts."""
    for layer in (each for each in layers(env) if isinstance(each, VectorEnv)):
        if callable(method := getattr(layer, name, None)):
            return method
    inner = env.unwrapped
    has = inner.call("has_wrapper_attr", name) if hasattr(inner, "env_fns") else ()
    if any(has) and not all(has):
        raise UsageError(f"Only some parts of the vector environment have {name}().")
    return functools.partial(inner.call, name) if any(has) else None
