"""Which policies can take the weights of a checkpoint, in `start_from` and in `Trainer.load`."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.connectors.probing import MODEL_VERSION
from everyturn.errors import UsageError, suggest
from everyturn.models.policy import Policy
from everyturn.policies import config_io
from everyturn.policies.records import are_separate, read_records, require_distinct, require_shared
from everyturn.policies.spec import TrainedPolicy, game_in, probe_in, spaces_in
from everyturn.policies.training_set import TrainingSet
from everyturn.storage.checkpoints import damage_reported, read_checkpoint
from everyturn.storage.json_text import json_text

# Settings that change what the weights compute, even where their shapes stay.
_INPUTS = ("views", "env_to_module", "drop_obs", "observe_id", "normalize_obs")
_NEWER = ("ordered_obs", "pointer", "action_order")  # than the first release, as observe_id is
_ACTING = (*_INPUTS, *_NEWER, "activation", "hidden")
_NETWORK = ("central_critic", "mixer", "lstm", "dueling")
_RESUMING = ("algo", *_ACTING, "module_to_env", "without_connectors", *_NETWORK)


def _changes(
    record: Mapping[str, Any], policy: TrainedPolicy, keys: Iterable[str]
) -> list[tuple[str, Any, Any]]:
    """Each of `keys` that differs, with the stored value and the policy's."""
    unset = dict.fromkeys(("observe_id", *_NEWER), False)
    recipes = unset | record["recipe"], config_io.plain(policy.spec)
    old, new = (each | each["algorithm"] for each in recipes)
    return [
        (key, old[key], new[key])
        for key in keys
        if key in old and key in new and json_text(old[key]) != json_text(new[key])
    ]


class StartingRuns:
    """The setting `start_from`: one run for all policies, or a dict of runs by policy."""

    def __init__(self, folders: Path | Mapping[str, Path]) -> None:
        named = dict(folders) if isinstance(folders, Mapping) else {None: folders}
        given: dict[Any, tuple[str, Any]] = {}
        runs = {folder: _StartingRun(folder, given) for folder in dict.fromkeys(named.values())}
        self._runs: dict[Any, _StartingRun] = {name: runs[each] for name, each in named.items()}
        self.separate = len(runs) > 1 or any(run.separate for run in runs.values())
        probes = [probe_in(each) for run in runs.values() for each in run._records.values()]
        self.model_version = min((x.model_version for x in probes), default=MODEL_VERSION)

    def require_policies(self, policy_set: TrainingSet) -> None:
        """Call it once the run has met its agents."""
        names = {*policy_set.patterns.values(), *policy_set.policies} - policy_set.frozen.keys()
        names |= policy_set.algorithms.keys() if policy_set.named else set()
        for name in (name for name in self._runs if name is not None and name not in names):
            problem = f"start_from= names {name!r}, but no policy that learns has that name"
            if policy_set.agents or policy_set.named or policy_set.patterns:
                raise UsageError(f"{problem}. {suggest(name, names)}")
            warnings.warn(f"{problem} yet. {suggest(name, names)}", stacklevel=5)

    def copy_to(self, policy: TrainedPolicy, trained: Iterable[Policy]) -> None:
        """A policy for which no run is named stays new."""
        if run := self._runs.get(policy.name) or self._runs.get(None):
            run.copy_to(policy, trained)


