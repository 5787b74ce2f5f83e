"""One update: loss, gradient, clipping, optimizers and target, as a pure function of tensors."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core import seams
from everyturn.core.learning.algorithm import Algorithm, Loss, PeriodicCopy, Polyak, Update
from everyturn.core.learning.optimizers import (
    Adam,
    AdamStepper,
    OptimizerShare,
    Stepper,
    TorchStepper,
    shares_of,
)
from everyturn.core.learning.weights import (
    Weights,
    is_coarse,
    round_into,
    runs_of,
    views_like,
    working_dtype,
)
from everyturn.core.models.batches import Batch, MethodError
from everyturn.core.models.encoders import CustomEncoder, Encoder, LeafEncoder
from everyturn.core.models.layers import MLP
from everyturn.core.models.modules import Structure, copy_of, hooked, load_weights, weights_of
from everyturn.core.models.values import PopArt, ReturnScale
from everyturn.core.samplers.peers import ALONE, Peers
from everyturn.core.samplers.runs import BatchRun
from everyturn.errors import UsageError, suggest


class Result(NamedTuple):
    """Of one update. All but the tensors is the same each time that one graph runs."""

    tensors: list[Any]  # if it reports: the total and the metrics [1 + M], and any priorities
    metrics: tuple[str, ...]
    reached: list[bool]  # for each parameter, whether the loss depends on it


class Task(NamedTuple):
    """What an update minimises. Tasks with equal keys can share a graph, and None has none."""

    loss: Callable[..., Any]
    parts: slice | None  # of the one optimizer that takes the step
    key: Hashable


class _Group(NamedTuple):
    """An optimizer, and where its share lies among the parameters and among the `tensors`."""

    key: Any
    stepper: Stepper
    parts: slice
    blocks: slice
    state: slice


class Updater:
    """`tensors` has all that an update changes: the weights, the target's, and optimizers' state.

    Buffers, such as running statistics, are averages already, so a target takes them whole.
    """

    weights: Weights
    target: Weights | None
    tensors: list[Tensor]
    _groups: list[_Group]
    _anchor: Callable[[Any, Batch], Tensor] | None = None

    def __init__(self, algorithm: Algorithm, network: nn.Module, peers: Peers = ALONE) -> None:
        self.name, self.algorithm, self._peers = type(algorithm).__name__, algorithm, peers
        self._following, lr = algorithm.target(), algorithm.lr
        if not isinstance(self._following, Polyak | PeriodicCopy | None):
            raise UsageError(f"{self.name}.target must return Polyak, PeriodicCopy or None.")
        self._peak = lr if isinstance(lr, int | float) else max(value for _, value in lr)
        try:
            optimizers = algorithm.model_copy(update={"lr": self._peak}).optimizer(network)
            self._lay_out(network, shares_of(optimizers, network))
        except MethodError as error:
            raise error.within(self.name, "optimizer") from None
        self.context = Update(self.target and self.target.network)
        self._polyak = self._following if isinstance(self._following, Polyak) else None
        self._remainders: dict[int, int] = {}  # of each coarse target block, its place in `tensors`
        for place, block in enumerate(self.weights.blocks if self._polyak else ()):
            if is_coarse(block):
                self._remainders[place] = len(self.tensors)
                self.tensors.append(torch.zeros_like(block, dtype=torch.float32))
        # The target moves last, so it is part of a graph only if every optimizer is.
        self._whole = all(isinstance(each.stepper, AdamStepper) for each in self._groups)
        self.updates, self._dtype = 0, working_dtype(self.weights.parts)
        self.prioritized = False  # if so, the rows' weights add up to less than 1
        self.checking = True  # for changes to the network; not while only our own code runs
        self.graph: seams.Graphs | None = None
        # What makes the graph, and how many updates must come before that.
        self.planned_graph: tuple[Callable[[], seams.Graphs | None], int] | None = None
        self._usual_task = Task(algorithm.loss, None, (algorithm.loss, None))
        self.task = self._usual_task  # of the latest update
        self._recent: dict[str, deque[Result]] = defaultdict(lambda: deque(maxlen=16))  # by metric
        self._latest: Result | None = None  # that reported
        # A declaration covers what the algorithm built, but not a user's model or global hooks.
        self.pure = vars(type(algorithm)).get("pure_loss", False) and not any(
            (isinstance(each, CustomEncoder) and not each.dense) or hooked(each)
            for each in network.modules()
        )
        self._functions = _functions_in(network)
        self._list_parts()

    def is_still_pure(self) -> bool:
        """Whether it is `pure`, and no part of the network has been given a function since."""
        return self.pure and _functions_in(self.weights.network) == self._functions

    def set_anchor(self, distance: Callable[[Any, Batch], Tensor] | None, weight: float) -> None:
        """From now on, add `weight` times the mean of `distance(net, batch)` [N] to each loss."""
        if distance != self._anchor:
            self._list_parts()  # which discards any graphs
        self._anchor, self._anchor_weight = distance, weight

    def _list_parts(self) -> None:
        network = self.weights.network
        _, *parts = modules = list(network.modules())
        # Switching between training and evaluation is slow, and our own layers ignore it.
        self._modeless = {*map(type, parts)} <= _MODELESS and not any(map(hooked, modules))
        self._frozen, self.structure = _frozen_parts(network), Structure(network)

    def _follow_changes(self) -> None:
        """Learn with the layers and hooks that the network has now, since those are what acts."""
        self.weights.take_over()
        if old := self.target:
            self.target = new = _target_of(self.weights.network, self.weights.runs)
            shapes = {name: each.shape for name, each in new.network.state_dict().items()}
            kept = {k: x for k, x in old.network.state_dict().items() if shapes.get(k) == x.shape}
            new.network.load_state_dict(new.network.state_dict() | kept, strict=False)
            self.tensors[len(new.blocks) : 2 * len(new.blocks)] = new.blocks
            self.context._target = new.network
        self.pure = False
        self._list_parts()

    def _lay_out(self, network: nn.Module, shares: list[OptimizerShare]) -> None:
        runs = [runs_of(share.parameters) for share in shares]
        every_run = [run for each in runs for run in each]
        self.target = _target_of(network, every_run) if self._following else None
        self.weights = Weights(network, every_run)
        self.tensors = self.weights.blocks + (self.target.blocks if self.target else [])
        self._groups, parts, blocks = list[_Group](), slice(0), slice(0)
        for place, ((key, optimizer, share), own_runs) in enumerate(zip(shares, runs, strict=True)):
            stepper = (
                AdamStepper(optimizer, [*share.values()], place)
                if isinstance(optimizer, Adam)
                else TorchStepper(optimizer, [*share.values()])
            )
            parts = slice(parts.stop, parts.stop + len(share))
            blocks = slice(blocks.stop, blocks.stop + len(own_runs))
            state = slice(len(self.tensors), len(self.tensors) + len(stepper.state))
            self._groups.append(_Group(key, stepper, parts, blocks, state))
            self.tensors += stepper.state

    def task_of(self, loss: Callable[..., Any], optimizer: Any) -> Task:
        if optimizer is None and loss == self._usual_task.loss:
            return self._usual_task
        if not callable(loss):
            raise MethodError(
                f"gave step a {type(loss).__name__} as the loss. Give the function: self.loss."
            )
        parts = None
        if optimizer is not None:
            known = {group.key: group.parts for group in self._groups}
            if (parts := known.get(optimizer)) is None:
                hint = suggest(optimizer, known)
                raise MethodError(f"named {optimizer!r}, which is no optimizer that trains. {hint}")
        key = _key_of(loss, self.algorithm)
        return Task(loss, parts, key and (key, optimizer))

    def name_of_loss(self) -> str:
        """Of the latest update."""
        loss = getattr(self.task.loss, "func", self.task.loss)
        return "loss" if loss == self.algorithm.loss else getattr(loss, "__name__", "learn's loss")

    def target_of(self, network: nn.Module) -> Any:
        """The target's copy of the network or of a part of it. None if there is no target."""
        if not self.target:
            return None
        name = next(name for name, part in self.weights.network.named_modules() if part is network)
        return self.target.network.get_submodule(name)

    def compile_if_due(self) -> None:
        """Between two rounds, since a graph's batches are padded."""
        if self.planned_graph and self.updates >= self.planned_graph[1]:
            self.graph, self.planned_graph = self.planned_graph[0](), None

    def step(
        self,
        batch: dict[str, Any],
        scheduled: Mapping[str, float],
        reporting: bool,
        rows: int = 1,
        task: Task | None = None,
    ) -> Result:
        """One update, with the network in training mode.

        Among several learners, its gradient counts in proportion to `rows`. With 0, it reads no
        batch, and takes part in the update of the others.
        """
        if self.structure.changed():
            self._follow_changes()
        network, self.task = self.weights.network, task or self.task
        if self._modeless:
            vars(network)["training"] = True
        else:
            network.train()
            for part in self._frozen:
                part.eval()
        try:
            result = self._step(batch, scheduled, reporting, rows)
        finally:
            vars(network)["training"] = False
            if not self._modeless:
                network.eval()
        if reporting and rows:
            self._keep([result])
        return result

    def steps(
        self,
        run: BatchRun,
        first: int,
        scheduled: Mapping[str, float],
        reporting: bool,
        task: Task,
        limits: Mapping[str, float],
    ) -> list[Result]:
        """Updates on some batches of a run, from the `first` on, in one call of their graph.

        It stops after one that is over `limits`. It makes none where `step` must make the next.
        """
        alone = self._whole and self._peers.size == 1 and self.tensors[0].is_cpu
        if not (self.graph and alone) or (self.checking and self.structure.changed()):
            return []
        self.task = task
        if not (graph := self.graph.for_run(run, now := self._begin(scheduled, True), limits)):
            return []
        numbers, lr = [now], scheduled["lr"]
        if (left := len(run.counts) - first) > 1:
            moving = [x.stepper for x in self._groups if True in graph.reached[x.parts]]
            numbers += [self._numbers(scheduled, x, moving) for x in range(1, self._alike(left))]
        results = self.graph.run(graph, run, first, numbers, limits)
        self._finish(graph.reached, lr, len(results))
        if reporting:
            self._keep(results)
        return results

    def _alike(self, most: int) -> int:
        """How many of the next updates have one graph, and nothing to be done between them."""
        if self._polyak and self.weights.has_buffers:
            return 1
        if isinstance(self._following, PeriodicCopy):
            most = min(most, self._following.every - self.updates % self._following.every)
        for period in (period for period in self.context._periods if period > 1):
            most = min(most, -(self.updates + 1) % period or 1)
        return most

    def _keep(self, results: list[Result]) -> None:
        self._latest = results[-1]
        for name in self._latest.metrics:
            self._recent[name].extend(results)

    def reported(self) -> dict[str, list[float]]:
        """Each metric in the last 16 updates that reported it."""
        return {
            name: [each.tensors[0].tolist()[1 + each.metrics.index(name)] for each in results]
            for name, results in self._recent.items()
        }

    def forget_reports(self) -> None:
        self._recent.clear()
        self._latest = None

    def last_loss(self) -> float:
        return self._latest.tensors[0].tolist()[0] if self._latest else 0.0

    def _step(
        self, batch: dict[str, Any], scheduled: Mapping[str, float], reporting: bool, rows: int
    ) -> Result:
        numbers = self._begin(scheduled, reporting or bool(self.graph))
        if not rows:
            nothing = torch.zeros_like(torch.cat(self.weights.blocks), dtype=self._dtype)
            result = Result([nothing], (), [False] * len(self.weights.parts))
        elif self.graph:
            result = self.graph(batch, numbers)
        else:
            result = self.update(self.tensors, self.weights.parts, batch, numbers)
        if self._peers.size > 1:
            result = self._descend_together(result, rows, numbers)
        if True in result.reached:  # or else no learner had a row
            self._finish(result.reached, scheduled["lr"], 1)
        return result

    def _begin(self, scheduled: Mapping[str, float], reporting: bool) -> dict[str, float]:
        """Get ready for the next update, and return its numbers. A second call changes nothing."""
        if self.checking:
            self.weights.rebind()
        self._share_units()
        if isinstance(self._following, PeriodicCopy) and not self.updates % self._following.every:
            self._copy_to_target()
        self.context._number, self.context.reporting = self.updates + 1, reporting
        return self._numbers(scheduled, 0, ())

    def _numbers(
        self, scheduled: Mapping[str, float], ahead: int, moving: Collection[Stepper]
    ) -> dict[str, float]:
        """Of the update that follows `ahead` others, in which the `moving` optimizers stepped."""
        lr, numbers = scheduled["lr"], dict(scheduled)
        if self._anchor:
            numbers["anchor weight"] = self._anchor_weight
        scale = self.share_of_peak(lr)
        for group in self._groups:
            numbers |= group.stepper.numbers(lr, scale, ahead * (group.stepper in moving))
        return numbers

    def share_of_peak(self, lr: float) -> float:
        return lr / self._peak if self._peak else 1.0

    def _finish(self, reached: list[bool], lr: float, count: int) -> None:
        """What follows `count` updates, outside of their graph."""
        self.updates += count
        for group in self._groups:
            if True in (own := reached[group.parts]):
                for _ in range(count):
                    group.stepper.finish(own, self.share_of_peak(lr))
        if not self._whole:
            self.weights.rebind()
        if self.target and self._polyak and not self.updates % self._polyak.every:
            if not self._whole:
                self._move_target(self.tensors, self._polyak.tau)
            if self._polyak.tau and self.weights.has_buffers:
                self.target.copy_buffers(self.weights)

    def settle_target(self) -> None:
        """Take account of what `prepare` did to the networks."""
        if self.target:
            self.target.rebind()
            self._share_units()

    def _share_units(self) -> None:
        """Only weights in the same units can be averaged."""
        if self.target and self.target._value_heads and self._polyak and self._polyak.tau:
            self.target.copy_units(self.weights)

    def update(
        self, tensors: list[Tensor], parts: list[Any], batch: Any, numbers: Mapping[str, Any]
    ) -> Result:
        """Change `tensors` in place. `parts` are the views of its blocks that the loss reads.

        Among several learners it changes nothing, and gives the gradient as its last tensor.
        """
        batch, self.context.scheduled, task = Batch(batch), numbers, self.task
        try:
            loss = _checked(task.loss(self.weights.network, batch, self.context))
            if self._anchor and "inputs" in batch:
                distance = batch.mean(self._anchor(self.weights.network, batch))
                pull = numbers["anchor weight"] * distance  # which has no units
                loss += Loss(
                    pull if loss.unit is None else pull * loss.unit, {"anchor_kl": distance}
                )
            total = loss.total if loss.unit is None else loss.total / loss.unit
            if task.parts is None:
                gradients = _gradients(total, parts)
            else:
                gradients = [None] * len(parts)
                gradients[task.parts] = _gradients(total, parts[task.parts])
            if True not in (reached := [each is not None for each in gradients]):
                named = "reaches no parameter of the optimizer that step names."
                raise MethodError(_UNREACHED if task.parts is None else named)
            reports = _reports(loss, batch, self.prioritized) if self.context.reporting else []
        except MethodError as error:
            raise error.within(self.name, self.name_of_loss()) from None
        if False in reached:
            pairs = zip(parts, gradients, strict=True)
            gradients = [torch.zeros_like(part) if each is None else each for part, each in pairs]
        for group in self._groups if loss.unit is not None and not self._whole else ():
            if isinstance(group.stepper, TorchStepper):  # its rate may be meant for natural units
                gradients = list(gradients)
                gradients[group.parts] = [x * loss.unit for x in gradients[group.parts]]
        if self._peers.size > 1:
            reports.append(_joined(gradients, self._dtype))
        else:
            self._descend(tensors, gradients, reached, numbers)
        return Result(reports, tuple(loss.metrics), reached)

    def _descend_together(self, result: Result, rows: int, numbers: Mapping[str, Any]) -> Result:
        *reports, gradient = result.tensors
        message = torch.cat([gradient.mul_(rows), gradient.new_tensor([rows, *result.reached])])
        self._peers.add_up(message)
        total, *counts = message[len(gradient) :].tolist()
        reached = [count > 0 for count in counts]
        if total:
            gradients = views_like(message[: len(gradient)].div_(total), self.weights.parts)
            self._descend(self.tensors, gradients, reached, numbers)
        return Result(reports, result.metrics, reached)

    def _descend(
        self, tensors: list[Tensor], gradients: Any, reached: list[bool], numbers: Mapping[str, Any]
    ) -> None:
        """An optimizer stands still if the loss reaches none of its parameters."""
        for _, stepper, mine, blocks, state in self._groups:
            if True in reached[mine]:
                gradient = _joined(gradients[mine], tensors[state.start].dtype)
                if most := self.algorithm.max_grad_norm:
                    gradient *= gradient.dot(gradient).rsqrt_().mul_(most).clamp_max_(1)
                stepper.step(gradient, tensors[blocks], tensors[state], numbers)
        if self._polyak and self._whole and self.context.every(self._polyak.every):
            self._move_target(tensors, self._polyak.tau)

    def _move_target(self, tensors: list[Tensor], tau: float) -> None:
        for place in range(count := len(self.weights.blocks)):
            slow, fast = tensors[count + place], tensors[place]
            if place in self._remainders:
                remainder = tensors[self._remainders[place]]
                round_into(slow, remainder, (slow + remainder).lerp_(fast.float(), tau))
            else:
                slow.lerp_(fast, tau)

    def _copy_to_target(self) -> None:
        if self.target:
            self.target.network.load_state_dict(self.weights.network.state_dict())
            self.target.copy_buffers(self.weights)  # a state dict lacks those not persistent

    def other_slots(self, empty_too: bool = False) -> list[tuple[Any, str]]:
        """Where the buffers and frozen parameters of the network and of its target lie."""
        both = [self.weights, *([self.target] if self.target else [])]
        slots = (slot for each in both for slot in each.buffer_slots + each.frozen_slots)
        return [(owner, key) for owner, key in slots if empty_too or owner[key] is not None]

    def total_weight(self) -> float:
        """The sum of all weights, which shows whether each is finite."""
        return sum(block.sum(dtype=self._dtype).item() for block in self.weights.blocks)

    def get_state(self) -> dict[str, Any]:
        """All but the weights, which belong to the policy."""
        optimizers = [group.stepper.get_state() for group in self._groups]
        state = {"updates": self.updates, "optimizers": optimizers}
        if self.target:
            state["target"] = weights_of(self.target.network)
        if self._remainders:
            kept = [self.tensors[place] for place in self._remainders.values()]
            state["target_remainders"] = [each.cpu().numpy().copy() for each in kept]
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.updates, stored = state["updates"], state["optimizers"]
        old, new = map(_described, (stored, self.get_state()["optimizers"]))
        if old != new:
            raise UsageError(
                f"The run was trained with {old}, but {self.name}.optimizer gives {new}. Leave it "
                "as it was, or start a new run with start_from=."
            )
        for group, each in zip(self._groups, stored, strict=True):
            group.stepper.set_state(each)
        if self.target and "target" in state:
            load_weights(self.target.network, state["target"])
        remainders = state.get("target_remainders", ())  # only a coarse target has them
        for place, values in zip(self._remainders.values(), remainders, strict=False):
            self.tensors[place].copy_(torch.tensor(values))


