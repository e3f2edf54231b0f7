"""Finds the reads that are plain rectangles of aligned memory, which hardware can copy whole."""

from __future__ import annotations

from typing import NamedTuple

from torch import fx

from lorawave.codegen.abi import ALIGNMENT, Specialization
from lorawave.codegen.gpu.analysis.layout import Layout, Tile
from lorawave.codegen.gpu.analysis.products import sources
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32, i1, i32, i64, union
from lorawave.passes.ranges import INTERLEAVED, Linear, Ranges

MAX_RANK, _MAX_ROWS = 5, 256  # TMA's limits
_LONGEST_RUN = 16  # Two have a bit for each element in one word.
_LONGEST_FORESEEN = 256  # Elements of a row that the producer's warp reduces.


class Box(NamedTuple):
    """`origin` is the first element's index. `dims` are the dimensions of the tile's two axes."""

    memory: str
    origin: tuple[Linear, ...]
    dims: tuple[int, int]
    tile: Tile


class Runs(NamedTuple):
    """A thread holds `length` neighbours along `axis`, and so many `lanes` follow each other."""

    axis: str
    length: int
    lanes: int


class Boxes:
    def __init__(self, program: g.Program, spec: Specialization) -> None:
        self.program, self.spec, self.ranges = program, spec, Ranges(program)
        self.written = program.written
        self.loops = {
            g.body(node): node for node in g.walk(program.graph) if node.target is ops.loop
        }
        products = [node for node in g.walk(program.graph) if node.target is ops.mma]
        self.operands = {operand for node in products for operand in g.args(node)[:2]}
        self.feeding = {source for operand in self.operands for source in sources(operand)}

    def near(self) -> frozenset[str]:
        """The memories that never change, and in which 31 bits reach every element."""
        known = {} if self.spec.contiguous else self.spec.storage
        return frozenset(name for name, x in known.items() if not x.far) - self.written

    def step(self, read: fx.Node) -> int:
        """2 or 4 for a read of every second or fourth element of rows that never change, else 1."""
        memory, indices = g.args(read)
        if (minor := self.spec.storage[g.name(memory)].minor) is None:
            return 1
        steps = {self.ranges.step(indices[minor].at, x) for x in ops.axes(indices[minor].at)}
        found = next((n for n in (1, *INTERLEAVED) if n in steps), 1)
        return 1 if g.name(memory) in self.written else found

    def unaligned(self, access: fx.Node, layout: Layout, wave: int) -> Runs | None:
        """The runs of a read or a write that vectors serve, though its memory is not aligned."""
        memory, indices = g.args(access)[:2]
        (minor, aligned, _), dtype = self.spec.storage[g.name(memory)], ops.dtype(memory)
        if aligned or minor is None or access.target is ops.atomic_add or dtype in (i1, i64):
            return None
        if len(self.ranges.form(indices[minor].at).within_tile().terms) > 1:
            return None  # A diagonal's elements are read only once.
        others = union(*(ops.axes(x.at) for dim, x in enumerate(indices) if dim != minor))
        held = layout.count(union(others, ops.axes(indices[minor].at)), self.program.extents)
        for axis in (x for x in ops.axes(indices[minor].at) if x not in others):
            length, lanes = min(layout.run(axis, self.program.extents[axis]), _LONGEST_RUN), 1
            while lanes < wave and layout.bits[lanes.bit_length() - 1] == (axis, length * lanes):
                lanes *= 2
            # Shifting pays over enough elements. A write also shuffles, and stores its ends singly.
            writes = access.target is ops.write
            worth = length >= 4 and held >= (16 if writes and length < 8 else 8)
            worth &= not writes or lanes >= 4
            if worth and self.ranges.step(indices[minor].at, axis) == 1:
                return Runs(axis, length, lanes)
        return None

    def box(self, access: fx.Node) -> Box | None:
        memory, indices = g.args(access)[:2]
        storage, itemsize = self.spec.storage[g.name(memory)], ops.dtype(memory).itemsize
        origin, dims = [], dict[int, str]()
        for dim, index in enumerate(indices):
            form = self.position(index.at)
            steps = {x: n for x, n in form.terms.items() if ops.axes(x)}
            if any(x.target is not ops.iota or n != 1 for x, n in steps.items()) or len(steps) > 1:
                return None
            for step in steps:
                dims[dim] = ops.axes(step)[0]
            origin.append(form - Linear(steps))
        minor, planar = storage.minor, len(dims) == len(set(dims.values())) == 2
        if minor is None or minor not in dims or not (storage.aligned and planar):
            return None
        (major,) = set(dims) - {minor}
        tile = Tile.of((dims[major], dims[minor]), self.program.extents, itemsize)
        run = ALIGNMENT // itemsize
        if not origin[minor].is_multiple(run) or tile.shape[1] % run or tile.rows % 8:
            return None
        return Box(g.name(memory), tuple(origin), (major, minor), tile)

    def rows(self, read: fx.Node) -> int | None:
        """The dimension along a box's rows, if they never begin before the memory."""
        box = self.box(read)
        return box.dims[0] if box and self.ranges.holds(box.origin[box.dims[0]]) else None

    def position(self, index: fx.Node) -> Linear:
        """Also for any i64 scalar plus places in the tile: if that wraps, it is out of range."""
        form = self.ranges.form(index)
        if index in form.terms and index.target is ops.add and ops.dtype(index) == i64:
            start, within = sorted(g.args(index), key=lambda x: len(ops.axes(x)))
            if not ops.axes(start) and self.ranges.fits(within, i32):
                return self.ranges.form(start) + self.ranges.form(within)
        return form

    def tma_load(self, node: fx.Node) -> Box | None:
        """The box of a read that a producer warp can run ahead of the others and copy with TMA."""
        if node.target is not ops.read or g.name(node.args[0]) in self.written:
            return None
        box = self.box(node)
        if box is None or box.tile.rows > _MAX_ROWS or not self.fits_descriptor(node, box):
            return None
        return box if all(self.is_foreseeable(x) for x in self.controls(node, box)) else None

    def tma_store(self, node: fx.Node) -> Box | None:
        """The box of a store that TMA can do in the tiles that its mask leaves whole."""
        memory, _, _, mask = g.args(node)
        if ops.axes(mask) and not self.ranges.throughout(mask):
            return None
        if (box := self.box(node)) is None or not self.fits_descriptor(node, box):
            return None
        floats = node.target is ops.write or ops.dtype(memory) == f32
        origins = zip((box.origin[dim] for dim in box.dims), box.tile.warp_block(Layout(())).shape)
        # No block may lie partly before the memory.
        return (
            box
            if floats and all(self.ranges.holds(x) or x.is_multiple(n) for x, n in origins)
            else None
        )

    def fits_descriptor(self, node: fx.Node, box: Box) -> bool:
        return len(box.origin) <= MAX_RANK and self.program.wide.isdisjoint(
            ops.axes(g.args(node)[0])
        )

    def controls(self, node: fx.Node, box: Box) -> set[fx.Node]:
        """Everything that decides when the read happens and where."""
        roots, region = [x for form in box.origin for x in form.terms], node.graph
        while region in self.loops:
            roots += g.args(self.loops[region])[:2]
            region = self.loops[region].graph
        return g.ancestors(*roots)

    def is_foreseeable(self, node: fx.Node) -> bool:
        """Whether the producer can have it: a memory, a scalar, or outside loops a short row."""
        if g.is_memory(node):
            return g.name(node) not in self.written
        if node.op == "placeholder":
            return node.graph not in self.loops or node is g.parameters(node.graph)[0]
        if not g.is_tile(node) or node.target is ops.mma:
            return False
        if not (axes := ops.axes(node)) and node.target is not ops.reduce:
            return True
        short = all(self.program.extents[axis] <= _LONGEST_FORESEEN for axis in axes)
        return node.graph not in self.loops and len(axes) <= 1 and short
