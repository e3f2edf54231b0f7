"""A tile of attention scores, with every bias, mask and option. All attention kernels share it.

An option that is off is None, which is known while tracing, so it leaves nothing in the graph.
Conditions on the distance are comparisons of linear indices: range analysis then skips the tiles
that they hide, and drops masks and clamps from the tiles in which they have one answer.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.derivative import derivative
from lorawave.dsl.formula import replay
from lorawave.dsl.tracing import current
from lorawave.dsl.values import Value
from lorawave.kernels import starts
from lorawave.kernels.dropout import MOST_DROPPED, keeps

B, H, G = lw.symbols("B H G")  # batch, query heads, key and value heads
M, N = lw.symbols("M N")  # queries, keys
D, E = lw.symbols("D E")  # features of a key, and of a value
R = lw.symbols("R")  # entries of a bias table
P = lw.symbols("P")  # parts of a long loop, which each have their own workgroups
X, Y = lw.symbols("X Y")  # the heads of all batches, and groups of one batch's heads
F, W = lw.symbols("F W")  # the fields of a `Span`, and the rows that have one

LONE = 2.0**-100  # In 16 bits, the `rest` of a row in which at most one key has any weight.
SLACK = 2.0**-13  # In 16 bits, such a key's weight may be this far from 1.
_BITS = math.log2(math.e)
_HUGE = 1e38
_FAR = 1 << 62  # No window or table reaches so far, and no sum of two such distances wraps.


_C = [lw.symbols(f"C{n}_0:4") for n in range(4)]


class Captured(NamedTuple):
    """The tensors that `score_mod` indexes, or their gradients. Ones fill their shapes' fronts."""

    first: lw.Memory[_C[0]] | None = None
    second: lw.Memory[_C[1]] | None = None
    third: lw.Memory[_C[2]] | None = None
    fourth: lw.Memory[_C[3]] | None = None


class Options(NamedTuple):
    """What all attention kernels take besides q, k, v and their results."""

    scale: float  # Not negative.
    query_offset: int = 0
    left: int | None = None  # The window. A causal mask is `right=0`.
    right: int | None = None
    # At most one bias. A table's entry t serves the distance min_distance + t.
    table: lw.Memory[H, R] | None = None
    query_table: lw.Memory[B, H, M, R] | None = None
    min_distance: int | None = None
    clamp: bool = False  # Whether distances outside the table take its ends, or no bias.
    slopes: lw.Memory[H] | None = None
    dense: lw.Memory[B, H, M, N] | None = None
    score_mod: lw.Const | None = None  # As `formula.record` gives it.
    captured: Captured | None = None
    stored_offset: lw.Memory[()] | None = None  # Added to query_offset.
    key_mask: lw.Memory[B, N, lw.i1] | None = None
    query_segments: lw.Memory[B, M] | None = None
    key_segments: lw.Memory[B, N] | None = None
    spans: lw.Memory[B, F, W, lw.i32] | None = None  # From `find_spans`, for the last three.
    labelled: bool = False  # Whether the labels in `spans` take the place of both segments.
    seed: lw.Memory[lw.i64] | None = None
    threshold: int | None = None
    keep_scale: float | None = None
    one_position: bool = False  # Whether the rows of q are not positions, but heads of one query.
    # Where the tensors lie in a larger problem, and that problem's size. All or none are given.
    first_head: int | None = None
    first_query: int | None = None
    first_key: int | None = None
    all_heads: int | None = None
    all_queries: int | None = None


class Rows(NamedTuple):
    """What the backward pass knows of each query's whole row.

    Batches and heads are one axis, since the strides of a second would take six more registers.
    """

    shift: lw.Memory[X, M, lw.f32]  # The lse, or 0 if no key is visible.
    rest: lw.Memory[X, M, lw.f32]  # What rounding it lost: beside a large score, all of log n.
    delta: lw.Memory[X, M, lw.f32]  # The sum of weight * dweight, less the lse's gradient.
    ordinary: lw.Memory[B, Y, lw.i32] | None  # Whether a group may do without `rest` and this:
    zero_lone: bool  # Whether a key with all of a row's weight gets 0, not the rounding in `delta`.


class Span(NamedTuple):
    """A row sees no column outside [first, last), and every one in [first, solid)."""

    first: Value
    last: Value
    solid: Value


LABEL = len(Span._fields)  # In memory, the field that follows those.


class Tile(NamedTuple):
    """What the backward pass finds for a tile of scores. `share` serves to correct `delta`."""

    weight: Value
    kept: Value  # The weights that dropout leaves, before `rescaled`.
    dscore: Value
    dmodified: Value  # That of the score after `score_mod`. A row's add up to the lse's gradient.
    share: Value  # How much `dscore` falls as `delta` rises.
    modified: Value


def _every(conditions: list[Value]) -> Value | None:
    return functools.reduce(operator.and_, conditions) if conditions else None


