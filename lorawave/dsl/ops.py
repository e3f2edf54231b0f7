"""Every op of the graph, each with its type rule and its eager meaning. `functions` adds more.

A node's target is an `Op`. Its arguments are nodes, plain data, or an `fx.Graph` for a body, which
uses outer nodes directly. Operands never convert implicitly: the tracer spells out every cast, and
arithmetic happens in f32, i32, i64 or bool alone.

In an eager meaning a tile is a tensor with one dimension per axis of the program, of size 1 where
the tile lacks the axis, so torch's broadcasting is broadcasting by name.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx

from lorawave.dsl.errors import AxisError, DTypeError
from lorawave.dsl.types import (
    DTYPE_NAMES,
    FLOAT8,
    Axes,
    TileType,
    f32,
    i1,
    i32,
    i64,
    narrowed,
    show_axes,
    union,
)


class Frame(Protocol):
    """What an eager meaning knows of the workgroup that the interpreter is running."""

    sizes: Mapping[str, int]
    tiles: dict[str, int]
    workgroup: Mapping[str, int]
    dims: dict[str, int]  # Each axis's dimension in a tile.
    positions: dict[str, range]  # Those of the current tile, along each axis.
    operands: tuple[Any, ...]  # The arguments of the running node, as nodes.

    def along(self, axis: str, positions: range) -> Tensor: ...

    def ranked(self, value: Tensor) -> Tensor: ...

    def run(self, region: fx.Graph, arguments: Sequence[Any]) -> tuple[Tensor, ...]: ...

    def steps(
        self, axis: str, tiles: Iterable[range], body: fx.Graph, carried: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]: ...


@dataclass(frozen=True, eq=False)
class Op:
    """`infer` takes a node's arguments; `eager` a frame, then the arguments' values."""

    name: str
    infer: Callable[..., Any]
    eager: Callable[..., Any]
    elementwise: bool = False
    effect: bool = False

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        return self.eager(*args)

    def __repr__(self) -> str:
        return self.name


def define(infer: Callable[..., Any], effect: bool = False) -> Callable[[Callable[..., Any]], Op]:
    return lambda eager: Op(eager.__name__.rstrip("_"), infer, eager, effect=effect)


def axes(node: fx.Node) -> Axes:
    return node.meta["type"].axes


def dtype(node: fx.Node) -> torch.dtype:
    return node.meta["type"].dtype


def _require(holds: bool, name: str, *operands: fx.Node) -> None:
    if not holds:
        found = " and ".join(DTYPE_NAMES[dtype(operand)] for operand in operands)
        raise DTypeError(f"{name} does not take {found}. Convert with lw.cast first.")


# Leaves


@define(lambda value, to: TileType((), to))
def constant(frame: Frame, value: float, to: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=to)


@define(lambda axis: TileType((), i64))
def size(frame: Frame, axis: str) -> Tensor:
    """The axis's whole size."""
    return torch.tensor(frame.sizes[axis])


@define(lambda axis: TileType((), i64))
def tile_size(frame: Frame, axis: str) -> Tensor:
    return torch.tensor(frame.tiles[axis])


@define(lambda axis: TileType((axis,), i64))
def self_index(frame: Frame, axis: str) -> Tensor:
    """Each element's position in the whole axis."""
    return frame.along(axis, frame.positions[axis])


