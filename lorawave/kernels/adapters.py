"""Up to three adapters on one input, each with its own dropout mask.

Their matrices and thin activations are stacked along J, and padded with zeros to one rank. The
tiles that are fixed here leave registers for three masks.
"""

from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.lora import K, N, P, R, T, dropped, up_product
from lorawave.kernels.tuning import shipped

J = lw.symbols("J")


class Setting(NamedTuple):
    """One adapter's scaling and dropout."""

    scaling: float
    seed: lw.Memory[lw.i64] | None
    threshold: int | None

    @property
    def drop(self) -> tuple[Any, Any]:
        return self.seed, self.threshold


@shipped
@lw.kernel([lw.WorkgroupConstraint(P), lw.WorkgroupConstraint(T), lw.TilingConstraint(K, 64)])
def stacked_down(
    x: lw.Memory[T, K],
    a: lw.Memory[J, P, K],
    down: lw.Memory[T, J, P],
    first: Setting,
    second: Setting | None = None,
    third: Setting | None = None,
) -> None:
    """`lora_down` for each adapter, in one pass over x."""
    given = [each for each in (first, second, third) if each is not None]

    @lw.iterate(K, init_args=[lw.Register[T, P, lw.f32](0.0)] * len(given))
    def totals(*accs: Value) -> list[Value]:
        tile = lw.read(x), lw.self_index(T), lw.self_index(K)
        return [
            lw.mma(dropped(*tile, *given[j].drop), lw.cast(lw.read(a, {J: j}), x.dtype), acc)
            for j, acc in enumerate(accs)
        ]

    for j, total in enumerate(totals if len(given) > 1 else [totals]):
        lw.write(total * given[j].scaling, down, {J: j})


@shipped
@lw.kernel([lw.WorkgroupConstraint(N, 64), lw.WorkgroupConstraint(T), lw.TilingConstraint(P)])
def stacked_up(
    down: lw.Memory[T, J, P],
    b: lw.Memory[N, J, R],
    y: lw.Memory[T, N],
    first: Setting,
    second: Setting | None = None,
    third: Setting | None = None,
) -> None:
    """y = the sum of drop(down bᵀ) over the adapters.

    Several masks need a second accumulator, for which the frozen product's tile leaves no room.
    """
    total = zeros = lw.Register[T, N, lw.f32](0.0)
    for j, each in enumerate(filter(None, (first, second, third))):
        product = up_product(down, b, zeros, y.dtype, {J: j})
        total += dropped(product, lw.self_index(T), lw.self_index(N), *each.drop)
    lw.write(total, y)
