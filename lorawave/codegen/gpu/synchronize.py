"""Adds to a solved graph every op by which a thread waits, or moves a value to another form.

    k = read(...)                 k = read(...)
    s = mma(q, k)          ->     s = mma(q, k); acquire(k); issue(s)
    x = f(y)                      x = f(y)
    p = exp(s)                    wait([s], 0); release(k); p = exp(s)

Each wait comes as late as dependences allow, and each release as early. A barrier stands before an
access that could race with an earlier one. Nothing is in flight at a barrier or a loop's boundary,
except for the products that `wait_behind` lets run on into the next step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import fx

from lorawave.codegen.gpu import ops as gpu
from lorawave.codegen.gpu.allocate import Allocation, partial_tile
from lorawave.codegen.gpu.analysis.layout import Layout, Tile
from lorawave.codegen.gpu.analysis.products import follows_product
from lorawave.codegen.gpu.solve import Form
from lorawave.dsl import graph as g
from lorawave.dsl import ops

# Accesses go by their bytes of shared memory. The ordered memories count as one more byte, since
# any two of them may be one tensor.
_GLOBAL, _EVERYWHERE = range(-1, 0), range(-1, 1 << 31)
_STAGES_IN_FLIGHT = 4  # Two are being read, and TMA must keep two under way.


def synchronize(allocation: Allocation) -> None:
    """Changes the graph in place, as the solution and the allocation go by its nodes."""
    _Synchronizer(allocation).run()


def _overlap(some: Iterable[range], others: Sequence[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)


def _multiplies_after_cluster(body: fx.Graph) -> bool:
    marks = [x.target for x in body.nodes if x.target in (ops.mma, gpu.mma_cluster)]
    return marks[-1:] == [ops.mma]


class _Synchronizer:
    def __init__(self, allocation: Allocation) -> None:
        self.allocation, self.solution, self.b = allocation, allocation.solution, g.Builder()
        solution = allocation.solution
        loads = (x for x in solution.slotted if x.target is not gpu.hand_over)
        self.last_use = {load: allocation.last_use(load) for load in loads}
        self.awaited: list[fx.Node] = []  # Loads that are named, and not yet acquired.
        self.in_flight: dict[fx.Node, list[fx.Node]] = {}  # With the loads to release after each.
        self.continued = {x: y for x in solution.products if (y := self.continuation(x))}
        self.loaded: list[range] = []  # Since the last barrier, as is `stored`.
        self.stored: list[range] = []
        self.ping_pong = (
            bool(solution.tma_loads) and solution.threads == 2 * solution.target.matrix.threads
        )
        self.cluster_begins = self.has_turn = self.unfenced = False
        self.chained = {x for x in solution.boxes.loops if x and _multiplies_after_cluster(x)}
        self.turn_ends = False  # Whether it does so at the next product.
        self.first_copies = False  # Whether those for the next loop have begun.

    def run(self) -> None:
        solution = self.solution
        if persistent := bool(solution.tma_loads):  # The whole graph is then a loop's body.
            self.loaded = [_EVERYWHERE]
        self.region(solution.program.graph)
        if persistent:
            self.settle()
        if any(node.target is gpu.copy_async for node in solution.nodes):
            self.emit(gpu.wait_copies, 0)

    def emit(self, op: ops.Op, *operands: Any) -> None:
        self.b.graph = self.cursor.graph
        with self.b.graph.inserting_before(self.cursor):
            self.b.emit(op, *operands)

    def region(self, region: fx.Graph) -> None:
        """Leaves the cursor at the region's end."""
        nodes = list(region.nodes)
        self.cursor = nodes[0]
        copies = [x for x in nodes if x.target is gpu.copy_async and gpu.is_for_later_step(x)]
        if copies and not gpu.is_midway(copies[0]):
            self.wait_copies(sum(g.args(x)[3] - 2 for x in copies))
        for node, following in zip(nodes, [*nodes[1:], nodes[-1]]):
            self.cursor, self.b.location = node, g.location(node) or self.b.location
            self.before(node)
            self.cursor = following
            self.after(node)
            for load in [x for x, last in self.last_use.items() if last is node]:
                self.release(load)

    def before(self, node: fx.Node) -> None:
        solution = self.solution
        if node.target is ops.loop:
            self.loop(node)
        elif node.target is ops.mma:
            if not solution.products[node].is_asynchronous:
                self.prepare_operands(node)
        elif node.target is ops.diagonal_sums:
            self.load([(g.args(node)[0], solution.diagonal_tile(node))])
        elif node.target is gpu.copy_async:
            if gpu.is_for_later_step(node):
                first = next(filter(gpu.is_midway, node.graph.nodes), None)
                if node is first or g.args(node)[3] == 1:
                    self.wait_copies(0)  # Its slot is free then, and the next to be read is full.
            elif not self.first_copies:
                self.wait_copies(0)
                self.first_copies = True
        elif node.op == "call_function":
            self.use(node.all_input_nodes)
            if node.target in (ops.read, *ops.STORES) and g.name(node.args[0]) in solution.ordered:
                self.access([_GLOBAL], stores=node.target is not ops.read)

    def after(self, node: fx.Node) -> None:
        solution = self.solution
        if node.target is gpu.mma_cluster:
            self.end_turn()
            self.cluster_begins = self.ping_pong and g.args(node)[0]
            busy = solution.crowded or solution.handed
            if self.ping_pong and busy and node.graph in self.chained:
                if not self.cluster_begins:  # The turn is for the elementwise work instead.
                    self.emit(gpu.ping_pong_wait)
                    self.has_turn = self.turn_ends = True
                self.cluster_begins = False
            node.graph.erase_node(node)
        elif node in solution.tma_loads:
            self.awaited.append(node)
        elif node.target is gpu.take_over:
            self.awaited.append(node)
            self.pin_operands(node)
        elif node in solution.products and solution.products[node].is_asynchronous:
            self.issue(node)
        elif partial := partial_tile(solution, node):
            self.to_shared(node, *partial)
            self.from_shared(node, partial[1], solution.anchor[node])
        if g.is_tile(node):
            self.convert(node)

    def loop(self, node: fx.Node) -> None:
        _, _, inits, body = g.args(node)
        self.first_copies = False
        if buffers := [g.args(x)[1] for x in inits if gpu.is_midway(x)]:
            self.wait_copies(len(buffers) - len(set(buffers)))  # For the first step's alone.
        for load in list(self.awaited):  # An acquire inside the loop might never run.
            self.acquire(load)
        self.use(inits)
        self.settle()
        self.region(body)
        if self.only_accumulates(body):
            loads = tuple(x for each in self.in_flight.values() for x in each)
            self.emit(gpu.wait_behind, tuple(self.in_flight), loads)
            self.in_flight.clear()
        self.use(g.yields(body))
        self.settle()
        self.b.location = g.location(node)

    def only_accumulates(self, body: fx.Graph) -> bool:
        """Whether a step's products may run on into the next, which only adds to their results."""
        solution, updates = self.solution, dict(zip(g.parameters(body)[1:], g.yields(body)))

        def runs_on(product: fx.Node) -> bool:
            acc = g.args(product)[2]
            users = [x for x in product.users if x.target is not gpu.issue]
            alone = len(acc.users) == len(users) == g.yields(body).count(product) == 1
            slots = all(
                x in solution.tma_loads and y == solution.anchor[x]
                for x, y in self.operands(product)
            )
            return alone and slots and updates.get(acc) is product and not solution.conversions(acc)

        work = [x for x in body.nodes if x.target in (ops.mma, ops.loop)]
        roomy = self.allocation.stages >= _STAGES_IN_FLIGHT
        return roomy and bool(work) and work == list(self.in_flight) and all(map(runs_on, work))

    def settle(self) -> None:
        """Steps start, and a loop ends, with all stores visible but any load unfinished."""
        self.drain()
        if self.stored:
            self.barrier()
        self.loaded = [_EVERYWHERE]

    # Products

    def operands(self, product: fx.Node) -> list[tuple[fx.Node, Form]]:
        roles = self.solution.products[product].roles
        return list(zip((roles.a, roles.b), self.solution.operands[product]))

    def continuation(self, product: fx.Node) -> fx.Node | None:
        """The product that alone takes this one's result, and adds to it in the same shape."""
        found, (user, *others) = self.solution.products, list(product.users) or [product]
        if others or user not in found or product in g.args(user)[:2]:
            return None
        first, second = (
            (x.is_asynchronous, x.c, x.roles.depth) for x in (found[product], found[user])
        )
        return user if first == second else None

    def is_passed_on(self, product: fx.Node) -> bool:
        return self.continued.get(product) in self.in_flight

    def prepare_operands(self, product: fx.Node) -> None:
        self.use(x for x in product.all_input_nodes if x not in self.continued)
        self.load([(x, form) for x, form in self.operands(product) if isinstance(form, Tile)])

    def pin_operands(self, taken: fx.Node) -> None:
        """Those of the later products are made first, which frees the registers for the next."""
        position, made = self.allocation.position, self.solution.made
        later = (x for x in self.solution.products if x.graph is taken.graph)
        pairs = (self.operands(x)[0] for x in later if position[x] > position[taken])
        ready = [x for x, form in pairs if position[x] < position[taken] and made[x] == [form]]
        if fresh := [x for x in ready if x.graph is taken.graph and follows_product(x)]:
            self.emit(gpu.pin, tuple(fresh))

    def issue(self, product: fx.Node) -> None:
        if self.turn_ends:
            self.end_turn()
        self.prepare_operands(product)
        if self.cluster_begins:
            self.emit(gpu.ping_pong_wait)
            self.cluster_begins, self.has_turn = False, True
        self.emit(gpu.issue, product)
        self.in_flight[product] = []

    def use(self, values: Iterable[fx.Node]) -> None:
        """Products finish in the order of their issue."""
        for value in values:
            if value in self.in_flight:
                flying = tuple(self.in_flight)
                done = flying[: flying.index(value) + 1]
                results = tuple(x for x in done if not self.is_passed_on(x))
                self.emit(gpu.wait, results, len(flying) - len(done))
                for load in [x for product in done for x in self.in_flight.pop(product)]:
                    self.emit(gpu.release, load)

    def end_turn(self) -> None:
        if self.has_turn:
            self.emit(gpu.ping_pong_arrive)
            self.has_turn = self.turn_ends = False

    def drain(self) -> None:
        self.end_turn()  # The other warp group may be needed at a barrier.
        self.use(list(self.in_flight)[-1:])

    # Slots

    def acquire(self, load: fx.Node) -> None:
        if load in self.awaited:
            self.awaited.remove(load)
            self.emit(gpu.acquire, load)

    def release(self, load: fx.Node) -> None:
        self.acquire(load)
        slot = load, self.solution.slotted[load]
        if readers := [x for x in self.in_flight if slot in self.operands(x)]:
            self.in_flight[readers[-1]].append(load)
        else:
            self.emit(gpu.release, load)

    # Shared memory

    def convert(self, node: fx.Node) -> None:
        """Gives a value the forms that it is not computed in."""
        solution = self.solution
        for layout, compact in solution.compact.get(node, {}).items():
            self.emit(gpu.shuffle, node, compact, layout)
        forms = list(solution.made[node])
        for form in solution.conversions(node):
            tile, source = form if isinstance(form, Tile) else solution.tile(node), forms[0]
            if tile not in forms:
                if isinstance(source, Tile):
                    self.from_shared(node, source, source := solution.plain(node))
                self.to_shared(node, source, tile)
                forms.append(tile)
            if isinstance(form, Layout):
                self.from_shared(node, tile, form)

    def to_shared(self, value: fx.Node, layout: Layout, tile: Tile) -> None:
        self.use([value])
        if value in self.solution.exchanged:
            self.awaited.append(value)
            return self.emit(gpu.exchange, value, layout, tile)
        self.emit(gpu.alloc_shared, value, tile, self.allocation.offsets[value, tile])
        self.access(self.bytes([(value, tile)]), stores=True)
        self.emit(gpu.store_shared, value, layout, tile)
        readers = (x for x, found in self.solution.products.items() if found.is_asynchronous)
        self.unfenced |= any((value, tile) in self.operands(x) for x in readers)

    def from_shared(self, value: fx.Node, tile: Tile, layout: Form) -> None:
        self.load([(value, tile)])
        self.emit(gpu.load_shared, value, tile, layout)

    def bytes(self, tiles: Sequence[tuple[fx.Node, Tile]]) -> list[range]:
        """Of those that threads store. What hardware copies has waits of its own."""
        offsets = self.allocation.offsets
        return [range(offsets[x], offsets[x] + x[1].nbytes) for x in tiles if x in offsets]

    def load(self, tiles: Sequence[tuple[fx.Node, Tile]]) -> None:
        for value, _ in tiles:
            self.acquire(value)
        self.access(self.bytes(tiles), stores=False)

    def access(self, places: list[range], stores: bool) -> None:
        if _overlap(places, self.stored) or (stores and _overlap(places, self.loaded)):
            self.barrier()
        (self.stored if stores else self.loaded).extend(places)

    def barrier(self) -> None:
        if self.unfenced:
            self.emit(gpu.fence)
            self.unfenced = False
        self.drain()
        self.emit(gpu.barrier)
        self.loaded, self.stored = [], []

    def wait_copies(self, pending: int) -> None:
        self.emit(gpu.wait_copies, pending)
        self.barrier()