# Two private shortcuts skip checks in each update. A torch that lacks them only runs slower.
_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)
_flattened: Any = getattr(
    getattr(torch, "_utils", None), "_flatten_dense_tensors", nn.utils.parameters_to_vector
)
_MODELESS = {MLP, PopArt, ReturnScale, LeafEncoder, nn.ModuleList}
_UNREACHED = "reaches no parameter. Compute it from `net`, outside of torch.no_grad()."


def _key_of(loss: Any, algorithm: Algorithm) -> Hashable:
    """A method of the algorithm is the same function in each round, and a closure may not be."""
    if type(loss) is not functools.partial:
        return loss if getattr(loss, "__self__", None) is algorithm else None
    method, arguments = _key_of(loss.func, algorithm), (*loss.args, *loss.keywords.values())
    constant = all(isinstance(each, int | str | None) for each in arguments)
    return (method, *loss.keywords, *arguments) if method and constant else None


def _target_of(network: nn.Module, runs: Sequence[Sequence[str]]) -> Weights:
    target = copy_of(network).requires_grad_(False)
    for mine, theirs in zip(target.modules(), network.modules(), strict=True):
        if isinstance(mine, ReturnScale):
            mine._buffers |= theirs._buffers
    return Weights(target, runs)


def _functions_in(network: nn.Module) -> list[Any]:
    return [x for module in network.modules() for x in vars(module).values() if callable(x)]


