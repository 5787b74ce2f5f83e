"""Functions of tensors as machine code, against torch itself."""

import gc
import math
import random
import weakref

import pytest
import torch
from torch.nn import functional as f

from everyturn.parts.compiling import machine
from everyturn.parts.compiling.program import Program, Workspace


def assert_like_torch(function, *inputs, in_torch=(), **tolerances):
    """Compiled on other values than it is then given. Also compares what it does to its inputs."""
    built = Program(function, [each.flip(0) if each.ndim else each for each in inputs])
    mine, theirs = ([each.clone() for each in inputs] for _ in range(2))
    found, expected = Workspace(built)(mine), [each.detach() for each in function(*theirs)]
    tolerances = {"rtol": 1e-5, "atol": 1e-5} | tolerances
    torch.testing.assert_close(found + mine, expected + theirs, equal_nan=True, **tolerances)
    names = {call.operator.overloadpacket.__name__ for call in built.in_torch}
    assert in_torch is None or names == set(in_torch)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["widest", "narrow"])
def vectors(request, monkeypatch):
    """The tiles and vectors of this processor, and those of one with 16 small registers."""
    if request.param == "narrow":
        narrow = machine.processor()._replace(lanes=4, registers=16)
        for module in ("loops", "products"):
            monkeypatch.setattr(f"everyturn.parts.compiling.{module}.processor", lambda: narrow)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "sqrt", "rsqrt", "relu", "elu"])
def test_a_function_has_single_precision_and_keeps_what_is_not_finite(name):
    sizes = torch.logspace(-40, 38, 2000), torch.linspace(0, 88.7, 4000)
    odd = torch.tensor([0.0, math.inf, math.nan, 88.8])
    x, function = torch.cat([*sizes, odd]), getattr(torch, name, None) or f.elu
    x = torch.cat([x, -x[x != 0]])
    found = Workspace(Program(lambda x: [function(x)], [x]))([x])[0]
    expected = function(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=5e-7, atol=1e-37, equal_nan=True)


def test_nan_passes_through_whatever_compares():
    x = torch.tensor([[1.0, math.nan, 3.0], [2.0, 5.0, 5.0]])

    def compared(x, y):
        pairs = [x.maximum(y), y.maximum(x), x.minimum(y), y.minimum(x), x.clamp(2, 4), x.abs()]
        return [*pairs, x.amax(1), x.amin(0), x.argmax(1), x.argmax(0), x != x, x.log_softmax(1)]

    assert_like_torch(compared, x, torch.full((3,), 2.5))


def test_dtypes_are_promoted_as_in_torch():
    def mixed(x, whole, flags, double):
        return [
            *(x * flags, whole / 2, whole * 0.5, whole + flags, x + double, x * double[0]),
            *(whole > 0.5, x >= whole, ~flags, flags & (x > 0), flags.sum(), (3 * x).long()),
            *(x.where(flags, 2.0), whole.masked_fill(flags, 7), x.bool(), whole.to(torch.uint8)),
            *(double.sqrt(), whole.amax(), flags.amin(), 1 - whole, whole.int().float()),
        ]

    inputs = torch.randn(21), torch.randint(-3, 300, (21,)), torch.rand(21) < 0.5
    assert_like_torch(mixed, *inputs, torch.rand(21).double())


@pytest.mark.usefixtures("vectors")
def test_products_of_any_shape_and_layout_are_exact_on_whole_numbers():
    rng, inputs, flips = random.Random(0), [], []
    sides = [1, 1, 2, 3, 7, 16, 17, 33, 64, 70]
    shapes = [[rng.choice([1, 2]), *rng.choices(sides, k=3)] for _ in range(24)]
    for count, rows, depth, columns in [*shapes, (2, 64, 70, 128), (1, 65, 130, 192)]:
        flips.append(flip := (rng.random() < 0.5, rng.random() < 0.5))
        for shape, flipped in zip([(rows, depth), (depth, columns)], flip, strict=True):
            inputs.append(torch.randint(-4, 5, (count, *shape[:: -1 if flipped else 1])).float())

    def multiplied(*given):
        found = []
        for left, right, flip in zip(given[::2], given[1::2], flips, strict=True):
            left, right = (x.mT if y else x for x, y in zip((left, right), flip, strict=True))
            product = torch.baddbmm(right[:, :1], left, right, beta=2, alpha=3)
            found.append(product.relu_() * left[:, :, :1])
        return found

    assert_like_torch(multiplied, *inputs, rtol=0, atol=0)


