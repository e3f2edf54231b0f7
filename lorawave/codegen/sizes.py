"""Classes of run-time sizes. A choice of tiles sees these, and never the sizes themselves.

A *width* is the last axis of a matrix: features, a rank, a group of columns. A layer keeps its
widths, so tiles may fit them closely. Any other axis is a *length*, such as tokens or a batch. It
changes from call to call, so its classes are coarse.
"""

from __future__ import annotations

from collections import Counter

from lorawave.codegen.abi import Specialization
from lorawave.codegen.tiling import fixed_tiles, power_of_two, round_up
from lorawave.dsl import graph as g
from lorawave.dsl import ops

NARROW = 1024  # Beyond this width, a ragged last tile wastes too little to be worth a compile.
SHORT = 64  # Lengths up to this are one class.
GRANULE = 64  # 16-bit elements in a cache line.
_LEAST = 16  # What matrix instructions pad a width to.


def widths(program: g.Program) -> list[str]:
    """A matrix that is only added to a product's result has none: a bias grows with the keys."""
    spanned = {axis for axis in program.tile_axes if fixed_tiles(program).get(axis) != 1}
    products = [node for node in g.walk(program.graph) if node.target is ops.mma]
    for axis in list(spanned):
        if {sum(axis in ops.axes(x) for x in g.args(node)) for node in products} == {3}:
            spanned.remove(axis)  # Products only batch over it.
    results, written = [spanned.intersection(ops.axes(x)) for x in products], program.written
    found = set()
    for name, memory in program.memories.items():
        axes = spanned.intersection(memory.axes)
        if len(axes) > 1 and (name in written or axes not in results):
            found.add(memory.axes[-1])
    return [axis for axis in program.division.tile_sizes if axis in found]


def reread(program: g.Program, spec: Specialization) -> str | None:
    """In a kernel without products: a contiguous axis along which several loops read one memory."""
    nodes, passes = list(g.walk(program.graph)), Counter[tuple[str, str]]()
    if any(x.target is ops.mma for x in nodes):
        return None
    for axis, *_, body in (g.args(x) for x in nodes if x.target is ops.iterate):
        reads = (x for x in body.nodes if x.target is ops.read and axis in ops.axes(x))
        for name in {g.name(x.args[0]) for x in reads}:
            minor = spec.storage[name].minor
            passes[axis, name] += minor is not None and program.memories[name].axes[minor] == axis
    return next((axis for (axis, _), count in passes.items() if count > 1), None)


def width_class(size: int) -> int:
    """16, 32, and then multiples of 64."""
    return min(max(power_of_two(size), _LEAST), round_up(max(size, 1), GRANULE))


def length_class(size: int) -> tuple[int, int]:
    """Its two ends. There are two classes to an octave: 65 to 96, 97 to 128, 129 to 192, ..."""
    step = max(power_of_two(size) // 4, 1)
    high = round_up(max(size, 1), step)
    return high - step + 1, high


def fitted(tile: int, width: int) -> int:
    """The smallest tile that covers a class of widths in as many steps: 192 for 256 and 576."""
    return min(tile, width_class(-(-width // -(-width // tile))))
