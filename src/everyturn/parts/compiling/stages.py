"""The few kinds of work that a program is made of. Each has static shapes."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from everyturn.parts.compiling.expressions import POSITION, Expr
from everyturn.parts.compiling.tracing import Call, Ref, Shape, with_refs


class Store(NamedTuple):
    target: Ref  # squeezed, in the shape of its loop
    value: Expr


class Product(NamedTuple):
    """`left` [B, M, K] times `right` [B, K, N], whose entries are the expression "product".

    `right` has neighbouring columns side by side. If `panel` is not 0, it lies in panels of
    `products.panel_width()` columns, which are that many entries apart. With `flipped`, the loop
    has the shape [B, N, M].
    """

    left: Ref
    right: Ref
    panel: int
    flipped: bool


@dataclass(eq=False)
class Loop:
    """Makes its `stores` in order for each entry of `shape`, which has no axis of length 1."""

    shape: Shape
    stores: list[Store]
    product: Product | None = None
    # Those of `stores` that only the loop itself reads, and that therefore stay in registers.
    unstored: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Reduction:
    """Combines the values of the store, by "add", "max" or "min", along each axis of stride 0."""

    kind: str
    store: Store


@dataclass(eq=False)
class InTorch:
    """An operator that torch runs. It may read and write any of its tensors."""

    call: Call


@dataclass(eq=False)
class IndexCheck:
    """Ends the program if the flag is set."""

    flag: Ref


Stage: TypeAlias = Loop | Reduction | InTorch | IndexCheck


def loads_of(values: list[Expr]) -> list[Ref]:
    """What these read entry by entry, and what they gather from."""
    seen: set[Expr] = set()
    nodes = (node for value in values for node in value.nodes(seen))
    return [x.detail for x in nodes if x.op in ("load", "gather")]


def reads(stage: Stage) -> list[Ref]:
    if isinstance(stage, IndexCheck):
        return [stage.flag]
    if isinstance(stage, InTorch):
        found: list[Ref] = []
        with_refs(found.append, [stage.call.args, stage.call.kwargs])
        return found
    stores = stage.stores if isinstance(stage, Loop) else [stage.store]
    loads = [x for x in loads_of([each.value for each in stores]) if x.buffer != POSITION]
    return loads + reads_anywhere(stage)


def reads_anywhere(stage: Loop | Reduction) -> list[Ref]:
    """Whole buffers, of which the work for one entry may read any other."""
    stores = stage.stores if isinstance(stage, Loop) else [stage.store]
    seen: set[Expr] = set()
    refs = [x.detail for store in stores for x in store.value.nodes(seen) if x.op == "gather"]
    if isinstance(stage, Loop) and stage.product:
        refs += stage.product.left, stage.product.right
    return [each._replace(offset=0, shape=(2**60,), strides=(1,)) for each in refs]


def writes(stage: Stage) -> list[Ref]:
    if isinstance(stage, InTorch):
        return [*reads(stage), *(each for each in stage.call.results if isinstance(each, Ref))]
    if isinstance(stage, Loop):
        return [each.target for each in stage.stores]
    return [stage.store.target] if isinstance(stage, Reduction) else []
