"""Gumbel AlphaZero (Danihelka et al. 2022): the network learns what search makes of it."""

import copy
from collections.abc import Callable
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from everyturn import Algorithm, UsageError
from everyturn import toolkit as tk

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly from 0 to 1


class GameNetwork(nn.Module):
    """Gives [N, actions + players]: logits, and each player's value from the mover on.

    With `tie_gamma` below 1, each player's tie value follows. The weights in `learning` are
    trained, and their moving average plays.
    """

    obs_orders: Tensor
    action_orders: Tensor
    scale: Tensor
    origin: Tensor
    extremes: Tensor

    def __init__(self, spec: tk.Spec, trunk: nn.Module, tie_gamma: float) -> None:
        super().__init__()
        game, encoder = spec.game, spec.encoder(default=trunk)
        self.tie_gamma, self.players = tie_gamma, game.num_players
        self.sizes = [spec.require_discrete(), game.num_players * (2 if tie_gamma < 1 else 1)]
        self.duel = game.zero_sum and game.num_players == 2
        self.learning = nn.Sequential(encoder, spec.head(encoder.width, sum(self.sizes)))
        self.average = copy.deepcopy(self.learning).requires_grad_(False)
        self.complete = False
        self.register_buffer("scale", torch.zeros(()))  # the largest return less `origin` so far
        self.register_buffer("origin", torch.zeros(()), persistent=tie_gamma < 1)
        # The lowest and the highest return so far, in the wrong order until there is one.
        self.register_buffer("extremes", torch.tensor([1.0, -1.0]), persistent=tie_gamma < 1)
        for name in ("obs_orders", "action_orders"):
            self.register_buffer(name, torch.tensor(getattr(game, name)), persistent=False)

    def forward(self, batch: tk.Batch) -> Tensor:
        logits, values = self.average(batch["inputs"]).split(self.sizes, dim=1)
        return torch.cat([logits, self.origin + self.scale * values.tanh()], dim=1)

    @property
    def result_range(self) -> tuple[float, float]:
        """What search measures ties against. Until returns differ, it is all that values span."""
        low, high = self.extremes.tolist()
        return (low, high) if low < high else (-self.scale.item(), self.scale.item())

    def cover(self, results: Tensor) -> None:
        known = [self.extremes] if self.extremes[0] <= self.extremes[1] else []
        results = torch.cat([results, -results if self.duel else results, *known])
        self.extremes.copy_(torch.stack(results.aminmax()))
        low, high = self.extremes
        if self.tie_gamma < 1 and low < high:  # tanh could not tell 100 from 101 if it began at 0
            self.origin.zero_().clamp_(low, high)
            self.scale.zero_()
        self.scale.clamp_(min=(self.extremes - self.origin).abs().max())

    def finish(self) -> None:
        """Copy `learning` once more, with any hooks and layers that a subclass has put on it."""
        if not self.complete:
            self.average, self.complete = copy.deepcopy(self.learning).requires_grad_(False), True

    @torch.no_grad()
    def follow(self, share: float) -> None:
        for slow, fast in zip(self.average.parameters(), self.learning.parameters(), strict=True):
            slow.lerp_(fast, share)
        for old, new in zip(self.average.buffers(), self.learning.buffers(), strict=True):
            old.copy_(new)


