"""Which policies can take the weights of a checkpoint, in `start_from` and in `Trainer.load`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.connectors.probing import MODEL_VERSION
from everyturn.connectors.rewards import NormalizeRewards
from everyturn.errors import UsageError, suggest
from everyturn.experience.columns import GLOBAL_STATE
from everyturn.learning.algorithm import data_of
from everyturn.learning.settings import fixed_settings
from everyturn.models.policy import Policy
from everyturn.policies import config_io
from everyturn.policies.records import are_separate, read_records, require_distinct, require_shared
from everyturn.policies.spec import (
    TrainedPolicy,
    game_in,
    learner_connectors_in,
    probe_in,
    spaces_in,
)
from everyturn.policies.training_set import TrainingSet
from everyturn.storage.checkpoints import damage_reported, read_checkpoint
from everyturn.training.carrying import Carrying
from everyturn.training.changed_settings import (
    INPUTS,
    algorithm_changes,
    effect_of,
    trainer_changes,
)

_RESUMING = (*INPUTS, "module_to_env", "without_connectors")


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
            hint = suggest(name, names) if names else "Name the policies with assign=."
            raise UsageError(
                f"start_from= names {name!r}, but no policy that learns has that name. {hint}"
            )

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
        plan = Carrying(self._folder, record, policy)
        tensors = policy.network.state_dict(keep_vars=True)
        taken = {key: each for key, each in tensors.items() if key in plan.taken}
        self._require_one_source(policy, taken, record["state"]["weights"])
        kept = {x for each in trained for x in each.network.state_dict(keep_vars=True).values()}
        plan.carry_out([key for key, each in taken.items() if each in kept])

    def _require_one_source(
        self, policy: TrainedPolicy, tensors: Mapping[str, Any], stored: Mapping[str, Any]
    ) -> None:
        for key, tensor in tensors.items():
            first, values = self._given.setdefault(tensor, (policy.name, stored[key]))
            if values is not stored[key] and not np.array_equal(values, stored[key]):
                raise UsageError(
                    f"start_from: the weights {key!r} of policies {first!r} and {policy.name!r} "
                    "were trained apart, but are now one module. Give each a module of its own."
                )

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
    for name in records.keys() & policy_set.frozen.keys():
        raise UsageError(
            f"A resumed run cannot freeze its trained policy {name!r}. Begin a new run with that "
            "frozen policy, and give this one as start_from=."
        )
    for name, record in records.items():
        policy_set.state_width = record["state_width"]
        policy_set.game = game_in(record) or policy_set.game
        policy = policy_set.build(name, spaces_in(record), probe_in(record))
        _require_same_network(record, policy)
    policy_set.adopt(records)
    require_distinct(records, policy_set.policies)
    require_shared(records, policy_set.policies)


def _require_same_network(record: Mapping[str, Any], policy: TrainedPolicy) -> None:
    fixed = fixed_settings(kind := type(policy.algorithm))
    changes = algorithm_changes(record, policy, ["algo", *fixed])
    for change in trainer_changes(record, policy, _RESUMING):
        if not all(map(config_io.code_in, (change.old, change.new))):  # code may be renamed
            changes.append(change)
    if not changes and kind not in config_io.ALGORITHMS.values():  # its author may forget a mark
        for change in algorithm_changes(record, policy, kind.model_fields):
            if any(effect_of(policy, change.key, change.old, record["state"]["weights"])):
                changes.append(change)
    for key, old, new in changes:
        raise UsageError(
            f"The stored weights of policy {policy.name!r} were trained with {key}={old}, and do "
            f"not fit {key}={new}. Leave that setting as it was, or start a new run."
        )
    stored = [form for form, _ in learner_connectors_in(record)]
    normalizer, present = config_io.plain([NormalizeRewards(), policy.pipelines.learner])
    old, new = ([i for i, x in enumerate(each) if x == normalizer] for each in (stored, present))
    if old != new:
        raise UsageError(
            f"The stored values of policy {policy.name!r} are in the units of the rewards that it "
            "learned from, so normalize_rewards and NormalizeRewards must stay as they were. To "
            "change them, begin a new run with start_from=."
        )


def _require_same_state(policy_set: TrainingSet) -> None:
    for name, policy in policy_set.policies.items():
        central = GLOBAL_STATE in data_of(policy.algorithm).columns
        if central and policy.state_width != policy_set.state_width:
            raise UsageError(
                f"Policy {name!r} was trained on a global state of {policy.state_width:,} numbers, "
                f"but this environment's has {policy_set.state_width:,}, as with another number of "
                "agents. To keep the actor, begin a new run with start_from=."
            )


def require_known_policies(policy_set: TrainingSet, saved: Mapping[str, Any]) -> None:
    """The stored policies must fit the agents that a resumed run has met.

    A new name in `assign` must not take an agent from its trained policy to an untrained one.
    """
    _require_same_state(policy_set)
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
