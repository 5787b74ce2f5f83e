"""The networks: an encoder, an optional LSTM, and MLP heads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor, nn

from everyturn.connectors.actions import bounded
from everyturn.errors import UsageError
from everyturn.experience.batch import Batch
from everyturn.experience.columns import STATE_IN
from everyturn.models.distributions import (
    HALF_LOG_TAU,
    ActionCode,
    draw_picks,
    draw_reals,
    log_sum_exp,
    normal_logp,
    squash,
)
from everyturn.models.encoders import Encoder, as_tensors
from everyturn.models.layers import MLP, require_modest
from everyturn.spaces.layout import Array, leaf_name, tree_map


class Body(NamedTuple):
    """What every network is made from."""

    encoder: Encoder
    actions: ActionCode
    hidden: Sequence[int]
    activation: str


class Network(nn.Module):
    """`actor` maps features to the `outputs` from which `choose` takes an action."""

    def __init__(self, body: Body, outputs: int, gain: float, lstm: int = 0) -> None:
        super().__init__()
        self.encoder, self.actions = body.encoder, body.actions
        if lstm and self.encoder.state_size:
            raise UsageError("The model has a state of its own, so it takes no lstm=.")
        weights = 4 * lstm * (self.encoder.width + lstm)
        require_modest(weights, f"An LSTM of width {lstm:,}", "Choose a smaller lstm=.")
        self.lstm = nn.LSTM(self.encoder.width, lstm) if lstm else None
        self.state_size = 2 * lstm + self.encoder.state_size
        self.width = self.encoder.width + lstm
        self.actor = MLP([self.width, *body.hidden, outputs], body.activation, gain)
        self.device = torch.device("cpu")
        self.epsilon = 0.0  # how often an exploring off-policy network acts at random
        self._in_numpy = self.encoder.weightless and not lstm
        # Plain attributes, since looking up a submodule costs as much as a small layer.
        self.__dict__.update(encoder=self.encoder, actor=self.actor)

    def place(self, device: torch.device) -> None:
        self.to(device)
        self.device = device
        self._in_numpy = self.encoder.weightless and not self.state_size and device.type == "cpu"

    def unroll(self, inputs: Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features [T * B, width] of B sequences, step by step, and their last state.

        The rows of `inputs` are ordered by step, then by sequence. `state` is [B, state_size].
        """
        count = state.shape[0]
        if self.lstm is not None:
            features = self.encoder(inputs)
            first = tuple(part.contiguous() for part in state[None].chunk(2, dim=2))
            outputs, last = self.lstm(features.reshape(-1, count, self.encoder.width), first)
            return torch.cat([features, outputs.flatten(0, 1)], dim=1), torch.cat(last, dim=2)[0]
        length = len(optree.tree_leaves(inputs)[0]) // count  # type: ignore[arg-type]
        steps = tree_map(lambda leaf: leaf.reshape(length, count, *leaf.shape[1:]), inputs)
        found = []
        for t in range(length):
            step = tree_map(lambda leaf, t=t: leaf[t], steps)
            features, state = self.encoder(step | {STATE_IN: state})
            found.append(features)
        return torch.cat(found), state

    def features(self, inputs: Batch, state: Tensor | None = None) -> Tensor:
        return self.encoder(inputs) if state is None else self.unroll(inputs, state)[0]

    def forward(self, inputs: Batch, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The outputs [N, ...] for one step of N agents, and their next state."""
        if state is None:
            return self.actor(self.encoder(inputs)), None
        features, state = self.unroll(inputs, state)
        return self.actor(features), state

    def infer(self, seen: Batch) -> tuple[Array, Array | None]:
        """`forward`, from arrays to arrays."""
        inputs = self.encoder.prepare(seen)
        if self._in_numpy:
            return self.actor.in_numpy(inputs["flat"]), None
        with torch.no_grad():
            state = as_tensors(seen[STATE_IN], self.device) if self.state_size else None
            outputs, state = self.forward(as_tensors(inputs, self.device), state)
        return outputs.cpu().numpy(), None if state is None else state.cpu().numpy()

    def choose(self, outputs: Array, legal: Any, rng: Any) -> tuple[Any, Any, Array]:
        """Picks, reals and their log-probability [N]. Greedy where `rng` is None."""
        raise NotImplementedError

    def probabilities(self, outputs: Array, legal: Any) -> Array:
        """[N, n], for one discrete choice."""
        raise NotImplementedError


class StochasticNetwork(Network):
    """A categorical distribution per discrete entry and a normal one per Box entry."""

    def __init__(self, body: Body, lstm: int, log_std: float) -> None:
        super().__init__(body, body.actions.logits + body.actions.reals, 0.01, lstm)
        if self.actions.reals:
            self.log_std = nn.Parameter(torch.full((self.actions.reals,), log_std))

    def choose(self, outputs: Array, legal: Any, rng: Any) -> tuple[Any, Any, Array]:
        code = self.actions
        picks = reals = None
        logp: Any = 0
        if code.logits:
            picks, logp = draw_picks(code.by_choice(outputs[:, : code.logits], legal), rng)
        if code.reals:
            log_std = self.log_std.detach().cpu().numpy()
            reals, density = draw_reals(outputs[:, code.logits :], log_std, rng)
            logp = logp + density
        return picks, reals, logp if outputs.size else np.zeros(len(outputs))

    def probabilities(self, outputs: Array, legal: Any) -> Array:
        logits = self.actions.by_choice(outputs, legal)[:, 0].astype(float)
        return np.exp(logits - log_sum_exp(logits)[:, None])

    def judge(self, features: Tensor, batch: Batch) -> tuple[Tensor, Callable[[], Tensor]]:
        """The log-probabilities [N] of the batch's actions, and a function for entropies [N]."""
        code, outputs = self.actions, self.actor(features)
        logp: Any = None if code.logits or code.reals else outputs.sum(1)  # no choice: zeros
        if code.logits:
            logits = outputs[:, : code.logits] if code.reals else outputs
            every = code.by_choice(logits, batch.get("legal")).log_softmax(2)
            logp = every.gather(2, batch["picks"].unsqueeze(2))
            logp = logp.view(-1) if len(code.counts) == 1 else logp.sum((1, 2))
        if code.reals:
            noise = (batch["reals"] - outputs[:, code.logits :]) * (-self.log_std).exp()
            density = normal_logp(noise, self.log_std)
            logp = density if logp is None else logp + density

        def entropy() -> Tensor:
            parts = [-(every.exp() * every).sum((1, 2))] if code.logits else []
            if code.reals:
                parts.append((self.log_std + (0.5 + HALF_LOG_TAU)).sum().expand_as(logp))
            return sum(parts[1:], parts[0]) if parts else logp

        return logp, entropy


class ActorCritic(StochasticNetwork):
    """The critic also reads a global state of `state_width` entries, if that is not 0.

    It predicts returns in units of their running deviation, so that no scale of rewards needs
    settings of its own (van Hasselt et al. 2016).
    """

    def __init__(self, body: Body, lstm: int, log_std: float, state_width: int) -> None:
        super().__init__(body, lstm, log_std)
        self.critic = MLP([self.width + state_width, *body.hidden, 1], body.activation, 0.1)
        self.return_moments: Tensor  # the mean and deviation; 0 until the first returns
        self.register_buffer("return_moments", torch.zeros(2))

    def value(self, features: Tensor, global_state: Tensor | None) -> Tensor:
        """[N], in the critic's units."""
        inputs = features if global_state is None else torch.cat([features, global_state], dim=1)
        return self.critic(inputs).squeeze(1)

    def units(self) -> tuple[float, float]:
        """The return that the critic calls 0, and how much it calls 1."""
        mean, deviation = self.return_moments.tolist()
        return mean, deviation

    @torch.no_grad()
    def adapt_units(self, returns: Array) -> None:
        """Move the units toward those of `returns`, without changing any prediction."""
        mean, deviation = self.units()
        share, gap = 0.1 if deviation else 1.0, float(returns.mean()) - mean
        variance = (1 - share) * (deviation**2 + share * gap**2) + share * float(returns.var())
        new_mean, new_deviation = mean + share * gap, max(variance**0.5, 1e-4)
        if deviation:
            weight, bias = self.critic.tensors()[-2:]
            weight.mul_(deviation / new_deviation)
            bias.mul_(deviation).add_(mean - new_mean).div_(new_deviation)
        self.return_moments.copy_(torch.tensor([new_mean, new_deviation]))


class QNetwork(Network):
    """A value per action. With `dueling`, the last output is the value of the observation."""

    def __init__(self, body: Body, dueling: bool) -> None:
        if body.actions.reals or len(body.actions.counts) != 1:
            raise UsageError(
                f"DQN needs one Discrete action, not {body.actions.env_layout.space}. "
                "PPO takes any action space, and SAC bounded Boxes."
            )
        super().__init__(body, body.actions.logits + dueling, 0.1)
        self.dueling = dueling

    def q(self, inputs: Batch) -> Tensor:
        """[N, n]."""
        outputs = self.actor(self.encoder(inputs))
        if not self.dueling:
            return outputs
        gains, value = outputs.split([self.actions.logits, 1], dim=1)
        return gains + (value - gains.mean(1, keepdim=True))

    def choose(self, outputs: Array, legal: Any, rng: Any) -> tuple[Any, Any, Array]:
        count = self.actions.logits
        best = picks = self.actions.by_choice(outputs[:, :count], legal).argmax(axis=2)
        if rng is None:
            return picks, None, np.zeros(len(picks))
        share = self.epsilon / (count if legal is None else legal.sum(axis=1))
        chances = rng.random(len(best))
        if min(chances.tolist()) >= self.epsilon:
            chances[:] = np.log(share + 1 - self.epsilon)
            return picks, None, chances
        drawn = self.actions.by_choice(rng.random((len(best), count)), legal).argmax(axis=2)
        picks = np.where(chances[:, None] < self.epsilon, drawn, best)
        return picks, None, np.log(share + (1 - self.epsilon) * (picks == best)[:, 0])

    def probabilities(self, outputs: Array, legal: Any) -> Array:
        return (self.choose(outputs, legal, None)[0] == np.arange(self.actions.logits)) * 1.0


class SquashedNetwork(Network):
    """A normal distribution through tanh, twin critics, and the weight of the entropy."""

    def __init__(self, body: Body, temperature: float) -> None:
        for leaf in body.actions.env_layout.leaves:
            if leaf.size and (leaf.counts is not None or not bounded(leaf.space).all()):
                raise UsageError(
                    f"SAC needs bounded Box actions, but {leaf_name('actions', leaf.path)} is "
                    f"{leaf.space}. PPO takes any action space, and DQN a Discrete one."
                )
        if not body.actions.reals:
            raise UsageError("SAC needs bounded Box actions, but the action is empty. Use PPO.")
        super().__init__(body, 2 * body.actions.reals, 0.01)
        sizes = [self.width + body.actions.reals, *body.hidden, 1]
        self.critics = MLP(sizes, body.activation, 0.1, copies=2)
        self.log_temperature = nn.Parameter(torch.tensor(temperature).log())

    def q(self, features: Tensor, reals: Tensor, frozen: bool = False) -> Tensor:
        """[2, N]."""
        return self.critics(torch.cat([features, reals], dim=1), frozen).squeeze(2)

    def draw(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions [N, D] for standard normal `noise`, and their log-density [N]."""
        mean, log_std = self.actor(features).chunk(2, dim=1)
        log_std = log_std.clamp(*_LOG_STD)
        return squash(torch.addcmul(mean, log_std.exp(), noise), normal_logp(noise, log_std))

    def choose(self, outputs: Array, legal: Any, rng: Any) -> tuple[Any, Any, Array]:
        count = self.actions.reals
        if rng is not None and self.epsilon:
            reals = rng.uniform(-1, 1, (len(outputs), count))
            return None, reals, np.full(len(outputs), -count * np.log(2))
        log_std = np.minimum(np.maximum(outputs[:, count:], _LOG_STD[0]), _LOG_STD[1])
        return None, *squash(*draw_reals(outputs[:, :count], log_std, rng))


_LOG_STD = -10.0, 2.0
