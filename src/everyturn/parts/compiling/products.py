"""Thin matrix products inside a compiled update, for which a call of BLAS is mostly overhead."""

from typing import Any

import torch
from torch import Tensor

_THIN = 4  # a product with a side this short is fused into its neighbours as a sum


def _product(left: Tensor, right: Tensor) -> Any:
    """`left @ right`, for matrices or batches of them. NotImplemented leaves it to the library."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    alone = torch.get_num_threads() == 1 or left.numel() * columns <= 2**22
    if left.dtype == torch.float32 and alone and 0 < min(rows, depth, columns) <= _THIN:
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    return NotImplemented


def _affine(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
    product = NotImplemented if scales else _product(left, right)
    return product if product is NotImplemented else bias + product


DECOMPOSITIONS = {
    torch.ops.aten.mm.default: _product,
    torch.ops.aten.bmm.default: _product,
    torch.ops.aten.addmm.default: _affine,
    torch.ops.aten.baddbmm.default: _affine,
}
