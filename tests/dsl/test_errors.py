"""Each mistake gets its class of error, the author's line, the cause and the fix."""

import inspect
import math
import re

import pytest
import sympy
import torch

import lorawave as lw
from lorawave.dsl.errors import (
    ArgumentError,
    AxisError,
    DefinitionError,
    DTypeError,
    TargetError,
    TraceError,
)

D, K, M, N, Z = lw.symbols("D K M N Z")


@pytest.fixture(autouse=True)
def _interpreted():
    with lw.emulate("interpreter"):
        yield


def assert_raised_in(function, caught):
    """On the line marked `# here`, or else on the function's first."""
    lines, first = inspect.getsourcelines(function)
    offset = next((n for n, line in enumerate(lines) if line.endswith("# here\n")), 0)
    assert str(caught.value).startswith(f"{__file__}:{first + offset}: ")
    assert str(caught.value).endswith(lines[offset].strip())


def partial_write(a, b, out):
    lw.write(lw.sum(lw.read(a)), out, {M: 0})  # here


def partial_write_after_a_loop(a, b, out):
    @lw.iterate(K, [0.0])
    def total(acc):
        return acc + lw.sum(lw.read(b))

    lw.write(total, out, {M: 0})  # here


def leaked_value(a, b, out):
    inside = []

    @lw.iterate(K)
    def _():
        inside.append(lw.sum(lw.read(b), K))

    lw.write(inside[0], out)  # here


def changed_axes(a, b, out):
    @lw.iterate(K, [lw.Register[M](0)])  # here
    def _(acc):
        return acc + lw.read(b)


def changed_dtype(a, b, out):
    @lw.iterate(K, [lw.Register[M, lw.f16](0)])  # here
    def _(acc):
        return acc + lw.sum(lw.read(b), K)


def nothing_returned(a, b, out):
    @lw.iterate(K, [0.0])  # here
    def _(acc):
        acc += 1


def no_parameter(a, b, out):
    @lw.iterate(K, [0.0])  # here
    def _():
        return 1.0


def loop_in_itself(a, b, out):
    @lw.iterate(K)
    def _():
        lw.iterate(K)  # here


def python_if(a, b, out):
    if lw.sum(lw.read(a)) > 0:  # here
        lw.write(1, out)


def python_if_on_a_size(a, b, out):
    if M > 4:  # here
        lw.write(1, out)


def python_if_on_an_equal_size(a, b, out):
    if D == 3:  # here
        lw.write(1, out)


def python_error(a, b, out):
    lw.write({}["missing"], out)  # here


def conditional_result(a, b, out):
    @lw.conditional(M > 1)  # here
    def _():
        return 1


