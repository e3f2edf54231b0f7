"""Two workgroups as a cluster: each loads half of the tiles that both need, and sends it to both.

They take neighbouring tiles along one axis. The launch decides whether they have a partner, so the
same code also runs for an odd number of tiles, and in IREE's runtime.

A slot that both fill is free once the consumers of both have released it. So those arrive at both
barriers, and neither workgroup may start before the other's exist, or end before its last arrival.
"""

from __future__ import annotations

from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Integer, Ir, Value

OWN_ADDRESS = (1 << 18) - 1  # The higher bits of a shared address name the workgroup.


class Cluster:
    """Its `size` is 1 or 2, and `rank` is this workgroup's place along `axis`."""

    def __init__(self, ir: Ir, axis: str, workgroup: Value) -> None:
        self.ir, self.axis = ir, axis
        (self.size,) = ptx(ir, "mov.u32 %out, %cluster_nctarank;", results=["i32"], pure=True)
        self._last, self.joined = ir.add(self.size, -1), ir.compare("ne", self.size, 1)
        self.rank = ir.op("arith.andi", ir.resize(workgroup, "i32"), self._last)

    def share(self, count: Integer) -> Value:
        """What each workgroup has of `count`."""
        return self.ir.op("arith.shrui", count, self._last)

    def arrive(self, barrier: Value, thread: Value, due: Value | None) -> None:
        """For a whole warp: lane n arrives at that barrier of workgroup n."""
        ir, lane = self.ir, self.ir.op("arith.andi", thread, 31)
        has_one = ir.compare("ult", lane, self.size)
        ptx(
            ir,
            "bar.warp.sync -1; { .reg .b32 a; mapa.shared::cluster.u32 a, %1, %2;"
            " @%0 mbarrier.arrive.shared::cluster.b64 _, [a]; }",
            ir.every([has_one, due]) or has_one,
            barrier,
            lane,
        )

    def meet(self) -> None:
        """For all of the cluster's threads that have not ended."""
        with self.ir.when(self.joined):
            ptx(self.ir, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
