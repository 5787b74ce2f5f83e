"""A policy's choice as one ONNX graph, from raw observations to finished actions."""

import contextlib
import io
import logging
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from everyturn.core.connectors.identity import AGENT_ONE_HOT, ObserveId
from everyturn.core.experience.columns import STATE_IN, STATE_OUT
from everyturn.core.models.batches import CPU
from everyturn.core.models.modules import copy_of
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.changing import changing
from everyturn.core.spaces.layout import Array, Layout, Leaf, dotted, leaf_name, objects
from everyturn.core.spaces.masks import MASK
from everyturn.core.storage.files import replacing
from everyturn.errors import UsageError, require
from everyturn.parts.compiling.stand_ins import ROWS, Traced, torch_dtype
from everyturn.parts.export.acting import GraphDecision, GraphInference
from everyturn.parts.export.padded import ANY, Padded, padded_leaves

_MASK_ROWS = f"{MASK}/rows"  # an optional mask, once it has a row for each observation
_FORBIDDING = 0, 1  # in a mask with one entry per bit, 1 forbids a bit's 0; 2 allows all


def _ports(leaves: Sequence[tuple[str, Leaf]], taken: Collection[str] = ()) -> dict[str, Leaf]:
    """A name of its own for each leaf: its keys joined by dots, where that is unique."""
    names = [dotted((root, *leaf.path)) for root, leaf in leaves]
    uses, ports = Counter(names), dict[str, Leaf]()
    for name, (root, leaf) in zip(names, leaves, strict=True):
        port = name if uses[name] == 1 else leaf_name(root, leaf.path)
        while port in ports or port in taken:
            port += "_"
        ports[port] = leaf
    return ports


class _Unknown:
    """Stands in for an agent's id, and raises wherever a connector would look at it."""

    def _refuse(self, *_: Any) -> Any:
        raise TypeError("it reads agent_id, which a graph does not get")

    __eq__ = __hash__ = __str__ = __bool__ = __getitem__ = _refuse


