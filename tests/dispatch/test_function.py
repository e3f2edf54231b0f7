"""`lw.function` as a torch function. `tests/autodiff` checks the kernels that it derives."""

import copy
import pickle
from typing import NamedTuple

import pytest
import torch
from tensors import assert_equal, whole
from torch.utils.checkpoint import checkpoint

import lorawave as lw
from lorawave import Memory, Register, TilingConstraint, WorkgroupConstraint
from lorawave.dispatch import poisoned
from lorawave.dsl.errors import ArgumentError, DefinitionError, DerivativeError, TraceError

M, N, K, R = lw.symbols("M N K R")
ROWS = [WorkgroupConstraint(M)]


@lw.kernel([WorkgroupConstraint(M), WorkgroupConstraint(N), TilingConstraint(K)])
def gemm(
    a: Memory[M, K], b: Memory[N, K], c: Memory[M, N], alpha: float = 1.0, then: lw.Const = None
):
    @lw.iterate(K, init_args=[Register[M, N](0.0)])
    def total(acc):
        return lw.mma(lw.read(a), lw.read(b), acc)

    lw.write(then(total * alpha) if then else total * alpha, c)


def square(x):
    return x * x


matmul = lw.function(gemm, outputs={"c": "a"})


@pytest.fixture
def interpreted():
    with lw.emulate("interpreter") as launched, poisoned():
        yield launched


def operands(rows=5):
    return [torch.randint(-3, 4, x).float().requires_grad_() for x in ((rows, 7), (6, 7))]


def gradients(function, *inputs):
    out = function(*inputs)
    grad = torch.arange(out.numel(), device=out.device).view(out.shape) % 5 - 2.0
    return [out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], grad)]


def squared(a, b):
    return (2 * a @ b.T) ** 2


def test_a_product_and_its_gradients(place):
    a, b = (whole(x, lw.f32, place).requires_grad_() for x in ((33, 70), (65, 70)))
    found = gradients(lambda a, b: matmul(a, b, alpha=2.0), a, b)
    assert_equal(found, gradients(lambda a, b: 2 * a @ b.T, a, b))


def test_only_the_wanted_gradients_are_computed(interpreted):
    a, b = operands()
    matmul(a, b.detach()).sum().backward()
    assert [x.name for x in interpreted] == ["gemm", "gemm_da"]
    assert_equal(a.grad, b.sum(0).expand_as(a))


def test_only_what_the_backward_pass_reads_is_saved(interpreted):
    a, b = operands()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        c = matmul(a, b.detach())
    assert [x.shape for x in saved] == [b.shape]
    c.relu_().sum().backward()
    assert_equal(a.grad, (c > 0).float() @ b)


def test_nothing_is_saved_without_gradients(interpreted):
    with torch.no_grad():
        matmul(*operands(), then=square)
    matmul(*operands(), then=square)
    assert [x.name for x in interpreted] == ["gemm", "gemm_saving"]


@lw.kernel(ROWS)
def several(
    x: Memory[M, N], scale: Memory[N] | None, y: Memory[M, N], top: Memory[M], count: Memory[()]
):
    value = lw.read(x) * (lw.read(scale) if scale else 2)
    lw.write(value, y)
    lw.write(lw.max(value, N), top)
    lw.atomic_add(lw.sum(value > 0), count)


three = lw.function(several, outputs={"y": "x", "top": lw.f32, "count": lw.i64})


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
@pytest.mark.parametrize("scaled", [False, True])
def test_several_outputs_of_which_some_are_used(interpreted, used, scaled):
    x, scale = operands()[0], torch.arange(7.0, requires_grad=True) if scaled else None
    found, y = three(x, scale), x * (scale if scaled else 2)
    right, leaves = (y, y.amax(1), (y > 0).sum()), [x, scale][: 1 + scaled]
    assert_equal(found, right)
    ours, theirs = (
        torch.autograd.grad(sum(z[n].sum() for n in used), leaves) for z in (found, right)
    )
    assert_equal(ours, theirs, atol=1e-6)


