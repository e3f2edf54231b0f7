"""Attention's backward pass, which recomputes the scores. It takes one of two routes.

attention_dq, which also leaves `delta`; attention_dkv      seven products, and no shared sum
find_delta; attention_dkv, which adds to dq; round_dq       five

`attention_dkv` is in `key_gradients.py`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import lorawave as lw
from lorawave.dsl.types import LARGE_EXPONENT
from lorawave.dsl.values import Value
from lorawave.kernels.attention import BY_QUERY
from lorawave.kernels.scores import (
    LONE,
    B,
    Captured,
    D,
    E,
    G,
    H,
    M,
    N,
    Options,
    R,
    Rows,
    Scores,
    W,
    X,
    Y,
    scalar_index,
    shared_head,
)
from lorawave.kernels.starts import Z, in_pieces
from lorawave.kernels.tuning import SLAB_QUERIES, shipped

S = lw.symbols("S")  # slabs of partial sums
DB, DH, DM, DN = lw.symbols("DB DH DM DN")  # a dense bias's own axes: the scores' size, or 1

Sums = dict[str, Value]


def accumulate(axis: Any, start: Sums, step: Callable[[Sums], Sums], /, **limits: Any) -> Sums:
    """`lw.iterate` over sums that go by name, since the gradients asked for decide which exist."""

    @lw.iterate(axis, init_args=list(start.values()), **limits)
    def results(*carried: Value) -> list[Value]:
        updated = step(dict(zip(start, carried)))
        return [updated[name] for name in start]

    return dict(zip(start, [results] if len(start) == 1 else results or ()))


def read_rows(rows: Any, group: Value, with_delta: bool = True) -> Rows:
    ordinary = rows.ordinary and lw.read(rows.ordinary, {Y: group}) != 0
    delta = lw.read(rows.delta, _line()) if with_delta else None
    shift, rest = (lw.read(x, _line()) for x in (rows.shift, rows.rest))
    return Rows._make([shift, rest, delta, ordinary, rows.zero_lone])


def _line() -> dict[Any, Value]:
    return {X: lw.minimum(lw.self_index(B) * H, X) + lw.self_index(H)}


class Groups(NamedTuple):
    """`Rows`, with all the heads that one workgroup of `attention_dkv` may visit in one line."""

    shifts: lw.Memory[B, G, W]
    rests: lw.Memory[B, G, W]
    ordinary: lw.Memory[B, G]


def _find_ordinary(groups: Any, group: Value, stop: Any = W) -> None:
    """If every row has a lone key, the rounding in `delta` would be all of the scores' gradient."""
    lone, usual, large = range(3)

    @lw.iterate(W, init_args=[lw.Register[B](lone)], stop=stop)
    def found(highest: Value) -> Value:
        shift, rest = (lw.read(x, {G: group}) for x in groups[:2])
        kind = lw.select(abs(shift) < LARGE_EXPONENT, lw.cast(rest != LONE, lw.f32), large)
        return lw.maximum(highest, lw.max(kind, W))

    lw.write(found == usual, groups.ordinary, {G: group})


_BY_HEAD = lw.WorkgroupConstraint(H, 1), lw.WorkgroupConstraint(B, 1)


@shipped
@lw.kernel([lw.WorkgroupConstraint(G, 1), _BY_HEAD[1], lw.TilingConstraint(W, 4096)])
def find_ordinary(groups: Groups) -> None:
    _find_ordinary(groups, scalar_index(G))


def _delta(result: Value, grad: Value, for_lse: Any) -> Value:
    return lw.sum(lw.cast(grad, lw.f32) * result, E) - for_lse


@lw.kernel([*_BY_HEAD, lw.WorkgroupConstraint(M, 64), lw.TilingConstraint(W, 4096)])
def find_delta(
    out: lw.Memory[B, H, M, E],
    dout: lw.Memory[B, H, M, E],
    dlse: lw.Memory[B, H, M] | None,
    rows: Rows,
    pieces: lw.Memory[B, H, M, Z],
    zeros: lw.Memory[B, H, M, D],
    groups: Groups,
    scale: float,
) -> None:
    """A head's first workgroup also does `find_ordinary`, while the others keep memory busy."""
    shift = lw.read(rows.shift, _line())
    delta = _delta(lw.read(out), lw.read(dout), lw.read(dlse) if dlse else 0)
    lw.write(lw.Register[B, H, M, D](0), zeros)
    lw.write(delta, rows.delta, _line())
    lw.write(in_pieces(shift, delta, scale), pieces)
    chosen = lw.min(lw.self_index(M), M) == 0
    _find_ordinary(groups, lw.select(chosen, scalar_index(H), -1), lw.select(chosen, W, 0))