def _frozen_parts(module: nn.Module) -> list[nn.Module]:
    """The parts whose parameters are all frozen, which stay in eval mode. Encoders know theirs."""
    if isinstance(module, Encoder):
        return []
    if {each.requires_grad for each in module.parameters()} == {False}:
        return [module]
    return [part for child in module.children() for part in _frozen_parts(child)]


def _checked(loss: Any) -> Loss:
    loss = Loss(loss, {"loss": loss}) if isinstance(loss, Tensor) else loss
    total = loss.total if isinstance(loss, Loss) else loss
    if not isinstance(total, Tensor) or total.ndim:
        found = f"the shape {list(total.shape)}" if isinstance(total, Tensor) else f"{total!r:.60}"
        raise MethodError(
            f"must give a scalar tensor, or a Loss whose total is one, not {found}. "
            "batch.mean(values) averages over the rows."
        )
    if not total.requires_grad:
        raise MethodError(_UNREACHED)
    return loss


def _gradients(total: Tensor, parts: list[Tensor]) -> Any:
    """`torch.autograd.grad` with `allow_unused`, but without its slow checks of the arguments."""
    if not _run_backward:
        return torch.autograd.grad(total, parts, allow_unused=True)
    options = {"allow_unreachable": True, "accumulate_grad": False}
    one = (torch.ones_like(total),)
    return _run_backward((total,), one, False, False, tuple(parts), **options)


