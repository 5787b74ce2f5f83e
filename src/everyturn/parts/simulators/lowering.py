"""What Numba must be taught: an object whose fields lie in a record, and the checked writes."""

import functools
import math
import operator
import random
from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from llvmlite import ir
from numba import extending, from_dtype
from numba.core import cgutils, imputils, types
from numba.core.typing import templates
from numba.cpython.listobj import ListInstance
from numba.np.arrayobj import populate_array

from everyturn.core.spaces.layout import Layout, children
from everyturn.errors import suggest
from everyturn.parts.simulators import draws, outputs
from everyturn.parts.simulators.messages import DRAW_FROM_RNG, GENERATOR_NAMES, refusal
from everyturn.parts.simulators.outputs import Output
from everyturn.parts.simulators.schema import Schema

RECURSION = "Compiled code cannot call itself. Write a loop, with an array as its stack"
GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_BYTES = ir.IntType(8).as_pointer()
_INT = ir.IntType(64)
_NUMBERS = types.Integer, types.Float, types.Boolean


class Constant(NamedTuple):
    place: Output  # in the record of all constants


class Part(NamedTuple):
    kind: "Instance"
    offset: int


class Method(NamedTuple):
    function: Any
    is_property: bool


class Frozen(NamedTuple):
    value: Any  # which is compiled in


class Instance(types.Type):
    """A pointer to the state of a `Schema`, and one to the constants."""

    def __init__(self, name: str, schema: Schema, members: dict[str, Any]) -> None:
        self.members, self.fields = members, schema.fields
        self.outputs, self.inputs = schema.outputs, schema.inputs
        self.owner = "rng" if isinstance(schema.instance, draws.Draws) else "self"
        self.known = [x for x in (*dir(schema.instance), *schema.fields) if x[0] != "_"]
        super().__init__(name)


@extending.register_model(Instance)
class _InstanceModel(extending.models.StructModel):
    def __init__(self, manager: Any, kind: Instance) -> None:
        super().__init__(manager, kind, [("state", types.voidptr), ("constants", types.voidptr)])


def _instance(context: Any, builder: Any, kind: Instance, state: Any, constants: Any) -> Any:
    made = context.make_helper(builder, kind)
    made.state, made.constants = state, constants
    return made._getvalue()