MISTAKES = [
    (partial_write, AxisError, "partial result to 'out'.* tile of M.*atomic_add"),
    (partial_write_after_a_loop, AxisError, "partial result"),
    (leaked_value, TraceError, r"from .*test_errors.py:\d+, in a loop.*init_args"),
    (changed_axes, AxisError, r"as f32\[M\], but the body returns f32\[K, M\]"),
    (changed_dtype, DTypeError, r"as f16\[M\], but the body returns f32\[M\]"),
    (nothing_returned, TraceError, "1 init_args, but its body returns 0"),
    (no_parameter, TraceError, "one argument for each"),
    (loop_in_itself, AxisError, "already inside a loop over K"),
    (python_if, TraceError, "no truth value.*lw.select, lw.conditional"),
    (python_if_on_a_size, TraceError, "Sizes are symbolic"),
    (python_if_on_an_equal_size, TraceError, "Sizes are symbolic"),
    (lambda a, b, out: D % 2 and 1, TraceError, "Mod.* no truth value"),
    (lambda a, b, out: (D > 1) & (M > 1) and 1, TraceError, "no truth value"),
    (lambda a, b, out: D in (3, 4), TraceError, "Sizes are symbolic"),
    (python_error, TraceError, "KeyError: 'missing'"),
    (conditional_result, TraceError, "conditional returns nothing"),
    (lambda a, b, out: lw.read(b), AxisError, r"K .* only inside its loop.*iterate\(K\)"),
    (lambda a, b, out: lw.write(lw.read(a), out), AxisError, "only spans .M.. Reduce over D"),
    (lambda a, b, out: lw.sum(lw.read(out), D), AxisError, r"reduce over D.* axes \(M\)"),
    (lambda a, b, out: lw.mma(lw.read(a), 1.0, lw.read(out)), AxisError, "over D.* second"),
    (lambda a, b, out: lw.mma(lw.self_index(M), 2, 0), DTypeError, "multiplies floats"),
    (lambda a, b, out: lw.read(out, {D: 0}), AxisError, "names D, but Memory 'out' has"),
    (lambda a, b, out: lw.read(out, {M: lw.self_index(M) / 2}), DTypeError, "Use // instead"),
    (lambda a, b, out: lw.read(out, [0]), DTypeError, "mapping is a dict"),
    (lambda a, b, out: lw.write(out, lw.read(out)), DTypeError, r"write\(value, memory\)"),
    (lambda a, b, out: lw.atomic_add(1, a), DTypeError, "f32, i32 or i64 memory.* 'a' is f16"),
    (lambda a, b, out: lw.read(out) + a, DTypeError, "'a' is not a value.*lw.read"),
    (lambda a, b, out: a * 2, DTypeError, "'a' is not a value.*lw.read"),
    (lambda a, b, out: a[0], DTypeError, "'a' cannot be indexed.*mapping"),
    (lambda a, b, out: lw.read(a)[0], DTypeError, "cannot be indexed.*mapping"),
    (lambda a, b, out: lw.read(a) @ lw.read(a), DTypeError, "Use lw.mma"),
    (lambda a, b, out: range(lw.sum(lw.self_index(D))), TraceError, "lw.iterate"),
    (lambda a, b, out: lw.read(out) + torch.ones(3), DTypeError, "Tensor is not an operand"),
    (lambda a, b, out: lw.read(out) & 1, DTypeError, "and does not take f32"),
    (lambda a, b, out: -(lw.read(out) > 0), DTypeError, "neg does not take bool"),
    (lambda a, b, out: lw.read(out) + 2**64, DTypeError, "does not fit 64 bits"),
    (lambda a, b, out: lw.select(lw.read(out), 1, 2), DTypeError, "f32, not bool"),
    (lambda a, b, out: lw.cast(1, torch.float64), DTypeError, "Cannot cast to torch.float64"),
    (lambda a, b, out: lw.bitcast(lw.read(a), lw.i32), DTypeError, "f16 to i32.* as many bits"),
    (lambda a, b, out: lw.bitcast(lw.read(a) > 0, lw.u8), DTypeError, "bitcast bool to u8"),
    (lambda a, b, out: lw.self_index(Z), AxisError, "Z is not an axis.* are D, K, M"),
    (lambda a, b, out: lw.sum(lw.read(a), 1), AxisError, "by name, not by position, so 1 is none"),
    (lambda a, b, out: lw.iterate(M), AxisError, r"TilingConstraint\(M\)"),
    (lambda a, b, out: lw.iterate(K, lw.Register[M](0)), DTypeError, "init_args is a list"),
    (lambda a, b, out: lw.iterate(K, stop=lw.self_index(M)), AxisError, "stop must be a scalar"),
    (lambda a, b, out: lw.conditional(lw.read(out) > 0), AxisError, "must be a scalar"),
    (lambda a, b, out: lw.apply_expr(lw.read(a), sympy.gamma), TraceError, "no kernel equivalent"),
    (lambda a, b, out: lw.random_bits(0.5, 1), DTypeError, "takes integers"),
]


