"""A worker's scratch memory: how stored tiles lie in it, and how it is reused."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from lorawave.codegen.mlir.ir import Integer, Ir, Value, element_type, memory_type, retyped
from lorawave.codegen.tiling import round_up

CACHE_LINE = 64
_OVERHANG = 256  # Bytes past a row's end that a vector of pairs may load, into lanes that are dead.


@dataclass
class Block:
    """A range of bytes, in use up to the place `until` in the program."""

    start: int
    stop: int
    until: int


@dataclass(frozen=True)
class Buffer:
    """`strides` are in elements, and count from the element `origin`."""

    block: Block
    dtype: torch.dtype
    strides: dict[str, int]
    origin: Integer = 0

    def starting(self, ir: Ir, axis: str, first: Value) -> Buffer:
        """The same memory, for the rows of a larger tile from `first` on."""
        return replace(self, origin=ir.mul(first, -self.strides[axis]))


class Scratch:
    """Hands out buffers in program order. `now` is the place of the node being emitted."""

    def __init__(self, ir: Ir) -> None:
        self.ir, self.now, self.size = ir, 0, 0
        self._blocks: list[Block] = []
        self._base = ir.fresh("!llvm.ptr")

    def declaration(self) -> str:
        """The statements that open the function, once every buffer has been taken.

        On the calling thread IREE aligns it to only 16 bytes, and vectors would straddle lines.
        """
        kind = f"memref<{CACHE_LINE + self.size + _OVERHANG}xi8, #iree_codegen.workgroup_local>"
        return (
            f"%scratch = memref.alloc() : {kind}\n"
            f"%start = memref.extract_aligned_pointer_as_index %scratch : {kind} -> index\n"
            "%address = arith.index_castui %start : index to i64\n"
            f"%slack = arith.constant {CACHE_LINE - 1} : i64\n"
            "%beyond = arith.addi %address, %slack : i64\n"
            "%excess = arith.andi %beyond, %slack : i64\n"
            "%aligned = arith.subi %beyond, %excess : i64\n"
            f"{self._base} = llvm.inttoptr %aligned : i64 to !llvm.ptr\n"
        )

    def reserve(self, size: int) -> Value:
        """A pointer to bytes that are never reused."""
        start = self._take(size, sys.maxsize).start
        return element_pointer(self.ir, self._base, self.ir.constant(start, "i64"), torch.int8)

    def tile(self, shape: Mapping[str, int], along: str, dtype: torch.dtype, until: int) -> Buffer:
        """Rows run along `along`. An odd number of cache lines apart, they share no cache sets."""
        strides, count = {along: 1}, shape[along]
        if len(shape) > 1 and count * dtype.itemsize % (2 * CACHE_LINE) == 0:
            count += CACHE_LINE // dtype.itemsize
        for axis in reversed([axis for axis in shape if axis != along]):
            strides[axis], count = count, count * shape[axis]
        return Buffer(self._take(count * dtype.itemsize, until), dtype, strides)

    def window(
        self, along: str, length: int, other: str, rows: int, dtype: torch.dtype, until: int
    ) -> Buffer:
        """Each row starts one element before the last, so a diagonal is a single element."""
        block = self._take((length + rows - 1) * dtype.itemsize, until)
        return Buffer(block, dtype, {along: 1, other: -1}, rows - 1)

    def load(self, buffer: Buffer, at: Mapping[str, Value], width: int | None) -> Value:
        """A scalar, or `width` neighbours."""
        kind = memory_type(buffer.dtype)
        pointer = self._pointer(buffer, at)
        found = self.ir.load(pointer, f"vector<{width}x{kind}>" if width else kind, 1)
        return from_memory(self.ir, found, buffer.dtype)

    def store(self, value: Value, buffer: Buffer, at: Mapping[str, Value]) -> None:
        self.ir.store(to_memory(self.ir, value), self._pointer(buffer, at), 1)

    def prefetch(self, buffer: Buffer, at: Mapping[str, Value], width: int) -> None:
        for line in range(0, width, CACHE_LINE // buffer.dtype.itemsize):
            prefetch(
                self.ir, self._pointer(buffer, at), self.ir.constant(line, "i64"), buffer.dtype
            )

    def _pointer(self, buffer: Buffer, at: Mapping[str, Value]) -> Value:
        ir, size = self.ir, buffer.dtype.itemsize
        offset = ir.add(ir.constant(buffer.block.start // size, "i64"), buffer.origin)
        for axis, stride in reversed(buffer.strides.items()):
            offset = ir.add(offset, ir.mul(at[axis], stride))
        return element_pointer(ir, self._base, offset, buffer.dtype)

    def _take(self, size: int, until: int) -> Block:
        """The first gap that is large enough."""
        self._blocks = [block for block in self._blocks if block.until >= self.now]
        start, size = 0, round_up(size, CACHE_LINE)
        for block in sorted(self._blocks, key=lambda block: block.start):
            if start + size <= block.start:
                break
            start = block.stop
        self._blocks.append(Block(start, start + size, until))
        self.size = max(self.size, start + size)
        return self._blocks[-1]


def element_pointer(ir: Ir, base: Value, offset: Value, dtype: torch.dtype) -> Value:
    """A vector of offsets gives a vector of pointers."""
    kind = retyped(offset.type, "!llvm.ptr")
    types = f"(!llvm.ptr, {offset.type}) -> {kind}, {memory_type(dtype)}"
    return ir.pure(f"llvm.getelementptr {base}[{offset}] : {types}", kind)


def prefetch(ir: Ir, base: Value, offset: Value, dtype: torch.dtype, level: int = 2) -> None:
    """Asks that level of cache for an element, which need not exist."""
    at = element_pointer(ir, base, offset, dtype)
    hints = f"rw = 0 : i32, hint = {4 - level} : i32, cache = 1 : i32"
    ir.statement(f'"llvm.intr.prefetch"({at}) <{{{hints}}}> : (!llvm.ptr) -> ()')


def from_memory(ir: Ir, value: Value, dtype: torch.dtype) -> Value:
    return ir.compare("ne", value, 0) if dtype == torch.bool else value


def to_memory(ir: Ir, value: Value) -> Value:
    return ir.resize(value, "i8", signed=False) if element_type(value.type) == "i1" else value
