"""Small matrix products inside a compiled update.

At the sizes of small networks, a BLAS library spends as long on dispatching and packing as on the
arithmetic, and on some processors it leaves the widest vector instructions unused.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

KERNEL = Path(__file__).with_name("small_bmm.cpp")
_THIN = 4  # a product with a side this short is fused into its neighbours as a sum
_TILE = 64  # the most columns that the kernel keeps in registers
_CACHED = 2**17  # the floats of a right-hand side that stay in a core's cache

_library = torch.library.Library("everyturn", "DEF")
_library.define(
    "small_bmm(Tensor left, Tensor right) -> Tensor", tags=torch.Tag.needs_exact_strides
)
_library.impl("small_bmm", torch.bmm, "CompositeExplicitAutograd")
small_bmm = torch.ops.everyturn.small_bmm.default


def _product(left: Tensor, right: Tensor) -> Any:
    """`left @ right`, for matrices or batches of them. NotImplemented leaves it to the library."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    alone = torch.get_num_threads() == 1 or left.numel() * columns <= 2**22
    if left.dtype != torch.float32 or not (alone and rows and depth and columns):
        return NotImplemented
    if min(rows, depth, columns) <= _THIN:
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    if columns < _TILE or depth * columns > _CACHED or sys.platform != "linux":  # as tested
        return NotImplemented
    if left.ndim == 2:
        return small_bmm(left[None], right.contiguous()[None])[0]
    return small_bmm(left, right.contiguous())


def _affine(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
    product = NotImplemented if scales else _product(left, right)
    return product if product is NotImplemented else bias + product


DECOMPOSITIONS = {
    torch.ops.aten.mm.default: _product,
    torch.ops.aten.bmm.default: _product,
    torch.ops.aten.addmm.default: _affine,
    torch.ops.aten.baddbmm.default: _affine,
}