STEPS = [
    lambda x, y: x + y,
    lambda x, y: x.mul_(y.clone()),
    lambda x, y: x.sub_(y.sum(0), alpha=0.25),
    lambda x, y: x.T.contiguous().T - y.mean(1, keepdim=True),
    lambda x, y: x[:, 1::2].add_(1).sum() / 99 + y,
    lambda x, y: x[0].copy_(y[-1].clone()).expand_as(y) * 0.5,
    lambda x, y: torch.cat([x[:, 2:], y[:, :2]], 1),
    lambda x, y: torch.stack([x, y], 1).amax(1),
    lambda x, y: x.roll(-2, 0).lerp_(y, 0.25),
    lambda x, y: (x @ y.T @ y).tanh_(),
    lambda x, y: x.softmax(1) + y.log_softmax(0),
    lambda x, y: x.gather(1, y.round().argmax(1, True) * 0 + 2) + y,
    lambda x, y: x.cumsum(1).clamp_(-2, 2),  # which torch runs
    lambda x, y: x.sin_(),
    lambda x, y: torch.tensor(2.0).add_(x[0, 0]) * y,
    lambda x, y: x.zero_() + y,
]


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_with_views_and_writes_in_place(seed):
    rng = random.Random(seed)
    plan = [(rng.choice(STEPS), rng.random(), rng.random()) for _ in range(30)]

    def function(*given):
        tensors = list(given)
        for step, *picks in plan:
            tensors.append(step(*(tensors[int(pick**0.5 * len(tensors))] for pick in picks)))
        return tensors[-1::-7]

    shape = rng.choice([3, 16, 19]), rng.choice([3, 5, 37])
    inputs = torch.randn(shape), torch.randn(shape)
    assert_like_torch(function, *inputs, in_torch=None, rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("vectors")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0)])
def test_a_transposed_copy_moves_each_entry(order, dtype, vectors):
    given = torch.randint(2 if dtype is torch.bool else 10**6, (16, 48, 32)).to(dtype)
    assert_like_torch(lambda x: [x.permute(order).contiguous()], given, rtol=0, atol=0)


def test_the_gradients_of_common_layers_need_no_operator_of_torch():
    def gradients(x, weight, scale, actions):
        parts = [each.detach().requires_grad_() for each in (x, weight, scale)]
        hidden = f.layer_norm(parts[0] @ parts[1], (20,), parts[2], parts[2] * 2)
        hidden = f.elu(hidden[:, 3:]).sigmoid() + hidden[:, -1, None].relu()
        chosen = hidden.log_softmax(1).gather(1, actions).abs() ** 2
        loss = chosen.mean() + hidden.softmax(0).amin(1).dot(hidden[:, 0].tanh())
        return [loss, hidden.index_select(0, actions[:, 0]), *torch.autograd.grad(loss, parts)]

    inputs = torch.randn(18, 5), torch.randn(5, 20), torch.randn(20), torch.randint(17, (18, 1))
    assert_like_torch(gradients, *inputs, rtol=1e-4)


def test_torch_runs_other_operators_and_dtypes_in_between():
    def normalized(x, mean, variance):
        y = f.batch_norm(x * 2, mean, variance, training=True)
        return [(y.bfloat16() * 3).float() + 1, y.sort(0).indices + 1]

    inputs = torch.randn(6, 3), torch.zeros(3), torch.ones(3)
    assert_like_torch(
        normalized, *inputs, in_torch=["native_batch_norm", "_to_copy", "mul", "sort"]
    )


