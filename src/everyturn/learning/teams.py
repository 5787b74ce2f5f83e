"""Learning from joint steps. Each policy keeps its own steps, and each team makes the updates."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from everyturn.errors import UsageError
from everyturn.experience.batch import Batch
from everyturn.experience.columns import GLOBAL_STATE, STATE_IN
from everyturn.experience.log import Log
from everyturn.learning.algorithm import data_of
from everyturn.learning.data import Replay
from everyturn.learning.learner import Round
from everyturn.learning.peers import ALONE, Peers
from everyturn.learning.rivals import require_no_rivals
from everyturn.learning.sequences import SequenceLearner, mean_errors, sequence_columns
from everyturn.learning.updater import Updater
from everyturn.models.batches import as_tensors
from everyturn.models.modules import load_weights, weights_of
from everyturn.models.policy import Policy
from everyturn.replay.joint import JointSample, JointSteps
from everyturn.replay.shards import SHARDS, joined_index
from everyturn.sampling.rollout import Rollout
from everyturn.spaces.layout import Array
from everyturn.spaces.masks import MASK

_GIVEN = ("rewards", "discounts")  # the team's, which connectors may change in its members' rows
_SHOWN = (*_GIVEN, "durations", "terminateds")  # the team's in those rows: a discount follows them


class TeamNetwork(nn.Module):
    """The networks of a team's `policies`, and its `central` one, which only training needs."""

    def __init__(self, policies: Sequence[nn.Module], central: nn.Module) -> None:
        super().__init__()
        self.policies, self.central = nn.ModuleList(policies), central


