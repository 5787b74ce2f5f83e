"""What `start_from` carries from a stored policy to a new one, and what starts afresh."""

import math
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from everyturn.core.connectors.rewards import NormalizeRewards
from everyturn.core.learning.algorithm import Algorithm
from everyturn.core.models import trials
from everyturn.core.models.layers import MLP
from everyturn.core.models.modules import weights_of
from everyturn.core.models.policy import Policy
from everyturn.core.models.values import PopArt, ReturnScale
from everyturn.core.policies import config_io
from everyturn.core.policies.records import (
    game_in,
    learner_connectors_in,
    outputs_in,
    outputs_of,
    reward_scale_in,
)
from everyturn.core.settings import fixed_settings
from everyturn.core.training.changed_settings import (
    INPUTS,
    Change,
    algorithm_changes,
    effect_of,
    trainer_changes,
)
from everyturn.errors import UsageError


class Carrying:
    """A plan, which is made before any weight changes. `taken` names the tensors to copy.

    The actor goes on as the same function, or the plan is refused. Values keep their units. With
    `inputs_only`, just the way from the observations to the features carries over.
    """

    def __init__(
        self, folder: Path, record: Mapping[str, Any], policy: Policy, inputs_only: bool
    ) -> None:
        self._folder, self._record, self._policy = folder, record, policy
        self._state, self._stored = policy.get_state(), record["state"]["weights"]
        self._parameters = dict(policy.network.named_parameters(remove_duplicate=False)).keys()
        self._notes: dict[str, str] = {}  # for each part that does not carry over, why
        self._factor = 1.0  # from the units of the stored values to those of the new run
        self.taken = self._state["weights"].keys() & self._stored.keys()
        # A first connector for the actions is a choice. Weights that had any depend on those.
        outputs = ["without_connectors"] + ["module_to_env"] * bool(
            record["recipe"]["module_to_env"]
        )
        for change in trainer_changes(record, policy, [*INPUTS, *outputs]):
            raise self._refusal(change)
        self._require_same_agents()
        self._require_same_lines()
        if inputs_only:
            for change in algorithm_changes(record, policy, ["normalize_obs"]):
                raise self._refusal(change)
            self.taken = {name for name in self.taken if name.startswith("encoder.")}
            return
        self._leave_misfits()
        self._require_same_outputs()
        self._obey_fixed_settings()
        self._match_units()

    def carry_out(self, kept: Collection[str]) -> None:
        """The tensors `kept` stay as they are."""
        state, taken = self._state, self.taken.difference(kept)
        state["weights"] |= {name: self._stored[name] for name in taken}
        state["connectors"]["env_to_module"] = self._record["state"]["connectors"]["env_to_module"]
        state["statistics"] = self._record["state"].get("statistics", state.get("statistics"))
        self._policy.set_state(state)
        if self._factor != 1:
            self._convert_values(taken)
        name = self._policy.name
        for part, note in self._notes.items():
            warnings.warn(f"start_from: {part!r} of policy {name!r} {note}", stacklevel=2)

    def _refusal(self, change: Change) -> UsageError:
        return UsageError(
            f"start_from: {self._folder} has {change.key}={change.old}, but policy "
            f"{self._policy.name!r} has {change.new}."
        )

    def _require_same_agents(self) -> None:
        agents = list(map(config_io.storable, self._policy.trial_input.agents))
        if self._record.get("agents", agents) != agents:
            raise UsageError(
                f"start_from: {self._folder} has observe_id for the agents "
                f"{self._record['agents']!s:.200}, but this environment has {agents!s:.200}."
            )

    def _require_same_lines(self) -> None:
        old, new = game_in(self._record), self._policy.game
        if old and new and old.stones_in_a_row != new.stones_in_a_row:
            lengths = (each.stones_in_a_row or None for each in (old, new))
            raise UsageError(
                "start_from: {} was trained with stones_in_a_row={}, but this game has {}. Declare "
                "it as in that run.".format(self._folder, *lengths)
            )

    def _leave_misfits(self) -> None:
        mine, stored, policy = self._state["weights"], self._stored, self._policy
        if not stored.keys() & self._parameters:
            raise UsageError(
                f"start_from: {self._folder} has the weights {list(stored)!s:.200}, but policy "
                f"{policy.name!r} has none of those names. It has {list(mine)!s:.200}."
            )
        misfits = [x for x in mine if x in stored and np.shape(stored[x]) != mine[x].shape]
        if not misfits and mine.keys() == stored.keys():
            return
        acting = trials.read_by_actor(policy)
        for name in misfits:
            shapes = f"{name!r} has the shape {list(mine[name].shape)} here, and "
            shapes += f"{list(np.shape(stored[name]))} in {self._folder}."
            if name in acting:
                raise UsageError(
                    f"start_from: the actor of policy {policy.name!r} does not fit, since {shapes} "
                    f"{self._cause()}"
                )
            self._leave(_part_of(name, acting), shapes)
        parts = {name.split(".")[0] for name in acting}
        for name in (x for x in stored if x not in mine and x.split(".")[0] in parts):
            self._notes[_part_of(name, mine)] = f"is missing, so that of {self._folder} is unused."
        for name in (name for name in mine if name in acting and name not in stored):
            self._leave(_part_of(name, stored), f"{self._folder} has no weights of that name.")

    def _require_same_outputs(self) -> None:
        """Equal shapes do not make logits of Q-values. A model's features suit any algorithm."""
        policy, theirs = self._policy, self._stored_class()
        name = type(policy.algorithm).__name__
        old, new = outputs_in(self._record), outputs_of(policy)
        if old == new or (old is None and theirs == name):
            return
        tensors = policy.network.state_dict(keep_vars=True)
        in_model = set(policy.encoder.state_dict(keep_vars=True).values())
        if all(tensors[x] in in_model for x in self.taken & trials.read_by_actor(policy)):
            return
        if old is None:
            self._notes["actor"] = (
                f"has the weights of {theirs}, and {self._folder} is too old to say whether that "
                f"read its outputs as {name} does. Load and save that run to have it checked."
            )
            return
        raise UsageError(
            f"start_from: the actor of policy {policy.name!r} has the shapes of that in "
            f"{self._folder}, but another meaning: {theirs} reads the network as {old}, and {name} "
            f"reads it as {new}. Two algorithms fit if both have a tk.StochasticNetwork, or if "
            "they inherit their actor from one class."
        )

    def _stored_class(self) -> str:
        stored = self._record["recipe"]["algorithm"]
        return (config_io.code_in(stored) or [config_io.class_of(stored["algo"]).__name__])[0]

    def _cause(self) -> str:
        """Why the actor has other shapes."""
        algorithm, theirs = self._policy.algorithm, self._stored_class()
        fixed = algorithm_changes(self._record, self._policy, fixed_settings(type(algorithm)))
        old, new = (
            f"{name}({', '.join(f'{each.key}={each[side]}' for each in fixed)})"
            for name, side in ((theirs, 1), (type(algorithm).__name__, 2))
        )
        if old == new:
            return "Give it the same model and network as that run had."
        cause = f"That run has {old}, and this one has {new}."
        if theirs == type(algorithm).__name__:
            return cause
        return f"{cause} Two algorithms fit only if their actors also give the same outputs."

    def _leave(self, part: str, reason: str) -> None:
        self.taken -= {name for name in self.taken if f"{name}.".startswith(f"{part}.")}
        self._notes.setdefault(part, f"starts afresh, since {reason}")

    def _obey_fixed_settings(self) -> None:
        """One that changes the actor is refused. One that gives a first value gives it."""
        policy, stored = self._policy, self._record["recipe"]["algorithm"]
        common, fields = fixed_settings(Algorithm), type(policy.algorithm).model_fields
        for change in algorithm_changes(self._record, policy, common):
            raise self._refusal(change)
        own = [key for key in fixed_settings(type(policy.algorithm)) if key not in common]
        changes = {each.key: each for each in algorithm_changes(self._record, policy, own)}
        weights = {name: self._stored[name] for name in self.taken}
        for key in own:
            default = fields[key].get_default(call_default_factory=True)
            chosen = getattr(policy.algorithm, key) != default
            if key in changes or (chosen and key not in stored):
                effect = effect_of(policy, key, stored.get(key, default), weights)
                if key in changes and (effect.choices or config_io.code_in(stored[key])):
                    raise self._refusal(changes[key])
                if chosen:
                    self.taken -= effect.initial

    def _match_units(self) -> None:
        """Each learner connector gets the statistics of an equal stored one."""
        stored, states = learner_connectors_in(self._record), self._state["connectors"]["learner"]
        scale, unknown = 1.0, False
        for place, connector in enumerate(self._policy.pipelines.learner):
            forms = [form for form, _ in stored]
            if matched := (form := config_io.plain(connector)) in forms:
                states[place] = stored.pop(forms.index(form))[1]
            if isinstance(connector, NormalizeRewards):
                (normalizer := NormalizeRewards()).set_state(states[place])
                scale, unknown = scale * normalizer.scale, unknown or not matched
        factor = reward_scale_in(self._record) / scale
        if unknown or not math.isclose(factor, 1):
            self._keep_meaning(None if unknown else factor)

    def _keep_meaning(self, factor: float | None) -> None:
        """The values are in other units. A new normalizer has no `factor` yet to convert them."""
        algorithm, acting = self._policy.algorithm, trials.read_by_actor(self._policy)
        critics = self._parameters - acting
        if not critics and (algorithm.target() or type(algorithm).value is not Algorithm.value):
            if not factor:
                raise self._unconvertible()
            self._factor = factor
        elif factor and self.taken & critics <= self._in_value_heads():
            self._factor = factor if self.taken & critics else 1.0
        else:
            for name in sorted(self.taken & critics):
                self._leave(_part_of(name, acting), self._other_units())

    def _in_value_heads(self) -> set[str]:
        parts = self._policy.network.named_modules(remove_duplicate=False)
        heads = ((name, part) for name, part in parts if isinstance(part, PopArt))
        return {f"{name}.{key}" for name, head in heads for key in weights_of(head)}

    @torch.no_grad()
    def _convert_values(self, taken: Collection[str]) -> None:
        policy, network = self._policy, self._policy.network
        heads = {x: part for x, part in network.named_modules() if isinstance(part, PopArt)}
        for name, head in heads.items():
            if f"{name}.moments" in taken:
                head.moments *= self._factor
        scales = [x for x in network.modules() if isinstance(x, ReturnScale) and x.active]
        for scale in scales:
            scale.convert(self._factor)
        if heads or scales:
            return
        # The actor's outputs are the values, if scaling them scales what `value` gives.
        before = trials.values(policy, network)
        if not (before and isinstance(actor := getattr(network, "actor", None), MLP)):
            raise self._unconvertible()
        for tensor in actor.tensors()[-2:]:
            tensor *= self._factor
        wanted, found = before[0] * self._factor, trials.values(policy, network)[0]
        if np.abs(found - wanted).max() > 1e-3 * np.abs(wanted).max():
            raise self._unconvertible()

    def _other_units(self) -> str:
        return (
            f"{self._folder} learned its values from rewards of another scale. To keep them, give "
            "normalize_rewards, or the connector NormalizeRewards, as in that run."
        )

    def _unconvertible(self) -> UsageError:
        return UsageError(
            f"start_from: policy {self._policy.name!r} acts on its values, and "
            f"{self._other_units()}"
        )


def _part_of(name: str, others: Collection[str]) -> str:
    """The outermost module around the tensor `name` that holds none of `others`, or else `name`."""
    keys = name.split(".")
    parts = (".".join(keys[:end]) for end in range(1, len(keys)))
    return next((x for x in parts if not any(y.startswith(f"{x}.") for y in others)), name)
