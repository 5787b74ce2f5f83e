"""Matrix products in a compiled update, at the edges of the kernel's tiles."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from everyturn.learning import graphs, products

pytestmark = pytest.mark.skipif(not graphs.has_compiler(), reason="no C++ compiler")


def whole_numbers(*shape):
    """Their products are exact in any order of summing."""
    return torch.randint(-8, 9, shape).float()


def test_compiled_products_equal_those_of_torch():
    torch.manual_seed(0)
    bias, stack, wide = whole_numbers(131), whole_numbers(3, 9, 131), whole_numbers(70, 131)
    inputs = [bias, stack, wide, whole_numbers(7, 9), whole_numbers(5, 64), whole_numbers(2, 9)]

    def multiplied(bias, stack, wide, short, tile, thin):
        return [
            tile[:, :5] @ tile,  # one tile wide, from a slice
            torch.addmm(bias, short, stack[1]),  # both sides end in part of a tile
            stack[2] @ wide.T,
            wide.T @ wide,
            torch.baddbmm(bias, short.expand(3, -1, -1), stack),
            stack.mT @ stack,
            thin @ stack[0],  # fused as a sum
            short @ short.T,  # too narrow for the kernel
            torch.addmm(bias, short, stack[0], beta=2, alpha=3),
        ]

    traced = make_fx(multiplied, products.DECOMPOSITIONS)(*inputs)
    assert traced.code.count("everyturn.small_bmm") == 6
    for node in traced.graph.nodes:
        node.meta.clear()
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(graphs._library(traced, inputs)), 1)
    torch.testing.assert_close(runner.run(list(inputs)), multiplied(*inputs), rtol=0, atol=0)
