"""A network with its views and connectors: the actor that training improves."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import nn

from everyturn.connectors.base import name_of
from everyturn.connectors.identity import ObserveId
from everyturn.connectors.pipelines import LISTS, Pipelines, is_shipped
from everyturn.connectors.pointers import MaskMissingItems
from everyturn.connectors.probing import Probe
from everyturn.envs.tick import ContractError, Envs
from everyturn.errors import UsageError, suggest
from everyturn.experience.batch import Batch, observed
from everyturn.experience.columns import STATE_IN, STATE_OUT
from everyturn.experience.log import Log
from everyturn.experience.teams import Teams
from everyturn.experience.views import View, Views
from everyturn.models.acting import Decision, Inference
from everyturn.models.action_head import ActionHead
from everyturn.models.actions import ActionCode
from everyturn.models.encoders import CustomEncoder, Encoder, LeafEncoder
from everyturn.models.modules import copy_of, load_weights, weights_of
from everyturn.models.networks import Spec, StochasticNetwork
from everyturn.models.searching import network_search
from everyturn.models.sets import ItemEncoder
from everyturn.sampling.actors import Actor, Choice
from everyturn.sampling.collector import MOST_ENVS
from everyturn.search.games import Games
from everyturn.search.gumbel import SearchResult
from everyturn.search.making import simulator_of
from everyturn.search.simulator import GameSpec, Positions, Simulator
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.changing import changing_leaves, check_changing
from everyturn.spaces.layout import Array, BadValueError, Layout, Path, dotted
from everyturn.spaces.masks import MASK


class Policy(Actor):
    """With `private`, its network is a copy that shares no module with another policy."""

    teams = Teams()  # those of its run
    stochastic = False  # whether it samples when it is served

    def __init__(
        self,
        name: str,
        spaces: AgentSpaces,
        algorithm: Any,
        views: Mapping[str, View],
        pipelines: Pipelines,
        probe: Probe,
        model: Any = None,
        state_width: int = 0,
        private: bool = False,
        game: GameSpec | None = None,
        ordered_obs: Sequence[str] | bool = False,
        action_order: Sequence[str] | bool = False,
    ) -> None:
        super().__init__(name, spaces)
        self.algorithm, self.actions = algorithm, ActionCode(spaces, action_order)
        self.sampled, self.pipelines = self.actions.layout, pipelines
        self.explore = True
        self.masked: bool | None = False  # whether its steps have had masks; None before the first
        self.scheduled: dict[str, float] = algorithm.schedules(0)  # changed in place, for variants
        columns: Any = {"obs": spaces.obs.space, **Views(views, spaces.obs, self.sampled).spaces()}
        self.columns, self.example = pipelines.setup(columns, spaces, views, probe, model is None)
        self.probe = probe._replace(stages=pipelines.stages)
        stacked = [v.path for v in views.values() if v.column == "obs" and 0 in v.shifts]
        last = pipelines.env_to_module[-1:]
        self.pointing = last[0] if last and isinstance(last[0], MaskMissingItems) else None
        if self.pointing:  # no weight may depend on how many items there can be
            self.actions.pointers = self.pointing.sets
            stacked = [*(path for path in stacked if not self._points_under(path)), (MASK,)]
        sequences: dict[str, bool] = {}  # each that the model reads: whether its order counts
        encoders: list[Encoder] = []
        compact = any(isinstance(x, ObserveId) and x.compact for x in pipelines.env_to_module)
        ids, codes = len(probe.agents) * compact, probe.model_version > 1

        def ordered(path: Path) -> bool:
            counts = ordered_obs is True or dotted(path) in (ordered_obs or ())
            return sequences.setdefault(dotted(path), counts)

        def encoder(default: Any = None) -> Encoder:
            module = default if model is None else model
            if module is not None and (self.pointing or ordered_obs):
                raise UsageError("pointer= and ordered_obs= need the default model, not model=.")
            encoders.append(
                LeafEncoder(self.columns, stacked, views, ordered, codes=codes, ids=ids)
                if module is None
                else CustomEncoder(module, self.columns, spaces.actions.space, self.example, ids)  # type: ignore[arg-type]
            )
            return encoders[-1]

        spec = Spec(algorithm, spaces, self.actions, encoder, state_width, game)
        network = algorithm.network(spec)
        method = f"{type(algorithm).__name__}.network"
        if not isinstance(network, nn.Module):
            raise UsageError(f"{method} must return a torch.nn.Module, not {network!r:.60}.")
        if model is not None and not {*encoders} & {*network.modules()}:
            raise UsageError(f"model= has no effect, since {method} does not use spec.encoder().")
        self.encoder = encoders[0] if encoders else encoder()  # for its `inputs`
        _require_obeyed(network, method, self.actions, ordered_obs, sequences)
        self.item_encoders = [x for x in self.encoder.modules() if isinstance(x, ItemEncoder)]
        self._read = Layout(self.columns.get("obs") if self.item_encoders else None)
        self._texts = {i: x for i, x in changing_leaves(self._read).items() if x[1].has_text()}
        unscaled = any(isinstance(x, LeafEncoder) and x.unscaled for x in self.encoder.modules())
        if algorithm.normalize_obs and probe.new_run and unscaled:
            raise UsageError(
                "normalize_obs cannot reach the items of a Sequence, Graph or OneOf, and these "
                "have no bounds to scale them by. Give their Box finite bounds. To standardise "
                "only the rest, use env_to_module=[et.NormalizeObservations()] instead."
            )
        self.network = (copy_of(network) if private else network).eval()
        self.inference = Inference(algorithm, self.network, self.encoder, self.actions)
        self.views, self.state_size = dict(views), int(getattr(network, "state_size", 0))
        if self.state_size:
            self.outputs = {STATE_OUT: gym_spaces.Box(-np.inf, np.inf, (self.state_size,))}
            self.views[STATE_IN] = View(STATE_OUT, shift=-1)
        self.reader = Views(self.views, spaces.obs, self.sampled, self.outputs)
        self.history = self.reader.history
        self.game, self._trains = game, True
        self._simulations: int | None = None
        self._simulator: Simulator | None = None
        if game and (self.views or any(getattr(pipelines, place) for place in LISTS)):
            raise UsageError(
                f"{type(algorithm).__name__} searches positions and rewards as the game gives "
                "them. It takes no views, no recurrent model and no connectors."
            )

    def _points_under(self, path: Path) -> bool:
        return any(each[: len(path)] == path for each in self.actions.pointers.values())

    def variant(self, name: str, explore: bool, simulations: int | None = None) -> "Policy":
        """An actor with a log of its own that shares this one's live weights and connectors.

        It searches only if it is given `simulations`.
        """
        other = copy.copy(self)
        other.name, other.explore = name, explore
        other._trains, other._simulations = False, simulations
        return other

    def playing_in(self, envs: Envs) -> "Policy":
        if not (self.game and (self._trains or self._simulations)):
            return self
        other = copy.copy(self)
        other._simulator = simulator_of(envs)
        return other

    def search(self, positions: Positions, rng: Any, simulations: int) -> SearchResult:
        return network_search(self.inference, self.game, positions, simulations, rng, self.explore)

    def see(self, log: Log, rows: Array) -> Batch:
        """What the model reads at `rows`."""
        seen = observed(log, rows, self.reader)
        if self.pipelines.env_to_module:
            seen["agent_id"] = log.agent_id(rows)
        return self.pipelines.for_model(seen)

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        seen = self.see(log, rows)
        decision = Decision(self.inference, seen, len(rows), rng, self.explore, self.scheduled)
        if self._simulator:
            envs, counts = np.divmod(log.rows["order"][rows], 1 << 32)
            positions = Positions(self._simulator, self._simulator.live(envs))
            search = functools.partial(self.search, positions, rng)
            if self._simulations is not None:
                moves = [search(self._simulations).action]
                return Choice(moves, moves, {})
            decision.games = Games(counts * MOST_ENVS + envs, log.tick[rows], search)
        self._check(log, rows, seen)
        sampled, extras = decision._made()
        if self.spaces.masks.tables:
            self._check(log, rows, seen, sampled)
        return Choice(sampled, self.to_env(sampled, seen), extras)

    def _check(self, log: Log, rows: Array, seen: Batch, actions: Any = None) -> None:
        """Raise for text and sets that the model cannot take.

        Where masks have tables, only the `actions` tell whether a pointer applies.
        """
        masks = self.spaces.masks
        try:
            if self._texts:
                check_changing(self._texts, self._read.split(seen["obs"]), text=True)
            if self.pointing and not masks.tables:
                self.pointing.check(seen, seen[MASK])
            elif self.pointing and actions is not None:
                self.pointing.check(seen, masks.given(seen[MASK], masks.choices(actions))[0])
        except BadValueError as error:
            row = rows[error.index]
            cause = error.about("obs")
            raise ContractError(0, log.agent_id(row), cause).at(log.tick[row]) from error

    def check_recorded(self, log: Log, rows: Array) -> None:
        """Raise if a step of a dataset points at no item."""
        if not (self.pointing and len(rows)) or self.state_size:  # its learner refuses a dataset
            return
        seen, actions = self.see(log, rows), [column[rows] for column in log.actions]
        self._check(log, rows, seen, actions)
        for row in rows[self.spaces.masks.forbidden(seen[MASK], actions)]:
            raise UsageError(
                f"The dataset's agent {log.agent_id(row)!r} at step {log.tick[row]} points past "
                "the end of its set, or at an item that its mask forbids."
            )

    def require_reproduced(self, recorded: Log, adopted: Log, rows: Array) -> None:
        """Raise unless the connectors turn the `adopted` actions back into the `recorded` ones."""
        own = [x for x in self.pipelines.module_to_env if not is_shipped(x)]
        if not (own and len(rows)) or self.state_size:  # its learner refuses a dataset
            return
        sent = self.to_env([column[rows] for column in adopted.actions], self.see(adopted, rows))
        for found, column in zip(sent, recorded.actions, strict=True):
            if not np.allclose(found, column[rows], 1e-4, 1e-5 * np.abs(column[rows]).max()):
                raise UsageError(
                    "A dataset holds the actions that the environment got, and the module_to_env "
                    f"connectors ({', '.join(map(name_of, own))}) would change them again. Give "
                    "each a method inverse(batch) that undoes it, or leave it out."
                )

    def probabilities(self, log: Log, rows: Array) -> Array:
        """[N, n], for one Discrete action."""
        seen, rng = self.see(log, rows), np.random.default_rng(0)
        self._check(log, rows, seen)
        return Decision(
            self.inference, seen, len(rows), rng, False, self.scheduled
        )._probabilities()

    def values(self, log: Log, rows: Array) -> Array:
        """[N], in the units of the rewards that the algorithm learned from."""
        self._check(log, rows, seen := self.see(log, rows))
        with torch.no_grad():
            found: Array = self.inference.array(
                self.algorithm.value(self.network, self.inference.batch(seen))
            )
        if found.shape != rows.shape:
            name = type(self.algorithm).__name__
            raise UsageError(f"{name}.value gave the shape {list(found.shape)}, not [N].")
        return found

    def to_env(self, sampled: list[Array], seen: Batch) -> list[Array]:
        if not (self.pipelines.module_to_env or self.actions.continuous):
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
        return {
            "weights": weights_of(self.network),
            "connectors": copy.deepcopy(self.pipelines.get_state()),
            "scheduled": dict(self.scheduled),
            "masked": self.masked,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        try:
            load_weights(self.network, state["weights"])
        except RuntimeError as error:
            raise UsageError(
                f"The stored weights do not fit the model of policy {self.name!r}. {error}"
            ) from None
        self.pipelines.set_state(state["connectors"])
        self.scheduled |= {k: v for k, v in state["scheduled"].items() if k in self.scheduled}
        self.masked = state["masked"]


def _require_obeyed(
    network: nn.Module, method: str, code: ActionCode, ordered: Any, sequences: Mapping[str, bool]
) -> None:
    if code.staged and not isinstance(network, StochasticNetwork):
        raise UsageError(
            "The parts of this action depend on each other, through action_order= or its mask, so "
            f"{method} must give a tk.StochasticNetwork. PPO and BC do."
        )
    if code.pointers and not any(isinstance(each, ActionHead) for each in network.modules()):
        raise UsageError(f"pointer= has no effect, since {method} does not use tk.Network.")
    if ordered and not sequences:
        raise UsageError("ordered_obs= has no effect, since the model reads no Sequence.")
    for name in () if isinstance(ordered, bool) else set(ordered) - sequences.keys():
        hint = suggest(name, filter(None, sequences)) if any(sequences) else "Give True."
        raise UsageError(
            f"ordered_obs names {name!r}, but the model reads no such Sequence. {hint}"
        )
