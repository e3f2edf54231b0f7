"""Maps an `mma` over named axes to a matrix instruction's rows, columns and depth."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from torch import fx

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu.analysis.layout import Bit, Layout, deal, filled
from lorawave.codegen.instructions import MatrixInstruction, OperandLayout
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import FLOAT8, Axes


@dataclass(frozen=True)
class Roles:
    """`a` has the rows and `b` the columns. Any further axis is stepped through in registers."""

    a: fx.Node
    b: fx.Node
    row: str | None
    column: str | None
    k: str | None
    unit: MatrixInstruction

    @property
    def suits_instruction(self) -> bool:
        """Other operands, such as f32, are multiplied on the ordinary cores, at full accuracy."""
        return None not in (self.row, self.column, self.k) and ops.dtype(self.a) in self.unit.dtypes

    @property
    def depth(self) -> int:
        return self.unit.depth_in(ops.dtype(self.a))


def is_float8(product: fx.Node) -> bool:
    return ops.dtype(g.args(product)[0]) in FLOAT8


def contiguous(read: fx.Node, spec: Specialization) -> Axes:
    """The axes along which it follows its memory's stride of 1."""
    memory, indices = g.args(read)
    minor = spec.storage[g.name(memory)].minor
    return () if minor is None else ops.axes(indices[minor].at)


def sources(node: fx.Node) -> list[fx.Node]:
    """The values with all of `node`'s axes from which elementwise ops alone compute it."""
    seen, queue, found, axes = {node}, [node], [], ops.axes(node)
    for each in queue:
        if not g.is_elementwise(each):
            found.append(each)
            continue
        fresh = [x for x in each.all_input_nodes if x not in seen and ops.axes(x) == axes]
        seen.update(fresh)
        queue += fresh
    return found


def follows_product(node: fx.Node) -> bool:
    """Whether `node` is elementwise work on a product's result, or on a loop's."""
    return any(x.target in (ops.mma, ops.result) for x in sources(node))


def is_pattern(node: fx.Node) -> bool:
    """Whether it follows from places and scalars alone, so that any thread can make any element."""
    tiles = (x for x in g.ancestors(node) if g.is_tile(x) and ops.axes(x))
    return all(g.is_elementwise(x) or x.target in (ops.iota, ops.broadcast) for x in tiles)


def is_plain(product: fx.Node) -> bool:
    """Whether it adds the product of two 16-bit reads to a value that its loop only carries."""
    *factors, acc = g.args(product)
    reads = all(x.target is ops.read and ops.dtype(x).itemsize == 2 for x in factors)
    return reads and acc.op == "placeholder" and {x.op for x in product.users} == {"output"}


def roles(
    node: fx.Node, program: g.Program, tiles: Mapping[str, int], unit: MatrixInstruction
) -> Roles:
    """Rows go to the operand that is already in registers, if its tile fills those of `unit`."""
    left, right, acc = g.args(node)
    rank = {axis: n for m in program.memories.values() for n, axis in enumerate(m.axes)}

    def widest(axes: set[str]) -> str | None:
        return max(
            (a for a in axes if tiles[a] > 1),
            key=lambda a: (tiles[a], rank.get(a, 0), a),
            default=None,
        )

    def oriented(a: fx.Node, b: fx.Node) -> Roles:
        own, other = set(ops.axes(a)), set(ops.axes(b))
        return Roles(
            a, b, widest(own - other), widest(other - own), widest(own - set(ops.axes(acc))), unit
        )

    def merit(choice: Roles) -> tuple[bool, ...]:
        row = choice.row or ""
        return (
            tiles.get(row, 0) >= unit.rows,
            row in program.division.workgroup,
            follows_product(choice.a),
            tiles.get(row, 0) % unit.rows == 0,  # Columns are padded less.
        )

    return max(oriented(left, right), oriented(right, left), key=merit)


