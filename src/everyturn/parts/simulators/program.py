"""All that follows from one instance of a compiled class: its spaces, its record and its code."""

import copy
import functools
import inspect
import math
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import cloudpickle
import gymnasium
import numba
import numpy as np
from gymnasium import spaces as gym_spaces

from everyturn.core.envs.compiled import filled_observation
from everyturn.core.envs.frames import frame_fields
from everyturn.core.envs.game import Game
from everyturn.core.envs.tick import CLOCK, Agent
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, Path, Tree, pick
from everyturn.core.spaces.masks import MASK, MASKS
from everyturn.errors import EnvError, whole_number
from everyturn.parts.adapters.game import game_spaces, require_settings
from everyturn.parts.simulators import draws, stepping
from everyturn.parts.simulators.compiling import Machine
from everyturn.parts.simulators.messages import DRAW_FROM_RNG, GENERATOR_NAMES, is_users, place
from everyturn.parts.simulators.outputs import FormError, Inputs, Output, ResultError
from everyturn.parts.simulators.rewriting import EndlessLoopError
from everyturn.parts.simulators.schema import Schema, state_of

SWITCH = "EVERYTURN_UNCOMPILED"
_WORD = 8
_MOST_REWARD = 3e38  # batches hold float32
_COUNTERS = "index copy_count run_seed next_seed first_counter episodes clock blamed"
_FLAGS = "joined joins ended ends acts"  # `joins` and `ends` are for the latest step alone


class Copies(Sequence[Any]):
    """Each copy as an instance of the user's class, whose fields lie in its record."""

    def __init__(self, program: "Program", states: Array) -> None:
        self._program, self._states = program, states

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, env: Any) -> Any:
        return self._program.view(self._states[env])


