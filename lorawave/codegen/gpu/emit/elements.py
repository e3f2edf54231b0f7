"""One thread's elements while code is emitted. Some stay symbolic until they are needed.

`Shifted` keeps an integer as a base plus a known offset. All of a thread's elements of `i - j`
share one base, so equal diagonals are found to be equal, and a table indexed by them is read once
per diagonal. The same form shows which neighbours make one wide access. `Half`, `Byte`, `Zeroed`,
`Rounded` and `Widened` let narrow values stay packed, and be masked and converted in pairs.
`Shuffled` and `Flag` take no register of their own until they are used.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from lorawave.codegen.gpu.vendors.base import Vendor
from lorawave.codegen.gpu.vendors.nvidia import ptx
from lorawave.codegen.mlir.ir import Value, register_type
from lorawave.dsl import ops
from lorawave.dsl.types import FLOAT8, bf16, f16, i1, i32, i64, record, wrap


@record
class Shifted:
    """`base + offset`. `bits` are those that `base` may have set. With no base it is a constant."""

    base: Value | None
    offset: int
    dtype: torch.dtype
    bits: int = 0

    @property
    def alignment(self) -> int:
        """A power of two that divides the base."""
        return self.bits & -self.bits or 1 << 62


@record
class Half:
    word: Value
    high: bool


@record
class Byte:
    half: Value | Half
    high: bool


@record
class Widened:
    """The f32 that equals an f16."""

    half: Half


@record
class Zeroed:
    """A half where `kept` is true, and else zero."""

    half: Half
    kept: Value


@record
class Rounded:
    value: Value
    dtype: torch.dtype


@record
class Shuffled:
    """What another lane holds in `value`. Its number is `lane`, with our bits in `own`."""

    value: Value
    lane: Value | int
    own: int = 0


@record
class Flag:
    word: Value
    bit: int


Element = Value | Shifted | Half | Byte | Widened | Zeroed | Rounded | Shuffled | Flag


def split(words: Sequence[Value], itemsize: int) -> list[Element]:
    """The reverse of `Elements.words`."""
    halves: list[Any] = list(words)
    if words[0].type == "i32":
        halves = [Half(word, high) for word in words for high in (False, True)]
    return halves if itemsize == 2 else [Byte(x, high) for x in halves for high in (False, True)]


def literal(element: Element) -> int | None:
    return element.offset if isinstance(element, Shifted) and element.base is None else None


def shifted(element: Element) -> Shifted:
    if isinstance(element, Value):
        return Shifted(element, 0, i32 if element.type == "i32" else i64, -1)
    assert isinstance(element, Shifted)
    return element


@functools.lru_cache(maxsize=4096)
def _folded(op: ops.Op, *operands: Shifted) -> Shifted:
    result = op(None, *(torch.tensor(x.offset, dtype=x.dtype, device="cpu") for x in operands))
    return Shifted(None, int(result), result.dtype)


class Elements:
    def __init__(self, vendor: Vendor) -> None:
        self.vendor, self.ir = vendor, vendor.ir

    def constant(self, number: float, dtype: torch.dtype) -> Element:
        if dtype in (i1, i32, i64):
            return Shifted(None, int(number), dtype)
        return self.vendor.constant(number, dtype)

    def value(self, element: Element) -> Value:
        if isinstance(element, Value):
            return element
        ir = self.ir
        match element:
            case Shifted(None, offset, dtype):
                return ir.constant(offset, register_type(dtype))
            case Shifted(Value() as base, offset):
                return ir.add(base, offset)
            case Half(word, high):
                return ir.resize(ir.op("arith.shrui", word, 16) if high else word, "i16")
            case Byte(half, high):
                pair = self.value(half)
                return ir.resize(ir.op("arith.shrui", pair, 8) if high else pair, "i8")
            case Widened(half):
                return self.vendor.widen(self.value(half), f16)
            case Flag(word, bit):
                return ir.compare("ne", ir.op("arith.andi", word, 1 << bit), 0)
            case Zeroed(half, kept):
                return ir.select(kept, self.value(half), 0)
            case Shuffled(value, lane, own):
                text = "shfl.sync.idx.b32 %out, %0, %1, %2, -1;"
                return ptx(ir, text, value, lane, own << 8 | 31, results=[value.type], pure=True)[0]
        assert isinstance(element, Rounded)
        return self.vendor.round(element.value, element.dtype)

    def settled(self, element: Element) -> Element:
        return self.value(element) if isinstance(element, Shuffled) else element

    def words(self, elements: Sequence[Element], itemsize: int = 2) -> list[Value]:
        """16-bit elements or bytes, in 32-bit words. Two bytes alone make an i16."""
        if itemsize == 1:
            elements = [self._half(low, high) for low, high in zip(elements[::2], elements[1::2])]
            if len(elements) == 1:
                return [self.value(elements[0])]
        return [self._word(low, high) for low, high in zip(elements[::2], elements[1::2])]

    def _half(self, low: Element, high: Element) -> Element:
        if isinstance(low, Byte) and high == Byte(low.half, True) and not low.high:
            return low.half
        return self._word(low, high)

    def _word(self, low: Element, high: Element) -> Value:
        if isinstance(low, Half) and high == Half(low.word, True) and not low.high:
            return low.word
        if isinstance(low, Zeroed) and isinstance(high, Zeroed):
            ir, word = self.ir, self._word(low.half, high.half)
            for kept, other in ((low.kept, 0xFFFF0000), (high.kept, 0xFFFF)):
                word = ir.op("arith.andi", word, ir.select(kept, -1, ir.constant(other, "i32")))
            return word
        if isinstance(low, Rounded) and isinstance(high, Rounded):
            return self.vendor.round_pair(low.value, high.value, low.dtype)
        return self.vendor.pack(self.value(low), self.value(high))

    def apply(self, op: ops.Op, operands: Sequence[Element], small: bool) -> Element:
        """`small` says that integer operands are far from wrapping."""
        if Shuffled in map(type, operands):
            operands = list(map(self.settled, operands))
        if op is ops.select and (known := literal(operands[0])) is not None:
            return operands[1 if known else 2]
        if (
            op is ops.select
            and isinstance(half := operands[1], Half)
            and self._is_zero(operands[2])
        ):
            return Zeroed(half, self.value(operands[0]))
        if op is not ops.bitcast and None not in map(literal, operands):
            return _folded(op, *operands)
        if op in _SYMBOLIC and isinstance(first := operands[0], (Shifted, Value)):
            integers = (
                first.dtype != i1 if isinstance(first, Shifted) else first.type in ("i32", "i64")
            )
            if integers and (found := self._symbolic(op, small, *map(shifted, operands))):
                return found
        return self.vendor.apply(op, *map(self.value, operands))

    def _is_zero(self, half: Element) -> bool:
        return half == self.ir.constant(0, "i16")

    def _symbolic(self, op: ops.Op, small: bool, a: Shifted, b: Shifted) -> Element | None:
        ir, dtype = self.ir, a.dtype
        if op in (ops.add, ops.sub):
            base = a.base if b.base is None else b.base
            if b.base is not None and (a.base is not None or op is ops.sub):
                base = self.vendor.apply(op, a.base or ir.constant(0, b.base.type), b.base)
            offset = a.offset + b.offset if op is ops.add else a.offset - b.offset
            apart = not a.bits & b.bits and (op is ops.add or b.base is None)
            bits = a.bits | b.bits if apart else -min(a.alignment, b.alignment)
            return Shifted(base, wrap(offset, dtype), dtype, bits)
        if op in (ops.lt, ops.le):
            gap = shifted(self.apply(ops.sub, (a, b), small)) if small else None
            if gap is None or gap.base is None or abs(gap.offset) >= 1 << 28:
                return None
            return self.vendor.apply(op, gap.base, ir.constant(-gap.offset, gap.base.type))
        if op in (ops.mul, ops.and_, ops.xor) and a.base is None:
            a, b = b, a
        if b.base is not None or a.base is None:
            return None
        k, carries = b.offset, a.offset & a.bits
        if op is ops.mul:
            bits = a.bits * k if k > 0 and k.bit_count() == 1 else -a.alignment * (k & -k)
            return Shifted(ir.mul(a.base, k), wrap(a.offset * k, dtype), dtype, wrap(bits, dtype))
        if op is ops.xor:  # The neighbours in a pair trade places.
            return None if carries or k & a.bits else Shifted(a.base, a.offset ^ k, dtype, a.bits)
        if op is ops.and_ and not carries:
            base = a.base if a.bits & k == a.bits else ir.op("arith.andi", a.base, k)
            return Shifted(base if a.bits & k else None, a.offset & k, dtype, a.bits & k)
        if op is ops.and_ or not 0 <= k < 8 * dtype.itemsize:
            return None
        if op is ops.shr and not carries:
            return Shifted(ir.op("arith.shrsi", a.base, k), a.offset >> k, dtype, a.bits >> k)
        return ir.op("arith.shrsi" if op is ops.shr else "arith.shli", self.value(a), k)

    def cast(self, element: Element, source: torch.dtype, to: torch.dtype, small: bool) -> Element:
        ir = self.ir
        if to == f16 and isinstance(element, Widened):
            return element.half
        if to in (f16, bf16, *FLOAT8):
            return Rounded(self.value(element), to)
        if source in FLOAT8:
            if not isinstance(element, Byte):
                element = Byte(ir.resize(self.value(element), "i16", signed=False), False)
            word = self.vendor.widen_pair(self.value(element.half), source)
            return Widened(Half(word, element.high))
        if isinstance(element, Rounded) and source == bf16:  # Rounding two is the faster way.
            word = self.vendor.round_pair(ir.constant(0, "f32"), element.value, bf16)
            return ir.convert("arith.bitcast", word, "f32")
        if isinstance(element, Half) and source == bf16:
            word = element.word
            bits = (
                ir.op("arith.andi", word, 0xFFFF0000)
                if element.high
                else ir.op("arith.shli", word, 16)
            )
            return ir.convert("arith.bitcast", bits, "f32")
        if isinstance(element, Shifted) and {source, to} == {i32, i64}:
            near = element.base is None or (small and abs(element.offset) < 1 << 28)
            if to == i32 or near:
                base: Any = element.base and ir.resize(element.base, register_type(to))
                return Shifted(base, wrap(element.offset, to), to, wrap(element.bits, to))
        return self.vendor.cast(self.value(element), source, to)


_SYMBOLIC = (ops.add, ops.sub, ops.mul, ops.lt, ops.le, ops.and_, ops.xor, ops.shl, ops.shr)