def _product(rows: Value, columns: Value, start: Value | None = None) -> Value:
    return lw.mma(rows, columns, lw.Register[B, H, M, N](0) if start is None else start)


def scalar_index(axis: Any) -> Value:
    """The workgroup's place along an axis whose tiles have one element."""
    return lw.sum(lw.self_index(axis), axis)


def shared_head() -> dict[Any, Value]:
    """The mapping from a query head to the keys and values that it reads."""
    return {G: lw.self_index(H) // (H // G)}


class Scores:
    """Made before a kernel's loops. Inside them, its methods give one tile.

    With `row`, it is that query's row alone. `by_key` is for a workgroup that loops over queries.
    """

    def __init__(self, o: Any, row: int | None = None, by_key: bool = False) -> None:
        self.options, self._query = o, {} if row is None else {M: row}
        self.scale = abs(o.scale)  # Saying so lets the compiler scale a row's maximum instead.
        self.head, self.key = lw.self_index(H), lw.self_index(N)
        self.row = lw.self_index(M) if row is None else row
        self.heads, self.rows = H, M
        self._within = (0 if o.one_position else self.row) - self.key
        if o.first_head is not None:
            self.head += o.first_head
            self.row += o.first_query
            self.key += o.first_key
            self.heads, self.rows = o.all_heads, o.all_queries
        self._offset = o.query_offset
        if o.stored_offset is not None:
            self._offset += lw.cast(lw.read(o.stored_offset), lw.i64)
        self.position = self._offset if o.one_position else self.row + self._offset
        self.distance = self.position - self.key
        self.entry: Any = None if o.min_distance is None else self._beyond(o.min_distance, R)
        self._limits = [] if o.left is None else [self._beyond(o.left) <= 0]
        self._limits += [] if o.right is None else [self._beyond(-o.right) >= 0]
        self._span: list[Value] = []
        self._loads: dict[Any, tuple[Any, Value]] = {}  # Of the last `modified`, each once.
        self._solid: Value | None = None
        if o.spans is not None and row is None:
            self._read_spans(*((N, M) if by_key else (M, N)))

    def _read_spans(self, own: Any, looped: Any) -> None:
        places = ({F: field, W: lw.self_index(own)} for field in range(LABEL))
        rows, column = (
            Span(*(lw.read(self.options.spans, x) for x in places)),
            lw.self_index(looped),
        )
        self._span = [column >= lw.min(rows.first, own), column < lw.max(rows.last, own)]
        self._solid = (column >= lw.max(rows.first, own)) & (column < lw.min(rows.solid, own))

    @property
    def window(self) -> Value | None:
        """A loop's `where`."""
        return _every([*self._span, *self._limits])

    def confine(self, first: Value, last: Value) -> None:
        """Also hides the keys outside [first, last)."""
        self._limits += [lw.self_index(N) >= first, lw.self_index(N) < last]

    def _beyond(self, distance: Value, entries: Any = 0) -> Value:
        """The distance less this one. Only its sign is right outside [0, entries).

        An offset from memory may be any number. Cut to what can matter, the rest fits 32 bits.
        """
        o = self.options
        if o.stored_offset is None:
            return self.distance - distance
        gap = lw.clamp(self._offset, -_FAR, _FAR) - distance
        if o.first_head is not None:
            gap += o.first_query - o.first_key
        return self._within + lw.clamp(gap, -M - 1, N + entries)

    def table_bias(self) -> Value | None:
        o = self.options
        if (table := o.table or o.query_table) is None:
            return None
        bias = lw.read(table, {R: lw.clamp(self.entry, 0, R - 1) if o.clamp else self.entry})
        return bias if o.clamp else lw.select((self.entry >= 0) & (self.entry < R), bias, 0)

    def biased(self, product: Value, table: Value | None) -> Value:
        """Every kernel rounds this alike, in any tile, so that `score - top` is 0 at the top."""
        o, score = self.options, product * self.scale
        if table is not None:
            score += table
        if o.slopes is not None:
            score += -lw.cast(lw.read(o.slopes), lw.f32) * abs(self.distance)
        if o.dense is not None:
            score += lw.read(o.dense)
        return score

    def modified(self, score: Value) -> Value:
        if self.options.score_mod is None:
            return score
        places = lw.self_index(B), self.head, self.position, self.key
        self._loads = {}
        result = replay(self.options.score_mod, (score, *places), self._load)
        return lw.broadcast(lw.cast(result, lw.f32), B, H, M, N)

    def _load(self, number: int, *indices: Any) -> Value:
        """As in torch, a negative index counts from the end."""
        given = (lw.cast(x, lw.i64) for x in [0] * (len(_C[number]) - len(indices)) + [*indices])
        place = {axis: lw.select(x < 0, x + axis, x) for axis, x in zip(_C[number], given)}
        value = lw.read(self.options.captured[number], place)
        key = number, *(current().place(x._traced) for x in place.values())
        return self._loads.setdefault(key, (place, value))[1]

    def add_to_captured(self, tile: Tile, gradients: Any) -> None:
        for (number, *_), (place, value) in self._loads.items():
            if gradients[number] is not None:
                term = tile.dmodified * derivative(tile.modified, value)
                lw.atomic_add(lw.select(tile.weight == 0, 0, term), gradients[number], place)

    def _segments(self) -> list[Value]:
        """The queries' and the keys'. Read before a product, they arrive while it runs."""
        o = self.options
        if o.labelled:
            return [lw.read(o.spans, {F: LABEL, W: lw.self_index(axis)}) for axis in (M, N)]
        if o.query_segments is not None:
            return [lw.read(o.query_segments, self._query), lw.read(o.key_segments)]
        return []

    def _tests(self, segments: list[Value]) -> list[Value]:
        o, tests = self.options, [segments[0] == segments[1]] if segments else []
        if o.key_mask is not None:
            tests.append(lw.read(o.key_mask))
        if self._solid is not None:
            tests = [lw.shortcut(self._solid) | _every(tests)]
        return [*self._limits, *tests]

    def _masked(self, tile: Value, fill: float, segments: list[Value]) -> Value:
        return lw.select(_every(tests), tile, fill) if (tests := self._tests(segments)) else tile

    def visible(self) -> Value | None:
        """False where a score is hidden, whatever the key holds."""
        o, tests = self.options, self._tests(self._segments())
        if o.dense is not None:
            tests.append(lw.read(o.dense, self._query) != -math.inf)
        if o.score_mod is not None and not self._query:
            tried = [self.modified(lw.Register[B, lw.f32](x)) for x in (0, _HUGE, -_HUGE)]
            tests.append(functools.reduce(operator.or_, [x != -math.inf for x in tried]))
        return _every(tests)

    def dropped(self, *tiles: Value) -> list[Value]:
        """The tiles with zeros where dropout strikes. `rescaled` applies its factor."""
        o = self.options
        if o.seed is None:
            return list(tiles)
        first = (lw.self_index(B) * self.heads + self.head) * self.rows
        row = lw.clamp(first, 0, MOST_DROPPED) + self.row
        keep = keeps(lw.read(o.seed), o.threshold, row, self.key)
        return [lw.select(keep, tile, 0) for tile in tiles]

    def rescaled(self, value: Value) -> Value:
        return value if self.options.seed is None else value * self.options.keep_scale

    def forward(self, query: Value, key: Value) -> Value:
        """The scores as the softmax sees them."""
        segments, product = self._segments(), _product(query, key)
        biased = self.biased(product, self.table_bias())
        return self._masked(self.modified(biased), -math.inf, segments)

    def backward(
        self, query: Value, key: Value, value: Value, grad: Value, rows: Any, pieces: Any = None
    ) -> Tile:
        """`rows` are `Rows` as read. With their `pieces`, products start from those if they can."""
        o, segments = self.options, self._segments()
        quick: Any = rows.ordinary is not None and lw.shortcut(rows.ordinary)
        plain = o.slopes is None and o.dense is None and o.score_mod is None
        shifted, centred = (pieces is not None and x for x in (plain, o.seed is None))
        least = starts.divisor(self.scale)
        picks: Any = pieces is not None and starts.picks(N, quick)
        start = _product(pieces, picks[0]) if shifted else None
        product, table = _product(query, key, start), self.table_bias()
        score = self.modified(biased := self.biased(product, table))
        exponent = score - rows.shift - rows.rest
        # The minimum keeps the compiler from a fast path here, which would take registers.
        weight = lw.exp(exponent if pieces is None else lw.minimum(exponent, 0))
        if rows.ordinary is not None:  # One multiply-add, wherever the table gives one number.
            tile, scale = (product, least if shifted else self.scale) if plain else (score, 1.0)
            bits = tile * (scale * _BITS)
            term = lw.cast(table, lw.f32) * _BITS if plain and table is not None else 0
            if not shifted:
                bits += term - rows.shift * _BITS
            elif table is not None:
                bits += term
            weight = lw.select(quick, lw.exp2(bits), weight)
        weight = self._masked(weight, 0, segments)
        dweight = _product(grad, value, _product(pieces, picks[1]) if centred else None)
        kept, dweight = self.dropped(weight, dweight)
        dscore = weight * (dweight if centred else self.rescaled(dweight) - rows.delta)
        if rows.zero_lone:
            whole = 1 if query.dtype == lw.f32 else 1 - SLACK
            dscore = lw.select((weight >= whole) & (quick ^ True), 0, dscore)
        if o.score_mod is None:
            return Tile(weight, kept, dscore, dscore, weight, score)
        slope = derivative(score, biased)  # That of a hidden score may be anything.
        inner, share = (lw.select(weight == 0, 0, x * slope) for x in (dscore, weight))
        return Tile(weight, kept, inner, dscore, share, score)
