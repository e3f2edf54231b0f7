"""The thin product of a batch whose sequences have different adapters.

Those lie side by side along the rank, and a token's thin activation is zero outside its own span.
A tile of tokens skips the ranks that none of them has, here and in `lora_up`.
"""

import lorawave as lw
from lorawave.dsl.values import Value
from lorawave.kernels.linear import Down, K, P, Spans, T, ranks
from lorawave.kernels.tuning import shipped


@shipped
@lw.kernel([lw.WorkgroupConstraint(P, 32), lw.WorkgroupConstraint(T), lw.TilingConstraint(K)])
def mixed_down(x: lw.Memory[T, K], adapter: Down, spans: Spans) -> None:
    """`lora_down`, without dropout."""
    (first, last), rank = spans.of_tokens(), lw.self_index(P)

    @lw.iterate(K, [lw.Register[T, P](0.0)], where=spans.in_tile())
    def total(acc: Value) -> Value:
        return lw.mma(lw.read(x), ranks(adapter.a, x.dtype), acc)

    own = (rank >= first) & (rank < last)
    lw.write(lw.select(own, total * adapter.scaling, 0), adapter.down)
