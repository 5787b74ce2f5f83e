"""The batches of tensors that an algorithm's methods read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import optree
import torch
from torch import Tensor

from everyturn.core.experience.columns import STATE_IN
from everyturn.core.experience.ticks import SharedRows
from everyturn.core.models.ragged import Ragged
from everyturn.core.spaces.layout import Tree, tree_map
from everyturn.errors import UsageError

CPU = torch.device("cpu")


class MethodError(UsageError):
    """A method of an algorithm broke its contract. The message goes on from the method's name."""

    def within(self, algorithm: str, method: str) -> UsageError:
        return UsageError(f"{algorithm}.{method} {self}").with_traceback(self.__traceback__)


class Batch(dict[str, Any]):
    """Columns of N rows. `inputs` is for the encoder, and `discrete` and `continuous` are actions.

    In an update, some rows may be padding or carry importance weights, so average with `mean`.
    """

    _of_team: Collection[str] = ()  # in one of `policies`, the names of the team's columns
    _gradient_weight = 1  # among several learners
    _on_errors: Callable[[Any], None] | None = None  # takes the priorities that a loss gives

    @staticmethod
    def without_rows() -> "Batch":
        """With it, a learner takes part in the update of the others."""
        batch = Batch()
        batch._gradient_weight = 0
        return batch

    @staticmethod
    def cat(batches: Sequence[Mapping[str, Any]]) -> "Batch":
        """Return the rows of several batches with the same columns as one, without `weights`."""
        wholes = [
            Batch(each).rows(torch.arange(len(Batch(each).row_weights()))) for each in batches
        ]
        names = [name for name in wholes[0] if name != "weights"]
        return Batch({x: tree_map(_cat, *(each[x] for each in wholes)) for x in names})

    def rows(self, index: Any) -> "Batch":
        """Return a batch with the rows at `index`, which is a list of positions or a mask [N]."""
        weights = self.row_weights()
        if "places" in self or len(self.get(STATE_IN, weights)) != len(weights):
            raise MethodError("took rows of a batch of sequences or joint steps, which has none.")
        index = torch.as_tensor(index, device=weights.device)
        index = index.nonzero()[:, 0] if index.dtype is torch.bool else index.long()
        found = Batch(rows_of(dict(self), index))
        found._gradient_weight = min(self._gradient_weight, len(index))
        if "weights" in found:
            found["weights"] = found["weights"] / found["weights"].sum().clamp(min=1e-30)
        return found

    def row_weights(self) -> Tensor:
        """Return the column `weights`, or else equal weights [N] that sum to 1."""
        if "weights" in self:
            return self["weights"]
        columns: Any = [column for name, column in self.items() if not name.endswith(STATE_IN)]
        first = next(
            (x for x in optree.tree_leaves(columns) if isinstance(x, Tensor) and x.ndim), None
        )
        if first is None:
            raise MethodError("gave a batch with no tensor of rows.")
        return torch.full((len(first),), 1 / max(len(first), 1), device=first.device)

    def __missing__(self, name: str) -> Any:
        if any(name in steps for steps in self.get("policies", {}).values()):
            raise MethodError(
                f"read {name!r} of a whole team, but each member has its own. Read it in "
                "batch.policies."
            )
        if name in self._of_team:
            raise MethodError(
                f"read {name!r} of a team's members, but it belongs to the whole team. Read it in "
                "the batch that the loss gets."
            )
        raise MethodError(
            f"read the column {name!r}, but the batch has only {sorted(self)}. Ask for a column in "
            "data(), as in super().data().with_columns(...), or return it from prepare()."
        )

    def __or__(self, columns: Mapping[str, Any]) -> Self:  # type: ignore[override]
        return self._like({**self, **columns})

    def _like(self, columns: Mapping[str, Any]) -> Self:
        other = type(self)(columns)
        other.__dict__ = self.__dict__
        return other

    def mean(self, values: Tensor) -> Tensor:
        """Return the sum of `values` [N], weighted by the column `weights`."""
        try:
            return values.dot(self["weights"])
        except RuntimeError:
            if values.shape == self["weights"].shape:
                return values.float().dot(self["weights"])
            raise MethodError(
                f"gave batch.mean the shape {list(values.shape)}. It takes one number for each "
                f"row, {list(self['weights'].shape)}."
            ) from None

    @property
    def next(self) -> Self:
        """A batch of the next observations: the `new_` columns, without that prefix."""
        later = {name[4:]: column for name, column in self.items() if name[:4] == "new_"}
        if "places" not in later:  # the inputs of joint steps are in `policies`
            later["inputs"] = self["new_inputs"]
        return self._like(later)

    @property
    def policies(self) -> dict[int, "Batch"]:
        """In a batch of joint steps, the steps of each policy, by its index in `net.policies`."""
        found = {number: Batch(steps) for number, steps in self["policies"].items()}
        for steps in found.values():
            steps._of_team = self.keys()
        return found

    def by_member(self, values: Sequence[Tensor]) -> Tensor:
        """Arrange one tensor [rows, ...] for each of `policies` by team member, as [N, A, ...].

        The result is 0 for a member that does not act.
        """
        found, acting = torch.cat(list(values))[self["places"]], self["acting"]
        return found * acting.view(*acting.shape, *[1] * (found.ndim - 2))


