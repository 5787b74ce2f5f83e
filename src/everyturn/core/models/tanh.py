"""tanh for hidden layers. On AMD processors, NumPy's is several times as fast as torch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_WORTH_A_CALL = 16_384  # entries


def tanh_(x: Tensor) -> Tensor:
    """`x.tanh_()`. Whatever traces or transforms the operators still sees torch's own."""
    plain = not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.overrides.has_torch_function((x,))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )
    suits = plain and x.is_cpu and x.dtype is torch.float32 and torch.get_num_threads() == 1
    return _InNumPy.apply(x) if suits and x.numel() >= _WORTH_A_CALL else x.tanh_()


class _InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        np.tanh(values := x.numpy(force=True), values)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward.default(gradient, ctx.saved_tensors[0])