class _StartingRun:
    """`given` notes, for each tensor that gets values from any run, the policy and the values."""

    def __init__(self, folder: Path, given: dict[Any, tuple[str, Any]]) -> None:
        self._folder, saved = folder, read_checkpoint(folder, "policies")
        with damage_reported(folder):
            self._records = read_records(saved["policies"]["policies"])
            self._spaces = {name: spaces_in(each) for name, each in self._records.items()}
        self.separate, self._given = are_separate(self._records), given

    def copy_to(self, policy: TrainedPolicy, trained: Iterable[Policy]) -> None:
        """Give a policy the weights and statistics of its match in this run.

        What it shares with a policy that is `trained` already stays as it is.
        """
        record = self._match(policy)
        for key, old, new in _changes(record, policy, _ACTING):
            raise UsageError(
                f"start_from: {self._folder} has {key}={old}, but policy {policy.name!r} has {new}."
            )
        agents = list(map(config_io.storable, policy.probe.agents))
        if record.get("agents", agents) != agents:
            raise UsageError(
                f"start_from: {self._folder} has observe_id for the agents "
                f"{record['agents']!s:.200}, but this environment has {agents!s:.200}."
            )
        theirs, mine = record["state"], policy.get_state()
        kept = {x for each in trained for x in each.network.state_dict(keep_vars=True).values()}
        for key, tensor in self._taking(policy, theirs["weights"]).items():
            if tensor not in kept:
                mine["weights"][key] = theirs["weights"][key]
        mine["connectors"]["env_to_module"] = theirs["connectors"]["env_to_module"]
        learners = [each["connectors"]["learner"] for each in (mine, theirs)]
        alike = not _changes(record, policy, ("learner", "normalize_rewards"))
        if alike and len(learners[0]) == len(learners[1]):  # values are in the rewards' scale
            mine["connectors"]["learner"] = learners[1]
        policy.set_state(mine)

    def _taking(self, policy: TrainedPolicy, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors of the policy for which there are `stored` values, by name."""
        tensors = policy.network.state_dict(keep_vars=True)
        if not stored.keys() & dict(policy.network.named_parameters(remove_duplicate=False)):
            raise UsageError(
                f"start_from: {self._folder} has the weights {list(stored)!s:.200}, but policy "
                f"{policy.name!r} has none of those names. It has {list(tensors)!s:.200}."
            )
        tensors = {key: each for key, each in tensors.items() if key in stored}
        for key, tensor in tensors.items():
            first, values = self._given.setdefault(tensor, (policy.name, stored[key]))
            if values is not stored[key] and not np.array_equal(values, stored[key]):
                raise UsageError(
                    f"start_from: the weights {key!r} of policies {first!r} and {policy.name!r} "
                    "were trained apart, but are now one module. Give each a module of its own."
                )
        return tensors

    def _match(self, policy: TrainedPolicy) -> Mapping[str, Any]:
        names = [policy.name] if policy.name in self._records else self._records
        fitting = [name for name in names if policy.takes(self._spaces[name])]
        if not fitting:
            raise UsageError(
                f"{self._folder} has no policy for the {policy.spaces} of policy {policy.name!r}."
                + " If it has a pointer, give pointer= again." * bool(policy.spaces.changing)
            )
        if len(fitting) > 1:
            raise UsageError(
                f"start_from: {self._folder} has no policy {policy.name!r}, and any of {fitting} "
                "would fit. Give your policy the name of the one that it should start from."
            )
        return self._records[fitting[0]]


def adopt(policy_set: TrainingSet, stored: Mapping[str, Any]) -> None:
    """Give a run the stored policies, unless its settings would change how they act."""
    records = read_records(stored)
    policy_set.owners.separate = are_separate(records)
    for name, record in records.items():
        policy_set.state_width = record["state_width"]
        policy_set.game = game_in(record) or policy_set.game
        policy = policy_set.build(name, spaces_in(record), probe_in(record))
        for key, old, new in _changes(record, policy, _RESUMING):
            if not (
                config_io.code_in(old) and config_io.code_in(new)
            ):  # the user's code may be renamed
                raise UsageError(
                    f"The stored weights of policy {name!r} were trained with {key}={old}, and do "
                    f"not fit {key}={new}. Leave that setting as it was, or start a new run."
                )
    policy_set.adopt(records)
    require_distinct(records, policy_set.policies)
    require_shared(records, policy_set.policies)


def require_known_policies(policy_set: TrainingSet, saved: Mapping[str, Any]) -> None:
    """A new name in `assign` must not take an agent from its trained policy to an untrained one."""
    if policy_set.named:  # each name was given an algorithm on purpose
        return
    before, stored = saved["policies"]["assign"], saved["policies"]["policies"]
    if config_io.code_in(saved["run"]["settings"]["assign"]):  # a function may meet new agents
        met = set(map(str, before))
        names = [name for agent, name in policy_set.patterns.items() if str(agent) in met]
    else:
        names = (
            [*policy_set.patterns.values(), *policy_set.policies]
            if policy_set.settings.assign
            else []
        )
    for name in names:
        if name not in stored and name not in before.values():
            raise UsageError(
                f"assign= gives the policy {name!r}, which would start untrained. The run has "
                f"{list(stored)}. Use those names, or start a new run with start_from=."
            )
