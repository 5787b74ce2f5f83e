"""Whether the policies of a resumed run can take the stored weights."""

from collections.abc import Mapping
from typing import Any

from everyturn.core.connectors.rewards import NormalizeRewards
from everyturn.core.experience.columns import GLOBAL_STATE
from everyturn.core.learning.algorithm import data_of
from everyturn.core.models.policy import Policy
from everyturn.core.policies import config_io
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.policies.records import (
    are_separate,
    game_in,
    learner_connectors_in,
    read_records,
    require_distinct,
    require_shared,
    spaces_in,
    trial_input_in,
)
from everyturn.core.settings import fixed_settings
from everyturn.core.training.changed_settings import (
    INPUTS,
    algorithm_changes,
    effect_of,
    trainer_changes,
)
from everyturn.errors import UsageError

_RESUMING = (*INPUTS, "module_to_env", "without_connectors")


def adopt(builder: PolicyBuilder, stored: Mapping[str, Any]) -> None:
    """Give a run the stored policies, unless its settings would change how they act."""
    records = read_records(stored)
    builder.owners.separate = are_separate(records)
    for name in records.keys() & builder.policy_set.frozen.keys():
        raise UsageError(
            f"A resumed run cannot freeze its trained policy {name!r}. Begin a new run with that "
            "frozen policy, and give this one as start_from=."
        )
    for name, record in records.items():
        builder.state_width = record["state_width"]
        builder.game = game_in(record) or builder.game
        policy = builder.build(name, spaces_in(record), trial_input_in(record))
        _require_same_network(record, policy)
    builder.adopt(records)
    require_distinct(records, builder.policies)
    require_shared(records, builder.policies)


def _require_same_network(record: Mapping[str, Any], policy: Policy) -> None:
    fixed = fixed_settings(kind := type(policy.algorithm))
    changes = algorithm_changes(record, policy, ["algo", *fixed])
    for change in trainer_changes(record, policy, _RESUMING):
        if not all(map(config_io.code_in, (change.old, change.new))):  # code may be renamed
            changes.append(change)
    if not changes and not config_io.is_builtin(kind):  # its author may forget a mark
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


def _require_same_state(builder: PolicyBuilder) -> None:
    for name, policy in builder.policies.items():
        central = GLOBAL_STATE in data_of(policy.algorithm).columns
        if central and policy.state_width != builder.state_width:
            raise UsageError(
                f"Policy {name!r} was trained on a global state of {policy.state_width:,} numbers, "
                f"but this environment's has {builder.state_width:,}, as with another number of "
                "agents. To keep the actor, begin a new run with start_from=."
            )


def require_known_policies(builder: PolicyBuilder, saved: Mapping[str, Any]) -> None:
    """The stored policies must fit the agents that a resumed run has met.

    A new name in `assign` must not take an agent from its trained policy to an untrained one.
    """
    _require_same_state(builder)
    if builder.named:  # each name was given an algorithm on purpose
        return
    before, stored = saved["policies"]["assign"], saved["policies"]["policies"]
    if config_io.code_in(saved["run"]["settings"]["assign"]):  # a function may meet new agents
        met = set(map(str, before))
        names = [name for agent, name in builder.policy_set.patterns.items() if str(agent) in met]
    else:
        names = (
            [*builder.policy_set.patterns.values(), *builder.policies]
            if builder.settings.assign
            else []
        )
    for name in names:
        if name not in stored and name not in before.values():
            raise UsageError(
                f"assign= gives the policy {name!r}, which would start untrained. The run has "
                f"{list(stored)}. Use those names, or start a new run with start_from=."
            )
