"""A dataset as the source of a trainer's steps."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from everyturn.core.collecting.rollout import ActorLog, Rollout
from everyturn.core.collecting.source import Source
from everyturn.core.envs.ids import factory_of, names_user_code
from everyturn.core.experience import rules
from everyturn.core.experience.columns import GLOBAL_STATE, INFOS, LOGP
from everyturn.core.experience.log import Log
from everyturn.core.learning.algorithm import data_of
from everyturn.core.models.policy import Policy
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.samplers.columns import info_columns, with_infos
from everyturn.core.samplers.replay import Replay
from everyturn.core.samplers.rollouts import Offline
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array
from everyturn.core.training.env_facts import facts_of
from everyturn.core.training.settings import RunSettings
from everyturn.errors import UsageError
from everyturn.parts.datasets.held_out import HeldOut
from everyturn.parts.datasets.mixing import Part, Shuffler, thinned
from everyturn.parts.datasets.parquet import read_dataset


class DatasetSource(Source):
    """Passes over a dataset without end. Each round is a sample of all of it."""

    def __init__(self, folder: Any, builder: PolicyBuilder, seed: np.random.SeedSequence) -> None:
        self._folder, self._dataset, self._builder = folder, read_dataset(folder), builder
        self._dataset._adopt_labels(policy.spaces for policy in builder.policies.values())
        self.agents, self._rng = self._dataset._agents(), np.random.default_rng(seed)
        self._shuffler: Shuffler | None = None
        self._held_out: HeldOut | None = None
        self.require_fit({name: policy.spaces for name, policy in builder.policies.items()})

    def require_fit(self, agents: Mapping[Any, AgentSpaces]) -> None:
        """Some agent of the dataset must have the spaces of one of `agents`."""
        found = {spaces.key: spaces for spaces in self.agents.values()}
        if agents and not any(x.fits(each) for x in found.values() for each in agents.values()):
            agent, spaces = next(iter(agents.items()))
            has = "; ".join(map(str, found.values())) or "no steps"
            raise UsageError(
                f"The dataset {self._folder} has {has}, but {agent!r} has {spaces}. et.record "
                "stores the actions that the environment got; a rollout has those that were drawn."
            )

    def state_width(self) -> int:
        """Of the global state that was recorded, or 0."""
        return max(
            (x.ticks.state.shape[1] for x in next(self._dataset._blocks()) if x.ticks), default=0
        )

    def once(self) -> Iterator[list[tuple[str, Log]]]:
        """Each file's steps by policy, or an even sample of them for a smaller replay buffer."""
        steps, policies = self._dataset.agent_steps, self._builder.policies

        def room(name: str) -> int:
            data = data_of(policies[name].algorithm)
            return data.buffer_size if isinstance(data, Replay) and not data.joint else steps

        ticks = 0
        for parts in thinned(self._files, steps, room, self._rng):
            ticks += self._require_room_for_teams(parts, ticks)
            yield [(part.policy, part.log.delivering(part.rows)) for part in parts]

    def _require_room_for_teams(self, parts: list[Part], before: int) -> int:
        """A sample of each policy's steps would tear joint steps apart. Returns their number."""
        moments: set[tuple[str, int]] = set()
        for part in parts:
            data = data_of(self._builder.policies[part.policy].algorithm)
            if isinstance(data, Replay) and data.joint:
                moments.update(
                    zip(part.log.eps_id(part.rows), part.log.tick[part.rows], strict=True)
                )
                if before + len(moments) > data.buffer_size:
                    raise UsageError(
                        f"{self._dataset} has more joint steps than buffer_size, which is "
                        f"{data.buffer_size:,}. Raise it, so that none is left out."
                    )
        return len(moments)

    def _files(self) -> Iterator[list[Part]]:
        blocks = self._dataset._blocks(self._builder.reads_infos)
        return (list(self._parts(logs)) for logs in blocks)

    def _parts(self, logs: list[Log]) -> Iterator[Part]:
        """For each policy, the logs in its units, and the steps of its agents."""
        for log in logs:
            spaces = AgentSpaces.shared(log.obs_layout.space, log.action_layout.space)  # type: ignore[arg-type]
            rows = log.closed()
            agents = log.agent_id(rows)
            owners = {x: self._builder.actor(x, spaces).name for x in dict.fromkeys(agents)}
            names = np.array([owners[agent] for agent in agents])
            for name, policy in self._builder.policies.items():
                if name in owners.values():
                    yield self._part(policy, log, rows[names == name])

    def _part(self, policy: Policy, recorded: Log, rows: Array) -> Part:
        log, data = policy.adopt(recorded), data_of(policy.algorithm)
        if INFOS in log.extras or info_columns(data.columns):
            log = with_infos(log.delivering(rows), info_columns(data.columns))
        if getattr(data, "cut_traces", False):  # which takes 0 to mean that it is not known
            log.extras.setdefault(LOGP, np.zeros(log.capacity, np.float32))
        elif LOGP in data.columns and not self._dataset.has_probabilities:
            raise UsageError(
                f"{type(policy.algorithm).__name__} reads the column {LOGP!r}, but {self._dataset} "
                "did not log the probability of every action."
            )
        if GLOBAL_STATE in data.columns:
            self._require_states(policy, log)
        if policy.state_size or data.joint:
            self._require_whole(log, rows, ended=data.joint)
        if policy.state_size:
            policy.recall(log, rows)
        policy.check_recorded(log, rows)
        policy.require_reproduced(recorded, log, rows)
        # Of whole episodes, the sampler shuffles the rows or the sequences afterwards.
        in_sequences = policy.state_size or (isinstance(data, Offline) and data.sequences)
        whole = bool(policy.algorithm._prepares() or in_sequences or data.joint)
        return Part(policy.name, log, rows, policy.history, whole)

    def _require_states(self, policy: Policy, log: Log) -> None:
        if not log.ticks or log.ticks.state.shape[1] != policy.state_width:
            raise UsageError(
                f"{type(policy.algorithm).__name__} reads the column {GLOBAL_STATE!r}, which the "
                "dataset lacks or has in another size. Record it with et.record(..., state=True)."
            )

    def _require_whole(self, log: Log, rows: Array, ended: bool) -> None:
        broken = (log.t[rows] > 0) & (log.status[log.prev[rows]] != rules.CLOSED)
        if ended:
            broken |= np.isin(log.status[log.next[rows]], (rules.SEEN, rules.OPEN))
        for row in rows[broken]:
            raise UsageError(
                "A recurrent network, and joint steps, need each episode in one piece, as "
                f"et.record writes it. In {self._dataset}, episode {log.eps_id(row)!r} is cut at "
                f"step {log.t[row]} of agent {log.agent_id(row)!r}."
            )

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        if not self._shuffler:
            self._held_out = HeldOut(self._dataset)
            files = ([*filter(None, map(self._to_train_on, parts))] for parts in self._files())
            self._shuffler = Shuffler(files, self._dataset._piles(), self._rng)
        if not (parts := self._shuffler.draw(ticks)):
            raise UsageError(f"{self._dataset} has no steps for the policies to learn from.")
        logs = []
        for part in parts:
            if (policy := self._builder.policies[part.policy]).state_size:
                policy.recall(part.log, part.rows)  # with the weights as they are now
            logs.append(ActorLog(part.policy, part.log, policy.reader))
        return [Rollout(logs, sum(len(part.rows) for part in parts), [], [], {}, {}, False)]

    def _to_train_on(self, part: Part) -> Part | None:
        data = data_of(self._builder.policies[part.policy].algorithm)
        assert self._held_out and isinstance(data, Offline)
        if data.held_out and data.joint:
            raise UsageError("Offline cannot hold out joint steps. Give it held_out=0.")
        part = self._held_out.rest_of(part, data.held_out)
        return part if len(part.rows) else None

    def metrics(self, learners: Any, steps: int, last: bool) -> dict[str, Any]:
        return self._held_out.metrics(learners, steps, last) if self._held_out else {}

    def close(self) -> None:
        if self._shuffler:
            self._shuffler.close()


def env_of_dataset(settings: RunSettings) -> tuple[Any, RunSettings]:
    """The dataset's environment, if it can be made here without importing the user's code."""
    dataset = read_dataset(settings.dataset or "")
    if not dataset.env_id or names_user_code(dataset.env_id):
        return None, settings
    args = dataset.env_args | settings.env_args
    try:
        facts_of(factory_of(dataset.env_id, args))
    except (UsageError, ImportError, gymnasium.error.Error):
        if settings.eval_every or settings.env_args:
            raise
        return None, settings  # BC needs none
    return dataset.env_id, settings.model_copy(update={"env_args": args})
