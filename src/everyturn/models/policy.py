"""A network with its views and connectors: the actor that training improves."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces

from everyturn.connectors.pipelines import Pipelines
from everyturn.connectors.probing import Probe
from everyturn.errors import UsageError
from everyturn.experience.batch import Batch, observed
from everyturn.experience.columns import LOGP, STATE_IN, STATE_OUT
from everyturn.experience.log import Log
from everyturn.experience.views import View, Views
from everyturn.models.distributions import ActionCode
from everyturn.models.encoders import CustomEncoder, Encoder, LeafEncoder
from everyturn.models.networks import Network
from everyturn.sampling.actors import Actor, Choice
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array, BadValueError
from everyturn.spaces.masks import MASK


class Policy(Actor):
    def __init__(
        self,
        name: str,
        spaces: AgentSpaces,
        make_network: Callable[[Encoder, ActionCode], Network],
        views: Mapping[str, View],
        pipelines: Pipelines,
        probe: Probe,
        model: Any = None,
    ) -> None:
        super().__init__(name, spaces)
        code = ActionCode(spaces.actions)
        self.sampled, self.pipelines = code.layout, pipelines
        self.explore = True
        self.masked = False  # whether it has learned from steps with masks
        columns: Any = {"obs": spaces.obs.space, **Views(views, spaces.obs, self.sampled).spaces()}
        self.columns, example = pipelines.setup(columns, spaces, views, probe, model is None)
        self.probe = probe._replace(stages=pipelines.stages)
        stacked = [v.path for v in views.values() if v.column == "obs" and 0 in v.shifts]
        encoder = (
            LeafEncoder(self.columns, stacked)
            if model is None
            else CustomEncoder(model, self.columns, spaces.actions.space, example)  # type: ignore[arg-type]
        )
        self.network = make_network(encoder, code).eval()
        self.views = dict(views)
        if self.network.state_size:
            self.outputs = {STATE_OUT: gym_spaces.Box(-np.inf, np.inf, (self.network.state_size,))}
            self.views[STATE_IN] = View(STATE_OUT, shift=-1)
        self.reader = Views(self.views, spaces.obs, self.sampled, self.outputs)
        self.history = self.reader.history

    def variant(self, name: str, explore: bool) -> "Policy":
        """An actor with a log of its own that shares this one's live weights and connectors."""
        other = copy.copy(self)
        other.name, other.explore = name, explore
        return other

    def see(self, log: Log, rows: Array) -> Batch:
        """What the model reads at `rows`."""
        seen = observed(log, rows, self.reader)
        if self.pipelines.env_to_module:
            seen["agent_id"] = log.agent_id(rows)
        return self.pipelines.for_model(seen)

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        seen, network = self.see(log, rows), self.network
        outputs, state = network.infer(seen)
        picks, reals, logp = network.choose(outputs, seen.get(MASK), rng if self.explore else None)
        extras = {LOGP: logp} if state is None else {LOGP: logp, STATE_OUT: state}
        sampled = network.actions.columns(picks, reals, outputs)
        return Choice(sampled, self.to_env(sampled, seen), extras)

    def to_env(self, sampled: list[Array], seen: Batch) -> list[Array]:
        if not (self.pipelines.module_to_env or self.network.actions.reals):
            return sampled
        layout = self.spaces.actions
        actions = layout.join([column.copy() for column in sampled])
        try:
            sent = layout.split(self.pipelines.for_env(seen, actions))
            return [leaf.column(each) for leaf, each in zip(layout.leaves, sent, strict=True)]
        except BadValueError as error:
            raise UsageError(
                f"Policy {self.name!r}, after its module_to_env connectors: "
                f"{error.about('action')}."
            ) from None

    def adopt(self, log: Log) -> Log:
        """A log of actions that an environment got, with the actions in this model's units."""
        adopted = log.sharing()
        actions = self.pipelines.from_env(log.action_layout.join(adopted.actions))
        pairs = zip(self.sampled.leaves, self.sampled.split(actions), strict=True)
        adopted.actions = [column.astype(leaf.dtype) for leaf, column in pairs]
        adopted.action_layout = self.sampled
        return adopted

    def get_state(self) -> dict[str, Any]:
        """Copies, as arrays and plain values."""
        weights = self.network.state_dict()
        return {
            "weights": {name: each.cpu().numpy().copy() for name, each in weights.items()},
            "connectors": copy.deepcopy(self.pipelines.get_state()),
            "epsilon": self.network.epsilon,
            "masked": self.masked,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        try:
            weights = {name: torch.tensor(each) for name, each in state["weights"].items()}
            self.network.load_state_dict(weights)
        except RuntimeError as error:
            raise UsageError(
                f"The stored weights do not fit the model of policy {self.name!r}. {error}"
            ) from None
        self.pipelines.set_state(state["connectors"])
        self.network.epsilon, self.masked = state["epsilon"], state["masked"]