class _Graph(nn.Module):
    def __init__(self, policy: Policy, probabilities: bool) -> None:
        super().__init__()
        self._probabilities = probabilities
        self.network = copy_of(policy.network)  # a live one stays where it is
        self._inference = GraphInference(
            policy.algorithm, self.network, policy.encoder, policy.actions
        )
        self._inference.place(CPU)
        self._policy, masks = policy, policy.spaces.masks
        columns = {"obs": policy.spaces.obs.space, **policy.reader.spaces()}
        if masks.width and not masks.in_obs:
            columns[MASK] = spaces.Box(0, 1, (masks.width,), np.bool_)
        if any(isinstance(each, ObserveId) for each in policy.pipelines.env_to_module):
            columns[AGENT_ONE_HOT] = spaces.Box(0, 1, (len(policy.trial_input.agents),))
        self._layouts = {name: Layout(space) for name, space in columns.items()}
        outputs = {"action": policy.spaces.actions}
        # A view of actions holds them in the model's units, so the caller needs those too.
        self._sampled = bool(policy.actions.continuous) and any(
            view.column == "actions" for view in policy.views.values()
        )
        if self._sampled:
            outputs["sampled_action"] = policy.sampled
        if policy.state_size:
            outputs[STATE_OUT] = self._layouts[STATE_IN]
        if probabilities:
            outputs["probabilities"] = Layout(spaces.Box(0, 1, (policy.actions.logits,)))
        self.outputs = _ports([(name, x) for name, each in outputs.items() for x in each.leaves])
        self._sets = {id(each.kind.space) for each in policy.item_encoders}
        self.inputs = _ports(list(self._input_leaves()), self.outputs)
        self._mask_places = _mask_places(policy) if masks.in_obs else None

    def _input_leaves(self) -> Iterator[tuple[str, Leaf]]:
        for name, layout in self._layouts.items():
            shift = getattr(self._policy.views.get(name), "shift", 0)
            steps = (len(shift),) if isinstance(shift, tuple) else ()
            for leaf in layout.leaves:
                if leaf.numeric:
                    yield name, leaf
                elif id(leaf.space) in self._sets:
                    yield from ((name, each) for each in padded_leaves(leaf, leaf.path, steps))

    def _stand_in(self, leaf: Leaf, tensors: Iterator[Tensor]) -> Any:
        if leaf.numeric:
            return Traced(next(tensors))
        kind = changing(leaf.space)
        return Padded(kind, tensors) if kind and id(leaf.space) in self._sets else None

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        policy = self._policy
        given = (each.clone() for each in tensors)
        leaves = {
            name: [self._stand_in(leaf, given) for leaf in each.leaves]
            for name, each in self._layouts.items()
        }
        seen = {name: self._layouts[name].join(each) for name, each in leaves.items()}
        if self._mask_places is not None:
            obs: Any = leaves["obs"]
            flat = [obs[i].reshape(ROWS, -1) for i in policy.spaces.masks.in_obs]
            parts = [each != value for value in _FORBIDDING for each in flat]
            always = parts[0][:, :1] | True
            seen[MASK] = np.concatenate([*parts, always], axis=1)[:, self._mask_places]
        seen = policy.pipelines.for_model(seen | {"agent_id": objects([_Unknown()] * ROWS)})
        rows = tensors[0].shape[0] if tensors else ROWS
        decision = GraphDecision(self._inference, seen, rows, policy.stochastic, policy.scheduled)
        (sampled, extras), layout = decision._made(), policy.spaces.actions
        sent = layout.split(policy.pipelines.for_env(seen, layout.join(sampled)))
        found: list[Any] = [
            each.astype(leaf.dtype) for each, leaf in zip(sent, layout.leaves, strict=True)
        ]
        found += sampled * self._sampled
        found += [extras[STATE_OUT]] if policy.state_size else []
        found += [self._odds(decision, seen, rows)] if self._probabilities else []
        return tuple(each.tensor.clone() for each in found)

    def _odds(self, drawn: GraphDecision, seen: Any, rows: Any) -> Traced:
        """[N, n], as `Decision._probabilities` has them. A draw's own logits have noise."""
        greedy = GraphDecision(self._inference, seen, rows, False, self._policy.scheduled)
        greedy._outputs, greedy._recurrent_state = drawn._outputs, drawn._recurrent_state
        (best,), code = greedy._made()[0], self._policy.actions
        if greedy._logits is not None:
            return Traced(self._inference.tensors(greedy._logits)[:, 0].float().softmax(1))
        options = torch.arange(code.logits) + int(self._policy.spaces.actions.space.start)  # type: ignore[union-attr]
        return Traced((self._inference.tensors(best)[:, None] == options).float())


def _mask_places(policy: Policy) -> Array:
    """Which test of the observation's masks rules each choice. One past the last: none.

    The tests are `entry != value`, by value of _FORBIDDING and then by entry.
    """
    layout, masks = policy.spaces.obs, policy.spaces.masks
    sizes = [layout.leaves[i].size for i in masks.in_obs]
    count = sum(sizes)
    # Trial b sets the entries whose number, counted from 1, has bit b set. The trials that forbid
    # a choice then spell the number of its entry.
    bits = 1 << np.arange(count.bit_length())[:, None]
    places = np.full(masks.width, len(_FORBIDDING) * count)
    for order, value in enumerate(_FORBIDDING):
        trials = np.where(np.arange(1, count + 1) & bits, np.int8(value), np.int8(2))
        obs: list[Any] = [None] * len(layout.leaves)
        for i, part in zip(
            masks.in_obs, np.split(trials, np.cumsum(sizes)[:-1], axis=1), strict=True
        ):
            obs[i] = part.reshape(len(trials), *layout.leaves[i].shape)
        legal: Any = masks.read(obs, [])
        numbers = (bits * ~legal).sum(axis=0)
        places = np.where(numbers, order * count + numbers - 1, places)
    return places


