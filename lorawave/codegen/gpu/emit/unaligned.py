"""Aligned vector accesses to rows that may start anywhere, such as those of odd length.

A thread's run of neighbours then straddles aligned vectors. A read loads all of those, and shifts
their bytes into place:

    memory     |a b c d|e f g h|i j k l|
    threads       b c d e, f g h i           each loads two vectors, and drops one element in front

A run that is cut short, or whose vectors would overhang the memory, is read singly instead.

A write shifts the other way, after taking the start of the next lane's run. What fills no whole
vector, at the ends of a wave's share or of the row or beside a masked element, is stored singly.
Which elements take part is a set of bits, the lowest for the run's first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from lorawave.codegen.gpu.emit.elements import Element
from lorawave.codegen.gpu.emit.shared import access_type, packed, unpacked, widest
from lorawave.codegen.gpu.emit.workgroup import Workgroup
from lorawave.codegen.mlir.ir import Value


class UnalignedRun:
    """`length` neighbours from `address + offset` on. The offset is a multiple of their bytes."""

    def __init__(
        self, group: Workgroup, dtype: torch.dtype, length: int, address: Value, offset: int
    ) -> None:
        self.group, self.ir, self.dtype, self.length = group, group.ir, dtype, length
        self.address, self.offset = address, offset
        self.count = min(widest(dtype), length)  # In a vector.
        self.width, self.vectors = self.count * dtype.itemsize, length // self.count

    def read(self, wanted: Value, memory: tuple[Value, Value]) -> Callable[[], list[Element]]:
        """Starts the loads, and gives what waits for them. What is not `wanted` is 0.

        No load leaves `memory`, which is a start and an end.
        """
        ir, load, skew = self.ir, self.group.vendor.load, self._skew(self.address)
        start = ir.sub(self.address, ir.resize(skew, "i64", signed=False))
        ends = (ir.add(start, self.offset + n * self.width) for n in (0, self.vectors + 1))
        tests = [ir.compare(*each) for each in zip(("uge", "ule"), ends, memory)]
        whole = ir.every([ir.compare("eq", wanted, (1 << self.length) - 1), *tests])
        assert whole is not None
        words = []
        for n in range(self.vectors + 1):
            guard = ir.every([whole, ir.compare("ne", skew, 0)]) if n == self.vectors else whole
            kind, count = access_type(self.dtype, self.count)
            words += load(start, self.offset + n * self.width, kind, count, guard)

        def singly() -> list[Value]:
            size, kind = self.dtype.itemsize, access_type(self.dtype, 1)
            places = ((self.offset + n * size, self._has(wanted, n)) for n in range(self.length))
            run = [load(self.address, at, *kind, guard)[0] for at, guard in places]
            return packed(self.group.elements, run, self.dtype)

        def finish() -> list[Element]:
            ragged = ir.compare("ne", ir.select(whole, 0, wanted), 0)
            found = ir.branch(ragged, singly, lambda: self._shifted(words, skew))
            return unpacked(self.group.elements, found, self.dtype, self.length)

        return finish

    def write(self, run: Sequence[Element], wanted: Value, lanes: int) -> None:
        """So many `lanes` in a row hold runs that follow each other."""
        ir, group, size = self.ir, self.group, self.dtype.itemsize
        place = ir.op("arith.andi", group.thread, lanes - 1)

        def neighbour(value: Value, step: int) -> Value:
            lane = ir.op("arith.andi", ir.add(group.thread, step), group.target.wave - 1)
            return group.vendor.fetch(value, lane, group.target.wave)

        def bits_of_neighbour(bits: Value, step: int) -> Value:
            exists = ir.compare("ult", ir.add(place, step), lanes)
            return ir.select(exists, neighbour(bits, step), 0)

        own, skew = packed(group.elements, run, self.dtype), self._skew(ir.sub(0, self.address))
        start, each = ir.add(self.address, ir.resize(skew, "i64", signed=False)), self.width // 4
        words = self._shifted([*own, *(neighbour(x, 1) for x in own[:each])], skew)
        following = ir.op("arith.shli", bits_of_neighbour(wanted, 1), self.length)
        ready = ir.op("arith.shrui", ir.op("arith.ori", wanted, following), ir.div(skew, size))
        done = ir.constant(0, "i32")
        for n in range(self.vectors):
            whole = ir.compare("eq", ir.op("arith.andi", ready, self._bits(n)), self._bits(n))
            group.vendor.store(words[n * each :][:each], start, self.offset + n * self.width, whole)
            done = ir.select(whole, ir.op("arith.ori", done, self._bits(n)), done)
        done = ir.op("arith.shli", done, ir.div(skew, size))
        earlier = ir.op("arith.shrui", bits_of_neighbour(done, -1), self.length)
        left = ir.op(
            "arith.andi", wanted, ir.op("arith.xori", ir.op("arith.ori", done, earlier), -1)
        )
        with ir.when(ir.compare("ne", left, 0)):
            for n, element in enumerate(unpacked(group.elements, own, self.dtype, self.length)):
                single = packed(group.elements, [element], self.dtype)
                group.vendor.store(single, self.address, self.offset + n * size, self._has(left, n))

    def _skew(self, address: Value) -> Value:
        return self.ir.op("arith.andi", self.ir.resize(address, "i32"), self.width - 1)

    def _bits(self, vector: int) -> int:
        return (1 << self.count) - 1 << vector * self.count

    def _has(self, bits: Value, n: int) -> Value:
        return self.ir.compare("ne", self.ir.op("arith.andi", bits, 1 << n), 0)

    def _shifted(self, words: list[Value], skew: Value) -> list[Value]:
        """A run's words, from those of one more vector with `skew` bytes too many in front."""
        ir, join = self.ir, self.group.vendor.join
        for step in (n for n in (2, 1) if 4 * n < self.width):
            moves = self._has(skew, step + 1)
            words = [ir.select(moves, later, x) for x, later in zip(words, words[step:])]
        if self.dtype.itemsize == 4:
            return words[:-1]
        count = ir.resize(ir.mul(ir.op("arith.andi", skew, 3), 8), "i64", signed=False)
        pairs = map(join, words, words[1:])
        return [ir.resize(ir.op("arith.shrui", pair, count), "i32") for pair in pairs]
