"""Ticks from an `ArrayEnv`: its arrays, checked and narrowed to the agents that observe."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import optree
from gymnasium import Space

from everyturn.core.envs.array_env import ArrayEnv, ArrayTick
from everyturn.core.envs.methods import MethodCall
from everyturn.core.envs.tick import (
    CLOCK,
    Actions,
    Agent,
    ContractError,
    Envs,
    Info,
    Observations,
    SeedOf,
    Tick,
)
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.changing import check_changing
from everyturn.core.spaces.layout import (
    Array,
    BadValueError,
    Tree,
    leaf_name,
    objects,
    snapshot,
    tree_map,
)
from everyturn.core.spaces.masks import MASK, stray_mask
from everyturn.errors import EnvError


class _Group(NamedTuple):
    name: str | None  # None where the environment has no groups
    slots: slice
    spaces: AgentSpaces

    def part(self, value: Any, root: str) -> tuple[Any, str]:
        """This group's share of the tick's field `root`, and what to call it."""
        if self.name is None:
            return value, root
        if not (isinstance(value, Mapping) and self.name in value):
            raise EnvError(f"The environment's {root} has no entry for the group {self.name!r}.")
        return value[self.name], leaf_name(root, (self.name,))


class ArrayEnvs(Envs):
    lockstep = one_seed = True
    _latest_infos: Any = None
    _awaits_reset = False

    def __init__(self, env: ArrayEnv, size: int, keep_infos: bool) -> None:
        self.env, self.objects, self.size, self._keep_infos = env, [env], size, keep_infos
        self.agents, self._groups = _agents_and_groups(env)
        self.single_agent = self.agents == [SINGLE_AGENT]
        self._spaces = {x: each.spaces for each in self._groups for x in self.agents[each.slots]}
        self._shape = size, len(self.agents)
        self._all, self._seed = np.arange(size), 0
        self._joined, self._ended = np.zeros((2, *self._shape), bool)  # in the running episodes
        self._nobody, self._no_envs = np.zeros(self._shape, bool), np.zeros(size, bool)
        self._unpaid = np.zeros(self._shape)

    def spaces(self, agent: Agent) -> AgentSpaces:
        return self._spaces[agent]

    def start(self, seed_of: SeedOf) -> None:
        if not self._awaits_reset:
            seed = seed_of(0)  # None when it starts again after an error
            self._seed = (self._seed + 1) % 2**31 if seed is None else seed
            self.env.start(self.size, self._seed)
            self._awaits_reset = True

    def reset(self, seed_of: SeedOf) -> Tick:
        self.start(seed_of)
        self._awaits_reset = False
        return self.restart(self._all, seed_of)

    def restart(self, ended: Array, seed_of: SeedOf) -> Tick:
        given = _array_tick(self.env.reset(self._sent(ended.copy())), "reset")
        try:
            return self._first(given, ended)
        except ContractError:
            raise
        except EnvError as error:
            raise EnvError(f"{error} That came from reset(), whose arrays have all rows.") from None

    def _first(self, given: ArrayTick, ended: Array) -> Tick:
        self._joined[ended] = self._ended[ended] = False
        observes = np.zeros(self._shape, bool)
        observes[ended] = True if given.observes is None else self._observes(given)[ended]
        flags = self._nobody, self._nobody, self._no_envs, self._no_envs
        tick = Tick(ended, self._observations(given, observes, self._nobody), self._unpaid, *flags)
        tick.joined = self._join(observes)
        return tick

    def step(self, envs: Array, actions: Sequence[Actions]) -> Tick:
        given = _array_tick(self.env.step(self._scattered(actions)), "step")
        self._latest_infos = given.infos
        terminated, all_terminated = self._ends(given.terminated, "terminated")
        truncated, all_truncated = self._ends(given.truncated, "truncated")
        ending = terminated | truncated | (all_terminated | all_truncated)[:, None]
        observes = ~self._ended
        if given.observes is not None:
            asked = self._observes(given)
            self._refuse(
                asked & self._ended & ~ending, "it must act again after its end. Use another slot"
            )
            observes &= asked
        rewards = self._rewards(given.rewards)
        seen = self._observations(given, observes, ending)
        tick = Tick(envs, seen, rewards, terminated, truncated, all_terminated, all_truncated)
        if np.count_nonzero(early := (rewards != 0) & ~self._joined):
            paid = np.argwhere(early).tolist()
            tick.unplaced = [(e, self.agents[a], rewards.item(e, a), False) for e, a in paid]
            rewards[early] = 0
        tick.joined = self._join(observes)
        ending &= self._joined & ~self._ended
        if self._keep_infos and given.infos:
            tick.last_infos = self._last_infos(given, ending & ~observes)
        self._ended |= ending
        return tick

    def last_infos(self, envs: Array, whole: bool) -> Any:
        """Those of the last tick, for every agent that took part."""
        found: list[dict[Agent, Info]] = []
        for group in self._groups if self._latest_infos else ():
            infos = self._latest_infos
            infos = infos if group.name is None else infos.get(group.name)
            shape = self.size, group.slots.stop - group.slots.start
            if not (columns := _per_agent(infos, shape, whole)):
                continue
            found = found or [{} for _ in envs]
            rows, members = _where(self._joined[envs, group.slots])
            chosen = {key: each[envs[rows], members] for key, each in columns.items()}
            for i, (row, member) in enumerate(zip(rows.tolist(), members.tolist(), strict=True)):
                agent = self.agents[group.slots.start + member]
                found[row][agent] = {key: each[i] for key, each in chosen.items()}
        return found

    def call(self, method: MethodCall) -> list[Any]:
        return method.answers(self.env)

    def _join(self, observes: Array) -> list[tuple[int, Agent, AgentSpaces]]:
        envs, slots = _where(observes & ~self._joined)
        self._joined |= observes
        agents = [self.agents[slot] for slot in slots.tolist()]
        places = (slots * self.size + envs).tolist()
        return list(zip(places, agents, map(self._spaces.__getitem__, agents), strict=True))

    def _scattered(self, actions: Sequence[Actions]) -> Tree:
        size, slots = self._shape
        blank = {each.spaces: each.spaces.actions.zeros(size * slots) for each in self._groups}
        for spaces, places, columns in actions:
            rows = places % size * slots + places // size
            for sent, chosen in zip(blank[spaces], columns, strict=True):
                sent[rows] = chosen
        trees = {
            name: spaces.actions.join(
                [self._sent(x.reshape(size, slots, *x.shape[1:])[:, own]) for x in blank[spaces]]
            )
            for name, own, spaces in self._groups
        }
        return trees.get(None, trees)

    def _sent(self, array: Array) -> Any:
        if self.env.device is None:
            return array
        import torch

        return torch.as_tensor(array, device=self.env.device)

    def _observations(self, given: ArrayTick, observes: Array, ending: Array) -> list[Observations]:
        found: dict[AgentSpaces, list[Observations]] = {}
        for group in self._groups:
            envs, members = _where(observes[:, group.slots])
            if len(envs):
                seen = self._checked(given, group, envs, members, ending)
                found.setdefault(group.spaces, []).append(seen)
        return [Observations.joined(parts) for parts in found.values()]

    def _checked(
        self, given: ArrayTick, group: _Group, envs: Array, members: Array, ending: Array
    ) -> Observations:
        """What the `members` [N] of `group` observe in `envs` [N]."""
        spaces, slots = group.spaces, members + group.slots.start
        obs, root = group.part(given.obs, "obs")
        try:
            columns = [
                leaf.column(self._rows(part, group, envs, members, leaf_name(root, leaf.path)))
                for leaf, part in zip(spaces.obs.leaves, spaces.obs.split(obs), strict=True)
            ]
            for i in spaces.changing:
                columns[i] = objects([snapshot(each) for each in columns[i]])
            check_changing(spaces.changing, columns)
            root, infos = MASK, self._infos(given, group, envs, members)
            must_act = ~ending[envs, slots]
            masks = spaces.masks.read_batch(columns, infos.get(MASK), len(envs), must_act)
            if masks is not None:
                spaces.masks.check(masks, must_act)
            elif stray_mask(infos):
                root = "infos"
                spaces.masks.require_named([infos] * len(envs), must_act)
            root = "obs"
            spaces.masks.require_read(masks, must_act)
        except BadValueError as error:
            env, slot = envs.item(error.index), slots.item(error.index)
            raise ContractError(env, self.agents[slot], error.about(root), slot) from None
        kept = objects(_by_row(infos, len(envs))) if self._keep_infos and infos else None
        return Observations(spaces, slots * self.size + envs, columns, masks, kept)

    def _infos(self, given: ArrayTick, group: _Group, envs: Array, members: Array) -> Info:
        """A dict of arrays [N, ...]. Unless infos are kept, it holds only the mask."""
        if given.infos is None:
            return {}
        infos, root = group.part(given.infos, "infos")
        if not isinstance(infos, Mapping):
            raise EnvError(f"The environment's {root} is {infos!r:.60}, not a dict of arrays.")
        masks = MASK, *stray_mask(infos)[:1]
        return {
            key: tree_map(
                lambda part, key=key: self._rows(part, group, envs, members, f"{root}[{key!r}]"),
                value,
            )
            for key, value in infos.items()
            if self._keep_infos or key in masks
        }

    def _last_infos(self, given: ArrayTick, unseen: Array) -> list[tuple[int, Info]]:
        found: list[tuple[int, Info]] = []
        for group in self._groups:
            envs, members = _where(unseen[:, group.slots])
            if len(envs) and (infos := self._infos(given, group, envs, members)):
                places = (members + group.slots.start) * self.size + envs
                found += zip(places.tolist(), _by_row(infos, len(envs)), strict=True)
        return found

    def _rows(self, value: Any, group: _Group, envs: Array, members: Array, name: str) -> Array:
        """A copy [N, ...] of some entries of `value` [E, members, ...]."""
        array, width = _numpy(value, name), group.slots.stop - group.slots.start
        if array.shape[:2] != (self.size, width):
            raise _misshapen(name, array, f"({self.size}, {width}, ...)")
        if not array.flags.c_contiguous:
            return array[envs, members]
        return array.reshape(self.size * width, *array.shape[2:]).take(envs * width + members, 0)

    def _rewards(self, value: Any) -> Array:
        if value is None:
            return self._unpaid
        array = _numpy(value, "rewards")
        if array.shape != self._shape:
            raise _misshapen("rewards", array, self._shape)
        if array.dtype.kind not in "biuf":
            raise EnvError(f"The environment's rewards has the dtype {array.dtype}, not a number.")
        rewards = array.astype(np.float64, order="C")
        self._refuse(~(abs(rewards) <= 3e38), "the reward is not one finite number")
        return rewards

    def _observes(self, given: ArrayTick) -> Array:
        return self._flags(given.observes, "observes", [self._shape])

    def _ends(self, value: Any, name: str) -> tuple[Array, Array]:
        """The flags of single agents [E, A], and of whole episodes [E]."""
        if value is None:
            return self._nobody, self._no_envs
        flags = self._flags(value, name, [(self.size,), self._shape])
        return (flags, self._no_envs) if flags.ndim == 2 else (self._nobody, flags)

    def _flags(self, value: Any, name: str, shapes: list[Any]) -> Array:
        array = _numpy(value, name)
        if array.shape not in shapes:
            raise _misshapen(name, array, " or ".join(map(str, shapes)))
        if array.dtype != bool:
            wrong = ~np.isin(array, (0, 1)).reshape(self.size, -1)
            self._refuse(wrong, f"{name} is not True or False")
        return array.astype(bool, order="C")

    def _refuse(self, wrong: Array, problem: str) -> None:
        if np.count_nonzero(wrong):
            env, slot = np.argwhere(wrong)[0].tolist()
            raise ContractError(env, self.agents[slot], problem, slot)

    def states(self, envs: Array) -> Any:
        if (state := self.env.state()) is None:
            return super().states(envs)
        array = _numpy(state, "state()")
        if array.shape[:1] != (self.size,):
            raise _misshapen("state()", array, f"({self.size}, ...)")
        return array[envs].reshape(len(envs), -1).astype(np.float32)

    def times(self, envs: Array) -> Array:
        array = _numpy(getattr(self.env, CLOCK)(), f"{CLOCK}()")
        if array.shape != (self.size,):
            raise _misshapen(f"{CLOCK}()", array, (self.size,))
        return array[envs]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _agents_and_groups(env: ArrayEnv) -> tuple[list[Agent], list[_Group]]:
    declared: Any = env.possible_agents
    members = dict(declared) if isinstance(declared, Mapping) else {None: declared}
    proper = all(isinstance(x, Sized) and len(x) and type(x) is not str for x in members.values())
    agents = list(itertools.chain(*members.values())) if proper else []
    if not (agents and len(set(agents)) == len(agents)):
        raise EnvError(
            f"The environment's possible_agents is {declared!r:.100}. It must be a list of "
            "different ids, or a dict of such lists."
        )
    groups, stop = [], 0
    for name, each in members.items():
        pair: list[Any] = []
        path = () if name is None else (name,)
        for field in ("observation_space", "action_space"):
            space = getattr(env, field, None)
            pair.append(space.get(name) if isinstance(space, Mapping) and path else space)
            if not isinstance(pair[-1], Space):
                raise EnvError(
                    f"The environment's {leaf_name(field, path)} is "
                    f"{pair[-1]!r:.60}, not a Gymnasium space. Set it in the class or in __init__."
                )
        start, stop = stop, stop + len(each)
        groups.append(_Group(name, slice(start, stop), AgentSpaces.shared(*pair)))
    return agents, groups


def _array_tick(result: Any, call: str) -> ArrayTick:
    if not isinstance(result, ArrayTick):
        raise EnvError(f"An ArrayEnv's {call}() must return an et.ArrayTick, not {result!r:.100}.")
    return result


def _per_agent(infos: Any, shape: tuple[int, int], whole: bool) -> dict[str, Array]:
    """The arrays [E, members, ...] in `infos`. Unless `whole`, those with one entry for each."""
    found: dict[str, Array] = {}
    for key, value in infos.items() if isinstance(infos, Mapping) else ():
        size = tuple(getattr(value, "shape", ()))
        if isinstance(value, Mapping):
            found |= {f"{key}/{name}": x for name, x in _per_agent(value, shape, whole).items()}
        elif key != MASK and size[:2] == shape and (whole or math.prod(size[2:]) == 1):
            with contextlib.suppress(EnvError):  # as for a dtype that NumPy lacks
                found[key] = _numpy(value, key)
    return found


def _numpy(value: Any, name: str) -> Array:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise EnvError(f"The environment's {name} is not an array: {error}") from None


def _misshapen(name: str, array: Array, wanted: object) -> EnvError:
    return EnvError(
        f"The environment's {name} has shape {array.shape}, but needs {wanted}. The first axis is "
        "the environment, and the second the agent's slot."
    )


def _where(chosen: Array) -> tuple[Array, Array]:
    """Like `chosen.nonzero()`, which is slow for two axes."""
    entries = chosen.ravel().nonzero()[0]
    envs = entries // chosen.shape[1]
    return envs, entries - envs * chosen.shape[1]


def _by_row(infos: Any, rows: int) -> list[Any]:
    columns, nesting = optree.tree_flatten(infos)
    return [nesting.unflatten(row[1:]) for row in zip(range(rows), *columns, strict=True)]
