"""A network with its views and connectors: the actor that training improves."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import nn

from everyturn.core import seams
from everyturn.core.collecting.actors import Actor, Choice
from everyturn.core.collecting.collector import MOST_ENVS
from everyturn.core.connectors.base import name_of
from everyturn.core.connectors.identity import ObserveId
from everyturn.core.connectors.observations import NormalizeObservations
from everyturn.core.connectors.pipelines import LISTS, is_shipped
from everyturn.core.connectors.rewards import NormalizeRewards
from everyturn.core.connectors.trial_input import TrialInput
from everyturn.core.envs.tick import ContractError, Envs
from everyturn.core.experience.batch import Arrays, observed
from everyturn.core.experience.columns import (
    ACTOR_STATE,
    GLOBAL_STATE,
    GROUP,
    IDENTITY,
    STATE_IN,
    STATE_OUT,
)
from everyturn.core.experience.log import Log
from everyturn.core.experience.rules import CLOSED
from everyturn.core.experience.teams import Teams
from everyturn.core.experience.views import View, Views
from everyturn.core.models.acting import Decision, Inference
from everyturn.core.models.actions import ActionCode
from everyturn.core.models.batches import CPU
from everyturn.core.models.encoders import CustomEncoder, Encoder, LeafEncoder
from everyturn.core.models.layers import BatchHead, ItemReader
from everyturn.core.models.modules import copy_of, hooked, load_weights, outline_of, weights_of
from everyturn.core.models.networks import Spec, StochasticNetwork
from everyturn.core.models.noise import Noise
from everyturn.core.models.seeds import seed_for
from everyturn.core.models.standardizers import InputStatistics
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.changing import changing_leaves, check_changing
from everyturn.core.spaces.layout import Array, BadValueError, Layout, Path, dotted
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, suggest

if TYPE_CHECKING:
    from everyturn.core.policies.recipe import Recipe, UserObjects


class Policy(Actor):
    """Its first weights depend on `seed` and `name` alone, so every process builds the same.

    `own` hands out the user's objects. Without it, the policy is a copy that shares nothing.
    `state_width` and `game` describe the environment, for an algorithm that asks for them.
    """

    teams = Teams()  # those of its run
    stochastic = False  # whether it samples when it is served
    stored_scale: float | None = None  # of the rewards, in a loaded policy

    def __init__(
        self,
        name: str,
        spaces: AgentSpaces,
        recipe: Recipe,
        trial_input: TrialInput,
        *,
        state_width: int = 0,
        game: seams.GameSpec | None = None,
        own: UserObjects | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(name, spaces)
        self.recipe, self.state_width, asked = recipe, state_width, recipe.algorithm.data()
        if game and trial_input.model_version < 4:
            game = dataclasses.replace(game, stones_in_a_row=0)
        self.game, self._trains = game if asked.search else None, True
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed_for(seed, name).generate_state(1)[0]))
            self._build(trial_input, own, state_width * (GLOBAL_STATE in asked.columns))
        self._read_history(asked)
        on_policy = "action_logp" in asked.columns and not (asked._replays or asked._offline)
        if on_policy and trial_input.new_run and isinstance(self.encoder, CustomEncoder):
            self.encoder.require_one_function(type(self.algorithm).__name__)

    def _build(self, trial_input: TrialInput, own: UserObjects | None, state_width: int) -> None:
        """The connectors and the network."""
        recipe, spaces = self.recipe, self.spaces
        algorithm, views, ordered_obs = recipe.algorithm, recipe.views, recipe.ordered_obs
        pipelines = recipe.pipelines(
            spaces, trial_input.agents, own or copy.deepcopy, trial_input.model_version
        )
        model = own.model(recipe.model) if own else recipe.model
        self.algorithm, self.actions = algorithm, ActionCode(spaces, recipe.action_order)
        self.sampled, self.pipelines = self.actions.layout, pipelines
        self.explore = True
        self.masked: bool | None = False  # whether its steps have had masks; None before the first
        self.scheduled: dict[str, float] = algorithm.schedules(0)  # changed in place, for variants
        columns: Any = {"obs": spaces.obs.space, **Views(views, spaces.obs, self.sampled).spaces()}
        self.columns, self.example = pipelines.setup(
            columns, spaces, views, trial_input, model is None
        )
        self.trial_input = trial_input._replace(stages=pipelines.stages)
        stacked = [v.path for v in views.values() if v.column == "obs" and 0 in v.shifts]
        self.pointing = pipelines.pointing
        if self.pointing:  # no weight may depend on how many items there can be
            self.actions.pointers = self.pointing.sets
            stacked = [*(path for path in stacked if not self._points_under(path)), (MASK,)]
        sequences: dict[str, bool] = {}  # each that the model reads: whether its order counts
        encoders: list[Encoder] = []
        compact = any(isinstance(x, ObserveId) and x.compact for x in pipelines.env_to_module)
        ids, codes = len(trial_input.agents) * compact, trial_input.model_version > 1
        by_connector = any(isinstance(x, NormalizeObservations) for x in pipelines.env_to_module)
        standardize = algorithm.normalize_obs is None and not by_connector

        def ordered(path: Path) -> bool:
            counts = ordered_obs is True or dotted(path) in (ordered_obs or ())
            return sequences.setdefault(dotted(path), counts)

        def encoder(default: Any = None) -> Encoder:
            actions: Any = spaces.actions.space
            module = default if model is None else model
            if module is not None and (self.pointing or ordered_obs):
                raise UsageError("pointer= and ordered_obs= need the default model, not model=.")
            encoders.append(
                LeafEncoder(self.columns, stacked, views, ordered, None, codes, ids, standardize)
                if module is None
                else CustomEncoder(module, self.columns, actions, self.example, ids, standardize)
            )
            return encoders[-1]

        scales = trial_input.model_version > 3
        network = algorithm.network(
            Spec(algorithm, spaces, self.actions, encoder, state_width, self.game, scales)
        )
        method = f"{type(algorithm).__name__}.network"
        if not isinstance(network, nn.Module):
            raise UsageError(f"{method} must return a torch.nn.Module, not {network!r:.60}.")
        if model is not None and not {*encoders} & {*network.modules()}:
            raise UsageError(f"model= has no effect, since {method} does not use spec.encoder().")
        self.encoder = encoders[0] if encoders else encoder()  # for its `inputs`
        self.statistics = InputStatistics(
            self.encoder.standardizers(), self.encoder.numbers, state_width * standardize
        )
        _require_obeyed(network, method, self.actions, ordered_obs, sequences)
        self.item_encoders = [x for x in self.encoder.modules() if isinstance(x, ItemReader)]
        self._read = Layout(self.columns.get("obs") if self.item_encoders else None)
        self._texts = {i: x for i, x in changing_leaves(self._read).items() if x[1].has_text()}
        unscaled = any(isinstance(x, LeafEncoder) and x.unscaled for x in self.encoder.modules())
        if algorithm.normalize_obs and trial_input.new_run and unscaled:
            raise UsageError(
                "normalize_obs=True adds a connector that cannot reach the items of a Sequence, "
                "Graph or OneOf. Leave it out: by default, the model standardises all its inputs."
            )
        self.network = (network if own else copy_of(network)).eval()
        self.inference = Inference(algorithm, self.network, self.encoder, self.actions)
        self._as_built = outline_of(self.network)

    def _read_history(self, asked: Any) -> None:
        """What it and its sampler read besides the observation."""
        spaces, network = self.spaces, self.network
        self.views, self.state_size = (
            dict(self.recipe.views),
            int(getattr(network, "state_size", 0)),
        )
        if self.state_size:
            self.outputs = {STATE_OUT: gym_spaces.Box(-np.inf, np.inf, (self.state_size,))}
            self.views[STATE_IN] = View(STATE_OUT, shift=-1)
        self.reader = Views(self.views, spaces.obs, self.sampled, self.outputs)
        for name in asked.views.keys() & self.views.keys():
            raise UsageError(f"The sampler and the trainer both have a view {name!r}. Rename one.")
        self.batch_views = Views(self.views | asked.views, spaces.obs, self.sampled, self.outputs)
        self.initial_state = self.inference.initial_state
        self._stores_state = self.initial_state and ACTOR_STATE in asked.columns
        self.history = max(self.batch_views.history, bool(self.initial_state))
        self.identity = tuple(name for name in IDENTITY if name in asked.columns)
        self._positions = {agent: place for place, agent in enumerate(self.trial_input.agents)}
        self._simulations: int | None = None
        self._simulator: seams.Simulator | None = None
        if self.game and (self.views or any(getattr(self.pipelines, place) for place in LISTS)):
            raise UsageError(
                f"{type(self.algorithm).__name__} searches positions and rewards as the game "
                "gives them. It takes no views, no recurrent model and no connectors."
            )

    @property
    def remembers(self) -> bool:
        return bool(self.views or self.initial_state or {"t", "tick"} & {*self.identity})

    def _points_under(self, path: Path) -> bool:
        return any(each[: len(path)] == path for each in self.actions.pointers.values())

    def reward_scale(self) -> float:
        """What `NormalizeRewards` has divided the rewards by."""
        normalizers = [x for x in self.pipelines.learner if isinstance(x, NormalizeRewards)]
        return self.stored_scale or math.prod(each.scale for each in normalizers)

    def takes(self, spaces: AgentSpaces) -> bool:
        """Whether its weights suit `spaces`. A pointer and its masks may have any size."""
        fits = self.spaces.fits(spaces)
        return fits or (bool(self.pointing) and seams.takes_other_sizes(self, spaces))

    def resized(self, spaces: AgentSpaces) -> Policy:
        """Itself, or a copy for other `spaces` that it `takes`."""
        if self.spaces.fits(spaces):
            return self
        trial_input = self.trial_input._replace(new_run=False, stages=())
        other = Policy(self.name, spaces, self.recipe, trial_input, state_width=self.state_width)
        other.set_state(self.get_state())
        return other

    def untrained_copy(self, **settings: Any) -> Policy:
        """One on the CPU that shares nothing. `settings` change the algorithm, for a trial."""
        recipe, trial_input = self.recipe, self.trial_input._replace(new_run=False)
        if settings:
            algorithm = type(self.algorithm)(**dict(self.algorithm) | settings)._as_if_given(())
            recipe = recipe.model_copy(update={"algorithm": algorithm, "learner": []})
        other = Policy(
            self.name,
            self.spaces,
            recipe,
            trial_input,
            state_width=self.state_width,
            game=self.game,
        )
        other.inference.place(CPU)
        return other

    def variant(self, name: str, explore: bool, simulations: int | None = None) -> Policy:
        """An actor with a log of its own that shares this one's live weights and connectors.

        It searches only if it is given `simulations`.
        """
        other = copy.copy(self)
        other.name, other.explore = name, explore
        other._trains, other._simulations = False, simulations
        return other

    def playing_in(self, envs: Envs) -> Policy:
        if not (self.game and (self._trains or self._simulations)):
            return self
        other = copy.copy(self)
        other._simulator = seams.simulator_of(envs)
        return other

    def can_be_compiled(self) -> bool:
        """Only code that is declared pure, and that nobody has altered, is ever frozen."""
        pipelines, network = self.pipelines, self.network
        plain = self.algorithm._has_pure_actor() and self.encoder.weightless
        plain = plain and not (self.remembers or self.identity or self.game or self.actions.staged)
        plain = plain and all(map(is_shipped, pipelines.env_to_module + pipelines.module_to_env))
        plain = plain and outline_of(network) == self._as_built and self.inference.device == CPU
        return plain and not any(map(hooked, network.modules()))

    def compiled(self, log: Log, count: int) -> Any:
        if log.noise_seed and self.can_be_compiled():
            with suppress(Exception):  # it acts as before, at the same speed
                return seams.CompiledActor(self, log, count)
        return None

    def search(self, positions: seams.Positions, rng: Any, simulations: int) -> seams.SearchResult:
        return seams.network_search(
            self.inference, self.game, positions, simulations, rng, self.explore
        )

    def see(self, log: Log, rows: Array) -> Arrays:
        """What the model reads at `rows`."""
        seen = observed(log, rows, self.reader)
        if self.pipelines.env_to_module:
            seen["agent_id"] = log.agent_id(rows)
        seen = self.pipelines.for_model(seen)
        return seen | self.identify(log, rows, self.identity) if self.identity else seen

    def identify(self, log: Log, rows: Array, names: Sequence[str]) -> Arrays:
        """Columns [N] that say whose `rows` are. Those of one environment act as one group."""
        envs = log.rows["order"][rows] >> 32
        found = {"env": envs, GROUP: envs, "t": log.t[rows], "tick": log.tick[rows]}
        if "agent" in names:
            codes, places = np.unique(log.rows["agent"][rows], return_inverse=True)
            agents = log.ids.values[codes]
            for agent in (agent for agent in agents if not self.is_declared(agent)):
                raise UsageError(
                    f"Policy {self.name!r} reads the column 'agent', so the environment must "
                    f"declare {agent!r} among its possible_agents."
                )
            positions = [self._positions.get(x, self._positions.get(str(x))) for x in agents]
            found["agent"] = np.array(positions, np.int64)[places]
        return {name: found[name] for name in names}

    def is_declared(self, agent: Any) -> bool:
        return agent in self._positions or str(agent) in self._positions

    def _decision(self, log: Log, rows: Array, seen: Arrays, rng: Any, explore: bool) -> Decision:
        decision = Decision(self.inference, seen, len(rows), rng, explore, self.scheduled)
        if self.initial_state:
            decision._actor_state = self.initial_state.read(log, rows)
        return decision

    def greedy_decision(self, log: Log, rows: Array, rng: Any) -> Decision:
        return self._decision(log, rows, self.see(log, rows), rng, False)

    def recall(self, log: Log, steps: Array) -> None:
        """Give recorded `steps` the states that its recurrent network would have had."""
        log.extras[STATE_OUT] = np.zeros((log.capacity, self.state_size), np.float32)
        rows = steps[log.t[steps] == 0]
        while len(rows):
            log.extras[STATE_OUT][rows] = self.inference.outputs(self.see(log, rows))[1]
            rows = log.next[rows][log.status[log.next[rows]] == CLOSED]

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        seen = self.see(log, rows)
        decision = self._decision(log, rows, seen, rng, self.explore)
        if log.noise_seed:
            decision._noise = Noise(log.noise_seed, log.rows, rows)
        if self._simulator:
            envs, counts = np.divmod(log.rows["order"][rows], 1 << 32)
            positions = seams.Positions(self._simulator, self._simulator.live(envs))
            search = functools.partial(self.search, positions, rng)
            if self._simulations is not None:
                moves = [search(self._simulations).action]
                return Choice(moves, moves, {})
            decision.games = seams.Games(counts * MOST_ENVS + envs, log.tick[rows], search)
        self._check(log, rows, seen)
        sampled, extras = decision._made()
        if self.spaces.masks.tables:
            self._check(log, rows, seen, sampled)
        sent = self.to_env(sampled, seen)
        if first := self.initial_state:  # last, so that a call that is refused changes nothing
            if self._stores_state and self._trains:
                extras |= first.as_columns(first.read(log, rows))
            first.write(log, rows, decision._next_actor_state)
        return Choice(sampled, sent, extras)

    def _check(self, log: Log, rows: Array, seen: Arrays, actions: Any = None) -> None:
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
        if not (self.pointing and len(rows)):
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
        if not (own and len(rows)):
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
        return self._decision(log, rows, seen, rng, False)._probabilities()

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

    def to_env(self, sampled: list[Array], seen: Arrays) -> list[Array]:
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
        statistics = {"statistics": self.statistics.get_state()} if self.statistics.all else {}
        return statistics | {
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
        if self.statistics.all:
            self.statistics.set_state(state["statistics"])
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
    if code.pointers and not any(isinstance(each, BatchHead) for each in network.modules()):
        raise UsageError(f"pointer= has no effect, since {method} does not use tk.Network.")
    if ordered and not sequences:
        raise UsageError("ordered_obs= has no effect, since the model reads no Sequence.")
    for name in () if isinstance(ordered, bool) else set(ordered) - sequences.keys():
        hint = suggest(name, filter(None, sequences)) if any(sequences) else "Give True."
        raise UsageError(
            f"ordered_obs names {name!r}, but the model reads no such Sequence. {hint}"
        )
