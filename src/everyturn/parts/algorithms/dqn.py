"""Deep Q-learning (Mnih et al. 2015), with double targets and a dueling head."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field, model_validator
from torch import Tensor

from everyturn import UsageError
from everyturn import toolkit as tk

_NO_SCALE = tk.ReturnScale(active=False)


class QNetwork(tk.Network):
    """With `dueling`, the outputs are each action's advantage, and last the observation's value."""

    def __init__(self, spec: tk.Spec, dueling: bool, lstm: int) -> None:
        super().__init__(spec, spec.require_discrete(several=True) + dueling, gain=0.1, lstm=lstm)
        self.dueling, self.scale = dueling, spec.return_scale()

    def q(self, batch: tk.Batch) -> Tensor:
        """[N, n], in the rewards' units. With several entries, an action has its options' mean."""
        return self.scale(self._standard_q(batch))

    def distribution(self, batch: tk.Batch) -> tk.Distribution:
        """A sharp softmax of the values, through which another policy can teach it its choices."""
        return tk.Distribution(self.actions, 20 * self._standard_q(batch), batch.get("action_mask"))

    def _standard_q(self, batch: tk.Batch) -> Tensor:
        outputs = self(batch)
        if not self.dueling:
            return outputs
        advantages, value = outputs.split([self.actions.logits, 1], dim=1)
        if self.actions.pointers:  # options with no item must not count
            present = batch["action_mask"]
            mean = (advantages * present).sum(1, keepdim=True) / present.sum(1, True).clamp(min=1)
            return advantages + (value - mean)
        return advantages + (value - advantages.mean(1, keepdim=True))


class DQN(tk.OffPolicy):
    """Deep Q-learning, an off-policy algorithm for discrete actions, of one or several entries.

    See [its settings](settings.md#dqn).
    """

    pure_loss = pure_actor = True

    max_grad_norm: tk.Positive | None = 10.0
    batch_size: Annotated[tk.Count, Field(le=10_000_000)] = 128
    train_every: tk.Count = 4
    n_step: tk.Count = 5
    lr: tk.Schedule = 5e-4
    hidden: tk.Hidden = (128, 128)
    epsilon: tk.Schedule = ((0, 1.0), (10_000, 0.05))
    """The probability of a random legal option in epsilon-greedy exploration, for each entry of the
    action.
    """
    double: bool = True
    """If true, targets use double Q-learning: the online network picks the next action, and the
    target network values it.
    """
    dueling: Annotated[bool, tk.Fixed] = True
    """If true, the network has a dueling head, which learns the state value and the advantages of
    the actions separately.
    """
    cut_traces: bool = True
    """If true, a target looks no further than the next action that is not greedy, as in Watkins's
    Q(lambda), so the values are those of the greedy policy. If false, targets also sum the rewards
    of exploratory actions and of older policies.
    """
    target_every: tk.Count = 100
    """The number of updates between two copies of the online network to the target network."""
    lstm: Annotated[tk.Whole, Field(le=65_536), tk.Fixed] = 0
    """The hidden size of an LSTM. With 0, there is no LSTM."""
    sequence_length: Annotated[tk.Count, Field(le=65_536)] | None = None
    """Replay draws sequences of up to this many steps. By default it is 8 with `lstm`, and
    otherwise replay draws single steps. An update has `batch_size // sequence_length` sequences,
    and at least one.
    """
    burn_in: Annotated[tk.Whole, Field(le=65_536)] = 4
    """A recurrent model runs over this many steps before each sequence, to refresh its stored
    hidden state.
    """

    @model_validator(mode="before")
    @classmethod
    def _single_steps_for_hindsight(cls, given: Any) -> Any:
        return {"n_step": 1} | given if given.get("hindsight") else given

    def defaults_for(self, budget: int) -> dict[str, Any]:
        """Exploration takes a tenth of the run, and the falling rate leaves a settled policy."""
        epsilon = (0, 1.0), (max(self.learning_starts + budget // 10, 10), 0.01)
        return {"lr": 1e-3, "lr_decay": True, "epsilon": epsilon}

    def _length(self) -> int | None:
        return self.sequence_length or (8 if self.lstm else None)

    def data(self) -> tk.Replay:
        if not (length := self._length()):
            return super().data().replace(cut_traces=self.cut_traces)
        data = super().data().replace(sequence_length=length, burn_in=self.burn_in, n_step=1)
        return (
            data.replace(cut_traces=True).with_columns("action_logp") if self.cut_traces else data
        )

    def network(self, spec: tk.Spec) -> QNetwork:
        net, fields = QNetwork(spec, self.dueling, self.lstm), type(self).model_fields
        given = self.model_fields_set
        idle = not (net.state_size or "lstm" in given)
        if idle and "burn_in" in given and self.burn_in != fields["burn_in"].default:
            raise UsageError("burn_in has no effect without lstm or a recurrent model.")
        if (length := self._length()) and length < self.n_step != fields["n_step"].default:
            raise UsageError(
                f"A target ends with its sequence, so n_step={self.n_step} needs a sequence_length "
                f"of at least {self.n_step}, not {length}."
            )
        return net

    def target(self) -> tk.Polyak | tk.PeriodicCopy | None:
        return tk.PeriodicCopy(self.target_every)

    @staticmethod
    def _scale_of(net: Any) -> tk.ReturnScale:
        """A subclass's network of another kind learns in the rewards' units."""
        return net.scale if isinstance(net, QNetwork) else _NO_SCALE

    @staticmethod
    def _by_entry(net: Any, values: Tensor, batch: tk.Batch | None = None) -> Tensor:
        """[N, n] as [N, K, most options], under the mask of any `batch`."""
        values = tk.masked(values, None if batch is None else batch.get("action_mask"))
        return net.actions.by_choice(values) if isinstance(net, tk.Network) else values[:, None]

    @staticmethod
    def _value_of(actions: Tensor, values: Tensor) -> Tensor:
        """[N], for `actions` [N, K] and `values` [N, K, most options]."""
        chosen = values.gather(2, actions.unsqueeze(2))
        return chosen.view(-1) if actions.shape[1] == 1 else chosen.mean((1, 2))

    def _next_is_greedy(self, batch: tk.Batch, ranks: Tensor, sequences: int) -> Tensor:
        """[N]: whether each step's successor takes the best action by `ranks`, or nearly."""
        actions, greedy = batch["discrete"].roll(-sequences, 0), ranks.argmax(2)
        taken, top = (self._value_of(each, ranks) for each in (actions, greedy))
        logp = batch.get("action_logp", 0 * top).roll(-sequences, 0)
        return ~(actions != greedy).any(1) | tk.is_still_greedy(taken, top, logp)

    def loss(self, net: Any, batch: tk.Batch, update: tk.Update) -> tk.Loss:
        """The squared error. Huber's loss underrates rare ends, which lets the values diverge."""
        scale = self._scale_of(net)
        scale.observe(batch)
        values = self._value_of(batch["discrete"], self._by_entry(net, net.q(batch)))
        with torch.no_grad():
            later = batch.next
            new_values = update.target.q(later)
            ranks = self._by_entry(net, net.q(later) if self.double else new_values, later)
            best = self._value_of(ranks.argmax(2), self._by_entry(net, new_values))
            targets = torch.addcmul(batch["rewards"], batch["discounts"], best)
            if "continues" in batch and (length := self._length()):
                continues, count = batch["continues"], len(best) // length
                if self.cut_traces:
                    continues = continues & self._next_is_greedy(
                        batch, scale.normalize(ranks), count
                    )
                columns = batch["rewards"], best, batch["discounts"], continues
                rewards, best, discounts, continues = (x.view(length, count) for x in columns)
                n = min(self.n_step, length)
                targets = tk.n_step(rewards, best, discounts, continues, n).flatten()
        return self._squared_error(batch, values, targets, scale.deviation)

    def _squared_error(
        self, batch: tk.Batch, values: Tensor, targets: Tensor, deviation: Tensor
    ) -> tk.Loss:
        loss = batch.mean((errors := values - targets).square())
        priorities = errors / deviation if self.prioritized else None
        return tk.Loss(loss, {"loss": loss, "q": values}, priorities, deviation.square())

    def actor(self, net: Any) -> Callable[[tk.Decision], dict[str, Any]]:
        dueling = self.dueling

        def act(decision: tk.Decision) -> dict[str, Any]:
            if getattr(net.q, "__func__", None) is QNetwork.q:  # it ranks as the outputs do
                ranks = decision.outputs
                ranks = ranks[:, :-1] + ranks[:, -1:] if dueling else ranks
            else:
                ranks = net.q(decision.batch)
            return decision.epsilon_greedy(ranks, decision.scheduled["epsilon"])

        return act

    def value(self, net: Any, batch: tk.Batch) -> Tensor:
        return self._by_entry(net, net.q(batch), batch).amax(2).mean(1)

    def metrics(self, net: Any, scheduled: Mapping[str, float]) -> dict[str, float]:
        return super().metrics(net, scheduled) | {"epsilon": min(scheduled["epsilon"], 1.0)}
