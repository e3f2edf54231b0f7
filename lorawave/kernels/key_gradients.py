"""The part of attention's backward pass in which a workgroup has a tile of keys."""

from typing import Any, NamedTuple

import lorawave as lw
from lorawave.kernels.attention_backward import S, Sums, accumulate, read_rows
from lorawave.kernels.band import Band, add_to_band
from lorawave.kernels.scores import B, D, E, G, H, M, N, Options, P, R, Rows, Scores, scalar_index
from lorawave.kernels.starts import Z
from lorawave.kernels.tuning import shipped

Q, T = lw.symbols("Q T")  # a key's features, padded to a power of two, and the two gradients


class Added(NamedTuple):
    """The sums that the workgroups of `attention_dkv` share, with five products."""

    dq: lw.Memory[B, H, M, D, lw.f32]  # It lacks the scale.
    padded: lw.Memory[Q] | None  # Gives a size alone. Waves share only a power of two's columns.
    band: Band | None  # For a table, but for a clamped one's last entry.


_BY_KEY = [lw.WorkgroupConstraint(N), lw.WorkgroupConstraint(P, 1), lw.WorkgroupConstraint(B, 1)]
_LOOPS = [lw.TilingConstraint(H, 1), lw.TilingConstraint(M)]


@shipped
@lw.kernel([*_BY_KEY, *_LOOPS])
def attention_dkv(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    dout: lw.Memory[B, H, M, E],
    rows: Rows,
    pieces: lw.Memory[B, H, M, Z] | None,
    dk: lw.Memory[B, P, N, D] | None,
    dv: lw.Memory[B, P, N, E] | None,
    added: Added | None,
    part_heads: int | None,
    options: Options,
) -> None:
    """A tile of keys stays in place while the queries of all heads that share it pass by.

    With `part_heads`, only so many do, and `add_parts` follows. Otherwise a part is a key head.
    No key's gradient touches another's, so for `dk` and `dv` padding is hidden once, at the end.
    If anything is `added`, each head is a part and a group of its own.
    """
    _find((q, k, v, dout, rows, pieces), dk, dv, added, part_heads, options)


@shipped
@lw.kernel([*_BY_KEY, lw.WorkgroupConstraint(T, 1), *_LOOPS])
def attention_dk_or_dv(
    q: lw.Memory[B, H, M, D],
    k: lw.Memory[B, G, N, D],
    v: lw.Memory[B, G, N, E],
    dout: lw.Memory[B, H, M, E],
    rows: Rows,
    pieces: lw.Memory[B, H, M, Z] | None,
    dk: lw.Memory[B, P, N, D],
    dv: lw.Memory[B, P, N, E],
    two: lw.Memory[T],
    part_heads: int | None,
    options: Options,
) -> None:
    """For sums that outgrow the registers together. `two` gives a size alone."""
    for turn, gradients in enumerate([(dk, None), (None, dv)]):
        shared = q, k, v, dout, rows, pieces
        _find(shared, *gradients, None, part_heads, options, scalar_index(T) == turn)


def _find(
    shared: Any, dk: Any, dv: Any, added: Any, part_heads: Any, options: Any, due: Any = None
) -> None:
    q, k, v, dout, rows, pieces = shared
    dq, padded, band = added or (None,) * 3
    real, scores = options.key_mask, Scores(options._replace(key_mask=None), by_key=True)
    part, parts = scalar_index(P), 1 if part_heads is None else P // G
    own, group = {P: part}, {G: part // parts}
    key, value = lw.read(k, group), lw.read(v, group)
    across, features = (Q, {D: lw.self_index(Q)}) if padded else (D, {})
    wide_key = lw.read(k, group | features) if padded else key
    start = {"dk": lw.Register[B, N, D](0)} if dk else {}
    start |= {"dv": lw.Register[B, N, E](0)} if dv else {}
    start |= {"high": lw.Register[B, N](0)} if band and options.clamp else {}

    def step(sums: Sums) -> Sums:
        starts, query, grad = pieces and lw.read(pieces), lw.read(q), lw.read(dout)
        row = read_rows(rows, part if dq else group[G])
        _, kept, dscore, *_ = scores.backward(query, key, value, grad, row, starts)
        kept = lw.cast(kept, dout.dtype)
        if "high" in sums:
            sums["high"] += lw.sum(lw.select(scores.entry >= R - 1, dscore, 0.0), H, M)
        if dq:
            dscore = lw.cast(dscore if real is None else lw.select(seen, dscore, 0), q.dtype)
            lw.atomic_add(lw.mma(dscore, wide_key, lw.Register[B, H, M, across](0)), dq, features)
        if dv:
            sums["dv"] = lw.mma(kept, grad, sums["dv"])
        if dk:
            sums["dk"] = lw.mma(lw.cast(dscore, q.dtype), query, sums["dk"])
        if band:
            add_to_band(dscore, scores.entry, options.clamp, band)
        return sums

    where = scores.window
    if real is not None:  # A read unlike the one at the end, which would else be kept until then.
        seen = lw.read(real, {N: lw.minimum(lw.self_index(N), N)})
        some = lw.max(lw.cast(seen, lw.i32), N) > 0
        where = some if where is None else some & where

    def one_head(sums: Sums) -> Sums:
        return accumulate(M, sums, step, where=where)

    first = group[G] * (H // G)
    stop = first + H // G
    if part_heads is not None:
        first += part % parts * part_heads
        stop = lw.minimum(first + part_heads, stop)
    stop = stop if due is None else lw.select(due, stop, first)
    sums = accumulate(H, start, one_head, start=first, stop=stop)
    if real is not None:
        sums = {name: lw.select(lw.read(real), total, 0) for name, total in sums.items()}
    if dk:
        lw.write(sums["dk"] * scores.scale, dk, own, mask=due)
    if dv:
        lw.write(scores.rescaled(sums["dv"]), dv, own, mask=due)
    if band and options.clamp:
        lw.atomic_add(sums["high"], band.table, {S: 0, H: part, R: R - 1})


@lw.kernel(
    [
        lw.WorkgroupConstraint(N),
        lw.WorkgroupConstraint(G, 1),
        lw.WorkgroupConstraint(B, 1),
        lw.TilingConstraint(P, 1),
    ]
)
def add_parts(
    k_parts: lw.Memory[B, G, P, N, D] | None,
    v_parts: lw.Memory[B, G, P, N, E] | None,
    dk: lw.Memory[B, G, N, D] | None,
    dv: lw.Memory[B, G, N, E] | None,
) -> None:
    given = {"dk": (k_parts, dk), "dv": (v_parts, dv)}
    pairs: dict[str, Any] = {name: pair for name, pair in given.items() if pair[0]}

    def step(sums: Sums) -> Sums:
        """A thread reads four parts. In a tile of four, they could lie in different waves."""
        places = [{P: 4 * scalar_index(P) + n} for n in range(4)]
        return {x: sum((lw.read(pairs[x][0], at) for at in places), sums[x]) for x in sums}

    start = {name: lw.Register[whole.axes](0) for name, (_, whole) in pairs.items()}
    for name, total in accumulate(P, start, step, stop=(P + 3) // 4).items():
        lw.write(total, pairs[name][1])