@pytest.mark.parametrize(("body", "kind", "wording"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistakes_in_a_body(body, kind, wording):
    @lw.kernel([lw.WorkgroupConstraint(M), lw.TilingConstraint(K)])
    def wrong(a: lw.Memory[M, D], b: lw.Memory[M, K], out: lw.Memory[M]):
        body(a, b, out)

    with pytest.raises(lw.KernelError) as caught:
        wrong(torch.ones(4, 3).half(), torch.ones(4, 5), torch.ones(4))
    assert caught.type is kind
    assert re.search(wording, caught.value.message)
    assert_raised_in(body, caught)


def unannotated():
    @lw.kernel([])  # here
    def wrong(a): ...


def variadic():
    @lw.kernel([])  # here
    def wrong(*a: int): ...


def bare_decorator():
    @lw.kernel  # here
    def wrong(a: lw.Memory[M]): ...


def stray_constraint():
    @lw.kernel([lw.WorkgroupConstraint(Z)])  # here
    def wrong(a: lw.Memory[M]): ...

    wrong(torch.ones(1))


@lw.kernel([lw.WorkgroupConstraint(M)])
def scale(a: lw.Memory[M, N, lw.f32], out: lw.Memory[M, N], by: float, n: int = 0, on: bool = True):
    lw.write(lw.read(a) * by + n, out)


DEFINITIONS = [
    (unannotated, "'a' of 'wrong' needs an annotation"),
    (variadic, "'a' of 'wrong' is variadic"),
    (bare_decorator, r"write @lw.kernel\(\["),
    (stray_constraint, "Z is not an axis of any Memory"),
    (lambda: lw.WorkgroupConstraint(M, 0), "tile size 0. Give a positive integer"),
    (lambda: lw.TilingConstraint(M, 2.5), "tile size 2.5"),
    (lambda: lw.WorkgroupConstraint("M"), "axis made by lw.symbols"),
    (lambda: lw.WorkgroupConstraint(M, 4, -1), "workgroup_dim is -1"),
    (lambda: lw.HardwareConstraint(threads_per_wave=-1), "threads_per_wave is -1"),
    (lambda: lw.kernel([M])(print), "list of constraints, not M"),
    (lambda: lw.kernel([])(3), "decorates a Python function"),
    (lambda: lw.kernel([lw.TilingConstraint(M)] * 2)(variadic), "M is divided twice"),
    (lambda: lw.Memory[M, M], "names the axis M twice"),
    (lambda: lw.Memory[M, "N"], "takes axes and then a dtype, but got 'N'"),
    (lambda: lw.Memory[M, torch.float64], "cannot hold torch.float64"),
    (lambda: scale.tuned({N: 4}), r"tile size of N.*axes \(M\)"),
    (lambda: scale.tuned({M: 0}), "tile size of M to 0"),
]


@pytest.mark.parametrize(("define", "wording"), DEFINITIONS, ids=[d[1] for d in DEFINITIONS])
def test_mistakes_in_a_definition(define, wording):
    with pytest.raises(DefinitionError) as caught:
        define()
    assert re.search(wording, caught.value.message)
    assert_raised_in(define, caught)


X = torch.ones(4, 3)
CALLS = [
    (lambda y: scale(X[0], y, 1.0), r"'a' of 'scale' must have 2 dimensions \(M, N\).* \[3\]"),
    (lambda y: scale(X[:2], y, 1.0), r"'out' .* \[4, 3\].* M is 2 in 'a'"),
    (lambda y: scale(X.half(), y, 1.0), "'a' .* torch.float16, but must be torch.float32"),
    (lambda y: scale(X, y.double(), 1.0), "'out' .* has dtype torch.float64"),
    (lambda y: scale(X.numpy(), y, 1.0), "'a' .* torch.Tensor, not ndarray"),
    (lambda y: scale(X.to_sparse(), y, 1.0), "'a' .* plain dense tensor"),
    (lambda y: scale(X.to("meta"), y, 1.0), "'out' .* on cpu, but 'a' is on meta"),
    (lambda y: scale(X.to("meta"), y.to("meta"), 1.0), "on the device 'meta'"),
    (lambda y: scale(X, y[:1].expand(4, 3), 1.0), "'out' .* broadcast view"),
    (lambda y: scale(X, y, "2"), "'by' .* must be a float, not str"),
    (lambda y: scale(X, y, X[0, 0]), "'by' .* must be a float, not Tensor"),
    (lambda y: scale(X, y, 1.0, 0.5), "'n' .* must be an int, not float"),
    (lambda y: scale(X, y, 1.0, 2**70), "'n' .* does not fit 64 bits"),
    (lambda y: scale(X, y, 1.0, on=1), "'on' .* must be a bool, not int"),
    (lambda y: scale(X, y, 1.0, on=[]), "'on' .* must be a bool, not list"),
    (lambda y: scale(X, y), "takes the arguments a, out, by, n, on: missing .* 'by'"),
    (lambda y: scale(X, y, 1.0, bye=2), "unexpected keyword argument 'bye'"),
    (lambda y: lw.compile(print, X), "decorated with @lw.kernel"),
]


@pytest.mark.parametrize(("call", "wording"), CALLS, ids=[c[1] for c in CALLS])
def test_wrong_arguments_are_named_before_any_launch(call, wording):
    out = torch.empty(4, 3)
    scale(X, out, 7.0)  # A remembered good call must not vouch for a bad one.
    with pytest.raises(ArgumentError) as caught:
        call(out)
    assert re.search(wording, caught.value.message)
    assert_raised_in(call, caught)
    assert (out == 7).all()


def test_a_mutable_constant_is_refused():
    @lw.kernel([])
    def fill(out: lw.Memory[M], values: lw.Const):
        lw.write(values[0], out)

    with pytest.raises(ArgumentError, match=r"'values' .* must be immutable.* not list"):
        fill(torch.ones(2), [1])


def test_a_kernel_returns_nothing():
    @lw.kernel([])
    def wrong(a: lw.Memory[M]):
        return lw.read(a)

    with pytest.raises(TraceError, match=r"'wrong' returns a value. Store .* lw.write"):
        wrong(torch.ones(2))


def test_a_kernel_stores_something():
    @lw.kernel([])
    def optional(a: lw.Memory[M], out: lw.Memory[M] | None):
        doubled = lw.read(a) * 2
        if out is not None:
            lw.write(doubled, out)

    optional(torch.ones(2), torch.ones(2))
    with pytest.raises(TraceError, match=r"'optional' stores nothing .* lw.write"):
        optional(torch.ones(2), None)


def test_ops_need_a_kernel():
    with pytest.raises(TraceError, match=r"only works inside .* @lw.kernel"):
        lw.self_index(M)


def test_an_unknown_target_lists_the_targets():
    with pytest.raises(TargetError, match=r"'sm_70'.* cpu, sm_75, sm_80, .*gfx942"):
        lw.compile(scale, X, X, 1.0, target="sm_70")
    with pytest.raises(TargetError, match=r"'h100'.* interpreter .* sm_90a"), lw.emulate("h100"):
        pass


@pytest.mark.parametrize(
    ("habit", "fix"),
    [
        (lambda x, a: x.sum(), r"lw\.sum"),
        (lambda x, a: torch.exp(x), "no tensor"),
        (lambda x, a: x * a.shape[0], "axis stands for its size"),
        (lambda x, a: x / math.sqrt(M), r"lw\.sqrt"),
    ],
)
def test_a_habit_from_torch_is_told_its_fix(habit, fix):
    @lw.kernel([lw.WorkgroupConstraint(M)])
    def kernel(a: lw.Memory[M]):
        lw.write(habit(lw.read(a), a), a)

    with pytest.raises(lw.KernelError, match=fix):
        kernel(torch.ones(4))
