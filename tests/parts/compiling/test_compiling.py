"""Compiled functions: their matrix products, and what tells one library from another."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from everyturn.core.training.learners import has_compiler
from everyturn.parts.compiling import cpp as compiling
from everyturn.parts.compiling import products
from everyturn.parts.compiling.cpp import compiled

pytestmark = pytest.mark.skipif(not has_compiler(), reason="no C++ compiler")


def whole_numbers(*shape):
    """Their products are exact in any order of summing."""
    return torch.randint(-8, 9, shape).float()


@pytest.mark.slow
def test_compiled_products_equal_those_of_torch():
    torch.manual_seed(0)
    inputs = [whole_numbers(131), whole_numbers(3, 9, 131), whole_numbers(2, 9)]

    def multiplied(bias, stack, thin):
        return [
            thin @ stack[0],
            torch.addmm(bias, thin, stack[1]),
            torch.baddbmm(bias, thin.expand(3, -1, -1), stack),
            stack.mT @ stack,  # not thin
            torch.addmm(bias, thin, stack[0], beta=2, alpha=3),
        ]

    traced = make_fx(multiplied, products.DECOMPOSITIONS)(*inputs)
    assert traced.code.count("aten.sum") == 3
    found = compiled(multiplied, inputs)(list(inputs))
    torch.testing.assert_close(found, multiplied(*inputs), rtol=0, atol=0)


def test_a_library_is_shared_only_by_functions_that_do_the_same(tmp_path, monkeypatch):
    built = []

    def build(function, inputs, path):
        built.append(function)
        path.write_bytes(b"library")
        return path

    monkeypatch.setenv("EVERYTURN_CACHE", str(tmp_path))
    monkeypatch.setattr(compiling, "_build", build)
    ones, twos = torch.ones(3), torch.full((3,), 2.0)
    different = [
        lambda x, y: [x - y],
        lambda x, y: [y - x],
        lambda x, y: [x.sub(y, alpha=2)],
        lambda x, y: [x - ones],
        lambda x, y: [x - twos],
        lambda x, y: [x - 1],
        lambda x, y: [x - 2],
        lambda x, y: [x - y, x + y],
        lambda x, y: [x - y, x + y][::-1],
        lambda x, y: [x.sub_(y)],
    ]
    for _ in range(2):
        for function in different:
            compiling._library(function, [torch.rand(3), torch.rand(3)], tmp_path)
    assert built == different
    compiling._library(different[0], [torch.rand(4), torch.rand(4)], tmp_path)
    compiling._library(different[0], [torch.rand(3).double(), torch.rand(3)], tmp_path)
    assert len(built) == len(different) + 2


@pytest.mark.slow
def test_compiling_draws_no_random_numbers_and_a_warm_start_loads_no_tracer(python):
    code = """if True:
        import sys, torch
        from everyturn.parts.compiling.cpp import compiled
        state = torch.get_rng_state()
        compiled(lambda x: [x + torch.rand_like(x)], [torch.zeros(3)])
        print(state.equal(torch.get_rng_state()), "torch._dynamo" in sys.modules)
    """
    assert python(code).startswith("True")
    assert python(code) == "True False\n"
