"""Emits the program of one thread that computes: each node of the graph, in the solved forms."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from torch import fx

from lorawave.codegen.gpu import ops as gpu
from lorawave.codegen.gpu.allocate import WAVES, Allocation, partial_tile
from lorawave.codegen.gpu.analysis.layout import Layout, Tile
from lorawave.codegen.gpu.analysis.products import sources
from lorawave.codegen.gpu.emit import multiply, reductions
from lorawave.codegen.gpu.emit.emitter import Emitter
from lorawave.codegen.gpu.emit.hopper.tma import Slot
from lorawave.codegen.gpu.emit.hopper.tma_store import store_by_warps, wait_for_stores
from lorawave.codegen.gpu.emit.hopper.wgmma import WarpGroup
from lorawave.codegen.gpu.emit.scans import Scan
from lorawave.codegen.gpu.emit.shared import SharedTile
from lorawave.codegen.gpu.emit.toeplitz import read_by_diagonal
from lorawave.codegen.gpu.emit.workgroup import Fragment, Workgroup
from lorawave.codegen.gpu.solve import Form, Solution
from lorawave.codegen.gpu.vendors.nvidia import ptx, uniform
from lorawave.codegen.mlir.ir import Value
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.types import f32

Held = Fragment | SharedTile

_WORTH_A_BRANCH = 16  # Elements in a thread.


def _is_index(node: fx.Node) -> bool:
    """Whether it is an integer or a test that costs little to compute again."""
    cheap = node.op == "call_function" and (g.is_elementwise(node) or not node.all_input_nodes)
    return cheap and g.is_tile(node) and not ops.dtype(node).is_floating_point


def _indices_of_place(graph: fx.Graph, posted: list[fx.Node]) -> list[fx.Node]:
    """Those outside all loops that follow from what is known of the tile, and the arguments."""
    found = dict.fromkeys(g.parameters(graph))
    for node in g.statements(graph):
        if node in posted or (_is_index(node) and all(x in found for x in node.all_input_nodes)):
            found[node] = None
    return [x for x in found if x.op != "placeholder"]


def _start(product: fx.Node) -> fx.Node:
    """What a chain of products, each the only user of the one before, begins by adding to."""
    acc = g.args(product)[2]
    alone = all(x is product or x.target is gpu.issue for x in acc.users)
    return _start(acc) if acc.target is ops.mma and alone else acc


def _goes_on(node: fx.Node) -> bool:
    """Whether all of `node`, perhaps scaled, becomes an accumulator or goes to the next step."""
    return any(
        x.op == "output"
        or (x.target is ops.mma and x.args[2] is node)
        or (x.target is ops.mul and _goes_on(x))
        for x in node.users
    )


def _skippable(node: fx.Node, made: Mapping[fx.Node, Any]) -> list[fx.Node]:
    """The elementwise work in a `usually`'s forms that only its second value needs, in order."""
    found = [node]
    for x in reversed(list(node.graph.nodes)):
        if g.is_elementwise(x) and x.target is not gpu.usually and x not in node.args[:2]:
            alike = ops.axes(x) == ops.axes(node) and made[x] == made[node]
            found += [x] if alike and x.users and set(x.users) <= set(found) else []
    return found[:0:-1]


def _lagging(solution: Solution, body: fx.Graph) -> fx.Node | None:
    """A step's only product, if it just adds two copied tiles to a sum, in several slices."""
    products = [x for x in body.nodes if x.target is ops.mma]
    # Rows that may begin before their memory each keep an index in the registers that this needs.
    rows = (solution.boxes.rows(g.args(x)[0]) for x in body.nodes if x.target is gpu.copy_async)
    if len(products) != 1 or solution.crowded or None in rows or not solution.target.matrix_loads:
        return None
    (node,), carried = products, dict(zip(g.parameters(body)[1:], g.yields(body)))
    (*factors, acc), found = g.args(node), solution.products[node]
    copied = all(x in carried and isinstance(solution.anchor[x], Tile) for x in factors)
    alone = len(acc.users) == len(node.users) == g.yields(body).count(node) == 1
    sums = alone and carried.get(acc) is node and solution.anchor[acc] == found.c
    deep = found.instruction and solution.extents[found.roles.k or ""] > found.roles.depth
    return node if copied and sums and deep and ops.dtype(factors[0]).itemsize == 2 else None


