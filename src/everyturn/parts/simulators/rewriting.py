"""Numba's pipeline, with one more pass that makes plain Python safe and cheap to compile."""

import operator
import random
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import extending
from numba.core import compiler, compiler_machinery, ir, ir_utils, postproc, types, untyped_passes
from numba.core.analysis import compute_cfg_from_blocks

from everyturn.parts.simulators import lowering
from everyturn.parts.simulators.messages import refusal

MOST_TURNS = 10_000_000  # of the while loops in one call of a function
_UNSEEDED = "A draw from a global generator would ignore the episode's seed. Draw from rng"


class EndlessLoopError(RuntimeError):
    """Machine code hears no Ctrl-C, so it counts the turns of its loops."""


@extending.intrinsic(prefer_literal=True)
def _counted(_: Any, turns: Any, message: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        count = args[0]
        with builder.if_then(builder.icmp_signed(">", count, count.type(MOST_TURNS)), likely=False):
            context.call_conv.return_user_exc(builder, EndlessLoopError, (message.literal_value,))
        return builder.add(count, count.type(1))

    return types.int64(types.int64, message), emit


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _Rewrite(compiler_machinery.FunctionPass):
    _name = "everyturn_simulator"

    def __init__(self) -> None:
        compiler_machinery.FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        function._definitions = ir_utils.build_definitions(function.blocks)
        for block in function.blocks.values():
            _settle_nones(function, block, state.args)
            block.body = [x for each in block.body for x in _rewritten(function, block.scope, each)]
        _count_turns(function)
        function._definitions = ir_utils.build_definitions(function.blocks)
        postproc.PostProcessor(function).run()
        return True


def _settle_nones(function: Any, block: Any, arg_types: Any) -> None:
    """Numba drops the other branch of `if arg is None` only where the argument is None."""
    for statement in block.find_insts(ir.Assign):
        test = statement.value
        if getattr(test, "op", None) == "binop" and test.fn in (operator.is_, operator.is_not):
            arg, other = (
                ir_utils.guard(ir_utils.get_definition, function, x) for x in (test.lhs, test.rhs)
            )
            if isinstance(arg, ir.Arg) and isinstance(other, ir.Const) and other.value is None:
                kind = arg_types[arg.index]
                if not isinstance(kind, types.NoneType | types.Optional | types.Omitted):
                    statement.value = ir.Const(test.fn is operator.is_not, statement.loc)


def _rewritten(function: Any, scope: Any, statement: Any) -> Iterator[Any]:
    value: Any = getattr(statement, "value", None)
    loc = statement.loc
    if isinstance(statement, ir.SetAttr):
        args = statement.target, statement.attr, value
        yield from _call(scope, loc, scope.make_temp(loc), lowering.assign, *args)
        return
    if isinstance(statement, ir.Assign):
        _require_safe(function, value, loc)
        if getattr(value, "op", None) == "build_map":
            entries = {ir_utils.guard(ir_utils.find_const, function, k): x for k, x in value.items}
            if entries and all(type(key) is str for key in entries):
                keys = tuple(sorted(entries))
                cls = lowering.dict_class(keys)
                yield from _call(scope, loc, statement.target, cls, *map(entries.get, keys))
                return
    yield statement


def _require_safe(function: Any, value: Any, loc: Any) -> None:
    if isinstance(value, ir.Global | ir.FreeVar):
        found = value.value
        if getattr(found, "is_compiling", False):
            raise refusal(lowering.RECURSION, loc)
        owner = getattr(found, "__self__", found)
        if found is random or found is np.random or isinstance(owner, lowering.GENERATORS):
            raise refusal(_UNSEEDED, loc)
    elif getattr(value, "op", None) == "getattr":
        owner = ir_utils.guard(ir_utils.get_definition, function, value.value)
        if value.attr == "random" and isinstance(owner, ir.Global | ir.FreeVar):
            raise refusal(_UNSEEDED, loc)
        if value.attr == "flat":
            raise refusal("Numba does not check an index into .flat. Use .ravel()", loc)


def _count_turns(function: Any) -> None:
    blocks = function.blocks
    headers = [blocks[label] for label in compute_cfg_from_blocks(blocks).loops()]
    if not (headers := [x for x in headers if not any(x.find_exprs("iternext"))]):
        return
    first = blocks[min(blocks)]
    turns = first.scope.redefine("$turns", first.loc)
    first.insert_before_terminator(ir.Assign(ir.Const(0, first.loc), turns, first.loc))
    for header in headers:
        loc = header.body[0].loc
        message = (
            f"the while loop at line {loc.line} of {loc.filename} did not end within "
            f"{MOST_TURNS:,} turns"
        )
        header.body[:0] = _call(header.scope, loc, turns, _counted, turns, message)


def _call(scope: Any, loc: Any, target: Any, callee: Any, *args: Any) -> Iterator[Any]:
    """The statements of `target = callee(*args)`. An argument is a variable or a string."""
    variables = [x if isinstance(x, ir.Var) else scope.make_temp(loc) for x in (callee, *args)]
    yield ir.Assign(ir.Global(callee.__name__, callee, loc), variables[0], loc)
    for arg, variable in zip(args, variables[1:], strict=True):
        if arg is not variable:
            yield ir.Assign(ir.Const(arg, loc), variable, loc)
    yield ir.Assign(ir.Expr.call(variables[0], variables[1:], (), loc), target, loc)


def pipeline(failures: list[tuple[str, int, Exception]]) -> type:
    """A compiler that adds the file, line and error of each function that fails to `failures`."""

    class Compiler(compiler.CompilerBase):
        def define_pipelines(self) -> list[Any]:
            passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
            passes.add_pass_after(_Rewrite, untyped_passes.InlineClosureLikes)
            passes.finalize()
            return [passes]

        def compile_extra(self, func: Any) -> Any:
            try:
                return super().compile_extra(func)
            except Exception as error:
                failures.append((func.__code__.co_filename, _line_of(error, func.__code__), error))
                raise

    return Compiler


def _line_of(error: Exception, code: Any) -> int:
    loc = getattr(error, "loc", None)
    if getattr(loc, "filename", None) == code.co_filename:
        return loc.line  # type: ignore[union-attr]
    name = re.escape(code.co_filename.rpartition("/")[2])
    lines = re.findall(rf'{name}(?:", line | \()(\d+)', str(error))
    return int(lines[-1]) if lines else code.co_firstlineno
