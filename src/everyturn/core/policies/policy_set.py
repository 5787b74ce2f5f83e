"""Several policies, and which agent each one plays."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from everyturn.core.connectors.pipelines import LISTS
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.teams import ALL, Team, Teams
from everyturn.core.experience.views import View
from everyturn.core.models.policy import Policy
from everyturn.core.policies import config_io
from everyturn.core.policies.config_io import storable
from everyturn.core.policies.recipe import UserObjects
from everyturn.core.policies.records import (
    are_separate,
    read_records,
    record_of,
    require_distinct,
    restored,
    stored_once,
)
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.storage.checkpoints import damage_reported, read_checkpoint
from everyturn.core.storage.codec import UserCode
from everyturn.core.storage.files import FilePath
from everyturn.errors import UsageError, suggest, whole_number


class PolicySet:
    """`assign` gives the name of one of `policies` or of the `frozen` players for an agent.

    It maps patterns of ids to names, or it is a function. Without a name, spaces decide. A frozen
    player is "random", a policy set or a function.
    """

    def __init__(
        self,
        policies: dict[str, Policy],
        frozen: Mapping[str, Any],
        assign: Mapping[Any, str] | Callable[[Agent], str],
        teams: Teams,
    ) -> None:
        self.policies, self.frozen, self.teams = policies, dict(frozen), teams
        self.choose: Callable[[Agent], str] | None = assign if callable(assign) else None
        patterns = {} if callable(assign) else assign
        self.patterns = {storable(pattern): name for pattern, name in patterns.items()}
        self.agents: list[Agent] = []  # those that the environment of training declares
        self.constraints: Mapping[str, Any] = {}  # that it was trained under, for reports

    def assigned(self, agent: Agent) -> str | None:
        """An exact id goes before patterns, and an earlier pattern before a later one."""
        if self.choose:
            return self.choose(agent)
        if exact := self.patterns.get(storable(agent)) or self.patterns.get(text := str(agent)):
            return exact
        alike = (name for each, name in self.patterns.items() if str(each) == text)
        matches = (name for each, name in self.patterns.items() if fnmatchcase(text, str(each)))
        return next(alike, None) or next(matches, None)

    def trained_for(self, agent: Agent, spaces: AgentSpaces) -> Policy:
        named = self.policies.get(self.assigned(agent) or "")
        candidates = [named] if named else list(self.policies.values())
        fitting = [policy for policy in candidates if policy.takes(spaces)]
        if not fitting:
            known = "; ".join(f"policy {each.name!r} has {each.spaces}" for each in candidates)
            raise UsageError(
                f"Agent {agent!r} has {spaces}, but was not trained for them: {known}."
            )
        if len(fitting) > 1:
            raise UsageError(
                f"Agent {agent!r} could be played by any of the policies "
                f"{[each.name for each in fitting]}. Pick one with et.load_policy(DIR, name=...)."
            )
        return fitting[0]

    def with_trained_members(self, teams: Mapping[Team, list[Agent]]) -> dict[Team, list[Agent]]:
        """Those of `teams` that have a member whom no frozen player plays."""
        return {
            team: members
            for team, members in teams.items()
            if any(self.assigned(agent) not in self.frozen for agent in members)
        }

    def frozen_player(self, name: str) -> Any:
        """A stored one is restored when it is first needed."""
        player = self.frozen[name]
        if isinstance(player, Mapping):
            if code := config_io.code_in(player):
                raise UsageError(
                    f"Policy {name!r} is your own code ({', '.join(code)}), which "
                    "loading never imports. Pass it again: Trainer.load(DIR, "
                    f"algorithm={{{name!r}: ...}})."
                )
            player = self.frozen[name] = PolicySet.restored(player, {})
        return player

    def record(self) -> dict[str, Any]:
        frozen = {
            name: each.record() if isinstance(each, PolicySet) else config_io.plain(each)
            for name, each in self.frozen.items()
        }
        policies = {
            name: record_of(policy) | {"stochastic": policy.stochastic}
            for name, policy in self.policies.items()
        }
        policies = stored_once(policies, self.policies)
        record = {"policies": policies, "frozen": frozen, "assign": self.patterns}
        record |= {"constraints": self.constraints} if self.constraints else {}
        return (
            record | {"teams": storable_teams(self._stored_teams())} if self.teams.given else record
        )

    def _stored_teams(self) -> Any:
        """A saved run cannot call a function, so it keeps the answers for the declared agents."""
        teams = self.teams
        if teams.function:
            return teams.among(self.agents) or teams.function
        return ALL if teams.everyone else teams.listed

    @staticmethod
    def restored(
        record: Mapping[str, Any], code: Mapping[str, Any], only: str | None = None
    ) -> "PolicySet":
        """All of the stored policies, or the one called `only`."""
        records, names = read_records(record["policies"]), [*record["policies"], *record["frozen"]]
        stored = [each["recipe"]["algorithm"] for each in records.values()]
        config_io.require_class_used(stored, code.get("algorithm"))
        own = UserObjects(are_separate(records))
        policies = {
            name: restored(name, each, settings_for(name, code, names), own)
            for name, each in records.items()
            if only in (None, name)
        }
        teams = _restored_teams(record.get("teams"))
        for name, policy in policies.items():
            policy.teams, policy.stochastic = teams, records[name]["stochastic"]
        if only is not None:
            return PolicySet(policies, {}, {}, teams)
        require_distinct(records, policies)
        found = PolicySet(policies, record["frozen"], record["assign"], teams)
        found.constraints = record.get("constraints", {})
        return found


def storable_teams(teams: Any) -> Any:
    """The setting `teams` as a checkpoint keeps it."""
    if isinstance(teams, dict):
        return dict(zip(teams, storable_teams(list(teams.values())), strict=True))
    if isinstance(teams, list):
        return [list(map(storable, members)) for members in teams]
    return config_io.plain(teams)


def _restored_teams(stored: Any) -> Teams:
    def lost(agent: Agent) -> None:
        raise UsageError(
            "This run's teams are your own function, which loading never imports. Pass teams= "
            "again (on the command line: --set teams=MODULE:NAME)."
        )

    return Teams(lost if config_io.code_in(stored) else stored)


def load_policy_set(
    folder: FilePath, name: str | None = None, snapshot: int | None = None, **code: Any
) -> PolicySet:
    """The policies of a saved run, or just the one called `name`. `snapshot` is a league's step."""
    sections = read_checkpoint(folder, "policies", *["training"] * (snapshot is not None))
    with damage_reported(folder):
        record = sections["policies"]
        if snapshot is not None:
            kept = (sections["training"]["league"] or {}).get("snapshots", {})
            if whole_number("snapshot", snapshot) not in kept:
                raise UsageError(
                    f"{folder} has no snapshot of step {snapshot}. Its league has kept those of "
                    f"{list(kept)!s:.200}."
                )
            record["policies"] = {
                key: _as_it_was(record["policies"][key], x) for key, x in kept[snapshot].items()
            }
        if name is not None and name not in record["policies"]:
            hint = suggest(name, record["policies"])
            raise UsageError(f"{folder} has no trained policy {name!r}. {hint}")
        return PolicySet.restored(record, code, name)


def _as_it_was(record: Mapping[str, Any], state: Any) -> dict[str, Any]:
    return {key: x for key, x in record.items() if key != "reward_scale"} | {"state": state}


def settings_for(name: str, settings: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """One policy's share of settings, any of which may be a dict by the `names` of policies."""
    found = {}
    for key, value in settings.items():
        if not by_policy(key, value, names):
            found[key] = value
        elif name in value:
            found[key] = value[name]
    return found


def by_policy(key: str, value: Any, names: list[str]) -> bool:
    """Whether a setting is a dict by policy. Its shape tells, since not all names may be known."""
    if not (isinstance(value, Mapping) and value) or isinstance(value, UserCode):
        return False
    if set(value) <= set(names) and not (key == "views" and any(value.values())):
        return True
    if key == "pointer":
        return any(isinstance(each, Mapping) for each in value.values())
    if key == "views":  # the dict of one view's arguments holds no views and no dicts
        inner = (
            part for each in value.values() if isinstance(each, Mapping) for part in each.values()
        )
        return any(isinstance(part, View | Mapping) for part in inner)
    return key != "algorithm" and not (key in LISTS and isinstance(value.get("connector"), str))