class AlphaZero(Algorithm):
    """Gumbel AlphaZero: self-play with search, for games that can be copied and hide nothing.

    See [its settings](settings.md#alphazero).
    """

    pure_loss = pure_actor = True

    lr: tk.Schedule = 3e-3
    gamma: tk.Share = 1.0
    """The discount factor for each move of any player. At 1, it plays for the game's own result."""
    tie_gamma: Annotated[tk.Share, tk.Fixed] = 0.98
    """A further discount for each move, which only decides between moves whose values differ by
    at most 0.5% of the range of the game's results. So the policy takes the quicker of equal wins.
    At 1, it has no such preference.
    """
    hidden: tk.Hidden = ()
    """The widths of further hidden layers, after the residual network or your `model`."""
    activation: Annotated[Literal["tanh", "relu"], tk.Needs("hidden")] = "relu"
    discount_by: Literal["env_step"] = "env_step"
    """AlphaZero applies `gamma` once for each move of any player. This setting cannot be
    changed.
    """
    normalize_obs: Literal[False] | None = None
    """Unless this is false, the residual network [standardises its inputs](units.md)."""
    normalize_rewards: Annotated[bool, tk.Needs(None)] = False
    """AlphaZero does not use `NormalizeRewards`."""
    simulations: Annotated[tk.Count, Field(ge=2, le=100_000)] = 16
    """The number of search simulations for each move of self-play."""
    random_moves: tk.Whole = 24
    """Each game of self-play opens with up to this many random moves."""
    width: Annotated[tk.Count, Field(le=65_536), tk.Fixed] = 128
    """The width of the residual network."""
    blocks: Annotated[tk.Whole, Field(le=1000), tk.Fixed] = 2
    """The number of residual blocks. Each has two layers."""
    channels: Annotated[tk.Whole, Field(le=65_536), tk.Fixed] = 0
    """Above 0, the residual blocks are 3x3 convolutions over the board, with this many channels."""
    td_lambda: tk.Share = 0.8
    """The lambda of the TD(lambda) value targets. At 1 the target is the game's result, and at 0 it
    is the value that the search found.
    """
    value_weight: tk.Positive = 3.0
    """The coefficient of the value loss."""
    weight_decay: tk.Share = 0.01
    """The weight decay, which is decoupled as in AdamW."""
    soap: bool = True
    """Whether [SOAP](toolkit.md#updates) trains the weight matrices. Adam trains the rest."""
    tau: Annotated[tk.Share, Field(gt=0)] = 0.2
    """The network that plays is a Polyak average of the network that learns. It moves this
    fraction of the way once in every `updates` updates.
    """
    batch_size: Annotated[tk.Count, Field(le=10_000_000)] = 512
    """The number of positions in each update."""
    train_every: tk.Count = 2048
    """The number of moves, summed over environments, between two rounds of learning."""
    updates: tk.Count = 16
    """The number of gradient updates in each round of learning."""
    buffer_size: tk.Count = 50_000
    """The capacity of the replay buffer, in moves."""

    def defaults_for(self, budget: int) -> dict[str, Any]:
        """A rate that falls can begin higher, and a longer run can remember more games."""
        moves = min(max(budget // 12, 50_000), 1_000_000)
        return {"lr": 8e-3, "lr_decay": True, "weight_decay": 0.1, "buffer_size": moves}

    def data(self) -> tk.Replay:
        return tk.Replay(
            search=True,
            columns=("search_policy", "search_values", "opening"),
            num_envs=256,
            whole_episodes=True,
            batch_size=self.batch_size,
            train_every=self.train_every,
            updates=self.updates,
            buffer_size=self.buffer_size,
            learning_starts=0,
        )

    def network(self, spec: tk.Spec) -> GameNetwork:
        trunk = tk.ResidualNetwork(spec.game, self.width, self.blocks, self.channels)
        net, defaults = GameNetwork(spec, trunk, self.tie_gamma), type(self).model_fields
        for name in ("width", "blocks", "channels") if trunk not in net.modules() else ():
            if getattr(self, name) != defaults[name].default:
                raise UsageError(f"{name} has no effect with model=. Leave it out.")
        return net

    def optimizer(self, net: Any) -> Any:
        adam = tk.Adam(weight_decay=self.weight_decay)
        if not self.soap:
            return adam
        trained = (x for x in net.learning.parameters() if x.requires_grad)
        matrices = [x for x in trained if x.ndim > 1 and x.dtype == torch.float32]
        peak = cast(float, self.lr)
        return [adam, tk.Soap(matrices, peak, self.weight_decay)] if matrices else adam

    def actor(self, net: Any) -> Callable[[tk.Decision], dict[str, Any]]:
        net.finish()

        def act(decision: tk.Decision) -> dict[str, Any]:
            if (games := decision.games) is None:
                return decision.sample(decision.outputs[:, : net.sizes[0]])
            found = games.search(self.simulations)
            # Search judges the positions of a random opening too, but does not move in them.
            share = games.numbers * _GOLDEN_RATIO % 1
            opening = games.lengths < (share * (self.random_moves + 1)).astype(int)
            return {
                "discrete": np.where(opening, decision.uniform()["discrete"][:, 0], found.action),
                "search_policy": found.weights,
                "search_values": np.hstack([found.values, found.tie_values])[:, : net.sizes[1]],
                "opening": opening,
            }

        return act

    def prepare(self, net: Any, batch: tk.Steps) -> dict[str, Any]:
        """`returns` has a target for each value that the network gives."""
        rewards, discounts, continues = batch["rewards"], batch["discounts"], batch["continues"]
        net.cover(tk.td_lambda(rewards, torch.zeros_like(rewards), discounts, continues, 1.0))
        values, tie_values = batch["search_values"].tensor_split([net.players], dim=1)
        returns = [self._returns(net, batch, values, rewards, discounts)]
        if self.tie_gamma < 1:  # a step's reward counts as paid in its last move, as a win is
            waits = self.tie_gamma ** (batch["durations"].to(rewards) - 1)
            # What the further discount takes from a result, it gives to the middle of all results.
            kept = (waits * self.tie_gamma).where(discounts > 0, waits)
            paid = rewards * waits + (1 - kept) * sum(net.result_range) / 2
            further = paid, discounts * waits * self.tie_gamma
            returns.append(self._returns(net, batch, tie_values, *further))
        targets = torch.cat(returns, dim=1)
        if net.origin:  # moves that were searched before it was known have values far outside
            targets.clamp_(net.origin - net.scale, net.origin + net.scale)
            targets[:, :: net.players].clamp_(*net.extremes)  # which are those of movers
        return {"returns": targets}

    def _returns(
        self, net: Any, batch: tk.Steps, searched: Tensor, rewards: Tensor, discounts: Tensor
    ) -> Tensor:
        """[N, players]. The mover's is a TD(lambda) return over the `searched` values."""
        returns, values, continues = searched.clone(), searched[:, 0], batch["continues"]
        new_values = values.roll(-1).where(continues, values)
        later = tk.td_lambda(rewards, new_values, discounts, continues, self.td_lambda)
        returns[:, 0] = values.where(batch["opening"], values.lerp(later, self.td_lambda))
        if net.duel:
            returns[:, 1] = -returns[:, 0]
        return returns

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        if update.every(self.updates):  # counted in updates, since a round may have any number
            net.follow(self.tau)
        # The rows take the game's symmetries in turn.
        seen = batch["inputs"]["obs"]["observation"]
        which = torch.arange(len(seen), device=seen.device) % len(net.obs_orders)
        seen = seen.reshape(len(seen), -1).gather(1, net.obs_orders[which]).view_as(seen)
        mask, goal = (
            batch[name].gather(1, net.action_orders[which])
            for name in ("action_mask", "search_policy")
        )
        obs = {"observation": seen, "action_mask": mask.to(torch.int8)}
        logits, values = net.learning({"obs": obs}).split(net.sizes, dim=1)
        policy_loss = -(goal * tk.masked(logits, mask).log_softmax(1)).sum(1)
        wanted = (batch["returns"] - net.origin) / net.scale.clamp(min=1e-30)
        value_loss = (values.tanh() - wanted).square().mean(1)
        total = batch.mean(policy_loss + self.value_weight * value_loss)
        return tk.Loss(total, {"policy_loss": policy_loss, "value_loss": value_loss})

    def value(self, net: Any, batch: tk.Batch) -> Tensor:
        """For the player who is to move."""
        return net(batch)[:, net.sizes[0]]
