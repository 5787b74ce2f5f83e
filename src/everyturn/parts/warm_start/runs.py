"""The setting `start_from`: which stored policy each new one starts from."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.connectors.trial_input import MODEL_VERSION
from everyturn.core.learning.algorithm import Algorithm
from everyturn.core.learning.updater import Updater
from everyturn.core.models.policy import Policy
from everyturn.core.models.seeds import seed_for
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.policies.records import (
    DISTRIBUTION,
    are_separate,
    outputs_for,
    outputs_of,
    read_records,
    spaces_in,
    trial_input_in,
)
from everyturn.core.settings import fixed_settings
from everyturn.core.storage.checkpoints import damage_reported, read_checkpoint
from everyturn.core.storage.json_text import json_text
from everyturn.core.training.settings import RunSettings
from everyturn.errors import UsageError, noted, suggest
from everyturn.parts.warm_start.carrying import Carrying
from everyturn.parts.warm_start.teaching import (
    EXPLORATION,
    Teacher,
    exploration_after,
    goes_live,
    is_offline,
)

# For a live run that starts from an offline one.
_ANCHOR_STEPS, _SETTLED_STEPS = 50_000, 10**7


class StartingRuns:
    """The setting `start_from`: one run for all policies, or a dict of runs by policy."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings, folders = settings, settings.start_from
        named = dict(folders) if isinstance(folders, Mapping) else {None: folders}
        given: dict[Any, tuple[str, Any]] = {}
        runs = {folder: _StartingRun(folder, given) for folder in dict.fromkeys(named.values())}
        self._runs: dict[Any, _StartingRun] = {name: runs[each] for name, each in named.items()}
        self.separate = len(runs) > 1 or any(run.separate for run in runs.values())
        probes = [trial_input_in(each) for run in runs.values() for each in run._records.values()]
        self.model_version = min((x.model_version for x in probes), default=MODEL_VERSION)

    def require_policies(self, builder: PolicyBuilder) -> None:
        """Call it once the run has met its agents."""
        names = {
            *builder.policy_set.patterns.values(),
            *builder.policies,
        } - builder.policy_set.frozen.keys()
        names |= builder.algorithms.keys() if builder.named else set()
        for name in (name for name in self._runs if name is not None and name not in names):
            hint = suggest(name, names) if names else "Name the policies with assign=."
            raise UsageError(
                f"start_from= names {name!r}, but no policy that learns has that name. {hint}"
            )

    def like(self, name: str | None, algorithm: Algorithm) -> Algorithm:
        """The algorithm with the stored shape of network, wherever the user has chosen none.

        After an offline run, it also explores as little as that policy does. `name` is None for
        an algorithm that all policies share.
        """
        if name is not None and not {name, None} & self._runs.keys():
            return algorithm
        runs = [self._runs[name]] if name in self._runs else self._runs.values()
        records = [run._records[name] for run in runs if name and name in run._records]
        records = records or [each for run in runs for each in run._records.values()]
        forms, keys = [x["recipe"]["algorithm"] for x in records], set(fixed_settings(Algorithm))
        if all(map(is_offline, forms)) and goes_live(algorithm):
            forms = [form | exploration_after(x) for form, x in zip(forms, records, strict=True)]
            keys = keys if outputs_for(type(algorithm)) == DISTRIBUTION else {"normalize_obs"}
            keys |= type(algorithm).model_fields.keys() & EXPLORATION
        found = {}
        for key in keys - algorithm.model_fields_set:
            if len({json_text(form.get(key)) for form in forms}) == 1 and key in forms[0]:
                found[key] = forms[0][key]
        return algorithm._with(found)

    def anchor_steps(self, algorithms: Iterable[Algorithm]) -> int | None:
        """The setting as the run stores it, which is None unless it goes from logs to live."""
        forms = (
            x["recipe"]["algorithm"] for run in self._runs.values() for x in run._records.values()
        )
        steps = self._settings.anchor_steps
        if any(map(is_offline, forms)) and any(map(goes_live, algorithms)):
            return _ANCHOR_STEPS if steps is None else steps
        if steps is not None:
            raise UsageError("anchor_steps is for a live run that starts from a run of BC or IQL.")
        return None

    def teacher_of(self, policy: Policy) -> Teacher | None:
        run = self._runs.get(policy.name) or self._runs.get(None)
        return (
            Teacher(record, policy)
            if run and _teaches(record := run._match(policy), policy)
            else None
        )

    def copy_to(self, policy: Policy, trained: Iterable[Policy]) -> None:
        """A policy for which no run is named stays new."""
        if run := self._runs.get(policy.name) or self._runs.get(None):
            run.copy_to(policy, trained, self._settings)


