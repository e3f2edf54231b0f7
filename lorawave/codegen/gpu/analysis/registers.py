"""What a thread keeps in registers, which is settled before any layout is solved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from torch import fx

from lorawave.codegen.abi import ALIGNMENT
from lorawave.codegen.gpu.analysis.boxes import Boxes
from lorawave.codegen.gpu.analysis.layout import Layout
from lorawave.codegen.gpu.analysis.products import Product, follows_product, is_float8, sources
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import i1

_LARGEST_RESIDENT = 32  # Registers.


def run(boxes: Boxes, only_sums: bool) -> int:
    """The neighbours that a thread holds: a vector's, unless shifting them would cost more.

    That is so where a kernel only sums, over several memories whose rows are not aligned, unless
    it also reads tiles of more axes than any of those.
    """
    accesses = [x for x in g.walk(boxes.program.graph) if x.target in (ops.read, *ops.STORES)]
    accessed = {ops.dtype(g.args(x)[0]) for x in accesses} - {i1}
    ranks = {g.args(x)[0]: len(ops.axes(x)) for x in accesses if x.target is ops.read}
    odd = defaultdict[str, list[fx.Node]](list)
    for memory in ranks:
        minor, aligned, _ = boxes.spec.storage[g.name(memory)]
        if minor is not None and not aligned:
            odd[ops.axes(memory)[minor]].append(memory)
    rows = (x for several in odd.values() if several[1:] for x in several if ops.axes(x)[1:])
    if only_sums and any(ranks[x] == max(ranks.values()) for x in rows):
        return 1
    return ALIGNMENT // min([4, *(max(x.itemsize, 2) for x in accessed)])


def resident(
    boxes: Boxes, products: Mapping[fx.Node, Product], spare: int, margin: int
) -> tuple[set[fx.Node], int]:
    """A wave's own rows of operands that a loop never changes, and the registers they leave."""
    found, loops = set(), boxes.loops.values()
    rows = (sum(len(ops.axes(x)) == 1 for x in g.args(loop)[2]) for loop in loops)
    spare -= 2 * max(rows, default=0)  # A thread has two elements of each carried row.
    for node, each in products.items():
        a = each.roles.a
        cost = each.a.count(ops.axes(a), boxes.program.extents) // 2
        if (
            each.instruction
            and not is_float8(node)
            and a.graph is not node.graph
            and a not in found
            and cost <= min(spare - margin, _LARGEST_RESIDENT)
        ):
            found.add(a)
            spare -= cost
    return found, spare


def pinned(products: Mapping[fx.Node, Product]) -> dict[fx.Node, Layout]:
    """Work on reads that makes a product's rows, and has other users too, is done only once."""
    found: dict[fx.Node, Layout] = {}
    for node, each in products.items():
        a = each.roles.a
        if each.instruction and a.graph is node.graph and not follows_product(a):
            work = {x for x in g.ancestors(a) if g.is_elementwise(x) and x.graph is a.graph}
            reads = {x for x in sources(a) if x.target is ops.read}
            work = {x for x in work if ops.axes(x) == ops.axes(a) and reads & set(sources(x))}
            if any(user is not node and user not in work for x in work for user in x.users):
                layout = next((found[x] for x in work if x in found), each.a)
                found = dict.fromkeys(work, layout) | found
    return found