@lw.kernel(ROWS)
def histogram(bins: Memory[M], weights: Memory[M], sums: Memory[R], halves: Memory[M // 2]):
    lw.atomic_add(lw.read(weights), sums, {R: lw.read(bins)})
    lw.write(1, halves, {M // 2: lw.self_index(M)}, mask=lw.self_index(M) == 0)


binned = lw.function(histogram, outputs={"sums": lw.f32, "halves": lw.f32})


def test_sizes_give_an_axis_and_outputs_start_at_zero(interpreted):
    bins, weights = torch.tensor([2, 0, 2, 9]), torch.ones(4, requires_grad=True)
    sums, halves = binned(bins, weights, sizes={R: 4})
    assert (sums.tolist(), halves.tolist()) == ([1, 0, 2, 0], [1, 0])
    sums.backward(torch.tensor([1.0, 2, 3, 4]))
    assert weights.grad.tolist() == [3, 1, 3, 0]
    with pytest.raises(ArgumentError, match=r"axis R of its output 'sums'.*sizes=\{R: 8\}"):
        binned(bins, weights)
    with pytest.raises(ArgumentError, match="Cannot give K the size 3"):
        binned(bins, weights, sizes={K: 3})


class Affine(NamedTuple):
    scale: Memory[M]
    shift: float


class Pair(NamedTuple):
    low: Memory[M]
    high: Memory[M]


def test_records_as_inputs_and_outputs(interpreted):
    @lw.kernel(ROWS)
    def both(x: Memory[M], how: Affine, out: Pair):
        lw.write(lw.read(x) * lw.read(how.scale), out.low)
        lw.write(lw.read(x) + how.shift, out.high)

    x, scale = (torch.arange(3.0, requires_grad=True) for _ in range(2))
    low, high = lw.function(both, {"out.low": "x", "out.high": "how.scale"})(x, Affine(scale, 1.0))
    (low + high).sum().backward()
    assert_equal([x.grad, scale.grad, high], [scale + 1, x, x + 1])


@pytest.mark.parametrize("shape", [(0, 6, 7), (5, 0, 7), (5, 6, 0)])
def test_empty_axes(interpreted, shape):
    a, b = (torch.ones(n, shape[2], requires_grad=True) for n in shape[:2])
    assert_equal(gradients(lambda a, b: matmul(a, b, 2.0, square), a, b), gradients(squared, a, b))


def test_an_authors_rule(interpreted):
    def rule(args, grads, wanted):
        assert wanted == {"a"} and args.then is None
        gemm(grads["c"], args.b.T, da := torch.empty_like(args.a), args.alpha)
        return {"a": da + args.c.max(1, keepdim=True).values}

    a, b = operands()
    c = lw.function(gemm, {"c": "a"}, backward=rule)(a, b.detach(), 2.0)
    c.sum().backward()
    assert_equal(a.grad, 2 * b.sum(0) + c.amax(1, keepdim=True))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            lambda args, grads, wanted: args.a * 2,
            "a dict with the gradients of a, but it gave Tensor",
        ),
        (lambda args, grads, wanted: {"b": None}, "gradients of a, but it gave those of b"),
        (lambda args, grads, wanted: {"a": grads["c"] * 2}, r"shape \[5, 7\], not \[5, 6\]"),
    ],
)
def test_a_wrong_rule_is_refused_at_the_call(interpreted, rule, message):
    a, b = operands()
    with pytest.raises(DefinitionError, match=message):
        lw.function(gemm, {"c": "a"}, backward=rule)(a, b.detach())


def test_a_rule_may_return_the_gradient_that_it_got(interpreted):
    @lw.kernel(ROWS)
    def rounded(x: Memory[M], y: Memory[M]):
        lw.write(lw.roundeven(lw.read(x)), y)

    through = lw.function(rounded, {"y": "x"}, lambda args, grads, wanted: {"x": grads["y"]})
    x = torch.tensor([0.3, 1.7], requires_grad=True)
    for function in (through, torch.compile(through, backend="aot_eager", fullgraph=True)):
        assert_equal(gradients(function, x), [x.round(), torch.tensor([-2.0, -1])])


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["c"], "outputs is a dict"),
        ({"d": "a"}, "'d' is no Memory argument of 'gemm': those are a, b, c"),
        ({"c": "alpha"}, r"name one of the inputs \(a, b\)"),
        ({"c": torch.float64}, "cannot have the dtype torch.float64"),
        ({"a": "b"}, "'gemm' writes 'c', so that must be among"),
    ],
)
def test_wrong_outputs(outputs, message):
    with pytest.raises(DefinitionError, match=message):
        lw.function(gemm, outputs)(torch.ones(2, 2), torch.ones(2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: matmul(a), "takes the arguments a, b, alpha, then: missing"),
        (lambda a, b: matmul(a, b, c=a), "unexpected keyword argument 'c'"),
        (lambda a, b: matmul(a, b.T), "'b' of 'gemm.*K is 7 in 'a'"),
        (lambda a, b: matmul(a, b[0]), "'b' of 'gemm' must have 2 dimensions"),
        (lambda a, b: matmul(a, 3), "'b' of 'gemm' must be a torch.Tensor"),
        (lambda a, b: matmul(a, b.double()), "'b' of 'gemm' has dtype torch.float64"),
        (lambda a, b: matmul(a, b, a), "'alpha' of 'gemm' must be a Python number, not Tensor"),
        (lambda a, b: matmul(a, b, then=[]), "'then' of 'gemm' must be immutable"),
        (lambda a, b: matmul(None, b), "has the dtype of 'a', which is None"),
    ],
)
def test_wrong_calls(interpreted, call, message):
    with pytest.raises(ArgumentError, match=message) as caught:
        call(*operands())
    assert caught.value.location.file == __file__