@lw.kernel([*_BY_HEAD, lw.WorkgroupConstraint(M, 64)])
def round_dq(sums: lw.Memory[B, H, M, D], dq: lw.Memory[B, H, M, D], scale: float) -> None:
    lw.write(lw.read(sums) * scale, dq)


def _sink_weight(sinks: Any, shift: Any, rest: Any) -> Value:
    return lw.exp(lw.read(sinks) - shift - rest)


@shipped
@lw.kernel([lw.WorkgroupConstraint(H, 1), lw.TilingConstraint(B, 1), lw.TilingConstraint(M, 4096)])
def sink_gradient(
    sinks: lw.Memory[H],
    shifts: lw.Memory[B, H, M],
    rests: lw.Memory[B, H, M],
    deltas: lw.Memory[B, H, M],
    dsinks: lw.Memory[H],
) -> None:
    """That of a score whose value is 0."""

    def step(total: Value) -> Value:
        weight = _sink_weight(sinks, lw.read(shifts), lw.read(rests))
        return total - lw.sum(weight * lw.read(deltas), B, M)

    lw.write(lw.iterate(B, [lw.Register[H](0)])(lambda x: lw.iterate(M, [x])(step)), dsinks)


def _high_end() -> Value:
    """In a table of one entry, the low end has the tie."""
    return lw.maximum(R - 1, 1)


def _balanced(sums: Sums, excess: Any) -> Sums:
    """Takes the error of `delta` out of a table's ends.

    An end can have nearly all the weight and nearly no gradient. The high end's weight is what
    remains, which keeps the tiles of the far past free of another sum.
    """
    high_weight = lw.select(sums["high"] == 0, 0, 1 - sums["not_high_weight"])
    return {
        "low": sums["low"] - excess * sums["low_weight"],
        "high": sums["high"] - excess * high_weight,
    }


