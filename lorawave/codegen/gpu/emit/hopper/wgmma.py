"""Hopper's asynchronous products, and the ping-pong between two warp groups that issue them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from lorawave.codegen.gpu.analysis.layout import Layout, Offsets, Tile
from lorawave.codegen.gpu.analysis.products import Product
from lorawave.codegen.gpu.emit.hopper.cluster import OWN_ADDRESS
from lorawave.codegen.gpu.emit.multiply import Operand, corners, moved, summed
from lorawave.codegen.gpu.emit.shared import SharedTile
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.vendors.base import SHARED
from lorawave.codegen.gpu.vendors.nvidia import TYPE_NAMES, ptx
from lorawave.codegen.gpu.vendors.nvidia import Operand as PtxOperand
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl.types import FLOAT8, f32

WARP_GROUP = 128
# An instruction's columns, by the number of warp groups. Four have 96 registers to a thread, and
# ptxas refuses an instruction whose own operands exceed them.
_WIDEST = {1: 256, 2: 256, 4: 128}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_PING_PONG_BARRIER = 2


def _descriptor(name: str, start: str, tile: Tile, k: str | None, corner: Mapping[str, int]) -> str:
    """PTX that describes a block in shared memory, to stand right before the instruction.

    If a deep product's were all made ahead, ptxas would keep none of them in uniform registers.
    """
    next_chunk = 16 if tile.order[-1] == k else tile.rows * tile.width
    low = (next_chunk >> 4 << 16) + (tile.linear(corner) >> 4)
    high = 8 * tile.width >> 4 | _SWIZZLE_MODES[tile.width] << 30
    return f" add.s32 low, {start}, {low}; mov.b64 {name}, {{low, {high}}};"


class WarpGroup:
    """`number` is the warp group's number among the `count` that compute, known to be uniform."""

    def __init__(self, group: Workgroup, number: Value, count: int) -> None:
        self.group, self.ir, self.number, self.count = group, group.ir, number, count

    def issue(
        self, product: Product, a: Operand, b: SharedTile, acc: Fragment, from_zero: bool
    ) -> Fragment:
        """Only `wait` may use the result."""
        group, unit, roles = self.group, product.instruction, product.roles
        assert unit is not None and roles.column is not None
        tiles = [x for x in (a, b) if isinstance(x, SharedTile)]
        share = product.c.mask(roles.column) & ~7 or group.extents[roles.column]
        widest = _WIDEST[self.count]
        width = share if share <= widest else min(share & -share, widest)
        in_c = [
            moved(by, {roles.column: n})
            for n in range(0, width, unit.columns)
            for by in product.offsets(unit.c)
        ]
        depths = list(
            corners(Layout(()), summed(product, acc), group.extents, {roles.k: roles.depth})
        )
        form = f"m{unit.rows}n{width}k{roles.depth}.f32.{TYPE_NAMES[a.dtype]}.{TYPE_NAMES[b.dtype]}"
        flags = "".join(f", {int(tile.tile.order[-1] != roles.k)}" for tile in tiles)
        flags = "" if b.dtype in FLOAT8 else flags
        found: dict[Offsets, Value] = {}
        for block in corners(
            product.c, acc.axes, group.extents, {roles.row: unit.rows, roles.column: width}
        ):
            text = "{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"
            operands = list[PtxOperand]()
            for n, depth in enumerate(depths):
                names = []
                for name, x in zip("ab", (a, b)):
                    given = f"%{len(operands)}"
                    if isinstance(x, SharedTile):
                        text += _descriptor(name, given, x.tile, roles.k, block | depth)
                        operands.append(self._start(product, x))
                    else:
                        elements = [
                            x.at(moved(block | depth, by)) for by in product.offsets(unit.a)
                        ]
                        operands.append(group.elements.words(elements))
                    names.append(name if isinstance(x, SharedTile) else given)
                text += (
                    f" wgmma.mma_async.sync.aligned.{form}"
                    f" %out, {', '.join(names)}, {int(n > 0 or not from_zero)}, 1, 1{flags};"
                )
            positions = [moved(block, by) for by in in_c]
            totals: list[str | Value] = [
                "f32" if from_zero else group.elements.value(acc.at(x)) for x in positions
            ]
            found |= zip(
                (tuple(x.values()) for x in positions),
                ptx(self.ir, text + " }", *operands, results=totals),
            )
        ptx(self.ir, "wgmma.commit_group.sync.aligned;")
        return Fragment(acc.axes, f32, product.c, {key: found[key] for key in acc.elements})

    def wait(self, results: Sequence[Fragment], pending: int) -> None:
        """Results pass through the wait, so that LLVM cannot move a use of them ahead of it."""
        totals = [self.group.elements.value(x) for each in results for x in each.elements.values()]
        settled = iter(ptx(self.ir, "wgmma.wait_group.sync.aligned %0;", pending, results=totals))
        for result in results:
            result.elements = dict(zip(result.elements, settled))

    def keep_whole(self, total: Fragment) -> None:
        """Uses every element of an accumulator.

        ptxas 13.0 takes a register whose result is unused to keep its old value across a `wgmma`,
        and goes on to read that value from it.
        """
        self.pin(map(self.group.elements.value, total.elements.values()), "arith.addf")

    def pin(self, values: Iterable[Value], combine: str = "arith.xori") -> None:
        """Uses them in a branch that never runs, so that ptxas must have them by then."""
        with self.ir.when(self._never()):
            whole = functools.reduce(functools.partial(self.ir.op, combine), values)
            self.group.vendor.write([whole], self.group.shared, SHARED, 0)

    def finish_loads(self, tile: SharedTile) -> None:
        """Waits for loads from a tile that TMA may then overwrite, by a store that never runs.

        The arrival at a barrier can overtake them, and TMA does not queue behind them.
        """
        ir, words = self.ir, [x for x in tile.loaded if x.type != "f32"]
        words += [ir.bitcast(x, "i32") for x in tile.loaded if x.type == "f32"]
        if words:
            narrow = (ir.resize(x, "i32", signed=False) for x in words)
            whole = functools.reduce(functools.partial(ir.op, "arith.xori"), narrow)
            ptx(ir, "@%0 st.shared.b32 [%1], %2;", self._never(), self.group.shared, whole)

    def _never(self) -> Value:
        """False, though no optimiser can tell."""
        return self.ir.compare("sgt", self.number, self.count)

    def _start(self, product: Product, operand: SharedTile) -> Value:
        """The address of the warp group's part of an operand, in units of 16 bytes."""
        ir, tile, address = self.ir, operand.tile, operand.address
        address = ir.op("arith.andi", address, OWN_ADDRESS) if self.group.cluster else address
        for n, bit in enumerate(product.c.bits[WARP_GROUP.bit_length() - 1 :]):
            if bit and bit[0] in tile.order:
                step = tile.linear(dict.fromkeys(tile.order, 0) | {bit[0]: bit[1]})
                own = ir.op("arith.andi", self.number, 1 << n) if self.count > 2 else self.number
                address = ir.add(address, ir.mul(own, step >> n))
        return ir.op("arith.shrui", address, 4)

    # Two warp groups alternate at the tensor cores, so that one's elementwise work hides behind
    # the other's products. Each waits at its own named barrier, at which the other arrives.

    def start_ping_pong(self) -> None:
        second = self.ir.compare("eq", self.number, 1)
        ptx(self.ir, "@%0 bar.arrive %1, %2;", second, _PING_PONG_BARRIER, 2 * WARP_GROUP)

    def ping_pong_wait(self) -> None:
        own = self.ir.add(self.number, _PING_PONG_BARRIER)
        ptx(self.ir, "bar.sync %0, %1;", own, 2 * WARP_GROUP)

    def ping_pong_arrive(self) -> None:
        other = self.ir.sub(_PING_PONG_BARRIER + 1, self.number)
        ptx(self.ir, "bar.arrive %0, %1;", other, 2 * WARP_GROUP)