@dataclass(frozen=True)
class Product:
    """How one `mma` runs. With no instruction, each thread multiplies out its own elements."""

    roles: Roles
    instruction: MatrixInstruction | None
    a: Layout
    b: Layout
    c: Layout

    @property
    def is_asynchronous(self) -> bool:
        return self.instruction is not None and self.instruction.b is None

    def offsets(self, operand: OperandLayout) -> list[dict[str, int]]:
        """Each of a thread's elements in one instruction, as offsets along the axes."""
        digits = [
            (getattr(self.roles, role or ""), size, stride)
            for role, size, stride in operand.elements
        ]
        found = []
        for values in itertools.product(*(range(size) for _, size, _ in reversed(digits))):
            offsets = {axis: 0 for axis, _, _ in digits}
            for (axis, _, stride), value in zip(reversed(digits), values):
                offsets[axis] += value * stride
            found.append(offsets)
        return found


def products(program: g.Program, target: GpuTarget, threads: int) -> dict[fx.Node, Product]:
    """All take the wide instruction if that leaves their waves the same work, or else none does."""
    mmas = [node for node in g.walk(program.graph) if node.target is ops.mma]
    chained = any(follows_product(x) for node in mmas for x in g.args(node)[:2])

    def shares(found: Product) -> list[object]:
        waves = found.c.bits[target.wave.bit_length() - 1 :]
        return [found.instruction is None, found.roles.a, *(bit and bit[0] for bit in waves)]

    usual, *others = (
        {node: _product(node, program, unit, threads, chained) for node in mmas}
        for unit in filter(None, (target.matrix, target.wide_matrix))
    )
    return next((x for x in others if all(shares(x[n]) == shares(usual[n]) for n in mmas)), usual)


def _product(
    node: fx.Node, program: g.Program, instruction: MatrixInstruction, threads: int, chained: bool
) -> Product:
    """In a `chained` kernel waves divide the rows alone, so a result can be the next operand."""
    extents, found = program.extents, roles(node, program, program.tiles, instruction)
    row, column, k = found.row or "", found.column or "", found.k or ""
    needs = ((row, instruction.rows), (column, instruction.columns), (k, found.depth))
    if not found.suits_instruction or any(extents[axis] % unit for axis, unit in needs):
        order = [axis for axis in (column, row) if axis] + list(ops.axes(node))
        bits = [bit for axis in dict.fromkeys(order) for bit in deal(axis, extents[axis], 1)]
        bits.sort(key=lambda bit: bit is not None and bit[0] == column and bit[1] >= 16)
        c = filled(bits, threads)
        return Product(found, None, c.only(ops.axes(found.a)), c.only(ops.axes(found.b)), c)

    whole = extents[column] // 2  # A `wgmma` covers one unbroken range of columns.
    down = deal(row, extents[row], instruction.rows)
    across = deal(column, extents[column], max(instruction.columns, 16))
    if instruction.b is None:
        # Narrow shares would part a result that is the next operand, but suit one that is stored.
        least = 16 if chained and all(x.target in ops.STORES for x in node.users) else 64
        across = [(column, whole)] if whole.bit_count() == 1 and whole >= least else []
    waves = down + across
    if not chained and instruction.b is not None:  # A square share reads the least shared memory.
        waves.sort(key=lambda bit: -extents[bit[0]] // bit[1] if bit else 0)

    def spread(operand: OperandLayout | None, value: fx.Node) -> Layout:
        lanes: list[Bit] = [
            role and (getattr(found, role), stride << n)  # type: ignore[misc]
            for role, size, stride in (operand or instruction.c).threads
            for n in range(size.bit_length() - 1)
        ]
        shares = Layout(tuple(waves)).only(ops.axes(value)).bits
        return filled([*lanes, *shares], threads).only(ops.axes(value))

    return Product(
        found,
        instruction,
        spread(instruction.a, found.a),
        spread(instruction.b, found.b),
        spread(instruction.c, node),
    )
