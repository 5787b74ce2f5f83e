"""What an algorithm builds its network from: an encoder, an optional LSTM, and MLP heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, nn

from everyturn.core import seams
from everyturn.core.connectors.actions import bounded
from everyturn.core.experience.columns import STATE_IN, STATE_OUT
from everyturn.core.models.actions import CONTINUOUS, DISCRETE, ActionCode
from everyturn.core.models.batches import Batch
from everyturn.core.models.distributions import Distribution
from everyturn.core.models.encoders import Encoder, LeafEncoder
from everyturn.core.models.layers import MLP, BatchHead, require_modest
from everyturn.core.models.modules import dtype_of, hooked, tables_of
from everyturn.core.models.values import PopArt, ReturnScale
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import leaf_name, tree_map
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError


class Spec:
    """The spaces of one policy, with methods that build the default parts of its network.

    `state_width` is the size of the column `global_state`. It is 0 unless `data` requests that
    column.
    """

    def __init__(
        self,
        algorithm: Any,
        spaces: AgentSpaces,
        actions: ActionCode,
        encoder: Callable[[Any], Encoder],
        state_width: int,
        game: seams.GameSpec | None,
        scales_returns: bool,
    ) -> None:
        self._scales_returns = scales_returns
        self._algorithm, self._encoder, self._game = algorithm, encoder, game
        self.observation_space, self.action_space = spaces.obs.space, spaces.actions.space
        self.actions, self.state_width = actions, state_width

    @property
    def game(self) -> seams.GameSpec:
        """The players, board and symmetries of a game that is searched."""
        if self._game is None:
            name = type(self._algorithm).__name__
            raise UsageError(f"{name}.network reads spec.game, so its data needs search=True.")
        return self._game

    def encoder(self, default: nn.Module | None = None) -> Encoder:
        """Return a new module from `batch["inputs"]` to features [N, encoder.width].

        It uses the user's `model=` if there is one, or else `default`, or else the built-in
        encoder.
        """
        return self._encoder(default)

    def head(
        self,
        inputs: int,
        outputs: int,
        gain: float = 0.1,
        copies: int = 0,
        *,
        hidden: Sequence[int] | None = None,
        layer_norm: bool = False,
    ) -> MLP:
        """An MLP with the algorithm's `activation`, and by default with its `hidden`.

        `gain` scales the last layer, and `layer_norm` comes before each activation.
        """
        sizes = [inputs, *(self._algorithm.hidden if hidden is None else hidden), outputs]
        return MLP(sizes, self._activation(inputs), gain, copies, layer_norm)

    def value_head(self, inputs: int) -> PopArt:
        """Return a value head with PopArt, which predicts standardised returns [N]."""
        return PopArt([inputs, *self._algorithm.hidden], self._activation(inputs), 0.1)

    def _activation(self, inputs: int) -> str:
        """ReLU learns far more from a grid, and tanh is not misled by a quantity that runs away."""
        chosen = self._algorithm.activation
        return chosen if chosen != "auto" else "relu" if inputs > 100 else "tanh"

    def return_scale(self) -> ReturnScale:
        """Return a new module that gives a critic in replay the units of the rewards."""
        return ReturnScale(self._scales_returns)

    def require_discrete(self, several: bool = False) -> int:
        """Return the number of options. Raise an error unless the action is one Discrete.

        With `several`, it may have any number of discrete entries, whose options are added up.
        """
        entries = len(self.actions.counts)
        if self.actions.continuous or not (entries == 1 or (several and entries)):
            needed = "discrete actions" if several else "one Discrete action"
            raise UsageError(
                f"{type(self._algorithm).__name__} needs {needed}, not {self.action_space}. PPO "
                "takes any action space, and SAC any whose Boxes are bounded."
            )
        return self.actions.logits

    def require_bounded(self, discrete: bool = False) -> int:
        """Return the number D of Box entries. Raise an error unless every leaf is a bounded Box.

        With `discrete`, a leaf may also be discrete.
        """
        needs = f"{type(self._algorithm).__name__} needs bounded Box"
        needs += " or discrete actions" if discrete else " actions"
        for leaf in self.actions.env_layout.leaves:
            if leaf.size and not (bounded(leaf.space).all() if leaf.counts is None else discrete):
                raise UsageError(
                    f"{needs}, but {leaf_name('actions', leaf.path)} is {leaf.space}. PPO takes "
                    "any action space."
                )
        if not (self.actions.continuous or self.actions.logits):
            raise UsageError(f"{needs}, but the action is empty. Use PPO.")
        return self.actions.continuous


class Network(nn.Module):
    """An encoder, an LSTM of width `lstm` if that is not 0, and the head `actor`.

    Calling it on a batch gives the `outputs` [N, outputs] from which the actor chooses.
    """

    def __init__(self, spec: Spec, outputs: int, gain: float = 0.01, lstm: int = 0) -> None:
        super().__init__()
        self.encoder, self.actions = spec.encoder(), spec.actions
        if lstm and self.encoder.state_size:
            raise UsageError("The model has a state of its own, so it takes no lstm=.")
        weights = 4 * lstm * (self.encoder.width + lstm)
        require_modest(weights, f"An LSTM of width {lstm:,}", "Choose a smaller lstm=.")
        self.lstm = nn.LSTM(self.encoder.width, lstm) if lstm else None
        self.state_size = 2 * lstm + self.encoder.state_size
        self.width = self.encoder.width + lstm
        self.actor: Any
        if (self.actions.pointers or self.actions.staged) and outputs >= self.actions.logits:
            head = lambda more, width: spec.head(self.width + more, width, gain)  # noqa: E731
            self.actor = seams.ActionHead(self.actions, self.encoder, outputs, head)
        else:
            self.actor = spec.head(self.width, outputs, gain)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "outputs_from" in vars(cls):
            raise UsageError(
                f"{cls.__name__} overrides outputs_from, which acting does not call. Override "
                "forward, which both acting and outputs_from call."
            )

    def forward(self, batch: Batch) -> Tensor:
        return self._outputs(self.features(batch), batch)

    def outputs_from(self, features: Tensor, batch: Batch) -> Tensor:
        """Return `self(batch)` for less work, given the result of `self.features(batch)`.

        If `features` is detached, no gradient reaches the encoder.
        """
        if self._is_plain():
            return self._outputs(features, batch)
        if features.requires_grad:
            return self(batch)
        with self.encoder.register_forward_hook(lambda *call: tree_map(Tensor.detach, call[2])):
            return self(batch)

    def _is_plain(self) -> bool:
        """Whether calling it only applies the head to the features."""
        kind = type(self)
        return kind.forward is _FORWARD and kind.__call__ is _CALL and not hooked(self)

    def _outputs(self, features: Tensor, batch: Batch) -> Tensor:
        actor = self.actor
        return actor(features, batch) if isinstance(actor, BatchHead) else actor(features)

    def features(self, batch: Batch) -> Tensor:
        """Return the features [N, width] that the heads read.

        A recurrent network reads `state_in` and sets `state_out`, both [B, state_size]. The N rows
        are then B sequences, ordered by step and then by sequence.
        """
        if not self.state_size:
            return self.encoder(batch["inputs"])
        features, batch[STATE_OUT] = self._unroll(batch["inputs"], batch[STATE_IN])
        return features

    def _unroll(self, inputs: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        count = state.shape[0]
        if self.lstm is not None:
            features, dtype = self.encoder(inputs), dtype_of(self.lstm)
            first = tuple(part.contiguous() for part in state.to(dtype)[None].chunk(2, dim=2))
            steps = features.to(dtype).reshape(-1, count, self.encoder.width)
            outputs, last = self.lstm(steps, first)
            features = torch.cat([features, outputs.flatten(0, 1).float()], dim=1)
            return features, torch.cat(last, dim=2)[0].float()
        length = len(optree.tree_leaves(inputs)[0]) // count
        steps = tree_map(lambda leaf: leaf.reshape(length, count, *leaf.shape[1:]), inputs)
        found = []
        for t in range(length):
            step = tree_map(lambda leaf, t=t: leaf[t], steps)
            features, state = self.encoder(step | {STATE_IN: state})
            found.append(features)
        return torch.cat(found), state


_FORWARD, _CALL, _FEATURES = Network.forward, Network.__call__, Network.features


def sole_mlp(network: Any) -> MLP | None:
    """The head, if that is all that calling the network computes at this moment."""
    if not (isinstance(network, Network) and network._is_plain()) or network.state_size:
        return None
    encoder, head = network._modules.get("encoder"), network._modules.get("actor")
    if type(encoder) is not LeafEncoder or type(head) is not MLP or hooked(encoder) or hooked(head):
        return None
    plain = type(network).features is _FEATURES and "features" not in vars(network)
    return head if plain and encoder.weightless else None


class SoleMlp:
    """`sole_mlp` of a network, which it asks again only after a hook or a part has changed."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._look()

    def _look(self) -> None:
        self._head, self._modules = sole_mlp(self._network), [*self._network.modules()]
        self._attributes = [*map(vars, self._modules)]
        self._tables = tables_of(self._attributes)
        self._copies, self._marks = [*map(dict, self._tables)], self._marks_now()

    def _marks_now(self) -> list[Any]:
        return [*map(len, self._attributes), *map(type, self._modules)]

    def now(self) -> MLP | None:
        if self._tables != self._copies or self._marks_now() != self._marks:
            self._look()
        return self._head


class StochasticNetwork(Network):
    """A policy for any action space. Each Box entry has one learned `log_std`."""

    def __init__(self, spec: Spec, lstm: int = 0, log_std: float = -0.5) -> None:
        size = spec.actions.continuous
        super().__init__(spec, spec.actions.logits + size, 0.01, lstm)
        self.log_std = nn.Parameter(torch.full((size,), log_std)) if size else None

    def distribution(self, batch: Batch, features: Tensor | None = None) -> Distribution:
        """Return the masked action distribution. Pass `features` if you already computed them."""
        outputs = self(batch) if features is None else self.outputs_from(features, batch)
        code = self.actions
        taken = batch[DISCRETE if code.logits else CONTINUOUS] if code.staged else None
        return Distribution(code, outputs, batch.get(MASK), self.log_std, taken)