@shipped
@lw.kernel(BY_QUERY)
def attention_dq(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    sinks: lw.Memory[H] | None,
    out: lw.Memory[B, H, M, E],
    dout: lw.Memory[B, H, M, E],
    dlse: lw.Memory[B, H, M] | None,
    rows: Rows,
    pieces: lw.Memory[B, H, M, Z] | None,
    dq: lw.Memory[B, H, M, D] | None,
    dtable: lw.Memory[S, H, R, lw.f32] | None,
    dquery_table: lw.Memory[B, H, M, R, lw.f32] | None,
    dslopes: lw.Memory[S, H, lw.f32] | None,
    dcaptured: Captured | None,
    refine: bool,
    below: bool,
    options: Options,
) -> None:
    """The biases' sums start as zeros. With enough slabs, no two workgroups add to the same one.

    Inside a table, an entry's gradient is a diagonal of the tile. The two ends of a clamped table
    take whole tiles far from the diagonal, so they are carried as row sums and added once.

    `refine` spends one more product to take the error of `delta` out of `dq`. Unless distances
    `below` the table are visible, its first entry is a diagonal like the others.
    """
    scores, head, for_lse = Scores(options), shared_head(), lw.read(dlse) if dlse else 0
    row: Any = read_rows(rows, head[G], with_delta=False)  # First, as these take longest to arrive.
    result, query, grad = lw.read(out), lw.read(q), lw.read(dout)
    row = row._replace(delta=_delta(result, grad, for_lse))
    lw.write(row.delta, rows.delta, _line())
    if pieces:
        lw.write(in_pieces(row.shift, row.delta, scores.scale), pieces)
    if not (dq or dtable or dquery_table or dslopes or dcaptured):
        return

    slab, entry, entries = {}, scores.entry, dtable or dquery_table
    if dtable or dslopes:
        first = lw.min(lw.self_index(M), M) // SLAB_QUERIES
        slab = {S: (lw.self_index(B) * ((M + SLAB_QUERIES - 1) // SLAB_QUERIES) + first) % S}
    ends = entries is not None and options.clamp
    whole_rows = options.first_key is None
    # Under a causal mask the short first rows outweigh the gain of `_balanced`.
    balance = ends and whole_rows and options.right is None and options.score_mod is None
    refine = refine and whole_rows and bool(dq)
    measures = balance or refine or (whole_rows and bool(dslopes))
    start = {name: lw.Register[B, H, M, D](0) for name in ["dq"] * bool(dq) + ["mean_key"] * refine}
    names = ["low"] * below + ["high"] if ends else ["slope", "mean_distance"] if dslopes else []
    for name in names + ["all"] * measures + ["low_weight", "not_high_weight"] * balance:
        start[name] = lw.Register[B, H, M](0)
    if sinks and measures:
        weight = _sink_weight(sinks, row.shift, row.rest)
        start["all"] = -weight * row.delta
        start |= {"not_high_weight": weight} if balance else {}

    def step(sums: Sums) -> Sums:
        key = lw.read(k, head)
        tile = scores.backward(query, key, lw.read(v, head), grad, row)
        weight, _, dscore, dmodified, share, _ = tile
        if dcaptured:
            scores.add_to_captured(tile, dcaptured)
        if balance:  # First, so that the weights' registers are free for what follows.
            sums["low_weight"] += lw.sum(lw.select(entry <= 0, weight, 0), N)
            sums["not_high_weight"] += lw.sum(lw.select(entry >= _high_end(), 0, weight), N)
        if measures:
            sums["all"] += lw.sum(dmodified, N)
        if refine:
            sums["mean_key"] = lw.mma(share, key, sums["mean_key"])
        if dq:
            sums["dq"] = lw.mma(lw.cast(dscore, k.dtype), key, sums["dq"])
        if entries:
            inside = (entry >= int(ends and below)) & (entry < (_high_end() if ends else R))
            if dtable:
                lw.atomic_add(lw.select(inside, dscore, 0), dtable, slab | {R: entry})
            elif dquery_table:  # Here every entry has one score of its own.
                lw.write(dscore, dquery_table, {R: lw.select(inside, entry, -1)})
        if ends:  # With 0.0, these share the edge mask of `dscore`. For the weights that spills.
            if below:
                sums["low"] += lw.sum(lw.select(entry <= 0, dscore, 0.0), N)
            sums["high"] += lw.sum(lw.select(entry >= _high_end(), dscore, 0.0), N)
        if dslopes:
            sums["slope"] -= lw.sum(dscore * abs(scores.distance), N)
            sums["mean_distance"] += lw.sum(share * abs(scores.distance), N)
        return sums

    sums = accumulate(N, start, step, where=scores.window)
    # A row's gradients add up to `dlse`, so any excess is the error of `delta`, which came from the
    # rounded output. Each score holds its weight's share of it.
    excess = sums["all"] - for_lse if measures else 0
    if refine:
        sums["dq"] -= excess * sums["mean_key"]
    if dq:
        lw.write(sums["dq"] * scores.scale, dq)
    if entries and ends:
        if balance:
            sums = _balanced(sums, excess)
        if below:
            lw.atomic_add(sums["low"], entries, slab | {R: 0})
        lw.atomic_add(sums["high"], entries, slab | {R: R - 1})
    if dslopes:
        lw.atomic_add(sums["slope"] + excess * sums["mean_distance"], dslopes, slab)


@functools.cache
def attention_dbias(by_query: bool, by_key: bool) -> lw.Kernel:
    """The kernel for a dense bias that does or does not vary along the queries and the keys."""
    own = [axis for axis, varies in ((N, by_key), (M, by_query)) if varies]
    summed = [axis for axis in (N, M) if axis not in own]

    @shipped
    @lw.kernel(
        [
            *map(lw.WorkgroupConstraint, own),
            lw.WorkgroupConstraint(DH, 1),
            lw.WorkgroupConstraint(DB, 1),
            lw.TilingConstraint(B, 1),
            lw.TilingConstraint(H, 1),
            *map(lw.TilingConstraint, summed),
        ]
    )
    def attention_dbias(
        q: lw.Memory[B, H, M, D],
        k: lw.Memory[B, G, N, D],
        v: lw.Memory[B, G, N, E],
        dout: lw.Memory[B, H, M, E],
        rows: Rows,
        dbias: lw.Memory[DB, DH, DM, DN],
        options: Options,
    ) -> None:
        """A workgroup owns a tile of the bias, and loops over the scores that it was added to."""
        scores, loops = Scores(options), list[tuple[Any, dict[str, Any]]]()
        for axis, bias_axis in ((B, DB), (H, DH)):
            first = scalar_index(bias_axis)
            loops.append((axis, {"start": first, "stop": first + 1 + axis - bias_axis}))
        loops += [(axis, {}) for axis in summed]
        # If the whole tile is hidden, the outermost loop does not run, and zeros are written.
        loops[-1 if summed else 0][1]["where"] = scores.window

        def step(sums: Sums, depth: int = 0) -> Sums:
            if depth < len(loops):
                axis, limits = loops[depth]
                return accumulate(axis, sums, functools.partial(step, depth=depth + 1), **limits)
            key, value = lw.read(k, shared_head()), lw.read(v, shared_head())
            row = read_rows(rows, shared_head()[G])
            dscore = scores.backward(lw.read(q), key, value, lw.read(dout), row).dscore
            return {"dbias": sums["dbias"] + lw.sum(dscore, B, H, *summed)}

        total = step({"dbias": lw.Register[(DB, DH, *own)](0)})["dbias"]
        places = {DM: lw.self_index(M) if by_query else 0, DN: lw.self_index(N) if by_key else 0}
        lw.write(total, dbias, places)

    return attention_dbias
