"""The backward pass of five products, in which `attention_dkv` adds to more than its own sums."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lorawave.codegen.tiling import power_of_two, round_up
from lorawave.dsl.graph import SMALL
from lorawave.kernels.attention_backward import round_dq
from lorawave.kernels.band import BLOCK, Band, fold_band
from lorawave.kernels.key_gradients import Added
from lorawave.kernels.tuning import BAND_ENTRIES, CACHED_ELEMENTS, added_keys


def pays(factors: tuple[Tensor, ...], o: Any, wanted: frozenset[str]) -> bool:
    """On Hopper, for q, k, v and the output's gradient. Documents' lengths are unknown here."""
    (_, heads, queries, size), (_, groups, keys, _) = factors[0].shape, factors[1].shape
    strides = [n for x in factors for n in (x.storage_offset(), *x.stride()[:3])]
    given = [queries, keys, *strides, o.left or 0, o.right or 0]
    if torch.are_deterministic_algorithms_enabled() or not _are_known(*given):
        return False
    if o.left is not None and o.right is not None:
        keys = min(keys, o.left + o.right)
    elif o.left is not None or o.right is not None:
        keys -= min(queries, keys) // 2
    aligned = not any(n % 8 for n in strides) and all(x.stride(3) == 1 for x in factors)
    # In narrower heads, what a table's gradient adds to each step outweighs two products.
    beside = {"sinks", "bias"} if size > 96 and _has_band(o) else {"sinks"}
    plain = o.key_segments is None and o.dense is None and wanted - beside == {*"qkv"}
    plain &= o.score_mod is None or bool(size > 64)  # Narrow heads' tiles leave it no registers.
    elements, burdened = factors[0].numel(), bool(heads > groups) or "bias" in wanted
    cached = _are_known(elements) and elements <= CACHED_ELEMENTS and o.left is None
    first, last = (round_up(int(n), 32) if n > 16 else 0 for n in (size, factors[2].shape[3]))
    return first == last and added_keys(first, burdened, cached) <= keys and aligned and plain


def _are_known(*numbers: Any) -> bool:
    return all(type(n) is int for n in numbers)


def sees_below(o: Any) -> bool:
    """False only if no query sees a distance below a clamped table's first."""
    edges: Any = o.right, o.min_distance if o.clamp else None
    return not (_are_known(*edges) and sum(edges) <= 0)


def _has_band(o: Any) -> bool:
    """Whether a band can take a table's gradient. A visible low end needs sums along whole rows."""
    if o.table is None or o.stored_offset is not None or o.first_key is not None:
        return False
    entries = o.table.shape[1]
    known = _are_known(entries, o.query_offset, o.min_distance)
    near = known and abs(o.query_offset - o.min_distance) < SMALL
    return near and entries <= BAND_ENTRIES and not (o.clamp and sees_below(o))


def begin(q: Tensor, table_sums: Tensor | None, o: Any) -> Any:
    """`find_delta` must zero its `dq`."""
    width, band = round_up(int(q.shape[3]), 32), None
    if table_sums is not None:
        (_, heads, entries), shift = table_sums.shape, o.query_offset - o.min_distance
        first = -(-shift % BLOCK)
        sums = table_sums.new_zeros(1, heads, BLOCK, round_up(entries - first + BLOCK - 1, BLOCK))
        band = Band._make([sums, table_sums, (shift - first) // BLOCK, first])
    padded = q.new_empty(power_of_two(width)) if width.bit_count() > 1 else None
    return Added._make([q.new_empty(q.shape, dtype=torch.float32), padded, band])


def finish(added: Any, dq: Any, o: Any) -> None:
    round_dq(added.dq, dq, abs(o.scale))
    if added.band:
        fold_band(added.band)
