"""Workgroups in a cluster: each loads a part of the tiles that its partners need too, for all.

A cluster takes a block of neighbouring tiles, along up to two axes. Of a product's 2 x 2 tiles, the
two in a row share the left operand, and the two in a column the right one. The launch gives the
block's shape, in powers of two, so the same code also runs without partners.

A slot that partners fill is free once all of their consumers have released it. So those arrive at
each partner's barrier, and no workgroup may start before the others' barriers exist, or end before
their last arrival.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Integer, Ir, Value

OWN_ADDRESS = (1 << 18) - 1  # The higher bits of a shared address name the workgroup.


class Cluster:
    """This is cluster `number` of `count`. A workgroup has a `place` in its `shape`, by axis."""

    def __init__(self, ir: Ir, axes: Sequence[str]) -> None:
        def special(name: str) -> Value:
            return ptx(ir, f"mov.u32 %out, %{name};", results=["i32"], pure=True)[0]

        self.ir, self.number, self.count = ir, special("clusterid.x"), special("nclusterid.x")
        self.shape = {a: special(f"cluster_nctaid.{n}") for a, n in zip(axes, "xy")}
        self.place = {a: special(f"cluster_ctaid.{n}") for a, n in zip(axes, "xy")}
        self._rank, self._size = special("cluster_ctarank"), special("cluster_nctarank")
        self.workgroup = ir.add(ir.mul(self.number, self._size), self._rank)
        width = self.shape[axes[0]]
        self._bits = dict(zip(axes, (ir.add(width, -1), ir.sub(self._size, width))))  # Of a rank.
        row, whole = (ir.add(ir.op("arith.shli", 1, n), -1) for n in (width, self._size))
        column = functools.reduce(
            ir.add, (ir.op("arith.shli", 1, ir.mul(width, n)) for n in range(4))
        )
        self.receivers = {
            axis: ir.resize(ir.op("arith.shli", first, self._without(self._rank, [axis])), "i16")
            for axis, first in zip(axes, (row, ir.op("arith.andi", whole, column)))
        }

    def _without(self, rank: Value, axes: Iterable[str]) -> Value:
        ir = self.ir
        bits = functools.reduce(ir.add, (self._bits[axis] for axis in axes))
        return ir.op("arith.andi", rank, ir.op("arith.xori", bits, -1))

    def share(self, axis: str, count: Integer) -> Value:
        """What each partner along `axis` takes of `count`. A side is 1, 2 or 4."""
        return self.ir.op("arith.shrui", count, self.ir.op("arith.shrui", self.shape[axis], 1))

    def partners(self, axes: Iterable[str]) -> Value:
        """How many workgroups differ from this one along `axes` alone, itself included."""
        return functools.reduce(self.ir.mul, (self.shape[axis] for axis in axes))

    def arrive(self, barrier: Value, axes: Iterable[str], thread: Value, due: Value | None) -> None:
        """For a whole warp: lane n arrives at that barrier of workgroup n, if that is a partner."""
        ir, lane = self.ir, self.ir.op("arith.andi", thread, 31)
        partner = ir.compare("eq", self._without(ir.op("arith.xori", lane, self._rank), axes), 0)
        ptx(
            ir,
            "bar.warp.sync -1; { .reg .b32 a; mapa.shared::cluster.u32 a, %1, %2;"
            " @%0 mbarrier.arrive.shared::cluster.b64 _, [a]; }",
            ir.every([partner, due]) or partner,
            barrier,
            lane,
        )

    def meet(self) -> None:
        """For all of the cluster's threads that have not ended."""
        with self.ir.when(self.ir.compare("ne", self._size, 1)):
            ptx(self.ir, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