@define(lambda axis: TileType((), i64))
def tile_index(frame: Frame, axis: str) -> Tensor:
    """The number of the workgroup's tile along the axis, or of the step's. Only as traced."""
    return torch.tensor(frame.positions[axis].start // frame.tiles[axis])


@define(lambda axis: TileType((), i64))
def workgroup(frame: Frame, axis: str) -> Tensor:
    """Which tile of the axis this workgroup has. Only in lowered graphs."""
    return torch.tensor(frame.workgroup[axis])


@define(lambda axis, to: TileType((axis,), to))
def iota(frame: Frame, axis: str, to: torch.dtype) -> Tensor:
    """Each element's position in its tile, padding included. Only in lowered graphs."""
    return frame.along(axis, range(len(frame.positions[axis]))).to(to)


# Elementwise ops

FLOATS, INTEGERS = (f32,), (i32, i64)
NUMBERS, BITS = FLOATS + INTEGERS, (*INTEGERS, i1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Elementwise(Op):
    """All that is known of an op whose operands have one dtype: its spellings or its expansion."""

    meaning: Callable[..., Tensor]  # In torch.
    takes: tuple[torch.dtype, ...]  # In the graph. For floats alone, the tracer converts integers.
    gives: torch.dtype | None = None  # If not the operands' dtype.
    bools: bool = False  # Whether the tracer takes bools as 0 and 1.
    rounds: bool = False  # To a whole number, so that it leaves an integer alone.
    commutes: bool = False
    # Takes the language, the result and the operands. Gives each operand's partial derivative.
    slopes: Callable[..., tuple[Any, ...]] | None = None
    doc: str | None = None  # With this it is `lw.name`, a function of `arity` values.
    arity: int = 1
    mlir: tuple[str, ...] = ()  # For floats, then integers. A back end may have a better one.
    nki: str | None = None  # An operator of `nki.language`, or with one operand an activation.
    expansion: Callable[..., fx.Node] | None = None  # Takes a builder, then the operands.

    @property
    def makes_floats(self) -> bool:
        return self.takes == FLOATS and not self.rounds


ELEMENTWISE: dict[str, Elementwise] = {}


def elementwise(
    name: str, meaning: Callable[..., Tensor], takes: tuple[torch.dtype, ...], **fields: Any
) -> Elementwise:
    def infer(*operands: fx.Node) -> TileType:
        first = operands[0].meta["type"]
        for operand in operands:
            other = operand.meta["type"]
            if other.dtype is not first.dtype or other.dtype not in takes:
                _require(False, name, *operands)
            if other.axes and other.axes != first.axes:
                first = TileType(union(first.axes, other.axes), first.dtype)
        return TileType(first.axes, op.gives) if op.gives else first

    op = ELEMENTWISE[name] = Elementwise(
        name, infer, lambda frame, *xs: meaning(*xs), True, meaning=meaning, takes=takes, **fields
    )
    return op


def _floordiv(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a.detach() // b.detach()
    return torch.where((b == 0) | (b == -1), a * b, a // torch.where((b == 0) | (b == -1), 1, b))


def _mod(a: Tensor, b: Tensor) -> Tensor:
    return a % b if a.is_floating_point() else a % torch.where((b == 0) | (b == -1), 1, b)


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).float()


def _share(lw: Any, wins: Any, ties: Any) -> Any:
    """As in torch, a tie splits the slope."""
    return lw.select(wins, 1.0, lw.select(ties, 0.5, 0.0))


# fmt: off
add = elementwise(
    "add", torch.add, NUMBERS, bools=True, commutes=True, slopes=lambda lw, y, a, b: (1.0, 1.0),
    mlir=("arith.addf", "arith.addi"), nki="add",
)
sub = elementwise(
    "sub", torch.sub, NUMBERS, slopes=lambda lw, y, a, b: (1.0, -1.0),
    mlir=("arith.subf", "arith.subi"), nki="subtract",
)
mul = elementwise(
    "mul", torch.mul, NUMBERS, bools=True, commutes=True, slopes=lambda lw, y, a, b: (b, a),
    mlir=("arith.mulf", "arith.muli"), nki="multiply",
)
div = elementwise(
    "div", torch.div, FLOATS, slopes=lambda lw, y, a, b: (1 / b, -y / b), mlir=("arith.divf",)
)
# An integer divisor of 0 gives 0: padding must not trap.
floordiv = elementwise("floordiv", _floordiv, NUMBERS)
mod = elementwise("mod", _mod, NUMBERS, slopes=lambda lw, y, a, b: (1.0, -(a // b)))
fma = elementwise("fma", _fma, FLOATS, mlir=("math.fma",))  # Only in lowered graphs.
neg = elementwise("neg", torch.neg, NUMBERS, slopes=lambda lw, y, x: (-1.0,))
abs_ = elementwise(
    "abs", torch.abs, NUMBERS, doc="The absolute value.",
    mlir=("math.absf", "math.absi"), nki="abs",
    slopes=lambda lw, y, x: (lw.select(x > 0, 1.0, lw.select(x < 0, -1.0, 0.0)),),
)
minimum = elementwise(
    "minimum", torch.minimum, NUMBERS, bools=True, commutes=True, nki="minimum",
    slopes=lambda lw, y, a, b: (_share(lw, a < b, a == b), _share(lw, b < a, a == b)),
    doc="The smaller of two values; NaN if either is.", arity=2,
)
maximum = elementwise(
    "maximum", torch.maximum, NUMBERS, bools=True, commutes=True, nki="maximum",
    slopes=lambda lw, y, a, b: (_share(lw, a > b, a == b), _share(lw, b > a, a == b)),
    doc="The larger of two values; NaN if either is.", arity=2,
)
and_, or_, xor = (
    elementwise(
        name, getattr(torch, f"bitwise_{name}"), BITS, bools=True, commutes=True,
        mlir=("", f"arith.{name}i"), nki=f"bitwise_{name}",
    )
    for name in ("and", "or", "xor")
)
# A count outside [0, bits) shifts everything out.
shl = elementwise("shl", torch.bitwise_left_shift, INTEGERS, nki="left_shift")
shr = elementwise("shr", torch.bitwise_right_shift, INTEGERS)
# MLIR spells a comparison by its predicate.
lt = elementwise("lt", torch.lt, NUMBERS, gives=i1, bools=True, mlir=("olt", "slt"), nki="less")
le = elementwise(
    "le", torch.le, NUMBERS, gives=i1, bools=True, mlir=("ole", "sle"), nki="less_equal"
)
eq = elementwise(
    "eq", torch.eq, NUMBERS, gives=i1, bools=True, commutes=True, mlir=("oeq", "eq"), nki="equal"
)
ne = elementwise(
    "ne", torch.ne, NUMBERS, gives=i1, bools=True, commutes=True, mlir=("une", "ne"),
    nki="not_equal",
)
exp = elementwise(
    "exp", torch.exp, FLOATS, slopes=lambda lw, y, x: (y,),
    doc="e to the power of the value.", mlir=("math.exp",), nki="exp",
)
exp2 = elementwise(
    "exp2", torch.exp2, FLOATS, slopes=lambda lw, y, x: (y * math.log(2),),
    doc="2 to the power of the value.", mlir=("math.exp2",),
)
log = elementwise(
    "log", torch.log, FLOATS, slopes=lambda lw, y, x: (1 / x,),
    doc="The natural logarithm.", mlir=("math.log",), nki="log",
)
log2 = elementwise(
    "log2", torch.log2, FLOATS, slopes=lambda lw, y, x: (math.log2(math.e) / x,),
    doc="The logarithm to base 2.", mlir=("math.log2",),
)
sqrt = elementwise(
    "sqrt", torch.sqrt, FLOATS, slopes=lambda lw, y, x: (0.5 / y,),
    doc="The square root.", mlir=("math.sqrt",), nki="sqrt",
)
rsqrt = elementwise(
    "rsqrt", torch.rsqrt, FLOATS, slopes=lambda lw, y, x: (-0.5 * y / x,),
    doc="1 over the square root.", mlir=("math.rsqrt",), nki="rsqrt",
)
tanh = elementwise(
    "tanh", torch.tanh, FLOATS, slopes=lambda lw, y, x: (1 - y * y,),
    doc="The hyperbolic tangent.", mlir=("math.tanh",), nki="tanh",
)
floor = elementwise(
    "floor", torch.floor, FLOATS, rounds=True, doc="Rounds down.", mlir=("math.floor",)
)
roundeven = elementwise(
    "roundeven", torch.round, FLOATS, rounds=True,
    doc="Rounds to the nearest integer, ties to even.", mlir=("math.roundeven",),
)
# fmt: on


def _select_type(condition: fx.Node, a: fx.Node, b: fx.Node) -> TileType:
    _require(dtype(condition) == i1 and dtype(a) == dtype(b), "select", condition, a, b)
    return TileType(union(axes(condition), axes(a), axes(b)), dtype(a))


def _cast(frame: Frame, value: Tensor, to: torch.dtype) -> Tensor:
    """Floats truncate into i32 and i64, where they saturate and NaN gives 0. Integers wrap."""
    if value.is_floating_point() and to in INTEGERS:
        limits = torch.iinfo(to)
        inside = value.nan_to_num(0.0).clamp(min=limits.min)
        return torch.where(value >= -float(limits.min), limits.max, inside.to(to))
    return narrowed(value, to)


@functools.cache
def _converts(source: torch.dtype, to: torch.dtype) -> bool:
    """Narrow floats convert to and from f32 alone; 8- and 16-bit integers, i32 and i64."""
    ends = {source, to}
    direct = ends <= {*NUMBERS, i1} or (f32 in ends and all(x.is_floating_point for x in ends))
    integers = bool(ends & {i32, i64}) and not any(end.is_floating_point for end in ends)
    return direct or integers


def _cast_type(value: fx.Node, to: torch.dtype) -> TileType:
    _require(_converts(dtype(value), to), f"a single cast to {DTYPE_NAMES[to]}", value)
    return TileType(axes(value), to)


def _bitcast_type(value: fx.Node, to: torch.dtype) -> TileType:
    source = dtype(value)
    if source.itemsize != to.itemsize or i1 in (source, to):
        raise DTypeError(
            f"Cannot bitcast {DTYPE_NAMES[source]} to {DTYPE_NAMES[to]}: they must have as many "
            "bits. Convert with lw.cast first."
        )
    return TileType(axes(value), to)


select = Op("select", _select_type, lambda frame, *xs: torch.where(*xs), elementwise=True)
cast = Op("cast", _cast_type, _cast, elementwise=True)
bitcast = Op("bitcast", _bitcast_type, lambda frame, value, to: value.view(to), elementwise=True)


# Ops that change axes


@define(lambda value, to: TileType(union(axes(value), to), dtype(value)))
def broadcast(frame: Frame, value: Tensor, to: Axes) -> Tensor:
    return torch.broadcast_tensors(value, *(self_index(frame, axis) for axis in to))[0]


def identity(combine: Op, of: torch.dtype) -> float:
    """What a reduction by `add`, `maximum` or `minimum` gives for no elements."""
    if combine is add:
        return 0
    if of.is_floating_point:
        return -math.inf if combine is maximum else math.inf
    return torch.iinfo(of).min if combine is maximum else torch.iinfo(of).max


def _reduce_type(value: fx.Node, combine: Op, over: Axes) -> TileType:
    _require(dtype(value) in NUMBERS, "a reduction", value)
    for axis in over:
        if axis not in axes(value):
            raise AxisError(
                f"Cannot reduce over {axis}: the value has axes {show_axes(axes(value))}. "
                "Name one of those, or lw.broadcast the value first."
            )
    return TileType(tuple(axis for axis in axes(value) if axis not in over), dtype(value))


@define(_reduce_type)
def reduce(frame: Frame, value: Tensor, combine: Op, over: Axes) -> Tensor:
    dims = [frame.dims[axis] for axis in over]
    total = value.sum(dims, keepdim=True, dtype=value.dtype)
    if combine is add or value.numel() == 0:
        return total + identity(combine, value.dtype)
    return (torch.amax if combine is maximum else torch.amin)(value, dims, keepdim=True)


def _cumsum_type(value: fx.Node, axis: str, reverse: bool) -> TileType:
    _reduce_type(value, add, (axis,))
    return value.meta["type"]


@define(_cumsum_type)
def cumsum(frame: Frame, value: Tensor, axis: str, reverse: bool) -> Tensor:
    """Each element plus those before it in the tile, or with `reverse` those after it."""
    dim = frame.dims[axis]
    flipped = [dim] * reverse
    return value.flip(flipped).cumsum(dim, dtype=value.dtype).flip(flipped)


def _diagonal_type(value: fx.Node, rows: str, columns: str, axis: str) -> TileType:
    return TileType(union(_reduce_type(value, add, (rows, columns)).axes, [axis]), dtype(value))


@define(_diagonal_type)
def diagonal_sums(frame: Frame, value: Tensor, rows: str, columns: str, axis: str) -> Tensor:
    """Place d of `axis` sums the elements with row - column + (columns' extent - 1) = d.

    Only in lowered graphs. The order of the additions is the same in every run.
    """
    diagonal = (
        iota(frame, rows, i64) - iota(frame, columns, i64) + len(frame.positions[columns]) - 1
    )
    dim, shape = frame.dims[axis], list(value.shape)
    shape[dim], shape[frame.dims[rows]] = len(frame.positions[axis]), 1
    sums = value.new_zeros(shape)
    for row in range(value.shape[frame.dims[rows]]):
        places, terms = (x.narrow(frame.dims[rows], row, 1) for x in (diagonal, value))
        sums.scatter_add_(dim, places.expand(terms.shape), terms)
    return sums.sum(frame.dims[columns], keepdim=True, dtype=value.dtype)


def contracted(a: fx.Node, b: fx.Node, acc: fx.Node) -> Axes:
    return tuple(axis for axis in union(axes(a), axes(b)) if axis not in axes(acc))


def _mma_type(a: fx.Node, b: fx.Node, acc: fx.Node) -> TileType:
    alike = dtype(a) == dtype(b) or {dtype(a), dtype(b)} == set(FLOAT8)
    _require(alike and dtype(a).is_floating_point and dtype(acc) == f32, "mma", a, b, acc)
    for axis in contracted(a, b, acc):
        for name, operand in (("first", a), ("second", b)):
            if axis not in axes(operand):
                raise AxisError(
                    f"mma would sum over {axis}, which the accumulator {show_axes(axes(acc))} "
                    f"lacks, but its {name} operand has axes {show_axes(axes(operand))}. "
                    f"Give {axis} to both operands, or to the accumulator."
                )
    return acc.meta["type"]


@define(_mma_type)
def mma(frame: Frame, a: Tensor, b: Tensor, acc: Tensor) -> Tensor:
    """`acc` plus the products of `a` and `b`, summed in f32 over the axes that `acc` lacks."""
    summed = [frame.dims[axis] for axis in contracted(*frame.operands)]
    every = list(range(len(frame.dims)))
    kept = [dim for dim in every if dim not in summed]
    a, b = (frame.ranked(x).to(acc.dtype) for x in (a, b))
    total = torch.einsum(a, every, b, every, kept)
    for dim in sorted(summed):
        total = total.unsqueeze(dim)
    return acc + total


# Memory


class Index(NamedTuple):
    """Where an access falls along one dimension. `checked` is false once it is proved in range."""

    at: Any
    checked: bool = True


def _places(memory: Tensor, indices: tuple[Index, ...], *others: Tensor) -> list[Tensor]:
    """Which elements are in range, then `others`, then each dimension's index, in one shape."""
    inside = torch.tensor(True)
    for index, length in zip(indices, memory.shape):
        if index.checked:
            inside = inside & (index.at >= 0) & (index.at < length)
    return list(torch.broadcast_tensors(inside, *others, *(index.at for index in indices)))


def _index_axes(indices: tuple[Index, ...]) -> Axes:
    for index in indices:
        _require(dtype(index.at) in INTEGERS, "an index", index.at)
    return union(*(axes(index.at) for index in indices))


@define(lambda memory, indices: TileType(_index_axes(indices), dtype(memory)))
def read(frame: Frame, memory: Tensor, indices: tuple[Index, ...]) -> Tensor:
    """Out of range, a read gives 0."""
    inside, *at = _places(memory, indices)
    if memory.numel() == 0:
        return torch.zeros(inside.shape, dtype=memory.dtype)
    found = memory[tuple(torch.where(inside, index, 0) for index in at)]
    return torch.where(inside, found, memory.new_zeros(()))


def _store_type(memory: fx.Node, indices: tuple[Index, ...], value: fx.Node, mask: fx.Node) -> None:
    _require(dtype(value) == dtype(memory) and dtype(mask) == i1, "a store", memory, value, mask)
    _index_axes(indices)


def _store(
    memory: Tensor, indices: tuple[Index, ...], value: Tensor, mask: Tensor, add: bool
) -> None:
    inside, value, mask, *at = _places(memory, indices, value, mask)
    keep = inside & mask
    where = tuple(index[keep] for index in at) or (torch.zeros(value[keep].shape, dtype=i64),)
    (memory if at else memory[None]).index_put_(where, value[keep], accumulate=add)


@define(_store_type, effect=True)
def write(
    frame: Frame, memory: Tensor, indices: tuple[Index, ...], value: Tensor, mask: Tensor
) -> None:
    """Stores the elements that are in range and whose mask is true."""
    _store(memory, indices, value, mask, add=False)


@define(_store_type, effect=True)
def atomic_add(
    frame: Frame, memory: Tensor, indices: tuple[Index, ...], value: Tensor, mask: Tensor
) -> None:
    """As `write`, but adds each element, once for every position of the operands' axes."""
    _store(memory, indices, value, mask, add=True)


STORES = (write, atomic_add)


# Control. A body is the last argument; a loop's type is the tuple of what it carries.


def _carried(inits: tuple[fx.Node, ...]) -> tuple[TileType, ...]:
    return tuple(init.meta["type"] for init in inits)


@define(lambda axis, start, stop, inits, body: _carried(inits))
def iterate(
    frame: Frame, axis: str, start: Tensor, stop: Tensor, inits: tuple[Tensor, ...], body: fx.Graph
) -> tuple[Tensor, ...]:
    """Runs `body(*carried)` on each tile of `axis` that meets [start, stop). Only as traced.

    Outside its loop, the axis has a whole tile of places without positions. A step sees and
    updates only those places that are no padding in it.
    """
    first, last, tile = max(int(start), 0), min(int(stop), frame.sizes[axis]), frame.tiles[axis]
    origins = range(first - first % tile, last if first < last else 0, tile)
    return frame.steps(
        axis, (range(max(n, first), min(n + tile, last)) for n in origins), body, inits
    )


@define(lambda condition, body: ())
def conditional(frame: Frame, condition: Tensor, body: fx.Graph) -> None:
    """Only as traced: it is lowered to a loop of one step or none."""
    if condition:
        frame.run(body, ())


@define(lambda first, last, inits, body: _carried(inits))
def loop(
    frame: Frame, first: Tensor, last: Tensor, inits: tuple[Tensor, ...], body: fx.Graph
) -> tuple[Tensor, ...]:
    """Runs `body(step, *carried)` for each step in [first, last). Only in lowered graphs."""
    for step in range(int(first), int(last)):
        inits = frame.run(body, (torch.tensor(step, dtype=first.dtype), *inits))
    return inits


NESTS = frozenset((iterate, conditional, loop))


@define(lambda source, position: source.meta["type"][position])
def result(frame: Frame, source: tuple[Tensor, ...], position: int) -> Tensor:
    return source[position]


@define(lambda condition: _require(dtype(condition) == i1, "where", condition), effect=True)
def matters(frame: Frame, condition: Tensor) -> None:
    """A hint in a loop's body: a step in which `condition` is false throughout may be skipped."""


def _shortcut_type(condition: fx.Node) -> TileType:
    _require(dtype(condition) == i1, "shortcut", condition)
    return condition.meta["type"]


@define(_shortcut_type, effect=True)
def shortcut(frame: Frame, condition: Tensor) -> Tensor:
    """The condition, or false: whichever the compiler likes for this loop."""
    return condition
