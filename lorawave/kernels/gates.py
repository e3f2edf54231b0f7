"""The experts' hidden layer, times each row's routing weight, and its gradients.

That weight commutes with the product after it. Its gradient is then a sum along the hidden layer,
and the backward pass does without the experts' results.
"""

from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.activation import ACTIVATIONS
from lorawave.kernels.routing import Blocks, E, G, K, S, T
from lorawave.kernels.tuning import shipped

J, N = lw.symbols("J N")  # gate and up together, and the features of the experts' results


class Gated(NamedTuple):
    both: lw.Memory[G, T, J]
    shares: lw.Memory[G, T, lw.f32]
    activation: lw.Const
    interleaved: bool
    limit: lw.Const
    alpha: lw.Const
    shift: lw.Const
    features: lw.Const

    def places(self) -> list[dict[Any, Value]]:
        """Of gate and of up."""
        k = lw.self_index(K)
        return [{J: 2 * k + n if self.interleaved else k + n * self.features} for n in (0, 1)]

    def tile(self, blocks: Blocks) -> tuple[Value, list[Value]]:
        """The hidden layer, and its slopes by gate and by up."""
        gate, up = (lw.cast(blocks.read(self.both, at), lw.f32) for at in self.places())
        free: Any = True, True
        if self.limit is not None:
            free = gate <= self.limit, lw.abs(up) <= self.limit
            gate, up = lw.minimum(gate, self.limit), lw.clamp(up, -self.limit, self.limit)
        value, slope = ACTIVATIONS[self.activation](gate * self.alpha)
        value, up = value * (1 / self.alpha), up + self.shift
        return value * up, [lw.select(*pair, 0) for pair in zip(free, (slope * up, value))]


class Biased(NamedTuple):
    """The bias after the hidden layer's product, which the routing weight multiplies too."""

    bias: lw.Memory[E, N]
    grad: lw.Memory[G, T, N]


_ROWS = [lw.WorkgroupConstraint(T), lw.WorkgroupConstraint(G, 1)]


@shipped
@lw.kernel([lw.WorkgroupConstraint(K), *_ROWS])
def gate_rows(blocks: Blocks, gated: Gated, h: lw.Memory[G, T, K]) -> None:
    lw.write(gated.tile(blocks)[0] * lw.read(gated.shares), h, mask=blocks.live())


@shipped
@lw.kernel(
    [lw.WorkgroupConstraint(T, 16), _ROWS[1], *(lw.TilingConstraint(x, 256) for x in (K, N))]
)
def gate_rows_backward(
    blocks: Blocks,
    gated: Gated,
    dh: lw.Memory[G, T, K],
    dboth: lw.Memory[G, T, J],
    h: lw.Memory[G, T, K] | None,
    slots: lw.Memory[G, T, lw.i32],
    dweights: lw.Memory[S] | None,
    biased: Biased | None,
) -> None:
    """It also writes the result of `gate_rows` again."""
    share, live = lw.read(gated.shares), blocks.live()

    @lw.iterate(K, [lw.Register[G, T](0.0)], where=live)
    def through_hidden(acc: Value) -> Value:
        (value, slopes), grad = gated.tile(blocks), lw.cast(blocks.read(dh), lw.f32)
        for slope, place in zip(slopes, gated.places()):
            lw.write(grad * share * slope, dboth, place, mask=live)
        if h is not None:
            lw.write(value * share, h, mask=live)
        return acc + lw.sum(grad * value, K)

    total = through_hidden
    if biased is not None:
        expert = blocks.of_expert()

        @lw.iterate(N, [through_hidden], where=live)
        def total(acc: Value) -> Value:
            grad = lw.cast(blocks.read(biased.grad), lw.f32)
            return acc + lw.sum(grad * lw.read(biased.bias, expert), N)

    if dweights is not None:
        lw.write(total, dweights, {S: lw.read(slots)}, mask=live)