class Program:
    """A record's `state` is the generator's word, and then the user's fields."""

    def __init__(self, sim: Any) -> None:
        self.sim, self.name, self.is_game = sim, type(sim).__name__, isinstance(sim, Game)
        self.agents = self._agents()
        self.alone = not self.is_game and not hasattr(sim, "possible_agents")
        self._refuse_gymnasiums_form()
        self._require_methods()
        self.schema, self._rng = Schema(sim, state_of(sim)), Schema(draws.Draws(), draws.STATE)
        self.initial = self.state_from(sim)
        samples = self._samples()
        self.spaces = self._spaces(samples.get("observation"))
        self.number_names = tuple(samples.get("info", ()))
        self._mask_parts = self._parts_of_mask(samples.get(MASK))
        self.masked = self.is_game or bool(self._mask_parts)
        self.spaces.masks.require_read(np.ones(0) if self.masked else None, True)
        self._state_parts = list(_arrays_in(samples.get("global_state", {})))
        self.record = self._record()
        self.frame = self._frame(samples.get(MASK))
        self.machine = None if _runs_uncompiled() else Machine(self.frame)

    def state_from(self, instance: Any) -> Array:
        """The `state` of a record, from the fields of an ordinary instance."""
        fields = self.schema.packed(instance)
        state = np.zeros(1 + math.ceil(len(fields) / _WORD), np.int64)
        state.view(np.uint8)[_WORD : _WORD + len(fields)] = fields
        return state

    def has_constants_of(self, other: Any) -> bool:
        """Whether another instance of the class follows the same rules."""
        own, theirs = vars(self.sim), vars(other)
        names = (own.keys() | theirs.keys()) - {*self.schema.fields, "copies"}
        pairs = [(own.get(name), theirs.get(name)) for name in names]
        return all(x is y or _pickled(x) == _pickled(y) for x, y in pairs)

    def suits(self, other: Any) -> bool:
        """Whether another instance would get the same machine code and constants if it came now."""
        if type(other) is not type(self.sim) or not self.machine or _runs_uncompiled():
            return False
        own, theirs = (_shapes_of(each, self.schema) for each in (self.sim, other))
        return own == theirs and self.has_constants_of(other) and not self.machine.reads.changed()

    def ordinary(self, state: Array) -> Any:
        """An instance of the user's class with a copy of a record's `state` in its attributes."""
        instance, view = copy.copy(self.sim), self.view(state.copy())
        vars(instance).update({name: getattr(view, name) for name in self.schema.fields})
        if isinstance(vars(instance).get("copies"), Copies):
            del instance.copies
        return instance

    def view(self, state: Array) -> Any:
        """An instance of the user's class whose fields lie in a record's `state`."""
        return self.schema.view(state[1:].view(np.uint8), stepping=False)

    def run(self, entry: str, record: Array, where: str) -> None:
        """Run a method of `stepping` uncompiled on `record` [1]."""
        try:
            getattr(self.frame.view(record.view(np.uint8)), entry)()
        except Exception as error:
            raise self._failure(error, where, record["blamed"].item(), entry) from error

    def require_forms(self, record: Array) -> None:
        """For code that did not compile: try a reset and a step on `record` [1] uncompiled.

        Numba stumbles over Gymnasium's results before they can be checked, and blames their parts.
        """
        try:
            for entry in ("reset", "step"):
                self.run(entry, record, "in a trial episode")
        except EnvError as error:
            if isinstance(error.__cause__, FormError):
                raise error from None

    def explain(self, entry: str, record: Array, where: str) -> NoReturn:
        """Raise the error of machine code that failed, given the `record` [1] that it began with.

        An uncompiled run gives the user's own traceback, unless it would never end.
        """
        assert self.machine
        error = self.machine.error_of(entry, record.copy())
        if not isinstance(error, EndlessLoopError):
            self.run(entry, record.copy(), where)
            error.add_note("The same step passes uncompiled.")
        raise self._failure(error, where, -1) from error

    def _failure(self, error: Exception, where: str, slot: int, entry: str = "") -> EnvError:
        who = "" if slot < 0 or self.alone else f", agent {self.agents[slot]!r}"
        problem = str(error).rstrip(".")
        if not isinstance(error, EnvError | EndlessLoopError):
            problem = f"{type(error).__name__}: {problem}".removesuffix(": ")
        if isinstance(error, AttributeError) and error.name in GENERATOR_NAMES:
            problem += f". {DRAW_FROM_RNG}"
        frames = [x for x in traceback.extract_tb(error.__traceback__) if is_users(x.filename)]
        line = f"\n{place(frames[-1].filename, frames[-1].lineno or 0)}" if frames else ""
        if isinstance(error, ResultError):  # the method has returned, so no frame is the user's
            line = self._place_of(self._source_of(error.args[1], entry))
        return EnvError(f"{self.name} {where}{who}: {problem}.{line}")

    def _source_of(self, outputs: str, entry: str) -> str:
        """The user's method whose work the `outputs` of that name hold."""
        move = "play" if self.is_game else "step"
        return {
            "outcome": move,
            "state": "reset" if entry == "reset" else move,
            "obs": "observe" if self._has("observe") else "observation",
            "mask": MASK,
            "numbers": "info",
            "final": "final_observation",
        }.get(outputs, outputs)

    def _place_of(self, method: str) -> str:
        code = getattr(getattr(self.sim, method, None), "__code__", None)
        return f"\n{place(code.co_filename, code.co_firstlineno)}" if code else ""

    def _has(self, method: str) -> bool:
        return callable(getattr(self.sim, method, None))

    def _agents(self) -> list[Agent]:
        if self.is_game:
            require_settings(self.sim)
            return [f"player_{seat}" for seat in range(self.sim.num_players)]
        declared = getattr(self.sim, "possible_agents", [SINGLE_AGENT])
        listed = isinstance(declared, Sequence) and not isinstance(declared, str)
        if not (listed and 0 < len(declared) == len(set(declared))):
            raise EnvError(
                f"{self.name}.possible_agents is {declared!r:.100}. It must be a list of different "
                "ids. For groups of agents with different spaces, write an et.ArrayEnv."
            )
        return list(declared)

    def _refuse_gymnasiums_form(self) -> None:
        if isinstance(self.sim, gymnasium.Env):
            raise EnvError(
                f"The compiled class {self.name} must not derive from gymnasium.Env, whose methods "
                f"differ. Write reset(self, rng) and step(self, action, rng). {stepping.STEP_FORM}."
            )
        # rng would pass for its seed
        if self._has("reset") and [*inspect.signature(self.sim.reset).parameters][:1] == ["seed"]:
            raise EnvError(
                f"The compiled class {self.name} needs the method reset(self, rng), which gets a "
                f"generator and no seed. {stepping.RESET_FORM}.{self._place_of('reset')}"
            )

    def _require_methods(self) -> None:
        agent = [] if self.alone else ["agent"]
        viewer = [] if self.is_game else agent
        seeing = {"observe": [*viewer, "out"]} if self._has("observe") else {"observation": viewer}
        needed = {"reset": ["rng"], **seeing}
        optional = {"info": agent, "global_state": [], CLOCK: []}
        refused = {MASKS: f"Call it {MASK}"}
        if self.is_game:
            needed |= {"play": ["action", "rng"], "legal_actions": []}
            optional |= {"final_observation": ["seat"]}
        else:
            needed |= {"step": ["action" if self.alone else "actions", "rng"]}
            optional |= {MASK: agent, "observes": agent}
            refused |= {"state": "Call it global_state"}
            refused |= {"observes": "Give the class possible_agents"} if self.alone else {}
        own = getattr(type(self.sim), "observation", None) is not filled_observation
        refused |= (
            {"observation": "Give it or observe(), not both"} if own and "observe" in seeing else {}
        )
        for name in filter(self._has, refused):
            raise EnvError(f"{self.name}.{name}() would never be called. {refused[name]}.")
        for name, parameters in (
            needed | {k: x for k, x in optional.items() if self._has(k)}
        ).items():
            try:
                inspect.signature(getattr(self.sim, name)).bind(*parameters)
            except (AttributeError, TypeError):
                wanted = f"{name}({', '.join(['self', *parameters])})"
                form = f" {stepping.STEP_FORM}." if name == "step" else ""
                raise EnvError(
                    f"The compiled class {self.name} needs the method {wanted}.{form}"
                    f"{self._place_of(name)}"
                ) from None

    def _samples(self) -> dict[str, Any]:
        """A first result of each method whose names and shapes nothing else declares."""
        wanted = ["info", "global_state", MASK]
        if self.is_game:
            declared = hasattr(self.sim, "observation_space") or self._has("observe")
            wanted[-1:] = [] if declared else ["observation"]
        if not (wanted := list(filter(self._has, wanted))):
            return {}
        memory = self.initial.copy().view(np.uint8)
        sim, found = self.schema.view(memory[_WORD:]), {}
        try:
            sim.reset(self._rng.view(memory))
            seen = filter(sim.observes, range(len(self.agents))) if self._has("observes") else ()
            agent = [] if self.alone else [next(iter(seen), sim.mover if self.is_game else 0)]
            for name in wanted:
                found[name] = getattr(sim, name)(*agent * (name in ("info", MASK)))
        except Exception as error:
            raise self._failure(error, "at the start of a trial episode", -1) from error
        info = found.get("info", {})
        if not (isinstance(info, dict) and all(type(x) is str and x != MASK for x in info)):
            raise EnvError(
                f"{self.name}.info() gave {info!r:.100}, not a dict of numbers by name. A mask "
                f"comes from the method {MASK}()."
            )
        return found

    def _spaces(self, observation: Any) -> AgentSpaces:
        pair: Any = [getattr(self.sim, x, None) for x in ("observation_space", "action_space")]
        seen = pair[0]
        if self.is_game:
            if seen is None and observation is not None:
                seen = gym_spaces.Box(-np.inf, np.inf, np.shape(observation), np.float32)
            if not isinstance(seen, gym_spaces.Box):
                raise EnvError(f"{self.name}.observation_space is {seen!r:.60}, not a Box.")
            pair = game_spaces(seen, self.sim.num_actions)
        for name, space in zip(("observation_space", "action_space"), pair, strict=True):
            if not isinstance(space, gym_spaces.Space):
                raise EnvError(
                    f"{self.name}.{name} is {space!r:.60}, not a Gymnasium space. Set it in the "
                    "class or in __init__, as one space for all agents."
                )
        spaces = AgentSpaces.shared(*pair)
        for leaf in (*spaces.obs.leaves, *spaces.actions.leaves):
            if not leaf.numeric or leaf.dtype == np.float16:
                raise EnvError(
                    f"The compiled class {self.name} cannot have the space {leaf.space}. Use Box "
                    "(not of float16), Discrete, MultiDiscrete and MultiBinary, in a Dict or Tuple."
                )
        if self._has("observe") and not seen.shape:
            raise EnvError(
                f"{self.name}.observe() fills one array, which {seen} is not. Return the "
                "observation from observation() instead."
            )
        return spaces

    def _parts_of_mask(self, sample: Tree) -> list[tuple[Path, tuple[int, ...]]]:
        """The path and shape of each array of the mask, in the observation or from its method."""
        observed = [self.spaces.obs.leaves[i] for i in self.spaces.masks.in_obs]
        if self.is_game or not self._has(MASK):
            return [] if self.is_game else [(leaf.path, leaf.shape) for leaf in observed]
        if observed or not self.spaces.masks.width or sample is None:
            raise EnvError(
                f"{self.name}.{MASK}() must return a mask for discrete actions, and the "
                "observation must then hold none."
            )
        unmasked = [path for path, _ in _arrays_in(sample) if pick([sample], path)[0] is None]
        for leaf in self.spaces.actions.leaves:
            if leaf.counts is not None and any(leaf.path[: len(x)] == x for x in unmasked):
                raise EnvError(
                    f"{self.name}.{MASK}() gave None for a discrete part of the action. Give it a "
                    "mask at every step, or leave it out."
                )
        return [each for each in _arrays_in(sample) if each[0] not in unmasked]

    def _record(self) -> np.dtype[Any]:
        slots, numbers, state = len(self.agents), len(self.number_names), _size(self._state_parts)
        fields = frame_fields(self.spaces, slots, self.masked, numbers, state)
        fields += [(name, bool, (slots,)) for name in _FLAGS.split()] + [("stepping", bool, ())]
        fields += [(name, np.int64, ()) for name in _COUNTERS.split()]
        fields += [(name, np.int64, self.initial.shape) for name in ("state", "before")]
        fields += [(CLOCK, np.float64, ())] * self._has(CLOCK)
        fields += [("given_mask", np.float32, (1 + _size(self._mask_parts),))]
        for i, leaf in enumerate(() if self.is_game else self.spaces.actions.leaves):
            wide = np.float64 if leaf.dtype.kind == "f" else np.int64
            fields.append((f"given{i}", wide, (slots, *leaf.shape)))
        return np.dtype(fields, align=True)

    def _frame(self, mask: Tree) -> Schema:
        base = stepping.OneAgent if self.alone else stepping.Agents
        base = stepping.Players if self.is_game else base
        optional = {"_observes": "observes", "_ask_for_mask": MASK, "_numbers": "info"}
        optional |= {"_global_state": "global_state", "_show_the_end": "final_observation"}
        optional |= {"_time": CLOCK}
        members: dict[str, Any] = {
            k: base._nothing for k, x in optional.items() if not self._has(x)
        }
        members |= {"_observe": base._fill} if self._has("observe") else {}
        members |= self._mask_tables(mask) if self._mask_parts else {"_mask": base._nothing}
        limit = getattr(self.sim, "max_episode_steps", None)
        limit = 2**62 if limit is None else whole_number("max_episode_steps", limit, 1)
        members |= {"initial": self.initial, "limit": limit}
        members |= {"zero_sum": bool(self.sim.zero_sum)} if self.is_game else {}
        start = Output.of(self.record, "state", "").offset
        parts = {"rng": (self._rng, start), "sim": (self.schema, start + _WORD)}
        outputs = self._outputs() | {
            "state": [
                field._replace(path=None, offset=start + _WORD + field.offset)
                for field in self.schema.fields.values()
                if field.shape and field.dtype.kind == "f"  # a number is checked when it is set
            ]
        }
        inputs = None if self.is_game else self._inputs()
        return Schema(type("Frame", (base,), members)(), self.record, parts, outputs, inputs)

    def _inputs(self) -> Inputs:
        layout, whole = self.spaces.actions, functools.partial(Output.of, self.record, label="")
        chosen, given = (
            [whole(f"{name}{i}") for i in range(len(layout.leaves))] for name in ("action", "given")
        )
        return Inputs(layout, chosen, given, whole("acts"), self.alone)

    def _outputs(self) -> dict[str, list[Output]]:
        field = functools.partial(Output.of, self.record)
        obs = [
            field(f"obs{i}", "obs", leaf.path, True).inside(leaf)
            for i, leaf in enumerate(self.spaces.obs.leaves)
        ]
        rewards = field("rewards", "the reward").between(-_MOST_REWARD, _MOST_REWARD)
        found: dict[str, list[Output]] = {}
        if self.is_game:
            found["outcome"] = [rewards._replace(label="the result of play()", optional=True)]
            found["final"], obs = obs, [obs[1]._replace(label="observation()", path=())]
        else:
            outcome = [rewards, *(field(name, name) for name in ("terminated", "truncated"))]
            found["outcome"] = [
                each._replace(label=f"{each.label} from step()", path=(i,), names_part=True)
                ._replace(spreads=True, optional=i == 2)
                for i, each in enumerate(outcome)
            ]  # fmt: skip
        if self._has("observe"):
            found["blank"] = [obs[0]._replace(spreads=True).between(0, 0)]
            obs = [obs[0]._replace(path=None)]
        given = field("given_mask", MASK if self._has(MASK) else "obs").between(0, _MOST_REWARD)
        found["mask"] = _side_by_side(given, [((), ()), *self._mask_parts])[1:]
        found["obs"] = obs if self._has(MASK) else obs + found["mask"]
        found["numbers"], found["global_state"] = [], []
        found[CLOCK] = [field(CLOCK, f"{CLOCK}()")] if self._has(CLOCK) else []
        if names := [((name,), ()) for name in self.number_names]:
            found["numbers"] = _side_by_side(field("numbers", "info()", (), True), names)
        if _size(self._state_parts):
            whole = field("global_state", "global_state()")
            found["global_state"] = _side_by_side(whole, self._state_parts)
        return found

    def _mask_tables(self, sample: Tree) -> dict[str, Array]:
        """For each entry of the flat mask, the entry of `given_mask` and the value that bans it.

        `Masks` knows every form of a mask, so it reads some whose bits spell each entry's index.
        """
        masks, size = self.spaces.masks, _size(self._mask_parts)
        powers = 1 << np.arange(size.bit_length())
        rows = np.vstack([np.zeros(size, bool), np.arange(1, size + 1) & powers[:, None] != 0])
        stops = np.cumsum([math.prod(shape) for _, shape in self._mask_parts])
        pieces = zip(self._mask_parts, np.split(rows.astype(np.int8), stops[:-1], 1), strict=True)
        arrays = {path: piece.reshape(len(rows), *shape) for (path, shape), piece in pieces}
        try:
            obs: Any = [arrays.get(leaf.path) for leaf in self.spaces.obs.leaves]
            given = None if sample is None else _filled(sample, arrays)
            flat: Any = masks.read_batch(obs, given, len(rows))
        except ValueError as error:
            problem = error.about(MASK) if hasattr(error, "about") else error
            raise EnvError(f"{self.name}: {problem}.") from None
        sources = powers @ (flat[1:] != flat[0])
        bans = (flat[0] & (sources > 0)).astype(np.int64)
        return {"mask_sources": sources, "mask_bans": bans, "choice_starts": masks.entries.starts}


