"""What users may do to any torch module: hook it, change its parts, or give it another dtype."""

import copy
from collections.abc import Mapping
from itertools import chain, repeat
from operator import attrgetter, is_
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from everyturn.core.spaces.layout import Array

_Module = TypeVar("_Module", bound=nn.Module)
# torch has no public way to ask for hooks. Where a table is not found, it counts as having some.
_UNKNOWN = {"unknown": None}
_KINDS = ("_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = tuple(getattr(every_module, f"_global{kind}", _UNKNOWN) for kind in _KINDS)
_TABLES = ("_modules", *_KINDS, "_backward_hooks")
_FORWARDS = repeat("forward")
_HOW_IT_LEARNS = attrgetter("requires_grad", "_backward_hooks")
_IN_NUMPY = (torch.float16, torch.float32, torch.float64)


def hooked(module: nn.Module) -> bool:
    """Whether calling the module may do anything but run the `forward` of its class."""
    own = vars(module)
    hooks = own.get(_KINDS[0], _UNKNOWN) or own.get(_KINDS[1], _UNKNOWN) or "forward" in own
    return bool(hooks or GLOBAL_HOOKS[0] or GLOBAL_HOOKS[1])


def copy_of(network: _Module) -> _Module:
    """A copy that reads only its own weights.

    `copy.deepcopy` alone refuses a weight that a hook computed, as `weight_norm` does. It also
    shares functions, so a hook or a lambda would go on reading the parts of the original.
    """
    attributes = (each for module in network.modules() for each in vars(module).values())
    computed = (each for each in attributes if isinstance(each, Tensor) and not each.is_leaf)
    copies: dict[int, Any] = {id(each): each.detach().clone() for each in computed}
    other = copy.deepcopy(network, copies)
    for module in other.modules():
        tables: list[Any] = [vars(module), *(vars(module).get(kind, {}) for kind in _KINDS)]
        for table in tables:
            functions = ((key, x) for key, x in table.items() if isinstance(x, FunctionType))
            table.update({key: _rebound(each, copies) for key, each in functions})
    return other


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """`value`, or what stands for it among `copies`, which is the memo of a deep copy."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _rebound(value.__self__, copies))
    if type(value) in (list, tuple):
        parts = [_rebound(each, copies) for each in value]
        return value if all(map(is_, parts, value)) else type(value)(parts)
    if not isinstance(value, FunctionType):
        return value
    copies[id(value)] = value  # for a function that calls itself
    cells = tuple(_rebound_cell(each, copies) for each in value.__closure__ or ())
    defaults = _rebound(value.__defaults__, copies)
    function = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
    function.__kwdefaults__, copies[id(value)] = value.__kwdefaults__, function
    return function


def _rebound_cell(cell: CellType, copies: dict[int, Any]) -> CellType:
    """A variable that holds no part of the network stays shared, since its owner may set it."""
    if cell == CellType():
        return cell
    value = _rebound(cell.cell_contents, copies)
    return cell if value is cell.cell_contents else CellType(value)


def dtype_of(module: nn.Module) -> torch.dtype:
    """That of its first parameter, which is what its input needs."""
    return next(module.parameters()).dtype


def array_of(tensor: Tensor) -> Array:
    """The same values. A dtype that NumPy lacks, such as bfloat16, becomes float32."""
    if tensor.dtype not in _IN_NUMPY and tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.numpy(force=True)


def weights_of(module: nn.Module) -> dict[str, Array]:
    """Copies of the parameters and buffers. A complex number becomes a last axis of two."""
    return {
        name: array_of(torch.view_as_real(each) if each.is_complex() else each).copy()
        for name, each in module.state_dict().items()
    }


def load_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """The inverse of `weights_of`. Each tensor of the module keeps its dtype."""
    tensors = module.state_dict()  # it carries the versions of the layers, which some of them read
    pairs = {name for name, each in tensors.items() if each.is_complex()}
    tensors.clear()
    for name, values in weights.items():
        tensor = torch.tensor(values)
        tensors[name] = torch.view_as_complex(tensor) if name in pairs else tensor
    module.load_state_dict(tensors)


def outline_of(network: nn.Module) -> list[Any]:
    """The class and the names of the attributes of each part."""
    return [(type(each), *vars(each)) for each in network.modules()]


def tables_of(attributes: list[dict[str, Any]]) -> list[dict[Any, Any]]:
    """The live tables of the parts and hooks of the modules that have these `attributes`."""
    return [*GLOBAL_HOOKS, *(each.get(name, {}) for each in attributes for name in _TABLES)]


class Structure:
    """The parts, parameters and hooks of a network, as they are now. It is asked at each update."""

    def __init__(self, network: nn.Module) -> None:
        self._modules = [*network.modules()]
        self._attributes = [*map(vars, self._modules)]
        self._tables = tables_of(self._attributes)
        self._copies = [*map(dict, self._tables)]
        self._views = [x["_parameters"].values() for x in self._attributes]
        self._parameters = list(network.parameters())  # also so that nothing else gets their ids
        self._marks = self._now()

    def changed(self) -> bool:
        return self._tables != self._copies or self._now() != self._marks

    def _now(self) -> list[Any]:
        return [
            *map(type, self._modules),
            *map(id, chain(*self._views)),
            *map(dict.get, self._attributes, _FORWARDS),
            *map(_HOW_IT_LEARNS, self._parameters),
        ]
