"""Up to three adapters on one input, each with its own dropout mask.

Their matrices and thin activations are stacked along J, and padded with zeros to one rank. The
tiles that are fixed here leave registers for three masks.
"""

from typing import cast

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.lora import K, N, P, R, T, dropped, up_product
from lorawave.kernels.tuning import shipped

J = lw.symbols("J")


@shipped
@lw.kernel([lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(T), lw.TilingConstraint(K, 64)])
def stacked_down(
    x: lw.Memory[T, K],
    a: lw.Memory[J, P, K],
    down: lw.Memory[T, J, P],
    count: lw.Const,
    scaling_0: float,
    seed_0: lw.Memory[lw.i64] | None,
    threshold_0: int | None,
    scaling_1: float = 0.0,
    seed_1: lw.Memory[lw.i64] | None = None,
    threshold_1: int | None = None,
    scaling_2: float = 0.0,
    seed_2: lw.Memory[lw.i64] | None = None,
    threshold_2: int | None = None,
) -> None:
    """`lora_down` for the first `count` adapters, in one pass over x."""
    drops = [(seed_0, threshold_0), (seed_1, threshold_1), (seed_2, threshold_2)][
        : cast(int, count)
    ]

    @lw.iterate(K, init_args=[lw.Register[T, P, lw.f32](0.0)] * len(drops))
    def totals(*accs: Value) -> list[Value]:
        tile = lw.read(x), lw.self_index(T), lw.self_index(K)
        return [
            lw.mma(dropped(*tile, *drops[j]), lw.cast(lw.read(a, {J: j}), x.dtype), acc)
            for j, acc in enumerate(accs)
        ]

    for j, total in enumerate(totals if len(drops) > 1 else [totals]):
        lw.write(total * (scaling_0, scaling_1, scaling_2)[j], down, {J: j})


@shipped
@lw.kernel([lw.WorkgroupConstraint(N, 64), lw.WorkgroupConstraint(T), lw.TilingConstraint(P)])
def stacked_up(
    down: lw.Memory[T, J, P],
    b: lw.Memory[N, J, R],
    y: lw.Memory[T, N],
    count: lw.Const,
    seed_0: lw.Memory[lw.i64] | None,
    threshold_0: int | None,
    seed_1: lw.Memory[lw.i64] | None = None,
    threshold_1: int | None = None,
    seed_2: lw.Memory[lw.i64] | None = None,
    threshold_2: int | None = None,
) -> None:
    """y = the sum of drop(down bᵀ) over the first `count` adapters.

    Several masks need a second accumulator, for which the frozen product's tile leaves no room.
    """
    drops = (seed_0, threshold_0), (seed_1, threshold_1), (seed_2, threshold_2)
    total = zeros = lw.Register[T, N, lw.f32](0.0)
    for j in range(cast(int, count)):
        product = up_product(down, b, zeros, y.dtype, {J: j})
        total += dropped(product, lw.self_index(T), lw.self_index(N), *drops[j])
    lw.write(total, y)