class Anchor:
    """Holds one policy near its teacher, ever more loosely, for the run's first `anchor_steps`.

    It reads the teacher from its folder when it needs it, as a resumed run or another process must.
    """

    def __init__(self, settings: RunSettings, policy: Policy) -> None:
        self._settings, self._policy = settings, policy

    @functools.cached_property
    def _teacher(self) -> Teacher | None:
        with noted("The run reads start_from during its first anchor_steps, unless that is None."):
            return StartingRuns(self._settings).teacher_of(self._policy)

    def follow(self, updater: Updater, env_steps: int) -> None:
        """For the schedules at this step. A policy that knows how to act needs no random start."""
        steps, scheduled = self._settings.anchor_steps or 0, self._policy.scheduled
        if scheduled.get("warm_up") and self._teacher:
            scheduled["warm_up"] = 0.0
        if env_steps < steps and self._teacher:
            updater.set_anchor(self._teacher.distance, (1 - env_steps / steps) ** 3)
        else:
            updater.set_anchor(None, 0.0)


def _teaches(record: Mapping[str, Any], policy: Policy) -> bool:
    offline, live = is_offline(record["recipe"]["algorithm"]), goes_live(policy.algorithm)
    return offline and live and hasattr(policy.network, "distribution")


class _StartingRun:
    """`given` notes, for each tensor that gets values from any run, the policy and the values."""

    def __init__(self, folder: Path, given: dict[Any, tuple[str, Any]]) -> None:
        self._folder, saved = folder, read_checkpoint(folder, "policies")
        with damage_reported(folder):
            self._records = read_records(saved["policies"]["policies"])
            self._spaces = {name: spaces_in(each) for name, each in self._records.items()}
        self.separate, self._given = are_separate(self._records), given

    def copy_to(self, policy: Policy, trained: Iterable[Policy], settings: RunSettings) -> None:
        """Give a policy the weights and statistics of its match in this run.

        What it shares with a policy that is `trained` already stays as it is.
        """
        record = self._match(policy)
        taught = _teaches(record, policy)
        remembers = policy.state_size or record["recipe"]["algorithm"].get("lstm")
        distilled = taught and outputs_of(policy) != DISTRIBUTION and not remembers
        plan = Carrying(self._folder, record, policy, inputs_only=distilled)
        tensors = policy.network.state_dict(keep_vars=True)
        taken = {key: each for key, each in tensors.items() if key in plan.taken}
        self._require_one_source(policy, taken, record["state"]["weights"])
        kept = {x for each in trained for x in each.network.state_dict(keep_vars=True).values()}
        plan.carry_out([key for key, each in taken.items() if each in kept])
        if taught:  # new statistics would change what the weights compute
            policy.statistics.steps = max(policy.statistics.steps, _SETTLED_STEPS)
        if distilled:
            stored = read_checkpoint(self._folder, "run")["run"]["settings"]["dataset"]
            seed = seed_for(settings.seed, f"distil {policy.name}")
            Teacher(record, policy).distil(settings.dataset or stored, seed)

    def _require_one_source(
        self, policy: Policy, tensors: Mapping[str, Any], stored: Mapping[str, Any]
    ) -> None:
        for key, tensor in tensors.items():
            first, values = self._given.setdefault(tensor, (policy.name, stored[key]))
            if values is not stored[key] and not np.array_equal(values, stored[key]):
                raise UsageError(
                    f"start_from: the weights {key!r} of policies {first!r} and {policy.name!r} "
                    "were trained apart, but are now one module. Give each a module of its own."
                )

    def _match(self, policy: Policy) -> Mapping[str, Any]:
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