def test_other_derivatives_are_refused(interpreted):
    a, b = operands()
    with pytest.raises(DerivativeError, match="no forward-mode derivative"):
        torch.func.jvp(matmul, (a, b), (a, b))
    (da,) = torch.autograd.grad(matmul(a, b).sum(), a, create_graph=True)
    with pytest.raises(DerivativeError, match="no second derivative"):
        da.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(interpreted, reentrant):
    a, b = operands()
    checkpoint(matmul, a, b, 2.0, square, use_reentrant=reentrant).sum().backward()
    assert_equal([a.grad, b.grad], list(torch.autograd.grad(squared(a, b).sum(), [a, b])))


def test_gradients_for_each_sample(interpreted):
    batch, b = torch.randint(-3, 4, (3, 5, 7)).float(), operands()[1]

    def each(function):
        loss = torch.func.grad(lambda b, a: function(a, b).sum())
        return torch.vmap(loss, (None, 0))(b, batch)

    assert_equal(each(lambda a, b: matmul(a, b, 2.0, square)), each(squared))


def test_a_changed_python_number_is_followed_or_refused(interpreted):
    factor = 2.0

    @lw.kernel(ROWS)
    def scaled(x: Memory[M], y: Memory[M]):
        lw.write(lw.read(x) * factor, y)

    function, x = lw.function(scaled, {"y": "x"}), torch.ones(2, requires_grad=True)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    early, _ = function(x), compiled(x)
    factor = 3.0
    late = function(x)
    assert [torch.autograd.grad(y.sum(), x)[0][0] for y in (early, late)] == [2, 3]
    with pytest.raises(TraceError, match="has changed since torch traced"):
        compiled(x)


BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_torch_compile(interpreted, backend):
    def model(a, b):
        sums, _ = binned(torch.arange(len(a)) % 3, a.sum(1), sizes={R: 6})
        return matmul(a + 0, b, alpha=2.0, then=square) + sums

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 9, 100):
        with torch._dynamo.config.patch(error_on_recompile=rows > 5):
            inputs = operands(rows)
            assert_equal(gradients(compiled, *inputs), gradients(model, *inputs))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_plain_call_under_torch_compile(interpreted, backend):
    def times(factor):
        return lambda x: x * factor

    def model(a, b, then):
        c = a.new_zeros(len(a), 8)
        gemm(a + 1, b, c[:, 2:], alpha=2.0, then=then)
        return c + 1

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for rows, then in ((5, None), (9, times(2)), (9, times(3)), (11, square)):
        inputs = operands(rows)
        assert_equal(compiled(*inputs, then), model(*inputs, then))


def test_constants_that_change_under_torch_compile(interpreted):
    @lw.kernel(ROWS)
    def power(x: Memory[M], y: Memory[M], exponent: lw.Const, offset: int):
        lw.write(lw.read(x) ** exponent + offset, y)

    def model(x, exponent):
        power(x, y := torch.empty_like(x), exponent, len(x))
        return y, function(x, exponent, len(x)), matmul(x[None], x[None], then=lambda z: -z)

    function = lw.function(power, {"y": "x"})
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for count in (2, 3, 4):
        x = torch.arange(count).float()
        assert_equal(compiled(x, count), model(x, count))


def test_a_cuda_graph(place):
    if place.device != "cuda":
        pytest.skip("It needs a GPU.")
    a, b = (whole(x, lw.f32, place).requires_grad_() for x in ((33, 70), (65, 70)))
    step = torch.cuda.make_graphed_callables(lambda a, b: matmul(a, b, 2.0, square), (a, b))
    a, b = (whole(x.shape, lw.f32, place, 1).requires_grad_() for x in (a, b))
    assert_equal(gradients(step, a, b), gradients(squared, a, b))


@pytest.mark.full
def test_export(tmp_path):
    pytest.importorskip("iree.turbine")

    class Module(torch.nn.Module):
        def forward(self, a, b):
            return matmul(a, b, 2.0, square) + 1

    a, b = (x.detach() for x in operands())
    free = {0: torch.export.Dim("rows")}
    lw.export(Module(), a, b, dynamic_shapes=(free, None)).save(path := tmp_path / "model.vmfb")
    program = pytest.importorskip("iree.runtime").load_vm_flatbuffer_file(
        str(path), driver="local-task"
    )
    assert_equal(
        torch.tensor(program.main(a[:3].numpy(), b.numpy()).to_host()), squared(a[:3], b) + 1
    )


def test_it_can_be_copied_and_pickled():
    assert copy.deepcopy(matmul) is pickle.loads(pickle.dumps(matmul)) is matmul


def test_derived_kernels_can_be_read_tuned_and_saved(tmp_path):
    a, b = operands()
    _, (kernel, arguments) = matmul.launches(a, b.detach())
    assert a.grad is None and "mma(" in lw.compile(kernel, *arguments).stages["graph"]
    lw.autotune(kernel, *arguments, space={M: [2]}, file=tmp_path / "tuning.json")
    text = (tmp_path / "tuning.json").read_text()
    assert '"gemm_da"' in text
    (tmp_path / "tuning.json").write_text(
        '{"format": "lorawave-tuning", "version": 1, '
        '"entries": [{"kernel": "gemm_da", "tiles": {"M": 3}}]}'
    )
    with lw.emulate("interpreter") as launched:
        matmul.tuned(tmp_path / "tuning.json")(a, b.detach()).sum().backward()
    assert launched[1]._program.division.tile_sizes["M"] == 3

    lw.compile(kernel, *arguments).save(tmp_path / "da.vmfb")
    *inputs, expected = arguments
    lw.load(tmp_path / "da.vmfb")(*inputs, found := torch.empty_like(expected))
    assert_equal(found, expected)
