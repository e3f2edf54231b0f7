"""LoRA's forward pass, y = x Wᵀ + bias + (s x Aᵀ) Bᵀ, cut at the thin activation in brackets."""

import lorawave as lw

T, K, N, R = lw.symbols("T K N R")  # tokens, features in, features out, rank


@lw.kernel([lw.WorkgroupConstraint(R), lw.WorkgroupConstraint(T), lw.TilingConstraint(K)])
def lora_down(
    x: lw.Memory[T, K], a: lw.Memory[R, K], down: lw.Memory[T, R], scaling: float
) -> None:
    @lw.iterate(K, init_args=[lw.Register[T, R, lw.f32](0.0)])
    def total(acc):
        return lw.mma(lw.read(x), lw.cast(lw.read(a), x.dtype), acc)

    lw.write(total * scaling, down)


@lw.kernel(
    [
        lw.WorkgroupConstraint(N),
        lw.WorkgroupConstraint(T),
        lw.TilingConstraint(K),
        lw.TilingConstraint(R),
    ]
)
def lora_up(
    x: lw.Memory[T, K],
    weight: lw.Memory[N, K],
    down: lw.Memory[T, R],
    b: lw.Memory[N, R],
    bias: lw.Memory[N] | None,
    y: lw.Memory[T, N],
) -> None:
    """The adapter is a few more steps of the frozen product, into the same accumulator."""

    @lw.iterate(K, init_args=[lw.Register[T, N, lw.f32](0.0)])
    def frozen(acc):
        return lw.mma(lw.read(x), lw.read(weight), acc)

    @lw.iterate(R, init_args=[frozen])
    def adapted(acc):
        return lw.mma(lw.read(down), lw.cast(lw.read(b), x.dtype), acc)

    lw.write(adapted if bias is None else adapted + lw.read(bias), y)
