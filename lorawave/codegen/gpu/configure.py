"""Proposes tile sizes and thread counts for a GPU.

`proposals` are tiles that suit the registers, among which `codegen/chooser.py` picks for a call's
sizes. `configurations` go on from that pick, and the first that fits shared memory is used.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import fx

from lorawave.codegen.abi import Specialization
from lorawave.codegen.gpu.analysis.products import (
    Roles,
    contiguous,
    follows_product,
    is_float8,
    is_plain,
    roles,
    sources,
)
from lorawave.codegen.gpu.analysis.room import fits_twice, is_light
from lorawave.codegen.gpu.float8 import SHORT_SUM, float8_products
from lorawave.codegen.gpu.float32 import multipliers
from lorawave.codegen.instructions import MatrixInstruction
from lorawave.codegen.sizes import GRANULE, NARROW, fitted, widths
from lorawave.codegen.targets import GpuTarget
from lorawave.codegen.tiling import fixed_tiles, power_of_two, round_up, with_tiles
from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.constraints import WaveConstraint
from lorawave.dsl.types import Axes, f32

MARGIN = 24  # Registers that resident operands leave for masks and biases.
_UNUSED = MARGIN + 32  # By light work.
_CROWDED = 16
_MAX_ATTEMPTS = 16
_MAX_THREADS = 512
_BETWEEN = 192, 160, 224, 96  # Columns with which a plain product's tiles may fill its waves.
_TURNED = [(n, 128) for n in (176, 208, 144, 240, 96)] + [(n, 256) for n in (96, 112, 144, 160)]
_TURNED_ALONG = (160, 128), (96, 256), (224, 128)  # Along memory, where TMA wants rows of 64 bytes.
_UNDECIDED = 128  # What a tile counts as while it is being chosen.
_ELEMENTS = 4096  # In the tile of a kernel without products.


class Configuration(NamedTuple):
    program: g.Program
    threads: int  # Those that compute. A producer's come on top.
    spare: int  # Registers that the accumulators leave for operands.
    pipelined: bool = True
    light: bool = False  # See `is_light`.

    @property
    def free(self) -> int:
        """`spare`, and those of the registers kept for other work that it does not need."""
        return self.spare + _UNUSED * self.light

    @property
    def crowded(self) -> bool:
        return self.spare < _CROWDED


class Proposal(NamedTuple):
    tiles: dict[str, int]
    rows: int = 0  # The fewest of any product.


def _even(axis: str, tile: int) -> int:
    """Extents are powers of two or multiples of 32, so that threads divide them evenly."""
    return power_of_two(tile) if tile <= 32 else round_up(tile, max(32, power_of_two(tile) // 8))


def configurations(
    program: g.Program, spec: Specialization, target: GpuTarget
) -> Iterator[Configuration]:
    """Starts from `program.tiles`, if it has them, and otherwise from those for long axes."""
    space = _Space(program, spec, target, program.tiles)
    options = space.options()
    for axis in options.keys() & program.tiles.keys():
        tile = program.tiles[axis]
        options[axis] = (tile, *(x for x in options[axis] if x < tile))
    ranked, spread = space.ranked(options), program.division.workgroup
    # Shorter steps alone are no reason to crowd the same results into fewer threads.
    best = [
        x
        for x in ranked
        if x.threads >= ranked[0].threads
        or any(x.program.tiles[axis] != ranked[0].program.tiles[axis] for axis in spread)
    ]
    yield from best[:_MAX_ATTEMPTS]
    # Last, the smallest tiles with no prefetching, and then with no padding for the instruction.
    least = min(best, key=lambda x: (sum(x.program.tiles.values()), -x.threads))._replace(
        pipelined=False
    )
    yield least
    tiles = least.program.tiles
    yield least._replace(program=with_tiles(space.program, tiles, _even))
    if space.products and not space.matrices:  # The ordinary cores take steps of any length.
        steps = {a: -(-tiles[a] // 2) for a in space.free if a in program.division.tiled}
        yield least._replace(program=with_tiles(space.program, tiles | steps, _even))


def proposals(
    program: g.Program, spec: Specialization, target: GpuTarget, narrow: Mapping[str, int]
) -> list[Proposal]:
    """The best tiles for these narrow widths and long lengths, then others for `cost` to judge."""
    target = multipliers(program, spec, target)[0]
    space = _Space(program, spec, target, {a: fitted(_UNDECIDED, n) for a, n in narrow.items()})
    options = {
        axis: tuple(dict.fromkeys(fitted(x, narrow[axis]) if axis in narrow else x for x in tiles))
        for axis, tiles in space.options().items()
    }
    found = space.ranked(options)[:1]
    if not _hinted_waves(found[0].program):  # Such a hint was given for the usual tiles.
        found += (space.other_products if space.products else space.other_shapes)(found[0], narrow)
        found += space.turned(found[0])
    return [
        Proposal(tiles, min((tiles[r.row or ""] for r in space.matrices), default=0))
        for tiles in (x.program.tiles for x in found)
    ]


def row_tiles(
    program: g.Program, spec: Specialization, target: GpuTarget, axis: str, size: int
) -> dict[str, int]:
    """For a kernel that reads its rows again. Those that registers can hold are then read once."""
    space = _Space(program, spec, target, {})
    room = _room(space.shapes, fixed_tiles(program), _ELEMENTS)
    tile = size if size <= 4 * room else room
    across = [x for x in space.by_contiguity() if x != axis][:1]
    rows = dict.fromkeys(across, max(room // power_of_two(tile), 1))
    return dict.fromkeys(space.free, 1) | rows | {axis: tile}


class _Space:
    """A kernel's possible configurations. `expected` has tiles that are roughly known."""

    def __init__(
        self,
        program: g.Program,
        spec: Specialization,
        target: GpuTarget,
        expected: Mapping[str, int],
    ) -> None:
        program = float8_products(program, spec, target)
        self.program, self.spec, self.target = program, spec, target
        fixed, nodes = fixed_tiles(program), list(g.walk(program.graph))
        self.free = [axis for axis in program.division.tile_sizes if axis not in fixed]
        products, unit = [node for node in nodes if node.target is ops.mma], target.matrix
        # A narrow axis may trade rows for columns, but never loses its role to a batch.
        undecided = dict.fromkeys(self.free, _UNDECIDED) | fixed
        plain = [roles(node, program, undecided, unit) for node in products]
        used = {axis for found in plain for axis in (found.row, found.column, found.k)}
        guess = {a: expected.get(a, _UNDECIDED) if a in used else 1 for a in self.free} | fixed
        self.products = {node: roles(node, program, guess, unit) for node in products}
        self.matrices = [found for found in self.products.values() if found.suits_instruction]
        self.shapes = {(), *(ops.axes(node) for node in nodes if g.is_tile(node))}
        self.reads = [node for node in nodes if node.target is ops.read]
        self.light = is_light(self.products, spec, target)
        self.asynchronous = target.matrix.b is None
        self.plain = [r for x, r in self.products.items() if self.asynchronous and is_plain(x)]
        # Thin products wait for memory alone. They want many workgroups, and long steps.
        self.thin = all(guess.get(x.column or "", _UNDECIDED) <= 32 for x in self.products.values())

    def options(self) -> dict[str, tuple[int, ...]]:
        found = self._product_options() if self.products else self._plain_options()
        return {axis: found.get(axis, (1,)) for axis in self.free}

    def ranked(self, options: Mapping[str, tuple[int, ...]]) -> list[Configuration]:
        """Those whose accumulators fit come first, and of these the largest."""

        def rank(x: Configuration) -> tuple[int, ...]:
            tiles = x.program.tiles
            rows = math.prod(tiles[r.row or ""] for r in self.matrices)
            columns = math.prod(tiles[r.column or ""] for r in self.matrices)
            small = self.light and x.threads == 4 * self.target.wave
            twice = small and fits_twice(x.program, self.matrices, self.target)
            return max(0, -x.spare), -rows, -twice, -columns, -math.prod(tiles.values())

        every = (dict(zip(options, sizes)) for sizes in itertools.product(*options.values()))
        return sorted((x for tiles in every for x in self._configured(tiles)), key=rank)

    def other_products(
        self, usual: Configuration, narrow: Mapping[str, int]
    ) -> list[Configuration]:
        """Smaller tiles make more workgroups, and taller ones fewer."""
        tiles, spread = usual.program.tiles, self.program.division.workgroup
        axes = [axis for axis in self.free if axis in spread and self._has_role(axis)]
        smaller = (dict.fromkeys([tiles[a], *(n for n in (128, 64) if n < tiles[a])]) for a in axes)
        changes = [dict(zip(axes, sizes)) for sizes in itertools.product(*smaller)][1:]
        rows = {r.row for r in self.matrices}
        columns = [a for a in axes if a in narrow and a not in rows] if self.asynchronous else []
        plain = self.plain
        if plain:  # Large, then square, then wide: one warp group reads less than two.
            row = plain[0].row or ""
            changes.sort(key=lambda x: (-math.prod(x.values()), sum(x.values()), x.get(row)))
        for axis in (a for a in axes if a not in rows):
            between = (
                _BETWEEN if any(r.column == axis for r in plain) else (192,) * (axis in columns)
            )
            changes += [{axis: n} for n in between if n < tiles[axis]]
        for change in changes:  # A step of small tiles would be over before the next has started.
            if all(change.get(axis, tiles[axis]) <= GRANULE for axis in axes):
                steps = [r.k for r in plain if r.k in self.free and tiles[r.k] == GRANULE]
                change |= {k: fitted(2 * GRANULE, narrow.get(k, NARROW)) for k in steps}

        def fitting(changes: Iterable[Mapping[str, int]]) -> list[Configuration]:
            first = (self._configured({**tiles, **change})[0] for change in changes)
            roomy = (x for x in first if x.spare >= min(usual.spare, 2 * MARGIN))
            # One warp group lends no registers to the producer.
            return [x for x in roomy if not x.crowded or x.threads < usual.threads]

        found = fitting(changes)
        if columns and len(tall := [axis for axis in axes if axis in rows]) == 1:
            if self.thin:  # A step keeps its bytes.
                loops = [a for a in self.free if a not in spread and tiles[a] > GRANULE]
                shrunk = [{axis: power_of_two(tiles[axis]) // 2 for axis in loops}]
            elif any({tall[0], columns[0]} <= set(ops.axes(x)) for x in self.reads):
                shrunk = []  # Such a read needs the registers.
            else:  # As many columns as the registers hold.
                shrunk = [{columns[0]: n} for n in range(tiles[columns[0]], GRANULE, -32)]
            found += fitting({tall[0]: 2 * tiles[tall[0]], **change} for change in shrunk)[:1]
        return found

    def turned(self, usual: Configuration) -> list[Configuration]:
        """Rows come in 64s, and columns in any number. So a ragged length may be the columns."""
        tiles, found = usual.program.tiles, []
        plain = {(r.row or "", r.column or "") for r in self.plain}
        for axes in plain if len(plain) == 1 else ():
            largest = [tiles[axis] for axis in axes if axis in self.free] == [128, 256]
            # A tile beside its results would be read element by element.
            if largest and not any(set(axes) <= set(ops.axes(x)) for x in self.reads):
                along = any(axes[0] in contiguous(x, self.spec) for x in self.reads)
                shapes = _TURNED_ALONG if along else _TURNED
                for changed in (tiles | dict(zip(axes, sizes)) for sizes in shapes):
                    space = _Space(self.program, self.spec, self.target, changed)
                    found += space._configured(changed)[:1]
        return [x for x in found if x.spare >= min(usual.spare, MARGIN)]

    def other_shapes(self, usual: Configuration, narrow: Mapping[str, int]) -> list[Configuration]:
        """As many elements, shared otherwise by two axes. Rows in memory stay a cache line long."""
        tiles, wide = usual.program.tiles, list(self._plain_options())
        if len(wide) < 2:
            return []
        room = math.prod(tile for (tile,) in self._plain_options().values())
        rows = {order[-1] for order in self._orders() if set(wide) <= set(order)}
        least = {a: min(GRANULE, tiles[a], narrow.get(a, GRANULE)) for a in wide if a in rows}
        sizes = sorted((4**n for n in range(7)), key=lambda n: abs(math.log2(n / tiles[wide[0]])))
        changes = (dict(zip(wide, (n, room // n))) for n in sizes if n <= room)
        return [
            self._configured(tiles | change)[0]
            for change in changes
            if all(change[axis] >= tile for axis, tile in least.items())
            and all(change[axis] < 4 * narrow[axis] for axis in wide if axis in narrow)
        ]

    def _configured(self, tiles: Mapping[str, int]) -> list[Configuration]:
        tiled, found = with_tiles(self.program, tiles, self._pad), []
        for threads in self._thread_counts(tiled):
            budget = self.target.accumulators * 256 // max(threads, 256)
            spare = budget - _accumulators(tiled, self.products, threads, self.target.matrix)
            found.append(Configuration(tiled, threads, spare, light=self.light))
        return found

    def _pad(self, axis: str, tile: int) -> int:
        units = [self.target.matrix.rows for r in self.matrices if r.row == axis]
        units += [r.depth for r in self.matrices if r.k == axis]
        units += [16 for r in self.matrices if r.column == axis]
        # A warp group has all the columns of a plain product, so no threads divide those.
        whole = axis in self.program.division.workgroup and axis in (r.column for r in self.plain)
        even = tile if whole and tile % 16 == 0 else _even(axis, tile)
        return round_up(even, max(units, default=1)) if tile > 1 else 1

    def _has_role(self, axis: str) -> bool:
        return any(axis in (r.row, r.column) for r in self.matrices)

    def _product_options(self) -> dict[str, tuple[int, ...]]:
        """Later entries win. An axis that products only batch over is left out."""
        options: dict[str | None, tuple[int, ...]] = {}
        asynchronous, tiled = self.asynchronous, self.program.division.tiled
        # Along a length the operands lie transposed, and work on steps so deep would spill.
        deepest = dict.fromkeys(widths(self.program), (256,))
        deep = self.thin and asynchronous and not self.target.matrix.in_pieces
        for role in ("k", "column", "row"):
            for node, found in self.products.items():
                axis = getattr(found, role)
                if not found.suits_instruction:
                    options.setdefault(axis, (32, 16) if role == "k" else (64, 32, 16))
                elif is_float8(node) and role == "k":
                    options[axis] = (SHORT_SUM, 64, 32)
                elif is_float8(node) and role == "column" and axis not in tiled:
                    options[axis] = (192, 128, 64, 32)  # The registers hold two sums.
                elif deep and axis in tiled and role != "column":
                    options[axis] = (*deepest.get(axis, ()), 128, 64, 32)
                elif role == "k":
                    options[axis] = (64, 32)
                elif role == "row":
                    options[axis] = (
                        (64,) if self.thin else (128, 64) if asynchronous else (128, 64, 32)
                    )
                elif axis in tiled:
                    options[axis] = (128, 64, 32, 16) if asynchronous else (64, 32, 16)
                else:
                    options[axis] = (256, 128, 64, 32) if asynchronous else (128, 64, 32)
        found_options = {axis: sizes for axis, sizes in options.items() if axis}
        return found_options | self._beside_products(found_options)

    def _beside_products(
        self, options: Mapping[str, tuple[int, ...]]
    ) -> dict[str, tuple[int, ...]]:
        """Axes that no product has take the room that is left in the values that have them."""
        multiplied = {a for node in self.products for x in g.args(node) for a in ops.axes(x)}
        tiles = {axis: sizes[0] for axis, sizes in options.items()} | fixed_tiles(self.program)
        found = {}
        for axis in self.by_contiguity():
            if axis not in multiplied and (shapes := [x for x in self.shapes if axis in x]):
                tiles[axis] = min(_room(shapes, tiles, 2 * _ELEMENTS), _UNDECIDED)
                found[axis] = (tiles[axis], *(n for n in (16, 1) if n < tiles[axis]))
        return found

    def _plain_options(self) -> dict[str, tuple[int, ...]]:
        """Gives the room that fixed tiles leave to the axes that are contiguous in some memory."""
        room = _room(self.shapes, fixed_tiles(self.program), _ELEMENTS)
        wide = self.by_contiguity()[:2]
        if len(wide) < 2:
            return dict.fromkeys(wide, (min(room, 2048),))
        first = min(room, 64 if any(order[-1] == wide[1] for order in self._orders()) else 256)
        return {wide[0]: (first,), wide[1]: (room // first,)}

    def _orders(self) -> list[list[str]]:
        """The axes of each memory, and then its contiguous one again. The longest come first."""
        minors = ((m, self.spec.storage[k].minor) for k, m in self.program.memories.items())
        orders = [[*m.axes, m.axes[dim]] for m, dim in minors if dim is not None]
        return sorted(orders, key=len, reverse=True)

    def by_contiguity(self) -> list[str]:
        orders = self._orders()
        nearest = [order[-n] for n in range(1, 7) for order in orders if n <= len(order)]
        return [axis for axis in dict.fromkeys([*nearest, *self.free]) if axis in self.free]

    def _thread_counts(self, program: g.Program) -> list[int]:
        extents, unit, wave = program.extents, self.target.matrix, self.target.wave
        if not self.matrices:
            largest = max(math.prod(extents[axis] for axis in axes) for axes in self.shapes)
            # What loads once and then sums does better as more workgroups, which take turns.
            adds = any(x.target is ops.atomic_add for x in program.graph.nodes)
            once = program.bounds or (adds and not program.division.tiled)
            share = 64 if any(r.row and r.column for r in self.products.values()) else 32
            most = min(max(power_of_two(largest // share), 128 if once else 256), 1024)
            counts = [min(max(power_of_two(largest // 8), wave), most)]
        elif self.asynchronous:
            tall = all(extents[r.row or ""] % (2 * unit.rows) == 0 for r in self.matrices)
            counts = [2 * unit.threads] if tall else [unit.threads, 2 * unit.threads]
            if waves := program.division.waves:
                counts = [min(max(power_of_two(waves) * wave, unit.threads), _MAX_THREADS)]
        else:
            counts = [n for n in (4 * wave, 8 * wave) if n <= 256]
            if self.target.tma and unit.dtypes == (f32,):  # It has its processor to itself.
                counts.reverse()
        if (hinted := _hinted_waves(program)) and not (self.matrices and self.asynchronous):
            least = 4 if self.matrices and self.target.tma else 1  # A producer feeds warp groups.
            counts.insert(0, min(power_of_two(max(hinted, least)) * wave, _MAX_THREADS))
        return counts


def _room(shapes: Iterable[Axes], tiles: Mapping[str, int], elements: int) -> int:
    """How much longer values of these shapes may get, along the axes that `tiles` lacks."""
    taken = max(math.prod(tiles.get(axis, 1) for axis in axes) for axes in shapes)
    return max(1, elements // power_of_two(taken))


def _hinted_waves(program: g.Program) -> int | None:
    counts = [
        -(-program.tiles[hint.name] // hint.tile_size)
        for hint in program.division.hints
        if isinstance(hint, WaveConstraint)
        and isinstance(hint.tile_size, int)
        and hint.name in program.tiles
    ]
    return program.division.waves or (math.prod(counts) if counts else None)


def _accumulators(
    program: g.Program, products: Mapping[fx.Node, Roles], threads: int, unit: MatrixInstruction
) -> int:
    """Estimates the registers that one thread needs for the products of the busiest body."""

    def share(node: fx.Node, holders: int = threads) -> int:
        return math.prod(program.extents[axis] for axis in ops.axes(node)) // holders

    def need(body: fx.Graph) -> int:
        here = {node: found.a for node, found in products.items() if node.graph is body}
        # An operand that is computed in the step passes through registers. A result is only packed.
        operands = [share(a) // 2 for a in here.values() if follows_product(a)]
        fresh = {x: a for x, a in here.items() if g.is_elementwise(a) and a.graph is body}
        fresh = {x: a for x, a in fresh.items() if not follows_product(a)}
        # Threads that its rows leave over would only hold copies.
        rows = {x: program.extents.get(products[x].row or "", threads) for x in here}
        busy = {x: min(threads, max(n // unit.rows, 1) * unit.threads) for x, n in rows.items()}
        holders = {x: busy[x] for x in fresh}
        tiles = {x for a in fresh.values() for x in sources(a) if x.target is ops.read}
        live = max(len({*fresh.values(), *tiles}) - 1, 1)
        operands += [live * share(a, holders[x]) for x, a in fresh.items()]
        for x in (x for x, a in here.items() if unit.in_pieces and ops.dtype(a) == f32):
            # An operand's pieces, and beside those of the first the product's own sum.
            a, b, summing = here[x], products[x].b, g.literal(g.args(x)[2]) is None
            operands.append(3 * share(a, busy[x]) // 2 * (a.graph is body) + share(x) * summing)
            operands.append(2 * share(b) * (b.graph is body))
        separate = [x for x in here if g.args(x)[2] not in here]
        separate += [x for x in here if is_float8(x) and products[x].k not in program.held]
        # A result that waits for others, and is not carried, takes the registers that they leave.
        fleeting = [x for x in separate if g.ancestors(g.args(x)[2]).isdisjoint(g.parameters(body))]
        fleeting = fleeting if unit.b is None else []
        brief = {x for x in here if x in fleeting or g.args(x)[2] in fleeting}
        late = [x for x in fleeting if not brief.isdisjoint(sources(here[x]))]
        early = [x for x in fleeting if x not in late]
        total, *reused = (
            sum(share(x, holders.get(x, threads)) for x in xs) for xs in (separate, early, late)
        )
        return total - min(reused) + max(operands, default=0)

    return max(map(need, {node.graph for node in products}), default=0)
