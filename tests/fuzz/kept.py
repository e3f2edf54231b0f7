"""Generated kernels that showed a fault. A seed would give another once the generator grows."""

import lorawave as lw

from .case import Buffer, Case

_SOURCE = """\
import math
import lorawave as lw
D, E, K, L, M = lw.symbols("D E K L M")
@lw.kernel([
    lw.WorkgroupConstraint(M, None),
    lw.TilingConstraint(K, 16),
    lw.TilingConstraint(L, 7),
], exact=True)
def generated(
    x0: lw.Memory[L, K, lw.i64],
    x1: lw.Memory[K, E, lw.i64],
    x2: lw.Memory[K, L, lw.f16],
    x3: lw.Memory[K, D, lw.f16],
    x4: lw.Memory[K, L, lw.f16],
    out5: lw.Memory[K, D, lw.f32],
    x6: lw.Memory[E, lw.f32],
    x7: lw.Memory[L, lw.f16],
    x8: lw.Memory[E, lw.bf16],
    x9: lw.Memory[L, E, lw.i32],
    x10: lw.Memory[lw.bf16],
    x11: lw.Memory[M, E, lw.f16],
    out12: lw.Memory[M, L, lw.i16],
    s0: int,
):
    @lw.iterate(L)
    def _():
        v1 = -52 + lw.self_index(L) - lw.self_index(K)
        v2 = v1 >= 0
        @lw.iterate(K, [lw.Register[E, L, lw.f32](0)], start=5)
        def v3(v4):
            v5 = lw.read(x0)
            v6 = lw.cast(v5, lw.f16)
            v7 = lw.read(x1)
            v8 = lw.cast(v7, lw.f16)
            v9 = lw.mma(v6, v8, v4)
            v10 = lw.read(x2)
            v11 = lw.read(x3)
            v12 = lw.read(x4)
            v13 = lw.mma(v12, v11, lw.Register[D, L, lw.f32](1))
            v14 = lw.cast(v13, lw.f16)
            lw.atomic_add(lw.mma(v10, v14, lw.Register[D, K, lw.f32](0)), out5)
            return v9
        v15 = lw.bitcast(lw.bitcast(v3, lw.i32) ^ -2147483648, lw.f32)
        v16 = v15 % 7 - 3
        @lw.iterate(K, [v16], where=v2)
        def v17(v18):
            v19 = lw.cast(v1, lw.f32)
            v20 = lw.read(x1)
            v21 = lw.cast(v20, lw.f32)
            v22 = lw.select(v2, v19, 0)
            v23 = lw.mma(v21, v22, v18)
            return v23
        v24 = lw.read(x6)
        v25 = v24 + v17
        v26 = lw.read(x7)
        v27 = v26 + v25
        v28 = lw.cast(v27, lw.i32) % 7 - 3
        v29 = lw.cast(v28, lw.f16)
        v30 = lw.cast(v27, lw.f16)
        v31 = lw.read(x8)
        v32 = lw.cast(v31, lw.f32)
        v33 = lw.mma(v29, v30, v32)
        v34 = v33 < 1
        v35 = lw.read(x9)
        v36 = lw.read(x10)
        v37 = lw.select(v34, v35, v36)
        v38 = lw.cast(v37, lw.f32)
        @lw.iterate(K, [v38])
        def v39(v40):
            v41 = lw.read(x1)
            v42 = lw.cast(v41, lw.bf16)
            v43 = lw.read(x0)
            v44 = lw.cast(v43, lw.bf16)
            v45 = lw.mma(v44, v42, v40)
            return v45
        v46 = lw.cast(v39, lw.f16)
        v47 = lw.read(x11)
        v48 = lw.mma(v47, v46, lw.Register[L, M, lw.f32](1))
        lw.write(v48, out12)
"""
_BUFFERS = [
    Buffer("x0", ("L", "K"), lw.i64, "input", (13, 23), (23, 1), 16),
    Buffer("x1", ("K", "E"), lw.i64, "input", (23, 17), (33, 1), 16),
    Buffer("x2", ("K", "L"), lw.f16, "input", (23, 13), (29, 1), 16),
    Buffer("x3", ("K", "D"), lw.f16, "input", (23, 16), (16, 1), 16),
    Buffer("x4", ("K", "L"), lw.f16, "input", (23, 13), (2, 46), 1),
    Buffer("out5", ("K", "D"), lw.f32, "sum", (23, 16), (16, 1), 16),
    Buffer("x6", ("E",), lw.f32, "input", (17,), (2,), 2),
    Buffer("x7", ("L",), lw.f16, "input", (13,), (1,), 7),
    Buffer("x8", ("E",), lw.bf16, "input", (17,), (1,), 7),
    Buffer("x9", ("L", "E"), lw.i32, "input", (13, 17), (66, 3), 5),
    Buffer("x10", (), lw.bf16, "input", (), (), 16),
    Buffer("x11", ("M", "E"), lw.f16, "input", (190, 17), (17, 1), 16),
    Buffer("out12", ("M", "L"), lw.i16, "output", (190, 13), (28, 2), 5),
]
UNUSED_RESULTS = Case(15, _SOURCE, _BUFFERS, {"s0": 32})