def test_it_draws_from_torchs_generator_when_it_runs_and_not_before():
    state = torch.get_rng_state()
    run = Workspace(Program(lambda x: [f.dropout(x) + torch.rand_like(x)], [x := torch.ones(50)]))
    assert state.equal(torch.get_rng_state())
    found = run([x])[0]
    torch.set_rng_state(state)
    assert found.equal(f.dropout(x) + torch.rand_like(x))


def test_the_gradient_of_an_index_adds_up_where_places_repeat():
    def gradient(x, places):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x[:, places].square().sum(), x)

    assert_like_torch(gradient, torch.randn(18, 5), torch.tensor([[0, 4, 4], [-1, 2, 0]]))


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
@pytest.mark.parametrize("pick", [lambda x, i: x.gather(0, i), lambda x, i: x.take(i - 3)])
def test_an_index_out_of_range_is_an_error_before_anything_is_written(pick, bad):
    x = torch.ones(3)
    run = Workspace(Program(lambda x, i: [x.add_(pick(x, i).sum())], [x, torch.tensor([0, 2])]))
    with pytest.raises(IndexError):
        run([x, torch.tensor([0, bad * 2])])
    assert x.tolist() == [1, 1, 1]
    assert run([x, torch.tensor([1, 1])])[0].tolist() == [3, 3, 3]


def test_an_input_with_other_strides_is_read_and_written():
    run = Workspace(Program(lambda x: [x.add_(1)[0] * 1], [torch.zeros(2, 2)]))
    x = torch.tensor([[1.0, 2], [3, 4]])
    assert run([x.T])[0].tolist() == [2, 4]
    assert x.tolist() == [[2, 3], [4, 5]]


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: x[x > 0],
        lambda x: x * float(x[0]),
        lambda x: torch.tensor([x[0], 2]),
        lambda x: x.new_tensor(data=[[x[0]]]),
        lambda x: torch.Tensor([x[0]]),
        torch.nonzero,
    ],
)
def test_steps_that_depend_on_values_are_refused(branch):
    with pytest.raises(TypeError, match="depend on the values"):
        Program(lambda x: [branch(x)], [torch.ones(3)])


def test_a_chain_of_formulas_is_one_loop_that_stores_only_its_result():
    built = Program(lambda x: [((x + 1).tanh() * x).relu_()], [torch.ones(1024)])
    assert 4096 <= built.bytes < 2 * 4096


def test_compiling_loads_none_of_torchs_compilers(python):
    code = """if True:
        import sys, torch
        from everyturn.parts.compiling.program import Program
        Program(lambda x: [x + 1], [torch.zeros(3)])
        print("torch._dynamo" in sys.modules)
    """
    assert python(code) == "False\n"


def test_a_tensor_that_grows_has_room_of_its_own():
    def grown(x):
        first, second = (torch.add(x, each, out=torch.empty(0)) for each in (1, 2))
        return [first * second]

    assert_like_torch(grown, torch.randn(100), in_torch=None)
    with pytest.raises(TypeError, match="resizes a tensor that it did not make"):
        Program(lambda x: [x.resize_(100).zero_()], [torch.ones(3)])


def test_any_along_no_axis_reduces_nothing():
    assert_like_torch(lambda x: [x.any(dim=())], torch.tensor([True, False]), in_torch=["any"])


def test_a_tensor_whose_values_are_not_in_its_memory_is_refused():
    with pytest.raises(TypeError, match="conjugate"):
        Program(lambda x: [torch.complex(x, x).conj().imag * 1], [torch.ones(3)])
    with pytest.raises(TypeError, match="on the device meta"):
        Program(lambda x: [x + 1], [torch.ones(3, device="meta")])


def test_the_garbage_collector_can_free_machine_code():
    cycle = [machine.MachineCode("define i32 @run(ptr %table) { ret i32 0 }")]
    cycle.append(cycle)
    code = weakref.ref(cycle[0])
    del cycle
    gc.collect()
    assert code() is None
