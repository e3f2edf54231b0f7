"""Remarks on the GPU back end's decisions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import fx

from lorawave.codegen.gpu.allocate import Allocation
from lorawave.codegen.gpu.analysis.layout import Layout
from lorawave.codegen.gpu.analysis.products import follows_product, sources
from lorawave.codegen.gpu.ops import copy_async
from lorawave.codegen.gpu.solve import Solution
from lorawave.codegen.remarks import accesses
from lorawave.codegen.remarks.accesses import Remark, memory
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import DTYPE_NAMES, bf16, f16, f32

_SMALLER = "Use smaller tiles, through kernel.tuned or a constraint on a long held axis."
_REGISTERS, _REGISTER_FILE = 255, 65536  # NVIDIA's, for a thread and for a workgroup.


def remarks(
    traced: g.Program, allocation: Allocation, resources: Mapping[str, int]
) -> Iterator[Remark]:
    solution = allocation.solution
    copied = {g.args(x)[0] for x in solution.nodes if x.target is copy_async}
    copied |= {*solution.tma_loads, *solution.tma_stores}
    for node in (x for x in solution.nodes if x.target in (ops.read, ops.write)):
        forms = [solution.at[node]] if node.target is ops.write else solution.made[node]
        layouts = (x for x in forms if isinstance(x, Layout))
        if all(solution.boxes.unaligned(node, x, solution.target.wave) for x in layouts):
            copied.add(node)
    yield from accesses.remarks(solution.boxes.ranges, solution.spec, True, copied)
    yield from _tensor_cores(solution)
    yield from _tma(solution) if solution.target.tma else _prefetching(solution)
    yield from _promoted(traced, solution)
    if not solution.target.matrix.in_pieces:
        yield from _stages(allocation)
        yield from _idle_products(solution)
    yield from _conversions(solution)
    yield from _spills(solution, resources)


def _tensor_cores(solution: Solution) -> Iterator[Remark]:
    for node, product in solution.products.items():
        if product.instruction is not None:
            continue
        roles, unit = product.roles, solution.target.matrix
        if None in (roles.row, roles.column, roles.k):
            why = (
                "this is a product with a vector, as an axis is missing or has tiles of 1. "
                "Each operand needs an axis of its own, and one to sum over."
            )
        elif ops.dtype(roles.a) == bf16 and not roles.suits_instruction:
            why = f"those of {solution.target.name} do not take bf16. Use f16."
        elif ops.dtype(roles.a) != f32:
            axes = roles.row or "", roles.column or "", roles.k or ""
            tiles = ", ".join(f"{axis} = {solution.program.tiles[axis]}" for axis in axes)
            why = (
                f"the tiles {tiles} are no multiples of {unit.rows}, {unit.columns} and "
                f"{roles.depth}, and were not padded. Choose such tiles, small enough to fit."
            )
        else:
            why = (
                _widened(solution, node)
                or "the operands are f32. If their precision allows, use bf16 or f16."
            )
        yield g.location(node), f"No tensor cores: {why}"


def _promoted(traced: g.Program, solution: Solution) -> Iterator[Remark]:
    quick = {g.location(x) for x, product in solution.products.items() if product.instruction}
    for node in g.walk(traced.graph):
        if (
            node.target is ops.mma
            and g.location(node) in quick
            and (why := _widened(solution, node))
        ):
            yield g.location(node), f"Slow product: {why}"


def _origins(solution: Solution, value: fx.Node) -> list[fx.Node]:
    """Its `sources`, with the read itself for a value that an earlier step has read ahead."""
    loop = solution.boxes.loops.get(value.graph)
    updates = {x: update for _, x, update in g.carried(loop)} if loop else {}
    found = [x for x in sources(value) if x.target is not ops.broadcast]
    for _ in updates:  # A copy may be handed on through several steps.
        found = [updates.get(x, x) for x in found]
    return [g.args(x)[0] if x.target is copy_async else x for x in found]


def _widened(solution: Solution, product: fx.Node) -> str | None:
    """Advice for an f32 product with an operand that is computed from a 16-bit tile."""
    operands = (x for x in g.args(product)[:2] if ops.dtype(x) == f32)
    origins = (x for operand in operands for x in _origins(solution, operand))
    if (narrow := next((x for x in origins if ops.dtype(x) in (bf16, f16)), None)) is None:
        return None
    name = DTYPE_NAMES[ops.dtype(narrow)]
    what = memory(narrow) if narrow.target is ops.read else "an operand"
    return (
        f"{what} is {name}, but the product is in f32, because a value of another dtype "
        "promotes an operand, such as an f32 scale. Scale the result instead, or cast both "
        f"operands with lw.cast(x, lw.{name})."
    )


def _operand_reads(solution: Solution, instruction: bool) -> list[fx.Node]:
    """Those that feed a product, with `instruction` one on tensor cores."""
    products = (x for x, found in solution.products.items() if found.instruction or not instruction)
    operands = (x for node in products for x in g.args(node)[:2] if not follows_product(x))
    return [x for operand in operands for x in sources(operand) if x.target is ops.read]


def _no_box(solution: Solution, read: fx.Node) -> str | None:
    """Why hardware cannot copy the read ahead of its use."""
    boxes = solution.boxes
    if g.name(read.args[0]) in boxes.written:
        return "the kernel also stores to it. Store to another argument."
    if boxes.box(read):
        return None
    return accesses.obstacle(boxes.ranges, solution.spec, read, aligned=True) or (
        "the read is no rectangle over two axes. Index two dimensions by lw.self_index plus an "
        "offset, with tiles that are multiples of 8, and the others by scalars."
    )


def _tma(solution: Solution) -> Iterator[Remark]:
    boxes, late = solution.boxes, dict[fx.Node, dict[str, None]]()
    for read in _operand_reads(solution, instruction=True):
        if read in solution.tma_loads or (boxes.tma_load(read) and read.graph not in boxes.loops):
            continue
        if (why := _no_box(solution, read)) is None:
            box = boxes.box(read)
            assert box is not None
            controls = boxes.controls(read, box)
            if unknown := [
                x for x in solution.nodes if x in controls and not boxes.is_foreseeable(x)
            ]:
                late.setdefault(unknown[-1], {})[memory(read)] = None
                continue
            if not boxes.fits_descriptor(read, box):
                why = "it has more than 5 dimensions, or a size of 2^28 or more. Pass it in parts."
            else:
                why = f"its tile is too large. {_SMALLER}"
        yield g.location(read), f"No TMA for {memory(read)}: {why}"
    for cause, names in late.items():
        yield (
            g.location(cause),
            f"No TMA for {', '.join(names)}: a loop's bound or an offset comes from this tile or "
            "carried value. The producer warp computes only scalars and, outside loops, reductions "
            "over one axis of up to 256 elements, as in lw.min(lw.read(starts), M).",
        )


def _is_step(body: fx.Graph, solution: Solution) -> bool:
    """Whether this is the body of an innermost loop."""
    return body in solution.boxes.loops and not any(x.target is ops.loop for x in body.nodes)


def _no_room(solution: Solution) -> str:
    if solution.program.division.stages == 1:
        return "stages is 1. Ask for 2 or more."
    return f"shared memory has no room for a second stage. {_SMALLER}"


def _prefetching(solution: Solution) -> Iterator[Remark]:
    """An operand that is read ahead reaches its product as a carried value."""
    for read in _operand_reads(solution, instruction=False):
        if not _is_step(read.graph, solution):
            continue
        (counter, *carried), needs = g.parameters(read.graph), g.ancestors(read)
        if counter in needs:
            why = _no_box(solution, read)
            if not why and not needs.isdisjoint(carried):
                why = "its index comes from a carried value. Compute it from the loop's position."
            text = f"No overlap of reading {memory(read)} with the last step"
            yield g.location(read), f"{text}: {why or _no_room(solution)}"


def _stages(allocation: Allocation) -> Iterator[Remark]:
    solution = allocation.solution
    for read in solution.tma_loads if allocation.stages == 1 else ():
        if _is_step(read.graph, solution):
            loop = solution.boxes.loops[read.graph]
            yield g.location(loop), f"No overlap of reads with products: {_no_room(solution)}"


def _idle_products(solution: Solution) -> Iterator[Remark]:
    """A product that runs one step behind takes a carried value, not one of its own step."""
    for node, product in solution.products.items():
        factors = (x for operand in g.args(node)[:2] for x in sources(operand))
        waits = any(x.target is ops.mma and x.graph is node.graph for x in factors)
        if product.is_asynchronous and waits and _is_step(node.graph, solution):
            yield (
                g.location(node),
                "No overlap of this product with the elementwise work that it waits for. It can "
                "run a step behind if it only adds to a carried value, nothing else uses its other "
                "operand, a TMA load, and the loop has no store and no second such product.",
            )


def _conversions(solution: Solution) -> Iterator[Remark]:
    """An operand that comes from memory passes through shared memory anyway."""
    for node, anchor in solution.anchor.items():
        if not isinstance(anchor, Layout) or node not in solution.made:
            continue
        users = [x for x in node.users if x.target is not ops.diagonal_sums]
        costly = len(ops.axes(node)) > 1 or node.graph in solution.boxes.loops
        multiplied = any(x.target is ops.mma for x in users)
        staged = multiplied and all(x.target is ops.read for x in _origins(solution, node))
        if users and costly and not staged and solution.conversions(node):
            use = "a product" if multiplied else "a use that spreads it otherwise over the threads"
            yield (
                g.location(node),
                f"Layout conversion: this {node.meta['type']} goes through shared memory for "
                f"{use}. It stays in registers if all products have one axis for their rows.",
            )


def _spills(solution: Solution, resources: Mapping[str, int]) -> Iterator[Remark]:
    """At the value that takes the most registers. Without `ptxas`, only the sure cases are seen."""

    def registers(node: fx.Node) -> int:
        layouts = [x for x in solution.made[node] if isinstance(x, Layout)]
        count = max((x.count(ops.axes(node), solution.extents) for x in layouts), default=0)
        return count * ops.dtype(node).itemsize // 4

    floats = [x for x in solution.made if ops.dtype(x).is_floating_point]
    largest = max(floats, key=lambda x: (registers(x), x.target is ops.mma), default=None)
    held = max(
        (
            sum(registers(x) for x in g.parameters(body)[1:] if x in solution.made)
            for body in solution.boxes.loops
            if body is not None
        ),
        default=0,
    )
    if spilled := resources.get("spill_bytes"):
        what = f"{spilled} bytes for each thread"
    elif spilled is None and held > min(_REGISTERS, _REGISTER_FILE // solution.threads):
        what = f"the carried values alone need {held} registers in each thread"
    else:
        return
    share = f" This value takes {registers(largest)} registers." if largest else ""
    yield g.location(largest) if largest else None, f"Spills: {what}.{share} {_SMALLER}"