class TeamLearner:
    """`members` has each agent's policy. Each team that a policy plays in updates it."""

    steps: JointSteps

    def __init__(
        self,
        members: Mapping[Hashable, Policy],
        state_width: int,
        seed: np.random.SeedSequence,
        peers: Peers = ALONE,
    ) -> None:
        self.members, self.policies = dict(members), list(dict.fromkeys(members.values()))
        _require_alike(self.policies)
        algorithm, device = self.policies[0].algorithm, self.policies[0].inference.device
        state_width *= GLOBAL_STATE in data_of(algorithm).columns
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed.generate_state(1)[0]))
            central = algorithm.central_network(len(members), state_width)
        if not isinstance(central, nn.Module):
            raise UsageError(
                f"{type(algorithm).__name__}.central_network must return a torch.nn.Module, not "
                f"{central!r:.60}."
            )
        self.network = TeamNetwork([each.network for each in self.policies], central.to(device))
        self.peers, self.updater = peers, Updater(algorithm, self.network.eval(), peers)
        self._learners: list[MemberLearner] = []

    def seat(self, learners: Mapping[str, "MemberLearner"]) -> None:
        """Meet the learners of its policies. The first one's state includes the team's."""
        self._learners = [learners[each.name] for each in self.policies]
        first, data = self._learners[0], self._learners[0].data
        sources = {agent: learners[each.name].sequences for agent, each in self.members.items()}
        alpha, self.updater.prioritized = data.priority_alpha * data.prioritized, data.prioritized
        self.steps = JointSteps(sources, first.joint_steps, alpha, first.rng)
        first.led.append(self)

    def learn(self, rollouts: Sequence[Rollout]) -> None:
        """Follows the round in which its members' learners took in `rollouts`."""
        names = [each.name for each in self.policies]
        logs = [part.log for each in rollouts for part in each._parts if part.actor in names]
        results = {result.eps_id: result for each in rollouts for result in each._results}
        self.steps.settle(logs, results)
        if not self.policies[0].teams.given:
            require_no_rivals(self.updater.name, self.members, logs, results.values())
        before = self.updater.updates
        self.peers.reseed(alike=False)
        for _ in range(max(each.due for each in self._learners)):
            self._replay()
        if self.updater.updates > before:
            self._learners[0].require_finite(
                self.updater.last_loss(), f"{self.updater.name}.loss is"
            )

    def _replay(self) -> None:
        first, algorithm = self._learners[0], self.policies[0].algorithm
        by_tick = algorithm.discount_by == "env_step"
        sample = self.steps.draw(first.count, first.length, first.beta(), algorithm.gamma, by_tick)
        batch, rows = (self.tensors(sample), len(self.steps)) if sample else ({}, 0)
        result = self.updater.step(batch, first.policy.scheduled, True, rows)
        if sample and first.data.prioritized:
            errors = mean_errors(sample.entries, first.errors(result))
            self.steps.update_priorities(sample.indexes, errors)

    def tensors(self, sample: JointSample) -> Batch:
        """The batch of the loss. Each member's own steps follow each other in its policy's rows."""
        acting = sample.rows > 0  # [T + 1, S, A]
        own_steps, places = (acting.cumsum(axis=0) - 1).clip(0), np.zeros_like(sample.rows)
        shown = np.zeros((len(_SHOWN), *acting.shape[:2]), np.float32)
        shown[:, :-1] = sample.rewards, sample.discounts, sample.durations, sample.terminateds
        given = np.repeat(shown[: len(_GIVEN), :, :, None], acting.shape[2], axis=3)
        # What belongs to the team is read from the first member that acts, after its connectors.
        speaks = acting.argmax(axis=2)[:, :, None] == np.arange(acting.shape[2])
        shared: dict[str, Array] = {}
        parts, start = {}, 0
        for number, learner in enumerate(self._learners):
            if not len(learner.buffer):
                continue
            mine = self.steps.places[learner.sequences]
            acts, width = acting[:, :, mine], acting.shape[1] * len(mine)
            own = own_steps[:, :, mine] * width + np.arange(width).reshape(-1, len(mine))
            rows, paid = np.zeros(own.size, np.int64), np.zeros((len(_SHOWN), own.size), np.float32)
            rows[own[acts]] = sample.rows[:, :, mine][acts]
            paid[:, own[acts]] = shown[:, *acts.nonzero()[:2]]
            steps, parts[number] = learner.read_members(rows.reshape(-1, width), paid)
            if learner.policy.pipelines.on_batches:
                given[..., mine] = [steps[name][own] for name in _GIVEN]
            places[:, :, mine], start, speakers = start + own, start + own.size, speaks[:, :, mine]
            for name in learner.of_team:
                values = np.asarray(steps[name][own[speakers]])
                if name not in shared:
                    shared[name] = np.zeros((*acting.shape[:2], *values.shape[1:]), np.float32)
                shared[name][speakers.any(axis=2)] = values
        if any(each.pipelines.on_batches for each in self.policies):
            self._require_agreement(given, shared, acting[:-1] & (sample.entries > 0)[:, :, None])
        arrays = {}
        for name, column in {**shared, "acting": acting, "places": places}.items():
            arrays[name], arrays[f"new_{name}"] = column[:-1], column[1:].copy()
        del arrays["new_rewards"], arrays["new_discounts"]
        arrays = {name: each.reshape(-1, *each.shape[2:]) for name, each in arrays.items()}
        arrays |= sequence_columns(sample.entries, sample.weights)
        return as_tensors(arrays, self._learners[0].device) | {"policies": parts}

    def _require_agreement(self, given: Array, shared: Mapping[str, Array], acting: Array) -> None:
        """`given` has what the connectors left in the row of each member."""
        for name, values in zip(_GIVEN, given[:, :-1], strict=True):
            same = np.isclose(values, shared[name][:-1, :, None], 1e-4, 1e-6, equal_nan=True)
            for *step, place in np.argwhere(acting & ~same).tolist():
                first, other = (list(self.members)[x] for x in (acting[*step].argmax(), place))
                raise UsageError(
                    f"{self.updater.name} has one column of {name} for a team, but learner "
                    f"connectors gave {first!r} and {other!r} different {name} in one joint step. "
                    "Give all members the same connectors. To change one member's reward, do so "
                    "in the environment or in prepare()."
                )

    def joined(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The joint steps of the shards that its members' buffers have absorbed."""
        members = [self._learners[self.policies.index(each)] for each in self.members.values()]
        added = np.array([each.sequences.ring.added for each in members])
        return joined_index(states, [each.absorbed for each in members], added)

    def _names(self) -> list[list[str]]:
        return [[str(agent), each.name] for agent, each in self.members.items()]

    def get_state(self) -> dict[str, Any]:
        central = weights_of(self.network.central)
        return {"members": self._names(), "central": central, **self.updater.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state["members"] != self._names():
            raise _other_teams()
        try:
            load_weights(self.network.central, state["central"])
        except RuntimeError as error:
            raise UsageError(
                f"The stored weights do not fit {self.updater.name}.central_network. {error}"
            ) from None
        self.updater.set_state(state)


class MemberLearner(SequenceLearner):
    """Keeps the steps of one policy, and counts the updates that are `due` for its `teams`."""

    def __init__(
        self,
        policy: Policy,
        data: Replay,
        seed: np.random.SeedSequence,
        teams: Sequence[TeamLearner],
    ) -> None:
        self.teams, self.joint_steps = teams, data.buffer_size
        self._agents = {a for team in teams for a, each in team.members.items() if each is policy}
        data = data.replace(buffer_size=data.buffer_size * len(self._agents))
        super().__init__(policy, data, seed, teams[0].peers, teams[0].updater)
        if policy.pipelines.on_episodes:
            raise UsageError(f"{self.name} learns from joint steps, which OnEpisodes would break.")
        self.updaters, self.led, self.due = [x.updater for x in teams], list[TeamLearner](), 0
        self.of_team = [*_GIVEN, *[GLOBAL_STATE] * (GLOBAL_STATE in data.columns)]
        self._own = [MASK, *(name for name in data.columns if name != GLOBAL_STATE)]

    def target(self) -> Any:
        place, target = self.teams[0].policies.index(self.policy), super().target()
        return target and target.policies[place]

    def take(self, logs: Sequence[Log], now: Round) -> None:
        self.remember(logs)
        self.due = self.updates_due(logs, now)

    def add(self, log: Log, steps: Array) -> None:
        for agent in set(log.agent_id(log.closed())) - self._agents:
            raise undeclared(self.name, agent)
        for team in self.teams:
            team.steps.expect(log, steps, self.sequences.ring.added)
        super().add(log, steps)

    def preload(self, log: Log) -> None:
        raise UsageError(f"{self.name} learns from joint steps that it played. Leave out dataset=.")

    def abandon(self, episodes: Collection[str] | None) -> None:
        super().abandon(episodes)
        for team in self.led:
            team.steps.abandon(episodes)

    def read_members(self, grid: Array, shown: Array) -> tuple[Batch, Batch]:
        """The steps of a grid with the team's `shown` columns, and the members' own as tensors.

        Both have been through the connectors.
        """
        steps, state = self.read_grid(grid, **dict(zip(_SHOWN, shown, strict=True)))
        own = steps
        if set(_SHOWN) & set(self._own):
            own, state = self.read_grid(grid)
        tensors = as_tensors(self.for_loss(own, self._own), self.device)
        return steps, tensors if state is None else tensors | {STATE_IN: state}

    def _get_updaters(self) -> Any:
        return [team.get_state() for team in self.led]

    def _set_updaters(self, state: Any) -> None:
        if len(state) != len(self.led):
            raise _other_teams()
        for team, each in zip(self.led, state, strict=True):
            team.set_state(each)

    def buffer_state(self) -> dict[str, Any]:
        return super().buffer_state() | {"joint": [team.steps.get_state() for team in self.led]}

    def restore_joint_steps(self, state: Mapping[str, Any]) -> None:
        """Follows `restore_buffer` of all members."""
        shards, peers = state.get(SHARDS, [state]), self.peers
        dealt = len(shards) != peers.size
        stored = [x["joint"] for x in (shards if dealt else [shards[peers.rank]]) if x is not None]
        for team, *states in zip(self.led, *stored, strict=True) if stored else ():
            team.steps.set_state(team.joined(states) if dealt else states[0])


def undeclared(algorithm: str, agent: Hashable) -> UsageError:
    return UsageError(
        f"{algorithm} has a place for each member of a team, so the environment must declare its "
        f"agents as possible_agents. It does not declare {agent!r}."
    )


def _other_teams() -> UsageError:
    return UsageError(
        "The run was trained with other teams, whose central networks do not fit these. Leave "
        "teams=, assign= and the agents as they were, or start a new run with start_from=."
    )


def _require_alike(policies: Sequence[Policy]) -> None:
    first, name = policies[0], type(policies[0].algorithm).__name__
    for other in policies[1:]:
        both = f"Policies {first.name!r} and {other.name!r} are in one team"
        mine, theirs = (
            {"the class": type(x.algorithm), **dict(x.algorithm)} for x in (first, other)
        )
        for key in (key for key in mine if mine[key] != theirs[key]):
            raise UsageError(
                f"{both}, which has one loss, but {key} of their algorithms differs. Give them the "
                "same settings, or put them in different teams with teams=."
            )
        if any(hasattr(each, "update") for x in (first, other) for each in x.pipelines.on_batches):
            raise UsageError(
                f"{both}, so {name} takes no normalize_rewards, or other learner connector with "
                "statistics. Each policy would scale the team's reward in its own way."
            )