def _runs_uncompiled() -> bool:
    return os.environ.get(SWITCH, "0") not in ("", "0") or numba.config.DISABLE_JIT  # type: ignore[attr-defined]


def _shapes_of(game: Any, schema: Schema) -> list[Any]:
    """Of its observation and the arrays of its state, which need not follow from its constants."""
    arrays = [name for name, field in schema.fields.items() if field.shape]
    found = (getattr(game, name, None) for name in ("observation_space", *arrays))
    return [(getattr(each, "shape", None), getattr(each, "dtype", None)) for each in found]


def _pickled(value: Any) -> Any:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    return b"" if isinstance(value, gym_spaces.Space) else cloudpickle.dumps(value)


def _parts_in(tree: Tree) -> dict[Any, Tree] | None:
    """None for an array, a number, or a tuple or list of numbers."""
    if isinstance(tree, Mapping):
        return dict(sorted(tree.items()))
    nested = isinstance(tree, tuple) and not all(map(np.isscalar, tree))
    return dict(enumerate(tree)) if nested else None


def _arrays_in(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, tuple[int, ...]]]:
    if (parts := _parts_in(tree)) is None:
        yield path, np.shape(tree)
    for key, part in (parts or {}).items():
        yield from _arrays_in(part, (*path, key))


def _filled(tree: Tree, arrays: Mapping[Path, Array], path: Path = ()) -> Tree:
    if (parts := _parts_in(tree)) is None:
        return arrays.get(path)
    filled = {key: _filled(part, arrays, (*path, key)) for key, part in parts.items()}
    return filled if isinstance(tree, Mapping) else tuple(filled.values())


def _size(parts: Sequence[tuple[Path, tuple[int, ...]]]) -> int:
    return sum(math.prod(shape) for _, shape in parts)


def _side_by_side(whole: Output, parts: Sequence[tuple[Path, tuple[int, ...]]]) -> list[Output]:
    """The outputs that share the vector `whole`."""
    return [
        whole._replace(path=path, shape=shape, offset=whole.offset + start * whole.dtype.itemsize)
        for i, (path, shape) in enumerate(parts)
        for start in [_size(parts[:i])]
    ]
