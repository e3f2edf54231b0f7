"""Between a table of buckets, as T5 has, and a table with one entry for each distance.

`runs` lists the pairs (first entry, bucket) in order. As a compile-time argument it needs no tensor
of indices, which would have to be copied to the device and kept there.
"""

from typing import Any

import lorawave as lw
from lorawave.dsl.values import Value

C, H, R = lw.symbols("C H R")  # buckets, heads, entries


def _bucket(runs: Any) -> Value:
    entry = lw.self_index(R)
    bucket = lw.broadcast(runs[0][1], R)
    for first, number in runs[1:]:
        bucket = lw.select(entry >= first, number, bucket)
    return bucket


@lw.kernel([lw.WorkgroupConstraint(R), lw.WorkgroupConstraint(H, 1)])
def expand_buckets(buckets: lw.Memory[C, H], table: lw.Memory[H, R], runs: lw.Const) -> None:
    lw.write(lw.read(buckets, {C: _bucket(runs)}), table)


@lw.kernel([lw.WorkgroupConstraint(C), lw.WorkgroupConstraint(H, 1), lw.TilingConstraint(R)])
def fold_buckets(dtable: lw.Memory[H, R], dbuckets: lw.Memory[C, H], runs: lw.Const) -> None:
    """The gradient of `expand_buckets`."""

    @lw.iterate(R, init_args=[lw.Register[C, H](0)])
    def total(acc: Value) -> Value:
        return acc + lw.sum(lw.select(_bucket(runs) == lw.self_index(C), lw.read(dtable), 0), R)

    lw.write(total, dbuckets)