class Consumer(Emitter):
    def __init__(self, group: Workgroup, allocation: Allocation, warp_group: WarpGroup) -> None:
        super().__init__(group, allocation)
        self.warp_group, self.slots = warp_group, dict[fx.Node, Slot]()
        self.factors: dict[fx.Node, list[Any]] = {}  # Of the products that are yet to be issued.
        self.lags: dict[fx.Node, multiply.Lag] = {}
        self.scans: dict[fx.Node, Scan] = {}
        self.outputs: dict[fx.Node, list[Held]] = {}
        self.indices = _indices_of_place(self.solution.program.graph, self.solution.posted)
        # In a nest of loops, three slots must spare registers, though that costs instructions.
        self.frugal = any(
            gpu.is_midway(x) and g.args(x)[3] > 1 and loop.graph in allocation.loops
            for loop in allocation.loops.values()
            for x in g.args(loop)[-1].nodes
        )
        rare = [x for x in self.solution.nodes if x.target is gpu.usually]
        self.skippable = {x: _skippable(x, self.solution.made) for x in rare}
        self.in_branches = {x for nodes in self.skippable.values() for x in nodes}

    def is_tight(self, region: fx.Graph) -> bool:
        """Whether its inner loops need the registers that would keep its own values."""
        nested = any(x.target is ops.loop for x in region.nodes)
        return nested and self.solution.crowded and self.group.vendor.forgets

    def hidden(self, number: Value, body: fx.Graph) -> Value:
        """A step's number, from which LLVM would derive addresses and slots to carry instead.

        Around barriers in mid-step, a shuffle would make ptxas doubt that a warp stays together.
        """
        if self.frugal:
            return ptx(self.ir, "mov.b32 %out, %0;", number, results=["i32"])[0]
        return uniform(self.ir, number) if self.is_tight(body) else number

    def derive_again(self, node: fx.Node) -> None:
        """Recomputes the indices before `node`, so that no register carried them through a loop."""
        position = self.allocation.position
        if self.group.vendor.forgets:
            self.derive(x for x in self.indices if position[x] < position[node])

    def derive(self, nodes: Iterable[fx.Node]) -> None:
        self.group.forget_thread()
        for node in nodes:
            self.held |= {(node, form): self.make(node, form) for form in self.solution.made[node]}

    def region(self, region: fx.Graph) -> None:
        solution, outermost = self.solution, region is self.solution.program.graph
        afresh = outermost or self.is_tight(region)
        if afresh:
            self.derive_again(g.parameters(region)[0])
        for node in region.nodes:
            self.ir.locate(g.location(node))
            if node.target is ops.loop:
                self.loop(node)
                if afresh:
                    self.derive_again(node)
            elif node.target in ops.STORES:
                self.store(node)
            elif g.is_tile(node):
                if (node.op != "placeholder" or outermost) and node not in self.in_branches:
                    self.held |= {
                        (node, form): self.make(node, form) for form in solution.made[node]
                    }
            elif node.op == "call_function":
                getattr(self, g.op(node).name)(*node.args)

    def store(self, node: fx.Node) -> None:
        layout, box = self.solution.at[node], self.solution.tma_stores.get(node)
        _, indices, source, condition = g.args(node)
        value, mask = self.fragment(source, layout), self.fragment(condition, layout)

        def by_threads() -> None:
            access, kept = self.access(node, layout), self.fragment(condition, layout)
            if runs := self.solution.boxes.unaligned(node, layout, self.group.target.wave):
                access.write_unaligned(runs, value, kept)
            else:
                getattr(access, g.op(node).name)(value, kept)

        def at_edge() -> None:
            """With indices of its own, or their tests would be hoisted into every tile's path."""
            held, thread = dict(self.held), self.group.thread
            needed = g.ancestors(condition, *(index.at for index in indices))
            self.derive(
                x for x in self.solution.nodes if x in needed and _is_index(x) and ops.axes(x)
            )
            by_threads()
            self.held, self.group.thread = held, thread

        def by_warps() -> None:
            assert box is not None
            origin = [self.coordinate(box.origin[dim]) for dim in self.descriptors.of[node].dims]
            store_by_warps(self.group, self.allocation, node, value, self.descriptors, origin)

        if self.allocation.step_places.get(node) == 0:
            wait_for_stores(self.group, 0)
        if box is None:
            by_threads()
        elif mask.axes:
            self.ir.branch(self.cuts(condition), at_edge, by_warps)
        else:
            with self.ir.when(None if g.literal(condition) else self.scalar(condition)):
                by_warps()

    def cuts(self, condition: fx.Node) -> Value:
        """A scalar that is false only if `condition` is true throughout the tile."""
        forms = self.solution.boxes.ranges.throughout(condition)
        signs = functools.reduce(
            functools.partial(self.ir.op, "arith.ori"), map(self.coordinate, forms)
        )
        return self.ir.compare("slt", signs, 0)

    def fails(self, condition: fx.Node, layout: Layout) -> Value:
        """A scalar that is false only if `condition` is true throughout the wave's elements."""
        if self.solution.boxes.ranges.throughout(condition):
            return self.cuts(condition)
        tests = map(self.group.elements.value, self.fragment(condition, layout).elements.values())
        ours = functools.reduce(functools.partial(self.ir.op, "arith.andi"), tests)
        (votes,) = ptx(self.ir, "vote.sync.ballot.b32 %out, %0, -1;", ours, results=["i32"])
        return self.ir.compare("ne", votes, -1)

    def usually(self, node: fx.Node, layout: Layout) -> Fragment:
        """A `select` that most tiles pass through unchanged."""
        condition, usual, _ = g.args(node)
        fails, kept = self.fails(condition, layout), self.fragment(usual, layout)
        whole = self.group.registers(kept)

        def selected() -> list[Value]:
            self.held[usual, layout] = self.group.from_registers(kept, whole)  # Halves stay packed.
            for x in self.skippable.get(node, ()):
                self.held[x, layout] = self.make(x, layout)
            return self.group.registers(self.compute(node, layout))

        found = self.ir.branch(fails, selected, lambda: whole)
        self.held[usual, layout] = kept  # It may outlive this loop.
        return self.group.from_registers(kept, found)

    def make(self, node: fx.Node, form: Form) -> Held:
        solution, operands = self.solution, g.args(node)
        if node.target is ops.result:
            output = self.outputs[operands[0]][operands[1]]
            if (begun := solution.lane_sums.results.get(node)) and isinstance(output, Fragment):
                at = solution.at[begun]
                return reductions.across_lanes(self.group, output, at, *g.args(begun)[1:])
            return output
        if isinstance(form, Tile):
            name = "tma_load" if node.target is ops.read else g.op(node).name
            return getattr(self, name)(node, form)
        match node.target:
            case ops.mma:
                return self.product(node)
            case ops.reduce if node in solution.posted:
                return Fragment((), ops.dtype(node), form, {(): self.facts(node)})
            case ops.reduce if node in solution.lane_sums.unfinished:
                value = self.fragment(operands[0], solution.at[node])
                return reductions.within_threads(self.group, value, *operands[1:])
            case ops.reduce:
                value, combine, over = operands
                found = reductions.within_waves(
                    self.group, self.fragment(value, solution.at[node]), combine, over
                )
                if partial := partial_tile(solution, node):
                    self.held[node, partial[0]] = reductions.by_wave(found, partial[0])
                return found
            case ops.cumsum if partial := partial_tile(solution, node):
                scan = self.scans[node] = Scan(self.group, node, self.fragment(operands[0], form))
                self.held[node, partial[0]] = scan.totals(partial[0])
                return scan.value  # Until `load_shared` has the other waves' totals.
            case gpu.usually:
                return self.usually(node, form)
            case ops.diagonal_sums:
                value, rows, columns, axis = operands
                return reductions.diagonal_sums(
                    self.group,
                    self.held[value, solution.diagonal_tile(node)],
                    rows,
                    columns,
                    axis,
                    form,
                )
            case ops.read if solution.is_by_diagonal(node, form):
                return read_by_diagonal(
                    self.group, node, form, lambda x: self.fragment(x, form).at({})
                )
            case ops.select if ops.axes(operands[1]) == ops.axes(node):
                large = form.count(ops.axes(node), self.group.extents) >= _WORTH_A_BRANCH
                if large and not solution.crowded and solution.boxes.ranges.throughout(operands[0]):
                    return self.usually(node, form)
        return self.compute(node, form)

    def tma_load(self, node: fx.Node, tile: Tile) -> SharedTile:
        self.slots[node] = self.next_slot(node)
        return SharedTile(self.group, tile, ops.dtype(node), self.slots[node].address)

    def hand_over(self, node: fx.Node, tile: Tile) -> SharedTile:
        found = self.tma_load(node, tile)
        with self.slots.pop(node).filling():
            found.store(self.fragment(g.args(node)[0], self.solution.at[node]))
        return found

    def take_over(self, node: fx.Node, tile: Tile) -> SharedTile:
        count = self.counts[self.counters[node]]
        self.slots[node] = Slot(self.group, self.allocation.rings[node], count).previous()
        return SharedTile(self.group, tile, ops.dtype(node), self.slots[node].address)

    def copy_async(self, node: fx.Node, tile: Tile) -> SharedTile:
        ir, (read, buffer, step, slots, _) = self.ir, g.args(node)
        slot = ir.mul(ir.resize(ir.rem(self.scalar(step), slots), "i32"), tile.nbytes)
        address, offset = ir.add(self.group.shared, slot), self.allocation.offsets[buffer]
        place = (address, offset) if self.frugal else (ir.add(address, offset), 0)
        found = SharedTile(self.group, tile, ops.dtype(node), *place)
        self.access(read, self.solution.at[node]).copy_async(found, self.solution.boxes.rows(read))
        return found

    def operand(self, node: fx.Node, source: fx.Node, form: Form) -> Any:
        if isinstance(form, Layout):
            return self.fragment(source, form)
        return self.held[source, form]

    def product(self, node: fx.Node) -> Fragment:
        found, (left, right) = self.solution.products[node], self.solution.operands[node]
        a, b = self.operand(node, found.roles.a, left), self.operand(node, found.roles.b, right)
        acc = self.fragment(g.args(node)[2], found.c)
        if found.is_asynchronous:
            self.factors[node] = [a, b]
            return acc
        if found.instruction:
            slices = multiply.slices(self.group, found, a, b, acc)
            slices = self.lags[node].delayed(slices) if node in self.lags else slices
            total = multiply.by_waves(self.group, found, slices, acc)
        else:
            total = multiply.by_threads(self.group, found, a, b, acc)
        if found.roles.a in self.slots or found.roles.b in self.slots:
            self.fence()  # Ends the loads, before TMA writes.
        return total

    def loop(self, node: fx.Node) -> None:
        first, last, inits, body = g.args(node)
        (counter, *names), ranges = g.parameters(body), self.solution.boxes.ranges
        anchors = [self.solution.anchor[x] for x in names]
        exchanges = any(x.target in (gpu.exchange, gpu.hand_over) for x in body.nodes)
        like, lag = [self.held[pair] for pair in zip(inits, anchors)], None
        if lagging := _lagging(self.solution, body):
            found, place = self.solution.products[lagging], g.yields(body).index(lagging)
            lag = self.lags[lagging] = multiply.Lag(self.group, found, like[place])

        def registers(held: Held) -> list[Value]:
            return self.group.registers(held) if isinstance(held, Fragment) else [held.address]

        def flattened(nodes: Sequence[fx.Node]) -> list[list[Value]]:
            return [
                registers(
                    self.fragment(x, form) if isinstance(form, Layout) else self.held[x, form]
                )
                for x, form in zip(nodes, anchors)
            ]

        def joined(parts: list[list[Value]]) -> list[Value]:
            own = (x for part in parts for x in part)
            return [*(lag.words if lag else ()), *self.counts.values(), *own]

        def restored(values: list[Value]) -> list[Held]:
            rest = iter(values)
            if lag:
                lag.words = [next(rest) for _ in lag.words]
            self.counts = dict(zip(self.distinct_counters, rest))
            return [
                self.group.from_registers(x, [next(rest) for _ in part])
                if isinstance(x, Fragment)
                else SharedTile(self.group, x.tile, x.dtype, next(rest), x.offset)
                for x, part in zip(like, parts)
            ]

        def step(number: Value, values: list[Value]) -> list[Value]:
            self.define(counter, self.hidden(number, body) if number.type == "i32" else number)
            self.held |= zip(zip(names, anchors), restored(values))
            thread = self.group.thread
            if exchanges and number.type == "i32" and ranges.interval(counter)[0] >= 0:
                self.group.forget_thread(number)
            self.follows_step = self.ir.compare("ne", number, start)
            self.region(body)
            self.group.thread = thread if exchanges else self.group.thread
            return joined(flattened(g.yields(body)))

        def steps() -> list[Value]:
            return self.ir.loop(start, end, 1, given, step)

        def to_their_end() -> list[Value]:
            """If the wait also followed a loop of no steps, ptxas would serialise the products."""
            (products, loads), outputs = g.args(behind[0]), restored(steps())
            totals = [cast(Fragment, outputs[g.yields(body).index(x)]) for x in products]
            self.warp_group.wait(totals, 0)
            for load in loads:
                count = self.counts[self.counters[load]]
                Slot(self.group, self.allocation.rings[load], count).previous().release()
            return joined(list(map(registers, outputs)))

        parts, start, end = flattened(inits), self.scalar(first), self.scalar(last)
        given, behind = joined(parts), [x for x in body.nodes if x.target is gpu.wait_behind]
        self.outputs[node] = restored(
            self.ir.branch(self.ir.compare("slt", start, end), to_their_end, lambda: given)
            if behind
            else steps()
        )
        if lag:
            total = cast(Fragment, self.outputs[node][place])
            self.outputs[node][place] = multiply.by_waves(self.group, found, [lag.last()], total)
        for update, output in zip(g.yields(body), self.outputs[node]):
            products = [self.solution.products.get(x) for x in sources(update)]
            summed = ops.dtype(update) == f32 and any(x and x.is_asynchronous for x in products)
            if summed and isinstance(output, Fragment):
                self.warp_group.keep_whole(output)

    # The schedule's ops, by their names in `gpu.ops`

    def acquire(self, load: fx.Node) -> None:
        self.slots[load].acquire()

    def release(self, load: fx.Node) -> None:
        self.slots.pop(load).release()

    def exchange(self, node: fx.Node, layout: Layout, tile: Tile) -> None:
        self.held[node, tile] = self.tma_load(node, tile)
        with self.slots[node].filling():
            self.store_shared(node, layout, tile)

    def issue(self, node: fx.Node) -> None:
        found, (a, b), acc = self.solution.products[node], self.factors.pop(node), g.args(node)[2]
        self.held[node, found.c] = self.warp_group.issue(
            found, a, b, self.fragment(acc, found.c), from_zero=g.literal(acc) == 0
        )

    def wait(self, nodes: Sequence[fx.Node], pending: int) -> None:
        results = [self.fragment(node, self.solution.products[node].c) for node in nodes]
        self.warp_group.wait(results, pending)
        for node, result in zip(nodes, results):
            if not (g.literal(_start(node)) == 0 or _goes_on(node)):
                self.warp_group.keep_whole(result)

    def wait_behind(self, nodes: Sequence[fx.Node], loads: Sequence[fx.Node]) -> None:
        """`loop` does the same for the last step."""
        self.warp_group.wait([], len(nodes))
        for load in loads:
            self.slots.pop(load).previous().release(self.follows_step)

    def pin(self, nodes: Sequence[fx.Node]) -> None:
        held = (self.held[x, self.solution.made[x][0]] for x in nodes)
        self.warp_group.pin([word for x in held for word in self.group.registers(x)])

    def ping_pong_wait(self) -> None:
        self.warp_group.ping_pong_wait()

    def ping_pong_arrive(self) -> None:
        self.warp_group.ping_pong_arrive()

    def wait_copies(self, pending: int) -> None:
        self.group.vendor.wait_copies(pending)

    def fence(self) -> None:
        ptx(self.ir, "fence.proxy.async.shared::cta;")

    def barrier(self) -> None:
        self.group.vendor.barrier(bool(self.solution.ordered))

    def shuffle(self, node: fx.Node, source: Layout, layout: Layout) -> None:
        self.held[node, layout] = self.group.shuffle(self.fragment(node, source), layout)

    def alloc_shared(self, node: fx.Node, tile: Tile, offset: int) -> None:
        address = self.ir.add(self.group.shared, offset)
        self.held[node, tile] = SharedTile(self.group, tile, ops.dtype(node), address)

    def store_shared(self, node: fx.Node, layout: Layout, tile: Tile) -> None:
        self.held[node, tile].store(self.held[node, layout])

    def load_shared(self, node: fx.Node, tile: Tile, layout: Layout) -> None:
        found = self.held[node, tile].load(layout, {})
        if WAVES in tile.order and node.target is ops.cumsum:
            found = self.scans[node].finish(found)
        elif WAVES in tile.order:
            found = reductions.within_waves(self.group, found, g.args(node)[1], (WAVES,))
        elif node in self.slots and tile == self.solution.anchor[node]:
            self.warp_group.finish_loads(self.held[node, tile])
        self.held[node, layout] = found
