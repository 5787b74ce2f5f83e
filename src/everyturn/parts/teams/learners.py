"""Learning from joint steps. Each policy keeps its own steps, and each team makes the updates."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from everyturn.core.collecting.rollout import EpisodeResult, Rollout
from everyturn.core.experience.columns import GLOBAL_STATE
from everyturn.core.experience.log import Log
from everyturn.core.learning.algorithm import data_of
from everyturn.core.learning.learner import Learner, Round
from everyturn.core.learning.updater import Updater
from everyturn.core.models.modules import load_weights, weights_of
from everyturn.core.models.policy import Policy
from everyturn.core.replay.shards import SHARDS
from everyturn.core.samplers.peers import ALONE, Peers
from everyturn.errors import UsageError
from everyturn.parts.teams.batches import JointBatches
from everyturn.parts.teams.rivals import require_shared_reward


class TeamNetwork(nn.Module):
    """The networks of a team's `policies`, and its `central` one, which only training needs."""

    def __init__(self, policies: Sequence[nn.Module], central: nn.Module) -> None:
        super().__init__()
        self.policies, self.central = nn.ModuleList(policies), central


class TeamLearner:
    """`members` has each agent's policy. Each team that a policy plays in updates it."""

    batches: JointBatches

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
        self.ended: dict[str, None] = {}  # episodes whose last steps its members still hold back
        self._assumed = False  # whether a stored run was trained as one team, whatever its rewards

    def seat(self, learners: Mapping[str, Any]) -> None:
        """Meet the learners of its policies. The first one's state includes the team's."""
        self.batches = JointBatches({a: learners[x.name].sampler for a, x in self.members.items()})
        self.steps, self._first = self.batches.steps, learners[self.policies[0].name]
        self._first.led.append(self)

    def learn(self, rollouts: Sequence[Rollout]) -> None:
        """Follows the round in which its members' learners took in `rollouts`."""
        names = [each.name for each in self.policies]
        logs = [part.log for each in rollouts for part in each._parts if part.actor in names]
        results = [result for each in rollouts for result in each._results]
        self._require_team(logs, results)
        self.ended |= dict.fromkeys(result.eps_id for result in results)
        if not self._first.delivered:
            return
        ended, self.ended = self.ended, {}
        self.steps.settle(logs, _episodes_in(logs) if self._first.sampler._offline else ended)
        try:
            if self.batches.due():
                self._first.run_loop(self.updater, self.batches)
        finally:
            if not self._first.sampler._replays:
                self.steps.clear()

    def preload(self, logs: Sequence[Log]) -> None:
        """Follows its members' `preload` of these whole episodes."""
        self._require_team(logs, ())
        self.steps.settle([], _episodes_in(logs))

    def _require_team(self, logs: Sequence[Log], results: Sequence[EpisodeResult]) -> None:
        if not (self.policies[0].teams.given or self._assumed):
            require_shared_reward(self.updater.name, self.members, logs, results)

    def restore_joint_steps(self, buffers: Mapping[str, Any]) -> None:
        """Follows the restoring of its members' buffers, whose states are `buffers`."""
        if (state := buffers.get(self._first.policy.name)) is None:
            return
        shards, place = state.get(SHARDS, [state]), self._first.led.index(self)
        dealt = len(shards) != self.peers.size
        mine = shards if dealt else [shards[self.peers.rank]]
        if states := [each["joint"][place] for each in mine if each is not None]:
            self.steps.set_state(self.batches.joined(states) if dealt else states[0])

    def _names(self) -> list[list[str]]:
        return [[str(agent), each.name] for agent, each in self.members.items()]

    def get_state(self) -> dict[str, Any]:
        own = {"members": self._names(), "central": weights_of(self.network.central)}
        return {**own, "assumed": self._assumed, **self.updater.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state["members"] != self._names():
            raise _other_teams()
        try:
            load_weights(self.network.central, state["central"])
        except RuntimeError as error:
            raise UsageError(
                f"The stored weights do not fit {self.updater.name}.central_network. {error}"
            ) from None
        self._assumed = state.get("assumed", False)
        self.updater.set_state(state)


class MemberLearner(Learner):
    """Keeps the steps of one policy for its `teams`, and the state of those that it has `led`."""

    def __init__(
        self,
        policy: Policy,
        seed: np.random.SeedSequence,
        env: Callable[[], Any],
        teams: Sequence[TeamLearner],
    ) -> None:
        self.teams, self.led = teams, []
        self.delivered = False  # whether its sampler got the latest round's steps
        members = sum(each is policy for team in teams for each in team.members.values())
        super().__init__(policy, seed, env, teams[0].peers, [x.updater for x in teams], members)
        if policy.pipelines.on_episodes:
            raise UsageError(f"{self.name} learns from joint steps, which OnEpisodes would break.")

    def learn(self, rollouts: Sequence[Rollout], now: Round) -> None:
        self.delivered = self.take(rollouts, now)

    def abandon(self, episodes: Collection[str] | None) -> None:
        super().abandon(episodes)
        # The joint steps of what still waits would never be whole.
        ended = {eps_id for team in self.teams for eps_id in team.ended}
        logs = [_without(log, episodes, ended) for log in self._waiting.logs]
        self._waiting = self._waiting._replace(logs=logs)
        for team in self.led:
            team.steps.abandon(team.steps.episodes() - ended if episodes is None else episodes)

    def held(self) -> tuple[Any, ...]:
        return super().held(), [dict(team.ended) for team in self.led]

    def hold(self, held: tuple[Any, ...]) -> None:
        super().hold(held[0])
        for team, ended in zip(self.led, held[1], strict=True):
            team.ended = dict(ended)

    def _get_updaters(self) -> Any:
        return [team.get_state() for team in self.led]

    def _set_updaters(self, state: Any) -> None:
        if len(state) != len(self.led):
            raise _other_teams()
        for team, each in zip(self.led, state, strict=True):
            team.set_state(each)


def _without(log: Log, episodes: Collection[str] | None, ended: Collection[str]) -> Log:
    """`log` without the steps of `episodes`, or with None of all that have not `ended`."""
    ids = log.eps_id(rows := log.closed())
    kept = [each in ended if episodes is None else each not in episodes for each in ids]
    return log.delivering(rows[np.array(kept, bool)])


def _episodes_in(logs: Sequence[Log]) -> dict[str, None]:
    return dict.fromkeys(eps_id for log in logs for eps_id in log.eps_id(log.closed()))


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