def _sides(leaf: Leaf, rows: Any, items: Any) -> list[Any]:
    return [rows, *(items if side == ANY else side for side in leaf.shape)]


def _make_mask_optional(graph: Any, width: int) -> None:
    """Turn the input _MASK_ROWS into the input MASK, whose default is one row that allows all."""
    from onnx import helper, numpy_helper

    (port,) = (each for each in graph.input if each.name == _MASK_ROWS)
    port.name, port.type.tensor_type.shape.dim[0].dim_param = MASK, "M"
    rows, columns, shape = (f"{MASK}/{name}" for name in ("count", "width", "shape"))
    graph.initializer.append(numpy_helper.from_array(np.ones((1, width), bool), MASK))
    graph.initializer.append(numpy_helper.from_array(np.array([width], np.int64), columns))
    nodes = [
        helper.make_node("Shape", [graph.input[0].name], [rows], end=1),
        helper.make_node("Concat", [rows, columns], [shape], axis=0),
        helper.make_node("Expand", [MASK, shape], [_MASK_ROWS]),
    ]
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)


def export(policy: Policy, path: Path, probabilities: bool) -> list[tuple[str, str, str, str]]:
    """Write the graph. Returns the direction, name, dtype and shape of its inputs and outputs."""
    require("onnxscript", "onnx")
    if not (policy.actions.logits or policy.actions.continuous):
        raise UsageError(
            f"Policy {policy.name!r} has an empty action, so there is nothing to export."
        )
    if policy.initial_state:
        raise UsageError(
            f"The actor of policy {policy.name!r} has a state of its own, which a graph does not "
            "carry. Serve it with et.load_policy."
        )
    if policy.masked is None and policy.spaces.masks.width and not policy.spaces.masks.in_obs:
        raise UsageError(
            f"Policy {policy.name!r} has seen no step yet, so it cannot know whether its graph "
            f"needs an {MASK} from the info. Train it first. One step is enough, as in train(1)."
        )
    graph = _Graph(policy, probabilities).eval()
    # An info may bring a mask that training has not met.
    optional = MASK if MASK in graph.inputs and not policy.masked else None
    examples = tuple(
        torch.ones(_sides(leaf, ROWS, 3), dtype=torch_dtype(leaf.dtype))
        for leaf in graph.inputs.values()
    )
    rows, free = torch.export.Dim("N"), torch.export.Dim.DYNAMIC
    axes = [
        {0: rows} | {i: free for i, size in enumerate(leaf.shape, 1) if size == ANY}
        for leaf in graph.inputs.values()
    ]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            graph(*examples)  # fails with a plainer message than the exporter would
            program: Any = torch.onnx.export(
                graph,
                examples,
                input_names=[_MASK_ROWS if name == optional else name for name in graph.inputs],
                output_names=list(graph.outputs),
                dynamic_shapes=(tuple(axes),),
                verbose=False,
            )
        if any(isinstance(each.shape[0], int) for each in program.model.graph.inputs):
            raise TypeError("a connector or the model fixes the number of rows, as len() does")
    except Exception as error:
        where = "".join(f"{note} " for note in getattr(error, "__notes__", ()))
        raise UsageError(
            f"Policy {policy.name!r} cannot be exported: {error.__cause__ or error!s:.500}. {where}"
            f"Your own connectors and {type(policy.algorithm).__name__}.actor must be plain array "
            "arithmetic, and your model one that torch.onnx exports."
        ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    model = program.model_proto
    if optional:
        _make_mask_optional(model.graph, policy.spaces.masks.width)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    ports = [("optional" if x == optional else "input", x, graph.inputs[x]) for x in graph.inputs]
    ports += [("output", name, leaf) for name, leaf in graph.outputs.items()]
    return [
        (side, name, str(leaf.dtype), str(_sides(leaf, "N", "L")).replace("'", ""))
        for side, name, leaf in ports
    ]
