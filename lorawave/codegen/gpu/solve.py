"""Layout solving: decides the form in which each value is computed, and those it is needed in.

Forwards, a product fixes its result's layout, and that becomes the *anchor* of whatever is computed
from it element by element. Backwards, each op asks for its operands in some form. A value with an
anchor is converted to the others through shared memory. One without, such as a read or an index, is
simply computed in each layout that is asked for.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from torch import fx

from lorawave.codegen.abi import ALIGNMENT, Specialization
from lorawave.codegen.gpu.analysis import registers
from lorawave.codegen.gpu.analysis.boxes import Boxes
from lorawave.codegen.gpu.analysis.lane_sums import lane_sums
from lorawave.codegen.gpu.analysis.layout import Layout, Tile, blocked, deal, filled, in_blocks
from lorawave.codegen.gpu.analysis.products import (
    Product,
    Roles,
    follows_product,
    is_float8,
    is_pattern,
    products,
    sources,
)
from lorawave.codegen.gpu.analysis.sharing import sharing
from lorawave.codegen.gpu.analysis.tma_copies import TmaUse, tma_loads, tma_stores, trimmed
from lorawave.codegen.gpu.configure import MARGIN, Configuration
from lorawave.codegen.gpu.ops import copy_async, hand_over, take_over
from lorawave.codegen.targets import GpuTarget
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.errors import ResourceError
from lorawave.dsl.types import Axes, i1, show_axes, union
from lorawave.passes.diagonals import follows_difference

Form = Layout | Tile

_LONG_ROW = 16
MAX_ELEMENTS = 512  # Of one value in one thread.


class Solution:
    """`made[node]` are the forms a node is computed in, and `wanted[node]` those its users take.

    `at[node]` is the layout in which a store, a reduction or a copy takes its operands. `tma_loads`
    are the reads that TMA copies, and `tma_stores` the stores. The producer needs `foreseen` for
    those reads. It does the reductions among them for all, and they are `posted` to the consumers.
    `exchanged` operands pass between warps through a slot, which stops none of them at a barrier.

    With `transposes`, an operand whose memory is not contiguous along the sum is transposed on its
    way into shared memory. Otherwise that is left to the loads from there.
    """

    def __init__(
        self,
        configuration: Configuration,
        spec: Specialization,
        target: GpuTarget,
        use: TmaUse,
        ordered: frozenset[str],
        transposes: bool,
    ) -> None:
        program, threads = configuration.program, configuration.threads
        self.crowded, self.ordered = configuration.crowded, ordered
        self.program, self.spec, self.target, self.threads = program, spec, target, threads
        self.extents, self.nodes = program.extents, list(g.walk(program.graph))
        self.scalar, self.boxes = filled([], threads), Boxes(program, spec)
        self.anchor: dict[fx.Node, Form] = {}
        self.made: dict[fx.Node, list[Form]] = {}
        self.wanted: dict[fx.Node, list[Form]] = defaultdict(list)
        self.at: dict[fx.Node, Layout] = {}
        self.compact: dict[fx.Node, dict[Layout, Layout]] = {}
        self.parted: list[Layout] = []  # Of carried columns, which lanes share by 32-bit shuffles.
        self.operands: dict[fx.Node, tuple[Form, Form]] = {}
        self.products = products(program, target, threads)
        self.transposes = transposes
        fed = target.tma and any(p.instruction for p in self.products.values())
        self.tma_loads = tma_loads(self.boxes, use) if fed else {}
        self.trimmed = trimmed(self.boxes, self.tma_loads) if target.matrix.b is None else {}
        self.foreseen = {x for load in self.tma_loads.items() for x in self.boxes.controls(*load)}
        self.posted = [x for x in self.nodes if x in self.foreseen and x.target is ops.reduce]
        self.irregular = bool(program.irregular or self.posted)
        alone = self.irregular or program.uneven
        self.sharing = sharing(self.boxes, {} if alone else self.tma_loads, target)
        # IREE's runtime, which runs saved files, keeps no counter at 0. There tiles go in turn.
        self.claims = bool(self.tma_loads) and not spec.contiguous
        spare = configuration.free
        self.resident, self.spare = registers.resident(self.boxes, self.products, spare, MARGIN)
        self.pinned = registers.pinned(self.products) if target.matrix_loads else {}
        self.sums = {g.args(x)[2] for x in self.nodes if x.target is ops.reduce}
        self.run = registers.run(self.boxes, only_sums=bool(self.sums) and not self.products)
        self._settle()
        self._request(program.graph)
        loops = [x for x in self.nodes if x.target is ops.loop and not program.exact]
        staying = {x for x, form in self.anchor.items() if self.wanted.get(x) == [form]}
        self.lane_sums = lane_sums(loops, self.at, staying, target.wave)
        self.exchanged = self._exchanged() if self.tma_loads else {}
        self.handed = {x: self.tile(x) for x in self.nodes if x.target in (hand_over, take_over)}
        self.slotted = {x: box.tile for x, box in self.tma_loads.items()} | self.exchanged
        self.slotted |= self.handed
        by_tma = self.tma_loads and use is TmaUse.ALL
        self.tma_stores = tma_stores(self.boxes, self.at, ordered) if by_tma else {}

    def _exchanged(self) -> dict[fx.Node, Tile]:
        """Work on one product of a step that another reads from shared memory."""
        found = {}
        steps = (x for x in self.nodes if x in self.made and x.graph in self.boxes.loops)
        for node in filter(follows_product, steps):  # In order, as the last advances their count.
            forms = self.conversions(node)
            users = (x.graph is node.graph and self.products.get(x) for x in node.users)
            read = all(x and x.is_asynchronous for x in users)
            flat = not any(x.target is ops.loop for x in node.graph.nodes)
            if len(forms) == 1 and isinstance(forms[0], Tile) and read and flat:
                found[node] = forms[0]
        return found

    # Forwards

    def _settle(self) -> None:
        """A carried value takes the anchor of its update, its start, or the next loop's value.

        Without any, it gets a plain layout.
        """
        carried = [
            each for node in self.nodes if node.target is ops.loop for each in g.carried(node)
        ]
        while True:
            self._propagate()
            open_ = [(init, x, update) for init, x, update in carried if x not in self.anchor]
            if not open_:
                return
            known = {x: self.anchor[update] for _, x, update in open_ if self._can_carry(update)}
            known = known or {x: self.anchor[init] for init, x, _ in open_ if self._can_carry(init)}
            known = known or {
                earlier: self.anchor[x]
                for init, x, _ in carried
                if init.target is ops.result and self._held_in(x)
                if (earlier := g.carried(g.args(init)[0])[g.args(init)[1]][1]) not in self.anchor
            }
            _, x, update = open_[0]
            self.anchor |= known or {x: self._last_resort(x, update)}

    def _last_resort(self, carried: fx.Node, update: fx.Node) -> Layout:
        """An exact division is so slow that lanes should not repeat it for copies of a row."""
        divided = self.program.exact and any(
            x.target is ops.div and ops.axes(x) == ops.axes(carried) and carried in g.ancestors(x)
            for x in self.nodes
        )
        for found in self.products.values():
            if found.is_asynchronous and ops.axes(update) == (found.roles.column,):
                self.parted.append(self._compacted(update, found.c.only(ops.axes(update))))
                return self.parted[-1]
        plain = self._for_transposing(carried, self.order(update)) or self.plain(update)
        return self._compacted(update, plain) if divided else plain

    def _for_transposing(self, node: fx.Node, order: list[str]) -> Layout | None:
        for found in self.products.values() if self.transposes else ():
            operands, k = (found.roles.a, found.roles.b), found.roles.k or ""
            feeds = node in operands or any(node in sources(x) for x in operands)
            if found.instruction and feeds and k in order[:-1]:
                return in_blocks(order, k, self.extents, self.threads, self.run)
        return None

    def _can_carry(self, node: fx.Node) -> bool:
        return node in self.anchor and node not in self.tma_loads

    def _propagate(self) -> None:
        for node in self.nodes:
            if node.op == "call_function" and g.is_tile(node):
                self.anchor.pop(node, None)
                if anchor := self._anchor(node):
                    self.anchor[node] = anchor

    def _anchor(self, node: fx.Node) -> Form | None:
        operands, axes = g.args(node), ops.axes(node)
        if node in self.tma_loads:
            return self.tma_loads[node].tile
        if node.target is copy_async:
            return (box := self.boxes.box(operands[0])) and box.tile
        if node.target is hand_over:
            return Tile.of(operands[1], self.extents, ops.dtype(node).itemsize)
        if node.target is take_over:
            return self.anchor.get(operands[0])
        if node.target is ops.mma:
            return self.products[node].c
        if node.target is ops.result:
            return self.anchor.get(g.carried(operands[0])[operands[1]][1])
        if node in self.posted:
            return self.at.setdefault(node, self.scalar)
        if node.target is ops.reduce:
            self.at[node] = self._held_in(operands[0]) or self._for_reduction(node)
            return self._of_totals(node)
        if node.target is ops.cumsum:
            self.at[node] = self._for_scan(*operands[:2])
            return self.at[node]
        if node.target is ops.diagonal_sums:
            return blocked(sorted(axes, key=operands[3].__eq__), self.extents, self.threads, 1)
        found = self.pinned.get(node) or self._inherited(node, axes)
        return None if found in self.parted and ops.dtype(node).itemsize != 4 else found

    def _for_reduction(self, node: fx.Node) -> Layout:
        """No barrier follows if every wave reduces a short row for itself.

        Nor, outside loops, if a product's rows stay with their own lanes.
        """
        value, _, over = g.args(node)
        rows, lanes = self.plain(node), self.target.wave.bit_length() - 1
        if ops.axes(value) == over and not over[1:] and self.extents[over[0]] <= 2 << lanes:
            return filled(deal(over[0], self.extents[over[0]], 1)[:lanes], self.threads)
        multiplied = [(x.roles.row,) for x in self.products.values() if x.is_asynchronous]
        once = node.graph not in self.boxes.loops and len(over) == 1
        if not once or ops.axes(node) not in multiplied or None in rows.bits[lanes:]:
            return self.plain(value)
        return rows.along(over[0], self.extents[over[0]], self.run)

    def _of_totals(self, node: fx.Node) -> Layout:
        """Waves meet in shared memory. From there, what is only stored is read one to a lane."""
        at, axes = self.at[node], ops.axes(node)
        waves = Layout(at.bits[self.target.wave.bit_length() - 1 :])
        stored = node.users and all(x.target in ops.STORES for x in node.users)
        if stored and any(map(waves.mask, g.args(node)[2])):
            return blocked(self._order(next(iter(node.users)), axes), self.extents, self.threads, 1)
        return at.only(axes)

    def _coalesced(self, order: list[str]) -> Layout:
        """If a kernel only sums along rows, waves take different rows before they share one."""
        apart = not self.products and self.sums == {tuple(order[-1:])}
        return blocked(order, self.extents, self.threads, self.run, self.target.wave * apart)

    def _for_scan(self, value: fx.Node, axis: str) -> Layout:
        """Along the axis, lanes must lie nearer to each other than waves."""
        found, wave = self._held_in(value) or self.plain(value), self.target.wave
        lanes = Layout(found.bits[: wave.bit_length() - 1]).mask(axis)
        if lanes < found.within_wave(axis, self.extents[axis], wave):
            return found
        return blocked(self.order(value), self.extents, self.threads, self.run)

    def _held_in(self, node: fx.Node) -> Layout | None:
        anchor = self.anchor.get(node)
        return anchor if isinstance(anchor, Layout) else None

    def _inherited(self, node: fx.Node, axes: Axes) -> Layout | None:
        same = (x for x in node.all_input_nodes if g.is_tile(x) and ops.axes(x) == axes)
        return next(filter(None, map(self._held_in, same)), None)

    def _order(self, access: fx.Node, axes: Axes) -> list[str]:
        """`axes`, ending with those along which the access is contiguous."""
        memory, indices = g.args(access)[:2]
        minor = self.spec.storage[g.name(memory)].minor
        nearest = sorted(enumerate(indices), key=lambda pair: pair[0] == minor)
        rank = {axis: n for n, (_, index) in enumerate(nearest) for axis in ops.axes(index.at)}
        return sorted(axes, key=lambda axis: rank.get(axis, -1))

    def order(self, node: fx.Node) -> list[str]:
        """A value's axes, in the order that suits the memory it comes from or its layout."""
        axes, held = ops.axes(node), self._held_in(node)
        if held and (packed := held.packed_axis(axes, self.extents)):
            return sorted(axes, key=packed.__eq__)
        for source in sources(node):
            if isinstance(tile := self.anchor.get(source), Tile):
                return list(tile.order)
            if source.target is ops.read:
                return self._order(_before_lookups(source), axes)
        accesses = [
            x
            for x in self.nodes
            if x.target in (ops.read, *ops.STORES) and set(axes) <= set(spanned(x))
        ]
        return self._order(accesses[0], axes) if accesses else list(axes)

    def plain(self, node: fx.Node) -> Layout:
        """For a value that nothing decides: as a product has its rows, or else coalesced."""
        for found in self.products.values():
            if ops.axes(node) == (found.roles.row,):
                return found.c.only(ops.axes(node))
        order = self.order(node)
        return self._for_transposing(node, order) or self._coalesced(order)

    def tile(self, node: fx.Node, last: tuple[str | None, ...] = ()) -> Tile:
        """The value's form in shared memory. The axes in `last` are its innermost."""
        if isinstance(anchor := self.anchor.get(node), Tile):
            return anchor
        return Tile.of(
            sorted(self.order(node), key=last.__contains__), self.extents, ops.dtype(node).itemsize
        )

    def diagonal_tile(self, node: fx.Node) -> Tile:
        """Padded rows make a diagonal a constant stride. The shorter axis numbers them."""
        value, *pair, _ = g.args(node)
        order = sorted(ops.axes(value), key=lambda axis: (axis in pair, self.extents[axis]))
        return dataclasses.replace(
            Tile.of(order, self.extents, ops.dtype(value).itemsize), padding=ALIGNMENT
        )

    # Backwards

    def _want(self, node: fx.Node, form: Form) -> None:
        form = form.only(ops.axes(node)) if isinstance(form, Layout) else form
        if g.is_tile(node) and form not in self.wanted[node]:
            self.wanted[node].append(form)

    def _request(self, region: fx.Graph) -> None:
        for node in reversed(region.nodes):
            if node.target is ops.loop:
                for init, x, update in g.carried(node):
                    self._want(init, self.anchor[x])
                    self._want(update, self.anchor[x])
                self._request(g.args(node)[-1])
                for bound in g.args(node)[:2]:
                    self._want(bound, self.scalar)
            elif node.target in ops.STORES:
                axes = spanned(node)
                order = self._order(node, axes)
                found = self._inherited(node, axes) or self._beside_rows(g.args(node)[2], order)
                self.at[node] = found or self._coalesced(order)
                self._want_inputs(node, self.at[node])
            elif g.is_tile(node):
                self.made[node] = self._made(node)
                if node not in self.posted:
                    self._request_operands(node)

    def _beside_rows(self, value: fx.Node, order: list[str]) -> Layout | None:
        """A tile that is made from rows alone is stored by the threads that hold those."""
        if len(order) != 2 or len(ops.axes(value)) != 2 or sources(value):
            return None
        inputs = g.postorder(value, lambda x: x.all_input_nodes if ops.axes(x)[1:] else [])
        held = (self._held_in(x) for x in inputs if ops.axes(x) == (order[0],))
        if (rows := next(filter(None, held), None)) is None:
            return None
        extent = self.extents[order[1]]
        share = max((extent & -extent) >> rows.bits.count(None), 1)
        return rows.along(order[1], extent, min(share, self.run))

    def _want_inputs(self, node: fx.Node, layout: Layout) -> None:
        self._check(node, spanned(node), layout)
        for operand in node.all_input_nodes:
            self._want(operand, layout)

    def _made(self, node: fx.Node) -> list[Form]:
        layouts = [form for form in self.wanted[node] if isinstance(form, Layout)]
        compact = {x: y for x in layouts if (y := self._compacted(node, x)) != x}
        if node in self.anchor:
            self.compact[node] = {x: y for x, y in compact.items() if y == self.anchor[node]}
            return [self.anchor[node]]
        if node.target is ops.read:
            # Operands that pass through a crowded kernel's registers leave rows less room.
            least = _LONG_ROW // (2 if self.crowded and self.target.matrix.b else 1)
            long = [x for x in compact if x.count(ops.axes(node), self.extents) >= least]
            self.compact[node] = {x: compact[x] for x in long}
            layouts = [compact[x] if x in long else x for x in layouts]
        return list(dict.fromkeys(layouts)) or ([self.plain(node)] if self.wanted[node] else [])

    def _compacted(self, node: fx.Node, layout: Layout) -> Layout:
        """Lanes that would hold copies of a row may each hold a part, and share it by shuffles."""
        axes = ops.axes(node)
        if len(axes) != 1 or not self.target.matrix_loads:
            return layout
        (axis,), dtype = axes, ops.dtype(node)
        if dtype == i1 and layout.mask(axis) < 32 and self.extents[axis] % 32 == 0:
            return filled(deal(axis, 32, 1), self.threads)
        return layout.without_copies(axis, self.extents[axis], 5) if dtype.itemsize == 4 else layout

    def _request_operands(self, node: fx.Node) -> None:
        operands = g.args(node)
        if node.target is ops.mma:
            found = self.products[node]
            self._check(node, ops.axes(node), found.c)
            self.operands[node] = (
                self._operand(node, found, True),
                self._operand(node, found, False),
            )
            for operand, form in zip(
                (found.roles.a, found.roles.b, operands[2]), (*self.operands[node], found.c)
            ):
                self._want(operand, form)
        elif node.target is ops.reduce:
            self._want(operands[0], self.at[node])
        elif node.target is ops.diagonal_sums:
            self._want(operands[0], self.diagonal_tile(node))
        elif node.target is hand_over:
            self.at[node] = self._held_in(operands[0]) or self._coalesced(operands[1])
            self._want(operands[0], self.at[node])
        elif node.target is copy_async:
            tile = self.tile(node)
            across = deal(tile.order[1], tile.shape[1], ALIGNMENT // tile.itemsize)
            self.at[node] = filled(across + deal(tile.order[0], tile.shape[0], 1), self.threads)
            if self.target.buffer_flags:  # A wave's copy fills one unbroken range.
                self.at[node] = tile.in_storage_order(self.threads)
            self._want_inputs(operands[0], self.at[node])
            self._want(operands[2], self.scalar)
        elif node.target is not ops.result:
            for form in self.made[node]:
                if isinstance(form, Layout) and self.is_by_diagonal(node, form):
                    for x in g.ancestors(*node.all_input_nodes):
                        if g.is_tile(x) and not ops.axes(x):
                            self._want(x, self.scalar)
                elif isinstance(form, Layout):
                    self._want_inputs(node, form)

    def is_by_diagonal(self, node: fx.Node, layout: Layout) -> bool:
        """Whether this is a Toeplitz read whose diagonals a warp's lanes can share."""
        if (
            node.target is not ops.read
            or len(axes := ops.axes(node)) != 2
            or ops.dtype(node).itemsize != 4
        ):
            return False
        places, lanes = [index.at for index in g.args(node)[1]], Layout(layout.bits[:5])
        computed = all(
            g.is_elementwise(x) or x.target is ops.iota
            for x in g.ancestors(*places)
            if g.is_tile(x) and ops.axes(x)
        )
        near = self.target.matrix_loads and sum(map(lanes.mask, axes)) < 16
        return (
            near
            and computed
            and all(follows_difference(self.boxes.ranges, x, (axes[0], axes[1])) for x in places)
        )

    def _operand(self, node: fx.Node, found: Product, first: bool) -> Form:
        roles, unit = found.roles, found.instruction
        operand, layout = (roles.a, found.a) if first else (roles.b, found.b)
        if unit is not None and is_float8(node):  # The instruction cannot transpose it.
            return self._along_sum(operand, roles)
        if unit is not None and (first or unit.b is not None):
            # Work on a tile in shared memory is done in the operand's own layout.
            fresh = first and operand not in self.anchor and operand.graph is node.graph
            shared = [
                isinstance(self.anchor.get(x), Tile)
                for x in sources(operand)
                if x.target is not ops.broadcast
            ]
            stays = first and (operand in self.resident or is_pattern(operand))
            if self.anchor.get(operand) == layout or (fresh and any(shared)) or stays:
                return layout
            if self.transposes and not isinstance(self.anchor.get(operand), Tile):
                return self._along_sum(operand, roles)
        return self.tile(operand, (roles.row if first else roles.column, roles.k))

    def _along_sum(self, operand: fx.Node, roles: Roles) -> Tile:
        inner = roles.row, roles.column
        order = sorted(ops.axes(operand), key=lambda axis: (axis == roles.k, axis in inner))
        return Tile.of(order, self.extents, ops.dtype(operand).itemsize)

    def _check(self, node: fx.Node, axes: Axes, layout: Layout) -> None:
        if layout.count(axes, self.extents) > MAX_ELEMENTS:
            shape = " x ".join(str(self.extents[axis]) for axis in axes)
            raise ResourceError(
                f"This tile over {show_axes(axes)} has {shape} elements, but {self.threads} "
                f"threads of {self.target.name} hold at most {self.threads * MAX_ELEMENTS}. Use "
                "smaller tiles, or give a large axis a WorkgroupConstraint or a TilingConstraint.",
                g.location(node),
            )

    def conversions(self, node: fx.Node) -> list[Form]:
        return [
            form
            for form in self.wanted[node]
            if form not in (*self.made[node], *self.compact.get(node, ()))
        ]

    def __str__(self) -> str:
        """The graph, with each tile's forms. Bits of a layout read as axis and stride."""

        def note(node: fx.Node) -> str:
            if not self.made.get(node) or not ops.axes(node):
                return ""
            converted = "".join(f" -> {form}" for form in self.conversions(node))
            return f"  # {' | '.join(map(str, self.made[node]))}{converted}"

        return g.show(self.program.name, self.program.graph, note)


def _before_lookups(read: fx.Node) -> fx.Node:
    """A table has no order for the places that were read from elsewhere. That read has."""
    places = (x for index in g.args(read)[1] for x in sources(index.at))
    inner = (x for x in places if x.target is ops.read and ops.axes(x) == ops.axes(read))
    return next(map(_before_lookups, inner), read)


def spanned(node: fx.Node) -> Axes:
    """All the axes of a node and its operands."""
    return union(*(ops.axes(x) for x in (node, *node.all_input_nodes) if g.is_tile(x)))
