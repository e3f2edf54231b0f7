"""Linear layers of many experts as one product, on the blocks of rows that `routing.py` makes.

As in `linear.py`, an adapter is cut at its thin activation, and a transposition costs only a view:

    forward      U = grouped_product(x, A)       y = grouped_product(x, W, U, B)
    backward     dU = grouped_product(G, Bᵀ)     dx = grouped_product(G, Wᵀ, dU, Aᵀ)
                 dAᵀ = grouped_gradient(x, dU)   dB = grouped_gradient(G, U)

Every sum has one owner, so results are the same in every run.
"""

import functools
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.linear import thin_product
from lorawave.kernels.routing import Blocks, E, G, K, T, W, own
from lorawave.kernels.tuning import shipped

N, Q = lw.symbols("N Q")  # features out, and those of them that a weight has. The rest get zeros.
R, P = lw.symbols("R P")  # the rank, and the padded rank


class Up(NamedTuple):
    down: lw.Memory[G, T, P]
    b: lw.Memory[E, N, R]


class Bias(NamedTuple):
    values: lw.Memory[E, N]
    shares: lw.Memory[G, T] | None  # Its factor in each row.


class Runs(NamedTuple):
    """Each expert's rows."""

    firsts: lw.Memory[E, lw.i32]
    counts: lw.Memory[E, lw.i32]

    def bounds(self) -> dict[str, Value]:
        first, count = own(self.firsts), own(self.counts)
        return {"start": first, "stop": first + count}


@shipped
@lw.kernel(
    [
        lw.WorkgroupConstraint(N),
        lw.WorkgroupConstraint(T),
        lw.WorkgroupConstraint(G, 1),
        lw.TilingConstraint(P),
        lw.TilingConstraint(K),
    ]
)
def grouped_product(
    blocks: Blocks,
    x: lw.Memory[G, T, K],
    weight: lw.Memory[E, Q, K],
    y: lw.Memory[G, T, N],
    scaling: float | None = None,
    adapter: Up | None = None,
    bias: Bias | None = None,
    by_row: bool = False,
) -> None:
    """y = scaling (x weightᵀ + down bᵀ) + bias, with each block's own expert.

    For tiles of one row, `by_row` sums along the weight as it lies, where a product would pack it.
    """
    expert, live = blocks.of_expert(), blocks.live()

    def add(a: Value, b: Value, acc: Value, axis: Any) -> Value:
        if not by_row:
            return thin_product(a, b, acc, x.dtype)
        return acc + lw.sum(lw.cast(a, lw.f32) * lw.cast(b, lw.f32), axis)

    def adapted(start: Value) -> Value:
        if adapter is None:
            return start

        @lw.iterate(P, [start], where=live)
        def total(acc: Value) -> Value:
            columns = lw.read(adapter.b, expert | {R: lw.self_index(P)})
            return add(lw.read(adapter.down), columns, acc, P)

        return total

    late, zeros = x.dtype == lw.f32, lw.Register[G, T, N](0.0)  # As in `linear.product`.

    @lw.iterate(K, [zeros if late else adapted(zeros)], where=live)
    def total(acc: Value) -> Value:
        columns = lw.read(weight, expert | {Q: lw.self_index(N)})
        return add(lw.read(x), lw.cast(columns, x.dtype), acc, K)

    result = adapted(total) if late else total
    if scaling is not None:
        result = result * scaling
    if bias is not None:
        added = lw.read(bias.values, expert)
        result = result + (added if bias.shares is None else added * lw.read(bias.shares))
    lw.write(result, y, mask=live)


@functools.cache
def row_product(step: int) -> lw.Kernel:
    """For `by_row`, with so many features to a step."""
    return grouped_product.tuned({T: 1, N: 32, K: step, P: 16})


_EACH_EXPERT = [lw.WorkgroupConstraint(K), lw.WorkgroupConstraint(E, 1), lw.TilingConstraint(W)]


@shipped
@lw.kernel([lw.WorkgroupConstraint(P), *_EACH_EXPERT])
def grouped_gradient(
    runs: Runs, x: lw.Memory[W, K], down: lw.Memory[W, P], found: lw.Memory[E, K, R]
) -> None:
    """xᵀ down over each expert's rows."""

    @lw.iterate(W, [lw.Register[E, K, P](0.0)], **runs.bounds())
    def total(acc: Value) -> Value:
        return thin_product(lw.read(x), lw.read(down), acc, x.dtype)

    lw.write(total, found, {R: lw.self_index(P)})


@lw.kernel(_EACH_EXPERT)
def grouped_sums(
    runs: Runs, x: lw.Memory[W, K], shares: lw.Memory[W] | None, found: lw.Memory[E, K]
) -> None:
    """The gradient of a `Bias`."""

    @lw.iterate(W, [lw.Register[E, K](0.0)], **runs.bounds())
    def total(acc: Value) -> Value:
        rows = lw.cast(lw.read(x), lw.f32)
        return acc + lw.sum(rows if shares is None else rows * lw.read(shares), W)

    lw.write(total, found)


@lw.kernel([lw.WorkgroupConstraint(E), lw.WorkgroupConstraint(R), lw.WorkgroupConstraint(N)])
def rearrange(source: lw.Memory[E, N, R], copy: lw.Memory[E, N, R]) -> None:
    """PEFT stores B with the experts innermost, where a product could not read it by rows."""
    lw.write(lw.read(source), copy)
