"""What an algorithm's actor is asked, and the usual ways to answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core import seams
from everyturn.core.experience.actor_states import InitialState
from everyturn.core.experience.columns import ACTOR_STATE, IDENTITY, LOGP, STATE_IN, STATE_OUT
from everyturn.core.experience.views import RESERVED
from everyturn.core.models.actions import CONTINUOUS, DISCRETE, ILLEGAL, ActionCode
from everyturn.core.models.batches import CPU, Batch, MethodError, as_tensors
from everyturn.core.models.distributions import (
    Distribution,
    draw_discrete,
    draw_normal,
    log_sum_exp,
    squashed,
)
from everyturn.core.models.encoders import Encoder
from everyturn.core.models.modules import array_of
from everyturn.core.models.networks import SoleMlp, StochasticNetwork
from everyturn.core.spaces.layout import Array, Tree, tree_map
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError

# `discrete` [N, K] and `continuous` [N, D], as far as the action has them, and any other columns.
Chosen: TypeAlias = dict[str, Any]
TAKEN = {*RESERVED, "inputs", "continues", "noise", STATE_IN, STATE_OUT} - {LOGP}
_BESIDE_INPUTS = (MASK, STATE_IN, *IDENTITY)


class Inference:
    """Runs a network on what some agents have seen, from arrays to arrays."""

    tracing = False  # whether the arrays are stand-ins, which have no values
    in_numpy = True  # whether a plain MLP may run there
    compile: bool | None = None  # the trainer's setting, for search

    def __init__(
        self, algorithm: Any, network: nn.Module, encoder: Encoder, actions: ActionCode
    ) -> None:
        self.algorithm, self.name, self.network = algorithm, type(algorithm).__name__, network
        self.encoder, self.actions, self.device = encoder, actions, CPU
        self.dtypes: dict[str, np.dtype[Any]] = {LOGP: np.dtype(np.float32)}  # of stored columns
        self.recurrent = bool(getattr(network, "state_size", 0))
        self._sole_mlp = SoleMlp(network)
        first = algorithm.initial_state(network)
        self.initial_state = None if first is None else InitialState(tree_map(self.array, first))
        self.actor: Callable[[Decision], Chosen] = algorithm.actor(network)
        if not callable(self.actor):
            raise UsageError(f"{self.name}.actor must return a function, not {self.actor!r:.60}.")

    def place(self, device: torch.device) -> None:
        device = torch.empty(0, device=device).device  # with its index
        for part in self.network.modules():  # moving a shared LSTM again would repack its weights
            if any(x.device != device for x in [*part.parameters(False), *part.buffers(False)]):
                part._apply(lambda x: x.to(device), recurse=False)
        self.device = device

    def tensors(self, arrays: Tree) -> Tree:
        return as_tensors(arrays, self.device)

    def array(self, values: Any) -> Any:
        return array_of(values) if isinstance(values, Tensor) else np.asarray(values)

    def batch(self, seen: Mapping[str, Any]) -> Batch:
        arrays = {name: seen[name] for name in _BESIDE_INPUTS if name in seen}
        return Batch(self.tensors(arrays | {"inputs": self.encoder.inputs(seen)}))  # type: ignore[arg-type]

    def outputs(self, seen: Any) -> tuple[Array, Array | None]:
        """What the network gives for one step of N agents, and their next state."""
        head = self._sole_mlp.now() if self.in_numpy else None
        if head and (found := head.in_numpy(self.encoder.inputs(seen)["flat"])) is not None:
            return found, None
        with torch.no_grad():
            outputs = self.network(batch := self.batch(seen))
        if not isinstance(outputs, Tensor):
            raise MethodError(f"read outputs, but the network gave {outputs!r:.60}, not a tensor.")
        return self.array(outputs), self.array(batch[STATE_OUT]) if self.recurrent else None


class Decision:
    """The input of an actor: N agents that must act now.

    An actor reads `outputs` in NumPy, or `batch` in torch. `mask` is the action mask [N, logits],
    or None. If `explore` is false, the actor must return its greedy action. `scheduled` has the
    current value of each schedule. `sample`, `epsilon_greedy` and `uniform` obey the mask, and
    return actions with their `action_logp`. `games` is None, except in training with `search=True`.
    """

    games: seams.Games | None = None
    _outputs: Any = None
    _recurrent_state: Any = None  # of a recurrent network, after this step
    _actor_state: Any = None
    _next_actor_state: Any = None  # its leaves, as the actor returned them
    _logits: Any = None
    _values: Any = None  # that `epsilon_greedy` got, as [N, K, widest]
    _drawn: Mapping[str, Any] = {}  # by the methods below, so it needs no check

    def __init__(
        self,
        inference: Inference,
        seen: Mapping[str, Any],
        rows: int,
        rng: Any,
        explore: bool,
        scheduled: Mapping[str, float],
    ) -> None:
        self._inference, self._seen, self._rows, self.mask = inference, seen, rows, seen.get(MASK)
        self.rng: np.random.Generator = rng
        self.explore, self.scheduled = explore, scheduled
        self._noise = rng  # for the methods below

    def __len__(self) -> int:
        return self._rows

    @property
    def outputs(self) -> Array:
        """The network's outputs [N, ...], as a NumPy array."""
        if self._outputs is None:
            self._outputs, self._recurrent_state = self._inference.outputs(self._seen)
        return self._outputs

    @property
    def state(self) -> Tree:
        """What the actor returned as `state` at each agent's last step, as arrays [N, ...]."""
        if not (first := self._inference.initial_state):
            raise MethodError("read decision.state, but initial_state gives None.")
        return first.repeated(self._rows) if self._actor_state is None else self._actor_state

    @property
    def batch(self) -> Batch:
        """The tensors that the network reads: `inputs`, and any `action_mask` and `state_in`.

        It also has those of `env`, `agent`, `t`, `tick` and `group` that `data` asks for.
        """
        return self._inference.batch(self._seen)

    def sample(self, outputs: Array, log_std: Any = None, squash: bool = False) -> Chosen:
        """Sample from `Distribution(actions, outputs, mask, log_std)`.

        If `explore` is false, return its mode. With `squash`, Box entries go through tanh.
        """
        inference, rng = self._inference, self._noise if self.explore else None
        code, chosen, log_prob = inference.actions, {}, None
        if outputs.shape != (self._rows, code.logits + code.continuous):
            raise self._misshapen("gave sample outputs", outputs, code.logits + code.continuous)
        if code.staged:
            if outputs is not self._outputs or squash:
                raise MethodError(
                    "must sample from decision.outputs itself, for dependent actions."
                )
            drawn, joint = seams.draw_in_stages(inference.network, self.batch, rng and self.rng)
            chosen = {name: inference.array(each) for name, each in drawn.items()}
            return self._as_drawn(chosen, None if inference.tracing else inference.array(joint))
        if code.logits:
            logits = self._logits = code.by_choice(outputs[:, : code.logits], self.mask)
            if inference.tracing:
                chosen[DISCRETE] = logits.argmax(2)
            else:
                chosen[DISCRETE], log_prob = draw_discrete(logits, rng)
        if code.continuous:
            if log_std is None:
                raise MethodError("gave sample no log_std, which Box actions need.")
            mean = outputs[:, code.logits :]
            if inference.tracing:
                chosen[CONTINUOUS] = np.tanh(mean) if squash else mean
            else:
                normal = draw_normal(mean, inference.array(log_std), rng)
                chosen[CONTINUOUS], density = squashed(*normal) if squash else normal
                log_prob = density if log_prob is None else log_prob + density
        return self._as_drawn(chosen, log_prob)

    def epsilon_greedy(self, values: Any, epsilon: float) -> Chosen:
        """Return the legal options with the highest of `values` [N, logits], an array or a tensor.

        When exploring, each discrete entry takes a random legal option with probability `epsilon`.
        """
        code, mask = self._inference.actions, self.mask
        if isinstance(values, Tensor):
            values = self._inference.array(values)
        if values.shape != (self._rows, code.logits) or not code.logits:
            raise self._misshapen("gave epsilon_greedy values", values, code.logits)
        self._values = code.by_choice(values, mask)
        drawn = best = self._values.argmax(2)
        if not self.explore:
            return self._as_drawn({DISCRETE: best}, None)
        epsilon = min(epsilon, 1.0) if type(epsilon) is float else np.minimum(epsilon, 1.0)
        chances, options = self._noise.random(best.shape), np.array(code.counts)
        if type(chances) is not np.ndarray or (chances < epsilon).any():
            drawn = code.by_choice(self._noise.random(values.shape), mask).argmax(axis=2)
            drawn = np.where(chances < epsilon, drawn, best)
        if mask is not None:
            options = (code.by_choice(np.zeros(values.shape, np.float32), mask) == 0).sum(axis=2)
        chances = epsilon / options + (1 - epsilon) * (drawn == best)
        return self._as_drawn({DISCRETE: drawn}, np.log(chances).sum(axis=1))

    def uniform(self) -> Chosen:
        """Return a uniformly random legal action. Box entries are uniform from -1 to 1."""
        code, chosen = self._inference.actions, {}
        if code.masks.tables:
            raise MethodError("called uniform, which does not obey a mask that depends on a part.")
        log_prob = np.full(self._rows, -code.continuous * np.log(2))
        if code.logits:
            logits = code.by_choice(np.zeros((self._rows, code.logits), np.float32), self.mask)
            chosen[DISCRETE], chance = draw_discrete(logits, self._noise)
            log_prob = log_prob + chance
        if code.continuous:
            chosen[CONTINUOUS] = self._noise.uniform(-1, 1, (self._rows, code.continuous))
        return self._as_drawn(chosen, log_prob)

    def _as_drawn(self, chosen: Chosen, log_prob: Array | None) -> Chosen:
        chosen[LOGP] = np.zeros(self._rows) if log_prob is None else log_prob
        self._drawn = chosen
        return chosen.copy()

    def _made(self) -> tuple[list[Array], dict[str, Array]]:
        """Ask the actor. Returns one array per leaf of the action, and the other columns."""
        inference = self._inference
        try:
            chosen = inference.actor(self)
            if not isinstance(chosen, dict):
                raise MethodError(f"must give a dict of columns, not {chosen!r:.60}.")
            if inference.initial_state:
                chosen = self._without_state(chosen, inference.initial_state)
            extras, drawn = chosen.copy(), self._drawn
            for name, values in chosen.items():
                if name not in drawn or values is not drawn[name]:
                    extras[name] = self._checked(name, values)
            code = inference.actions
            discrete, continuous = extras.pop(DISCRETE, None), extras.pop(CONTINUOUS, None)
            if (code.logits and discrete is None) or (code.continuous and continuous is None):
                lacking = DISCRETE if code.logits and discrete is None else CONTINUOUS
                raise MethodError(f"gave no {lacking!r}, which {code.env_layout.space} needs.")
            if inference.recurrent and self.outputs is not None:
                extras[STATE_OUT] = self._recurrent_state
        except MethodError as error:
            raise error.within(inference.name, "actor") from None
        return code.columns(discrete, continuous, self._rows), extras

    def _without_state(self, chosen: Chosen, first: InitialState) -> Chosen:
        if ACTOR_STATE not in chosen:
            raise MethodError(f"gave no {ACTOR_STATE!r}, which an actor with initial_state must.")
        state = tree_map(self._inference.array, (chosen := chosen.copy()).pop(ACTOR_STATE))
        try:
            self._next_actor_state = first.leaves_of(state, self._rows)
        except ValueError as error:
            raise MethodError(f"gave a state that is unlike initial_state: {error}.") from None
        return chosen

    def _checked(self, name: str, values: Any) -> Array:
        code, values = self._inference.actions, self._inference.array(values)
        if name in TAKEN or name.startswith("new_"):
            raise MethodError(f"gave the column {name!r}, whose name is taken. Choose another.")
        if name not in (DISCRETE, CONTINUOUS):
            if values.shape[:1] != (self._rows,) or (name == LOGP and values.ndim != 1):
                raise self._misshapen(f"gave {name!r}", values, *() if name == LOGP else ["..."])
            if self.explore and not self._inference.tracing:
                first = self._inference.dtypes.setdefault(name, values.dtype)
                rule: Any = "safe" if first.kind in "SU" else "same_kind"
                if first != values.dtype and not np.can_cast(values.dtype, first, rule):
                    raise MethodError(
                        f"gave {name!r} as {values.dtype}, which its column of {first} cannot "
                        "hold. Give it one dtype from the first step on."
                    )
            return values
        width = len(code.counts) if name == DISCRETE else code.continuous
        values = values[:, None] if values.ndim == 1 and width == 1 else values
        if values.shape != (self._rows, width):
            raise self._misshapen(f"gave {name!r}", values, width)
        if name == DISCRETE and not self._inference.tracing:
            if values.dtype.kind not in "iu" or ((values < 0) | (values >= code.counts)).any():
                raise MethodError(
                    f"gave {name!r} as {values.tolist()!s:.60}, not as indices below {code.counts}."
                )
            if self.mask is not None:
                legal = code.masks.given(self.mask, values)[0]
                allowed = code.by_choice(np.zeros(legal.shape), legal)
                if (np.take_along_axis(allowed, values[:, :, None], 2) == ILLEGAL).any():
                    raise MethodError("chose an action that decision.mask forbids.")
        return values

    def _misshapen(self, what: str, values: Array, *wanted: object) -> MethodError:
        shape = ", ".join(map(str, (self._rows, *wanted)))
        return MethodError(f"{what} of the shape {list(values.shape)}, where [{shape}] is needed.")

    def _probabilities(self) -> Array:
        """[N, n], for one discrete entry. An actor that draws from no distribution is certain."""
        code, sampled = self._inference.actions, self._made()[0]
        if self._logits is None:
            best = code.matrices(code.layout.join(sampled))[DISCRETE]
            return (best == np.arange(code.logits)) * 1.0
        logits = self._logits[:, 0].astype(float)
        return np.exp(logits - log_sum_exp(logits)[:, None])


def sample_policy(net: Any, decision: Decision) -> Chosen:
    """The default actor. It draws from the same distribution as a loss gets from the network."""
    code = decision._inference.actions
    if isinstance(net, StochasticNetwork) and not code.staged and _has_own_distribution(net):
        with torch.no_grad():
            policy = net.distribution(decision.batch)
        if isinstance(policy, Distribution):
            if type(policy).log_prob is not Distribution.log_prob:
                raise MethodError(f"cannot draw from a {type(policy).__name__}. Override it.")
            parts = [policy.log_probs[:, i, :count] for i, count in enumerate(code.counts)]
            outputs = torch.cat([*parts, policy.mean] if code.continuous else parts, dim=1)
            return decision.sample(decision._inference.array(outputs), policy.log_std)
    log_std = getattr(net, "log_std", None) if code.continuous else None
    return decision.sample(decision.outputs, log_std)


def _has_own_distribution(net: StochasticNetwork) -> bool:
    return getattr(net.distribution, "__func__", None) is not StochasticNetwork.distribution