def _reports(loss: Loss, batch: Batch, prioritized: bool) -> list[Tensor]:
    if prioritized:
        batch = Batch(weights=batch["weights"] / batch["weights"].sum())
    found, rows = [total := loss.total.detach()], batch["weights"].shape
    for name, each in loss.metrics.items():
        if each is loss.total:
            found.append(total)
        elif isinstance(each, Tensor) and each.shape in ((), rows):
            found.append(batch.mean(each.detach()) if each.ndim else each.detach())
        else:
            raise MethodError(f"must give the metric {name!r} as a scalar tensor, or as [N].")
    if loss.priorities is None:
        return [torch.stack(found)]
    if loss.priorities.shape != rows:
        raise MethodError(f"gave priorities of the shape {list(loss.priorities.shape)}, not [N].")
    return [torch.stack(found), loss.priorities.detach()]


def _joined(gradients: Any, dtype: torch.dtype) -> Tensor:
    """A new vector."""
    if len(gradients) == 1:
        return gradients[0].flatten().to(dtype, copy=True)
    joined = _flattened(gradients)
    return joined if joined.dtype is dtype else joined.to(dtype)


def _described(states: list[Mapping[str, Any]]) -> str:
    sizes = (
        f" for {np.shape(x['moments'])[1]:,} weights" if "moments" in x else "" for x in states
    )
    return " and ".join(each["kind"] + size for each, size in zip(states, sizes, strict=True))