def instance_at(kind: Instance) -> Any:
    """A compiled function from the two addresses to the instance."""

    def typed(_: Any, state: Any, constants: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return _instance(context, builder, kind, *(builder.inttoptr(x, _BYTES) for x in args))

        return kind(types.intp, types.intp), emit

    return extending.intrinsic(typed)


def _type_of(place: Output, readonly: bool = False) -> Any:
    entry = from_dtype(place.dtype)
    return types.Array(entry, len(place.shape), "C", readonly=readonly) if place.shape else entry


def _data(context: Any, builder: Any, place: Output, base: Any, agent: Any = None) -> Any:
    start = builder.gep(base, [_INT(place.offset)])
    if agent is not None:
        start = builder.gep(start, [builder.mul(agent, _INT(place.stride))])
    return builder.bitcast(start, context.get_data_type(from_dtype(place.dtype)).as_pointer())


def _read(context: Any, builder: Any, place: Output, data: Any, readonly: bool = False) -> Any:
    kind, size = _type_of(place, readonly), place.dtype.itemsize
    if not place.shape:
        return context.unpack_value(builder, kind, data)
    array = context.make_array(kind)(context, builder)
    strides = [_INT(size * math.prod(place.shape[i + 1 :])) for i in range(len(place.shape))]
    shape = list(map(_INT, place.shape))
    populate_array(array, data, shape, strides, _INT(size), meminfo=None)
    return array._getvalue()


@extending.infer_getattr
class _Members(templates.AttributeTemplate):
    key = Instance

    def generic_resolve(self, kind: Instance, name: str) -> Any:  # type: ignore[override]
        if name in kind.fields:
            return _type_of(kind.fields[name])
        match kind.members.get(name):
            case Constant(place):
                return _type_of(place, readonly=True)
            case Part(part, _):
                return part
            case Method(function, True):
                return _signature(self.context, function, (kind,), {}).return_type
            case Method(function, False):
                return types.BoundFunction(_method_template(kind, name, function), kind)
            case Frozen(value) if isinstance(value, GENERATORS):
                raise refusal(f"self.{name} is a generator of its own. {DRAW_FROM_RNG}")
            case Frozen(value):
                try:
                    return self.context.resolve_value_type(value)
                except Exception:
                    raise refusal(
                        f"Compiled code cannot read self.{name}, which is a {type(value).__name__}"
                        ". In __init__, copy what it needs to numbers, arrays or tuples"
                    ) from None
        advice = DRAW_FROM_RNG if name in GENERATOR_NAMES else suggest(name, kind.known)
        raise refusal(f"There is no {kind.owner}.{name}. {advice}".rstrip("."))


def _signature(context: Any, function: Any, args: tuple[Any, ...], keywords: Any) -> Any:
    if function.is_compiling:
        raise refusal(RECURSION)
    keywords = {key: types.unliteral(each) for key, each in dict(keywords).items()}
    args = tuple(map(types.unliteral, args))
    return types.Dispatcher(function).get_call_type(context, args, keywords)


def _method_template(kind: Instance, name: str, function: Any) -> type:
    def generic(self: Any, args: Any, keywords: Any) -> Any:
        return _signature(self.context, function, (kind, *args), keywords).as_method()

    _lower_method(name)
    members = {"key": (Instance, name), "generic": generic}
    return type("Method", (templates.AbstractTemplate,), members)


@functools.cache
def _lower_method(name: str) -> None:
    @extending.lower_builtin((Instance, name), Instance, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(context, builder, signature.args[0].members[name].function, signature, args)


def _call(context: Any, builder: Any, function: Any, signature: Any, args: Any) -> Any:
    call = context.get_function(types.Dispatcher(function), signature)
    context.add_linking_libs(getattr(call, "libs", ()))
    return call(builder, args)


@extending.lower_getattr_generic(Instance)
def _get(context: Any, builder: Any, kind: Instance, value: Any, name: str) -> Any:
    own = context.make_helper(builder, kind, value)
    if field := kind.fields.get(name):
        return _read(context, builder, field, _data(context, builder, field, own.state))
    match kind.members[name]:
        case Constant(place):
            data = _data(context, builder, place, own.constants)
            return _read(context, builder, place, data, readonly=True)
        case Part(part, offset):
            state = builder.gep(own.state, [_INT(offset)])
            return _instance(context, builder, part, state, own.constants)
        case Method(function, _):
            signature = _signature(context.typing_context, function, (kind,), {})
            return _call(context, builder, function, signature, [value])
        case Frozen(frozen):
            own_type = context.typing_context.resolve_value_type(frozen)
            constant = context.get_constant_generic(builder, own_type, frozen)
            return imputils.impl_ret_borrowed(context, builder, own_type, constant)


@functools.cache
def dict_class(keys: tuple[Any, ...]) -> Any:
    """Compiled code holds a dict with fixed keys as a named tuple, which costs nothing."""
    make: Any = namedtuple
    cls = make("Dict", [f"entry{i}" for i in range(len(keys))])
    cls.dict_keys = keys
    return cls


def _keys_of(kind: Any) -> tuple[Any, ...] | None:
    return getattr(getattr(kind, "instance_class", None), "dict_keys", None)


@extending.overload(operator.getitem, prefer_literal=True, strict=False)
def _entry_of_dict(entries: Any, key: Any) -> Any:
    if (keys := _keys_of(entries)) is None or not isinstance(key, types.StringLiteral):
        return None
    if key.literal_value not in keys:
        raise refusal(f"That dict has no {key.literal_value!r}. Its keys are {list(keys)}")
    index = keys.index(key.literal_value)
    return lambda entries, key: entries[index]


class _Writer:
    """Emits `Output.write`. As there, a value of the wrong form fails only when it is written."""

    def __init__(self, context: Any, builder: Any, output: Output, data: Any) -> None:
        self._context, self._builder, self._output, self._data = context, builder, output, data
        self._wrong = cgutils.alloca_once_value(builder, cgutils.false_bit)

    def write(self, kind: Any, value: Any) -> None:
        output, builder = self._output, self._builder
        if output.path is None:
            kind, value = _type_of(output), _read(self._context, builder, output, self._data)
        for key in output.path or ():
            keys = _keys_of(kind) or range(len(kind) if isinstance(kind, types.BaseTuple) else 0)
            if key not in keys:
                kind = types.none
                break
            kind, value = kind[keys.index(key)], builder.extract_value(value, keys.index(key))
        self._whole(kind, value)
        with builder.if_then(builder.load(self._wrong), likely=False):
            problem = f"{output.label} does not fit its space or its field"
            self._context.call_conv.return_user_exc(builder, ValueError, (problem,))

    def _whole(self, kind: Any, value: Any) -> None:
        output, builder, size = self._output, self._builder, math.prod(self._output.shape)
        if isinstance(kind, types.Optional):
            maybe = self._context.make_helper(builder, kind, value)
            with builder.if_else(cgutils.as_bool_bit(builder, maybe.valid)) as (given, missing):
                with given:
                    self._whole(kind.type, maybe.data)
                with missing:
                    self._whole(types.none, None)
        elif kind == types.none and output.optional:
            cgutils.memset(builder, self._data, _INT(size * output.dtype.itemsize), 0)
        elif isinstance(kind, _NUMBERS) and (output.spreads or size == 1):
            with cgutils.for_range(builder, _INT(size)) as loop:
                self._entry(loop.index, kind, value)
        else:
            self._block(_INT(0), output.shape, kind, value)

    def _block(self, index: Any, shape: tuple[int, ...], kind: Any, value: Any) -> None:
        """`index` counts the blocks of this `shape` that lie before this one."""
        context, builder = self._context, self._builder

        def within(index: Any, side: int, position: Any) -> Any:
            return builder.add(builder.mul(index, _INT(side)), position)

        if isinstance(kind, _NUMBERS) and not shape:
            self._entry(index, kind, value)
        elif isinstance(kind, types.BaseTuple) and shape[:1] == (len(kind),) and not _keys_of(kind):
            for i, part in enumerate(kind.types):  # type: ignore[attr-defined]
                inner = within(index, shape[0], _INT(i))
                self._block(inner, shape[1:], part, builder.extract_value(value, i))
        elif isinstance(kind, types.List) and shape:
            items = ListInstance(context, builder, kind, value)
            with self._given([items.size], shape[:1]):  # noqa: SIM117
                with cgutils.for_range(builder, _INT(shape[0])) as loop:
                    inner = within(index, shape[0], loop.index)
                    self._block(inner, shape[1:], kind.dtype, items.getitem(loop.index))
        elif isinstance(kind, types.Array) and kind.ndim == len(shape):
            array, sides = context.make_array(kind)(context, builder, value), list(map(_INT, shape))
            with self._given(cgutils.unpack_tuple(builder, array.shape), shape):  # noqa: SIM117
                with cgutils.loop_nest(builder, sides, _INT) as positions:
                    for side, position in zip(shape, positions, strict=True):
                        index = within(index, side, position)
                    source = cgutils.get_item_pointer(context, builder, kind, array, positions)
                    entry = context.unpack_value(builder, kind.dtype, source)
                    self._block(index, (), kind.dtype, entry)
        else:
            self._require(cgutils.false_bit)

    def _given(self, sides: list[Any], shape: tuple[int, ...]) -> Any:
        """A block that runs only if the `sides` are those of `shape`."""
        equal = cgutils.true_bit
        for side, wanted in zip(sides, shape, strict=True):
            equal = self._builder.and_(equal, self._builder.icmp_signed("==", side, _INT(wanted)))
        self._require(equal)
        return self._builder.if_then(equal, likely=True)

    def _entry(self, index: Any, kind: Any, value: Any) -> None:
        context, builder, output = self._context, self._builder, self._output
        target, whole = from_dtype(output.dtype), output.dtype.kind != "f"
        wide = types.int64 if whole and not isinstance(kind, types.Float) else types.float64
        number = context.cast(builder, value, kind, wide)
        compare = builder.icmp_signed if wide == types.int64 else builder.fcmp_ordered
        for relation, bounds in ((">=", output.lows), ("<=", output.highs)):
            limits = [number.type(int(x) if wide == types.int64 else float(x)) for x in bounds]
            if len(limits) > 1:
                table = ir.Constant.literal_array(limits)
                table = cgutils.global_constant(builder, builder.module.get_unique_name("b"), table)
                limits = [builder.load(builder.gep(table, [_INT(0), index]))]
            self._require(compare(relation, number, limits[0]))
        if whole and wide == types.float64:
            floor = builder.module.declare_intrinsic("llvm.floor", [number.type])
            self._require(compare("==", number, builder.call(floor, [number])))
        if output.path is not None:
            entry = context.cast(builder, number, wide, target)
            context.pack_value(builder, target, entry, builder.gep(self._data, [index]))

    def _require(self, condition: Any) -> None:
        builder = self._builder
        builder.store(builder.or_(builder.load(self._wrong), builder.not_(condition)), self._wrong)


@extending.intrinsic(prefer_literal=True)
def assign(_: Any, kind: Any, name: Any, given: Any) -> Any:
    """What `instance.name = value` becomes."""
    if not isinstance(name, types.StringLiteral):
        return None
    if not isinstance(kind, Instance):
        raise refusal("Compiled code can set only the annotated fields of self")
    if (field := kind.fields.get(name.literal_value)) is None:
        raise refusal(Schema.not_state(name.literal_value))
    given = types.unliteral(given)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        data = _data(context, builder, field, context.make_helper(builder, kind, args[0]).state)
        writer = _Writer(context, builder, field, data)
        if isinstance(given, types.Array) and given.layout != "C":  # it may be the field, reordered
            plain = given.copy(layout="C", readonly=False)
            copy = context.compile_internal(builder, lambda x: x.copy(), plain(given), args[2:])
            writer.write(plain, copy)
            context.nrt.decref(builder, plain, copy)
        else:
            writer.write(given, args[2])
        return context.get_dummy_value()

    return types.none(kind, name, given), emit


@extending.intrinsic(prefer_literal=True)
def _store(_: Any, kind: Any, name: Any, agent: Any, result: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    result = types.unliteral(result)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        record = context.make_helper(builder, kind, args[0]).state
        for output in kind.outputs[name.literal_value]:
            data = _data(context, builder, output, record, args[2])
            _Writer(context, builder, output, data).write(result, args[3])
        return context.get_dummy_value()

    return types.none(kind, name, types.intp, result), emit


@extending.intrinsic
def _actions_of(_: Any, kind: Any) -> Any:
    inputs = kind.inputs
    shown = [x._replace(shape=x.shape[inputs.alone :]) for x in inputs.given]

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        record, leaves = context.make_helper(builder, kind, args[0]).state, []
        acts = _data(context, builder, inputs.acts, record)
        for chosen, given, place in zip(inputs.chosen, inputs.given, shown, strict=True):
            source, target = (_data(context, builder, x, record) for x in (chosen, given))
            narrow, wide = from_dtype(chosen.dtype), from_dtype(given.dtype)
            sides = [_INT(given.shape[0]), _INT(math.prod(given.shape[1:]))]
            with cgutils.loop_nest(builder, sides, _INT) as (agent, entry):
                index = builder.add(builder.mul(agent, sides[1]), entry)
                number = context.unpack_value(builder, narrow, builder.gep(source, [index]))
                number = context.cast(builder, number, narrow, wide)
                acting = context.unpack_value(builder, types.boolean, builder.gep(acts, [agent]))
                number = builder.select(acting, number, number.type(0))
                builder.store(number, builder.gep(target, [index]))
            leaves.append((_type_of(place), _read(context, builder, place, target)))
        pack = functools.partial(context.make_tuple, builder)
        return _joined(inputs.layout, iter(leaves), pack)[1]

    blank = ((_type_of(place), None) for place in shown)
    return _joined(inputs.layout, blank, lambda *_: None)[0](kind), emit


def _joined(layout: Layout, leaves: Iterator[Any], pack: Callable[..., Any]) -> tuple[Any, Any]:
    """Like `Layout.join`, for pairs of a type and a value."""
    if (parts := children(layout.space)) is None:
        return next(leaves)
    pairs = [_joined(layout.at((key,)), leaves, pack) for key, _ in parts]
    named = isinstance(layout.space, spaces.Dict)
    cls = dict_class(tuple(key for key, _ in parts)) if named else None
    kind = types.BaseTuple.from_types([each for each, _ in pairs], cls)
    return kind, pack(kind, [value for _, value in pairs])


@extending.intrinsic
def _scrambled(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        x = args[0]
        for factor, shift in (
            (draws.STRIDE, 30),
            (draws.FIRST_FACTOR, 27),
            (draws.SECOND_FACTOR, 31),
        ):
            x = builder.mul(x, _INT(factor))
            x = builder.xor(x, builder.lshr(x, _INT(shift)))
        return builder.lshr(x, _INT(2))

    return types.int64(types.int64), emit


_CHECKED: Any = {"boundscheck": True}
_overload = functools.partial(extending.overload, jit_options=_CHECKED, strict=False)


@_overload(outputs.tuple_length)
def _tuple_length(result: Any) -> Any:
    length = len(result) if isinstance(result, types.BaseTuple) else 0
    return lambda result: length


@_overload(draws.count_of)
def _count_of(options: Any) -> Any:
    return (lambda x: x) if isinstance(options, types.Integer) else (lambda x: len(x))


@_overload(draws.option_at)
def _option_at(options: Any, index: Any) -> Any:
    return (lambda x, i: i) if isinstance(options, types.Integer) else (lambda x, i: x[i])


@_overload(draws.swap)
def _swap(items: Any, i: Any, j: Any) -> Any:
    def entries(items: Any, i: int, j: int) -> None:
        items[i], items[j] = items[j], items[i]

    def rows(items: Any, i: int, j: int) -> None:
        one, other = items[i], items[j]
        for index in np.ndindex(one.shape):
            one[index], other[index] = other[index], one[index]

    return rows if isinstance(items, types.Array) and items.ndim > 1 else entries


# What compiled code calls in place of these functions, whose Python it cannot compile.
NATIVE: dict[Any, Any] = {
    outputs.store: _store,
    outputs.actions_of: _actions_of,
    draws.scrambled: _scrambled,
    **{each: each for each in (outputs.tuple_length, draws.count_of, draws.option_at, draws.swap)},
}
