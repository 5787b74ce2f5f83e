"""Ticks from the copies of a compiled simulator, which are the records of its `Frames`."""

import time
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from everyturn.core.envs.frames import Frames
from everyturn.core.envs.methods import MethodCall
from everyturn.core.envs.tick import CLOCK, Actions, Agent, Envs, Info, Observations, SeedOf, Tick
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, objects
from everyturn.errors import EnvError, UsageError
from everyturn.kernels import call_at, kernel
from everyturn.parts.simulators.program import Copies, Program

_SEEDS = 2**62
_LONGEST_CALL = 0.05  # seconds, after which Python has its chance to hear Ctrl-C


@kernel
def _run(function: int, records: int, size: int, envs: Array, constants: int) -> int:
    """Returns the first of `envs` that failed, or -1."""
    for env in envs:
        if call_at(function, records + env * size, constants):
            return env
    return -1


class CompiledEnvs(Envs):
    lockstep = True

    def __init__(self, sim: Any, size: int, keep_infos: bool) -> None:
        self.program = program = Program(sim)
        self.size, self.objects, self.agents = size, [sim], program.agents
        self.single_agent, self._spaces = program.alone, program.spaces
        self._keeps_numbers = keep_infos and bool(program.number_names)
        self._info_record = np.dtype([(name, float) for name in program.number_names])
        self.records = records = np.zeros(size, program.record)
        self._fields = {name: records[name] for name in program.record.names or ()}
        self._all, self._address = np.arange(size), records.ctypes.data
        records["index"], records["copy_count"], records["next_seed"] = self._all, size, -1
        records["state"] = program.initial
        self._seeds_each_episode, self._chunk = False, 1
        self._copies = Copies(program, records["state"])
        if not hasattr(sim, "copies"):
            vars(sim)["copies"] = self._copies
        try:
            self._link()
        except EnvError:
            program.require_forms(records[:1].copy())
            raise

    def _link(self) -> None:
        if machine := self.program.machine:
            addresses = machine.address("reset"), machine.address("step"), machine.constants_address
            if self.frames:
                self.frames.reset, self.frames.step, self.frames.constants = addresses
            else:
                names = self.program.number_names
                self.frames = Frames(self.records, names, *addresses, self._explain)

    def spaces(self, agent: Agent) -> AgentSpaces:
        return self._spaces

    def reset(self, seed_of: SeedOf) -> Tick:
        if (seed := seed_of(0)) is not None:
            self._seeds_each_episode = seed_of(0) is not None  # a run's seed is given only once
            self.records["run_seed"] = seed % _SEEDS
        return self.restart(self._all, seed_of)

    def restart(self, ended: Array, seed_of: SeedOf) -> Tick:
        if self._seeds_each_episode:
            self.records["next_seed"][ended] = [(seed_of(x) or 0) % _SEEDS for x in ended.tolist()]
        self._run("reset", ended)
        return self._tick(ended)

    def step(self, envs: Array, actions: Sequence[Actions]) -> Tick:
        for _, places, columns in actions:
            slots, rows = np.divmod(places, self.size)
            for i, column in enumerate(columns):
                self._fields[f"action{i}"][rows, slots] = column
        self._run("step", envs)
        return self._tick(envs)

    def _run(self, entry: str, envs: Array) -> None:
        if not self.frames:
            for env in envs.tolist():
                where = self._where(env, entry == "step")
                self.program.run(entry, self.records[env : env + 1], where)
            return
        function, size, done = getattr(self.frames, entry), self.records.itemsize, 0
        while done < len(envs):
            part, began = envs[done : done + self._chunk], time.perf_counter()
            if (failed := _run(function, self._address, size, part, self.frames.constants)) >= 0:
                self._explain(failed)
            done += len(part)
            if time.perf_counter() - began > _LONGEST_CALL:
                self._chunk = max(1, len(part) // 2)
            elif len(part) == self._chunk:
                self._chunk *= 2

    def _where(self, env: int, stepping: bool) -> str:
        step = self._fields["clock"].item(env) + 1 if stepping else 0
        return f"in copy {env} at step {step} of its episode"

    def _explain(self, env: int) -> NoReturn:
        record = self.records[env : env + 1].copy()
        stepping = record["stepping"].item()
        record["state"], record["all_truncated"] = record["before"], False
        where = self._where(env, stepping)
        if stepping and self.program.is_game:  # the step may have written over the mover's mask
            self.program.run("look", record, where)
        self.program.explain("step" if stepping else "reset", record, where)

    def _tick(self, envs: Array) -> Tick:
        fields, size = self._fields, self.size
        rows, slots = self._entries("observes", envs)
        obs = [fields[f"obs{i}"][rows, slots] for i in range(len(self._spaces.obs.leaves))]
        masks = fields["mask"][rows, slots] if self.program.masked else None
        infos = self._kept(rows, slots) if self._keeps_numbers else None
        places = slots * size + rows
        seen = [Observations(self._spaces, places, obs, masks, infos)] if len(rows) else []
        names = "rewards", "terminated", "truncated", "all_terminated", "all_truncated"
        tick = Tick(envs, seen, *(fields[name].copy() for name in names))  # type: ignore[arg-type]
        if np.count_nonzero(joins := fields["joins"][rows, slots]):
            pairs = zip(places[joins].tolist(), slots[joins].tolist(), strict=True)
            tick.joined = [(place, self.agents[slot], self._spaces) for place, slot in pairs]
        if not self.single_agent:
            self._add_outsiders(tick)
        return tick

    def _add_outsiders(self, tick: Tick) -> None:
        """The rewards of those who had not joined, and the infos of those who end unseen."""
        fields, envs, rewards = self._fields, tick.envs, tick.rewards
        rows, slots = rewards.nonzero()
        early = fields["joins"][rows, slots] | ~fields["joined"][rows, slots]
        if np.count_nonzero(early):
            early &= np.isin(rows, envs)
            paid = zip(rows[early].tolist(), slots[early].tolist(), strict=True)
            tick.unplaced = [(e, self.agents[a], rewards.item(e, a), False) for e, a in paid]
            rewards[rows[early], slots[early]] = 0
        if self._keeps_numbers:
            rows, slots = self._entries("ends", envs)
            unseen = ~fields["observes"][rows, slots]
            rows, slots = rows[unseen], slots[unseen]
            places = (slots * self.size + rows).tolist()
            tick.last_infos = list(zip(places, self._kept(rows, slots), strict=True))

    def _entries(self, flag: str, envs: Array) -> tuple[Array, Array]:
        """The environments [N] among `envs` and the slots [N] in which `flag` is set."""
        if self.single_agent and flag == "observes":
            return envs, np.zeros(len(envs), np.int64)
        rows, slots = np.divmod(self._fields[flag][envs].ravel().nonzero()[0], len(self.agents))
        return envs[rows], slots

    def _kept(self, rows: Array, slots: Array) -> Array:
        if self.only_numbers:
            return self._fields["numbers"][rows, slots].view(self._info_record)[:, 0]
        return objects(self._infos(rows, slots))

    def _infos(self, rows: Array, slots: Array) -> list[Info]:
        names, numbers = self.program.number_names, self._fields["numbers"][rows, slots]
        return [dict(zip(names, each, strict=True)) for each in numbers.tolist()]

    def last_infos(self, envs: Array, whole: bool) -> Any:
        if not self.program.number_names:
            return ()
        found: dict[int, dict[Agent, Info]] = {env: {} for env in envs.tolist()}
        rows, slots = self._entries("joined", envs)
        for env, slot, info in zip(rows, slots, self._infos(rows, slots), strict=True):
            found[env][self.agents[slot]] = info
        return list(found.values())

    def states(self, envs: Array) -> Any:
        if "global_state" not in self._fields:
            return super().states(envs)
        return self._fields["global_state"][envs]

    def times(self, envs: Array) -> Array:
        return self._fields[CLOCK][envs]

    def call(self, method: MethodCall) -> list[Any]:
        """It runs once, on the instance that holds the constants and the state's first values."""
        answers = method.answers(self.program.sim)
        if method.purpose != "ask":
            old, new = self.program, Program(self.program.sim)
            if _layout_of(new) != _layout_of(old):
                raise UsageError(
                    f"{method} changed the spaces of {old.name}, or its state's shape."
                )
            self.program = new
            try:
                self._link()
            except Exception:
                self.program = old
                raise
        return answers

    def render(self) -> Any:
        first = self._copies[0]
        if hasattr(first, "render"):
            return first.render()
        return None if type(first).__str__ is object.__str__ else str(first)

    def close(self) -> None:
        if hasattr(self.program.sim, "close"):
            self.program.sim.close()


def _layout_of(program: Program) -> tuple[Any, ...]:
    names = program.agents, program.number_names, program.spaces.key
    return program.record, program.schema.state, *names
