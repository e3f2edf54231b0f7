"""Writes the statements of an MLIR function as text, each with the author's source location.

A GPU kernel has tens of thousands of scalar ops. Text is several times quicker to produce than the
same ops through MLIR's Python bindings, which then parse, verify and clean it in one call.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lorawave.dsl.errors import Location


class Value(NamedTuple):
    name: str
    type: str

    def __str__(self) -> str:
        return self.name


Integer = Value | int


def register_type(dtype: torch.dtype) -> str:
    """A narrow float is carried as its bits: it is only ever moved, selected or converted."""
    return (
        "f32"
        if dtype == torch.float32
        else "i1"
        if dtype == torch.bool
        else f"i{8 * dtype.itemsize}"
    )


def memory_type(dtype: torch.dtype) -> str:
    return "i8" if dtype == torch.bool else register_type(dtype)


def element_type(kind: str) -> str:
    return kind.removesuffix(">").rpartition("x")[2] if kind.startswith("vector") else kind


def retyped(kind: str, element: str) -> str:
    """The scalar or vector type `kind`, with another element type."""
    return f"{kind.rpartition('x')[0]}x{element}>" if kind.startswith("vector") else element


@functools.lru_cache(maxsize=256)
def quoted(text: str) -> str:
    """An MLIR string literal."""
    data = text.encode(errors="replace")
    return (
        '"'
        + "".join(chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data)
        + '"'
    )


def _bits(number: float) -> int:
    return struct.unpack("<I", struct.pack("<f", number))[0]


@functools.lru_cache(maxsize=4096)
def _constant(number: int, kind: str) -> str:
    element = element_type(kind)
    if element == "f32":
        text = f"0x{number:08X}"
    elif element == "i1":
        text = str(bool(number)).lower()
    else:
        half = 1 << 63 if element == "index" else 1 << int(element[1:]) - 1
        text = str((number + half) % (2 * half) - half)
    if kind == "i1":
        return f"arith.constant {text}"
    return f"arith.constant {text if kind == element else f'dense<{text}>'} : {kind}"


def _type_among(operands: Sequence[Value | float]) -> str:
    first = operands[0]
    return first.type if isinstance(first, Value) else _type_among(operands[1:])


class Ir:
    """Asking twice for the same pure op gives the first, as long as that one is in scope.

    The integer helpers take Python integers too, and fold them.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._known: dict[Hashable, Any] = {}
        self._suffix = ""

    def text(self) -> str:
        return "\n".join(self.lines)

    def locate(self, location: Location | None) -> None:
        if location is not None:
            self._suffix = f" loc({quoted(location.file)}:{location.line}:0)"

    def fresh(self, kind: str) -> Value:
        return Value(f"%v{next(self._numbers)}", kind)

    def statement(self, text: str) -> None:
        self.lines.append(text + self._suffix)

    def effect(self, text: str, kind: str) -> Value:
        """An op with a result that must run each time it is asked for, such as a load."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}{self._suffix}")
        return tuple.__new__(Value, (name, kind))  # Twice as quick as `Value(name, kind)`.

    def pure(self, text: str, kind: str) -> Value:
        if (value := self._known.get(text)) is None:
            value = self._known[text] = self.effect(text, kind)
        return value

    def once(self, emit: Callable[..., list[Value]], *operands: Hashable) -> list[Value]:
        """`emit(*operands)`, or what that gave before if it is in scope."""
        if (emit, operands) not in self._known:
            self._known[emit, operands] = emit(*operands)
        return self._known[emit, operands]

    def constant(self, number: float, kind: str) -> Value:
        """A scalar, or a vector filled with it."""
        # Floats go by their bits, since 0.0 == -0.0.
        whole = _bits(number) if kind.endswith(("f32", "f32>")) else int(number)
        return self.pure(_constant(whole, kind), kind)

    def value(self, operand: Value | float, kind: str) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand, kind)

    def op(self, name: str, *operands: Value | float) -> Value:
        """An op whose operands and result have one type. Numbers take it from the others."""
        kind = _type_among(operands)
        for x in operands:
            name += f" {(x if isinstance(x, Value) else self.constant(x, kind)).name},"
        return self.pure(f"{name[:-1]} : {kind}", kind)

    def convert(self, name: str, value: Value, element: str) -> Value:
        kind = retyped(value.type, element)
        return (
            value
            if kind == value.type
            else self.pure(f"{name} {value.name} : {value.type} to {kind}", kind)
        )

    def resize(self, value: Value, element: str, signed: bool = True) -> Value:
        """An integer in another width."""
        source = element_type(value.type)
        if "index" in (source, element):
            return self.convert(
                "arith.index_cast" if signed else "arith.index_castui", value, element
            )
        grow = "arith.extsi" if signed else "arith.extui"
        return self.convert(
            "arith.trunci" if int(element[1:]) < int(source[1:]) else grow, value, element
        )

    def compare(self, predicate: str, a: Value | float, b: Value | float) -> Value:
        kind = _type_among((a, b))
        name = "arith.cmpf" if element_type(kind) == "f32" else "arith.cmpi"
        text = f"{name} {predicate}, {self.value(a, kind)}, {self.value(b, kind)} : {kind}"
        return self.pure(text, retyped(kind, "i1"))

    def select(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        kind = _type_among((a, b))
        types = kind if condition.type == "i1" else f"{condition.type}, {kind}"
        return self.pure(
            f"arith.select {condition}, {self.value(a, kind)}, {self.value(b, kind)} : {types}",
            kind,
        )

    def add(self, a: Value, b: Integer) -> Value:
        return a if b == 0 else self.op("arith.addi", a, b)

    def sub(self, a: Integer, b: Value) -> Value:
        return self.op("arith.subi", a, b)

    def mul(self, a: Value, b: Integer) -> Value:
        return a if b == 1 else self.op("arith.muli", a, b)

    def div(self, a: Value, b: Integer) -> Value:
        """For operands that are not negative, as is `rem`."""
        return a if b == 1 else self.op("arith.divui", a, b)

    def rem(self, a: Value, b: Integer) -> Value:
        return self.op("arith.remui", a, b)

    def every(self, conditions: Sequence[Value | None]) -> Value | None:
        """The conjunction, in which None stands for true."""
        result = None
        for condition in dict.fromkeys(c for c in conditions if c is not None):
            result = condition if result is None else self.op("arith.andi", result, condition)
        return result

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        """A region. `head` is the op up to its opening brace."""
        known, suffix = dict(self._known), self._suffix
        self.lines.append(head + " {")
        yield
        self.lines.append("}" + suffix)
        self._known = known

    def when(self, condition: Value | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if condition is None else self.block(f"scf.if {condition}")

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None],
    ) -> list[Value]:
        """An `scf.if` whose results are what the two functions return."""
        head, name = len(self.lines), self.fresh("").name
        with self.block(""):
            results = self._yield(then() or ())
        self.lines.pop()
        with self.block("} else"):
            self._yield(otherwise() or ())
        bound = f"{name}:{len(results)} = " if results else ""
        self.lines[head] = f"{bound}scf.if {condition} -> ({', '.join(results)}) {{"
        return [Value(f"{name}#{n}", kind) for n, kind in enumerate(results)]

    def loop(
        self,
        first: Integer,
        last: Integer,
        step: Integer,
        inits: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value] | None],
    ) -> list[Value]:
        """An `scf.for`. The counter has the type of the bounds, or i32 if all are numbers."""
        kind = next((x.type for x in (first, last, step) if isinstance(x, Value)), "i32")
        first, last, step = (self.value(x, kind) for x in (first, last, step))
        counter, name, carried = (
            self.fresh(kind),
            self.fresh("").name,
            [self.fresh(x.type) for x in inits],
        )
        head = f"scf.for {counter} = {first} to {last} step {step}"
        if inits:
            pairs = ", ".join(f"{inner} = {init}" for inner, init in zip(carried, inits))
            kinds = ", ".join(x.type for x in inits)
            head = f"{name}:{len(inits)} = {head} iter_args({pairs}) -> ({kinds})"
        with self.block(head if kind == "index" else f"{head} : {kind}"):
            self._yield(body(counter, carried) or ())
        return [Value(f"{name}#{n}", init.type) for n, init in enumerate(inits)]

    def repeat(
        self, inits: Sequence[Value], body: Callable[[list[Value]], tuple[Value, Sequence[Value]]]
    ) -> None:
        """An `scf.while` that runs at least once. The body says whether to go on, and with what."""
        carried, passed = ([self.fresh(x.type) for x in inits] for _ in range(2))
        pairs = ", ".join(f"{inner} = {init}" for inner, init in zip(carried, inits))
        kinds, name = ", ".join(x.type for x in inits), self.fresh("").name
        with self.block(f"{name}:{len(inits)} = scf.while ({pairs}) : ({kinds}) -> ({kinds})"):
            again, values = body(carried)
            self.statement(f"scf.condition({again}) {', '.join(map(str, values))} : {kinds}")
        self.lines.pop()
        with self.block("} do"):
            self.lines.append(f"^bb0({', '.join(f'{x}: {x.type}' for x in passed)}):")
            self._yield(passed)

    def _yield(self, values: Sequence[Value]) -> list[str]:
        kinds = [value.type for value in values]
        if values:
            self.statement(
                f"scf.yield {', '.join(value.name for value in values)} : {', '.join(kinds)}"
            )
        return kinds

    def pointer(self, address: Value, space: int, offset: int = 0) -> Value:
        """A pointer into an LLVM address space, `offset` bytes from an integer address."""
        kind = f"!llvm.ptr<{space}>" if space else "!llvm.ptr"
        base = self.pure(f"llvm.inttoptr {address} : {address.type} to {kind}", kind)
        return (
            self.pure(f"llvm.getelementptr {base}[{offset}] : ({kind}) -> {kind}, i8", kind)
            if offset
            else base
        )

    def load(self, pointer: Value, kind: str, alignment: int) -> Value:
        return self.effect(
            f"llvm.load {pointer} <alignment = {alignment}> : {pointer.type} -> {kind}", kind
        )

    def store(self, value: Value, pointer: Value, alignment: int) -> None:
        kinds = f"{value.type}, {pointer.type}"
        self.statement(f"llvm.store {value}, {pointer} <alignment = {alignment}> : {kinds}")

    def address_of(self, memref: Value, kind: str) -> Value:
        text = f"memref.extract_aligned_pointer_as_index {memref} : {memref.type} -> index"
        return self.resize(self.pure(text, "index"), kind, signed=False)

    def vector(self, elements: Sequence[Value]) -> Value:
        kind = f"vector<{len(elements)}x{elements[0].type}>"
        return self.pure(
            f"vector.from_elements {', '.join(x.name for x in elements)} : {kind}", kind
        )

    def extract(self, vector: Value, position: int) -> Value:
        kind = element_type(vector.type)
        return self.pure(f"vector.extract {vector}[{position}] : {kind} from {vector.type}", kind)

    def bitcast(self, value: Value, kind: str) -> Value:
        """Reinterprets between any scalar or vector types of one size."""
        return (
            value
            if value.type == kind
            else self.pure(f"llvm.bitcast {value} : {value.type} to {kind}", kind)
        )

    def intrinsic(self, name: str, *operands: Value, gives: str = "") -> Value:
        """An LLVM intrinsic. By default its result has the type of its first operand."""
        names, kinds = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
        kind = gives or operands[0].type
        return self.pure(f'llvm.call_intrinsic "llvm.{name}"({names}) : ({kinds}) -> {kind}', kind)