class WithTarget:
    _target: Any

    @property
    def target(self) -> Any:
        """The target network."""
        if self._target is None:
            raise MethodError(
                "read the target network, but there is none. Return Polyak or PeriodicCopy from "
                "target()."
            )
        return self._target


class Steps(Batch, WithTarget):
    """The batch of new steps that `prepare` gets.

    `continues` is true where the next row is the same agent's next step.
    """

    scheduled: Mapping[str, float]
    _rows: Tensor  # 0 to N - 1
    _piece: int  # how many rows `map` takes at once
    _spread: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]  # over the learners
    _compiled: Callable[[Any, Batch, Tensor], Tensor | None]  # does the work of `map` if it can

    def __getitem__(self, name: str) -> Any:
        column = super().__getitem__(name)
        return column.table[column.index] if isinstance(column, SharedRows) else column

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def map(self, function: Callable[[Batch], Tensor]) -> Tensor:
        """Return `function(batch)` for all rows, in chunks that need no more memory than an update.

        With several learners, each computes a share of the rows. A method of the network is
        compiled when the loss is, if it reads only what the agents have seen.
        """
        return self._map(function, self._rows)

    def now_and_next(self, function: Callable[[Batch], Tensor]) -> tuple[Tensor, Tensor]:
        """Return `function(self)` and `function(self.next)`, such as V(s) and V(s').

        This costs about one forward pass. The second result is 0 after termination.
        """
        now, lasts = self.map(function), np.flatnonzero(~self["continues"].numpy(force=True))
        # A connector may give a terminated step a future.
        ended, discounts = (self[x].numpy(force=True)[lasts] for x in ("terminateds", "discounts"))
        has_future, later = ~ended | (discounts != 0), now.roll(-1, 0)
        ends, without = as_tensors((lasts[has_future], lasts[~has_future]), now.device)
        if len(without):
            later[without] = 0
        if len(ends):
            later[ends] = self.next._map(function, ends)
        return now, later

    def _map(self, function: Callable[[Batch], Tensor], rows: Tensor) -> Tensor:
        def in_pieces(own: Tensor) -> Tensor:
            if (compiled := self._compiled(function, self, own)) is not None:
                return compiled
            if len(own) <= self._piece:
                return function(Batch(rows_of(self, own)))
            # Results that stayed alive among the pieces' large temporaries would fragment the heap.
            found: Any = None
            for start in range(0, len(own), self._piece):
                piece = slice(start, start + self._piece)
                result = function(Batch(rows_of(self, own[piece])))
                if found is None:
                    found = result.new_empty(len(own), *result.shape[1:])
                found[piece] = result
                del result
            return found

        return self._spread(in_pieces, rows)


def as_tensors(tree: Tree, device: torch.device) -> Tree:
    """Arrays of Python objects stay as they are."""
    if isinstance(tree, dict):
        return {key: as_tensors(part, device) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(as_tensors(part, device) for part in tree)
    if isinstance(tree, SharedRows):
        tree = tree.trimmed()
        return SharedRows(*as_tensors((tree.table, tree.index), device))
    if isinstance(tree, Ragged):
        return Ragged(*as_tensors((tree.starts, tree.counts, tree.items), device))
    if tree.dtype.hasobject:
        return tree
    tensor = torch.from_numpy(tree if tree.flags.carray else tree.copy())
    return tensor if device == CPU else tensor.to(device, non_blocking=True)


def _cat(*columns: Any) -> Any:
    return torch.cat(columns) if isinstance(columns[0], Tensor) else np.concatenate(columns)


def rows_of(tree: Tree, index: Tensor) -> Tree:
    """The rows `index` of nested tensors."""
    if isinstance(tree, Tensor):
        return tree.index_select(0, index)
    if isinstance(tree, SharedRows):
        return rows_of(tree.table, rows_of(tree.index, index))
    if isinstance(tree, dict):
        return {key: rows_of(part, index) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(rows_of(part, index) for part in tree)
    return tree[index.cpu().numpy()]
