"""The launches of attention's backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lorawave.codegen.targets import GPUS
from lorawave.compiled import emulation
from lorawave.dsl.errors import DerivativeError
from lorawave.kernels.attention_backward import (
    Groups,
    attention_dbias,
    attention_dq,
    find_delta,
    find_ordinary,
    sink_gradient,
)
from lorawave.kernels.buckets import fold_buckets
from lorawave.kernels.key_gradients import add_parts, attention_dk_or_dv, attention_dkv
from lorawave.kernels.scores import Rows
from lorawave.kernels.starts import WIDTH
from lorawave.kernels.tuning import (
    KEY_TILE,
    SLAB_QUERIES,
    head_parts,
    keeps_both_sums,
    shares_a_launch,
)
from lorawave.ops import attention_added
from lorawave.ops.arguments import machine, with_unit_stride
from lorawave.ops.attention_op import (
    Inputs,
    Results,
    Tensors,
    attend,
    empty_heads,
    if_known,
    in_four_dimensions,
    skipping,
    spans_of,
    tamed_keys,
)
from lorawave.runtime.launch import target_of

# Up to this size, float32 scores are so nearly exact that the rounding of the output, which `delta`
# passes on, would be most of dq's error. In a wider head the scores' own rounding outweighs it.
_NARROW_HEAD = 8


@attend.backward
def backward(x: Inputs, saved: Results, grads: Results, wanted: frozenset[str]) -> dict[str, Any]:
    x = x if saved.k is None else x._replace(k=saved.k, v=saved.v)
    options, dlse = x.options(), grads.lse
    k, v = tamed_keys(x, options) if x.hides_keys and saved.k is None else (x.k, x.v)
    dout = torch.zeros_like(saved.out) if grads.out is None else with_unit_stride(grads.out)
    found = {
        name: empty_heads(t, t.shape[3]) if name in wanted else None
        for name, t in zip("qkv", x[:3])
    }
    on_hopper = x.q.dtype != torch.float32 and _is_on_hopper(x)
    adds = on_hopper and attention_added.pays((x.q, k, v, dout), options, wanted)
    groups = None if x.q.dtype == torch.float32 else _groups(saved, (x.q if adds else x.k).shape[1])
    ordinary = groups and groups.ordinary
    delta = x.q.new_empty(x.q.shape[:3], dtype=torch.float32)
    lines = [row.flatten(0, 1) for row in (saved.shift, saved.rest, delta)]
    rows = Rows._make([*lines, ordinary, dlse is None])
    pieces = None
    if on_hopper and wanted & {"k", "v"}:
        pieces = delta.new_empty((*delta.shape, WIDTH), dtype=torch.bfloat16)
    sums = _zeroed_sums(x.q, options) if "bias" in wanted else (None, None, None)
    spans = spans_of(x) if saved.spans is None else saved.spans
    captured, added = _zeroed_captures(x, wanted), None
    if adds:
        added = attention_added.begin(x.q, sums[0], options)
        written = rows._replace(ordinary=None), pieces, added.dq, groups
        find_delta(saved.out, dout, dlse, *written, abs(options.scale))
    else:
        if groups:
            find_ordinary(groups)
        given = x.q, k, v, x.sinks, saved.out, dout, dlse, rows, pieces, found["q"], *sums
        refine = x.q.dtype == torch.float32 and bool(x.q.shape[3] <= _NARROW_HEAD)
        by_query = skipping(x, options, spans)
        below = attention_added.sees_below(options)
        attention_dq(*given, in_four_dimensions(captured.values()), refine, below, by_query)
    for (name, total), like in zip(captured.items(), x.captured or ()):
        found[name] = None if total is None else total.to(like.dtype)
    if "sinks" in wanted:
        found["sinks"] = x.sinks.new_empty(x.sinks.shape)
        sink_gradient(x.sinks, saved.shift, saved.rest, delta, found["sinks"])
    shared = x.q, k, v, dout, rows
    if wanted & {"k", "v"}:
        spans = spans if x.shares_segments and x.key_mask is None else spans_of(x, by_key=True)
        by_key = skipping(x, options, spans)
        _key_gradients((*shared, pieces), [found["k"], found["v"]], added, by_key)
    if added:
        attention_added.finish(added, found["q"], options)
    if "bias" in wanted and x.bias_shifts_rows:
        by_row = (
            torch.zeros_like(delta) if dlse is None else dlse.masked_fill(saved.lse.isneginf(), 0)
        )
        found["bias"] = _reduced(by_row[..., None].contiguous(), x.bias)
    elif "bias" in wanted and options.dense is not None:
        # Beside two 16-bit products, the test for a lone key would cost a tenth of the time.
        rows = rows._replace(ordinary=None, zero_lone=rows.zero_lone and ordinary is None)
        found["bias"] = _dense_gradient(x.bias, (*shared[:-1], rows), options)
    elif "bias" in wanted:
        found["bias"] = _folded(x, next(partial for partial in sums if partial is not None))
    return found


def _is_on_hopper(x: Inputs) -> bool:
    gpu = GPUS.get(emulation.target or (target_of(x.q.device) if x.q.is_cuda else ""))
    return gpu is not None and gpu.matrix.b is None


def _key_gradients(shared: tuple[Any, ...], gradients: list[Any], added: Any, options: Any) -> None:
    """Parts are rounded to the gradients' dtype, as each head's share is in plain torch."""
    (batch, heads, queries, _), (_, groups, keys, _) = shared[0].shape, shared[1].shape
    (on_gpu, processors), rows = machine(shared[0].device), queries
    if isinstance(queries, int) and None not in (options.left, options.right):
        rows = if_known(min, queries, options.left + options.right + KEY_TILE)
    causal = options.left is None and options.right is not None
    tiles, group = batch * groups * -(-keys // KEY_TILE), heads // groups
    each, parts = None, gradients
    padded = options.key_mask is not None
    count = if_known(head_parts, tiles, group, rows, causal, padded, processors)
    # Workgroups that drift apart through a group's heads would add to more than the cache holds.
    if (count := group if added else count) > 1:
        each = -(-group // count)
        shape = batch, groups, -(-group // each)
        parts = [x if x is None else x.new_empty(*shape, *x.shape[2:]) for x in gradients]
    dk, dv = (x if x is None or each is None else x.flatten(1, 2) for x in parts)
    sizes = [int(x.shape[3]) for x in (dk, dv) if x is not None]
    loop = if_known(int, rows * (each or group))
    idle = if_known(int, batch * groups * count * -(-2 * keys // KEY_TILE)) <= processors
    on_hopper = shared[-1] is not None  # Only there do the rows have pieces.
    if not on_gpu or len(sizes) < 2 or keeps_both_sums(sizes[0], sizes[1], loop, idle):
        attention_dkv(*shared, dk, dv, added, each, options)
    elif on_hopper and shares_a_launch(max(sizes), if_known(int, tiles * count), processors):
        attention_dk_or_dv(*shared, dk, dv, shared[0].new_empty(2), each, options)
    else:
        attention_dkv(*shared, None, dv, None, each, options)
        attention_dkv(*shared, dk, None, None, each, options)
    if each is not None:
        add_parts(*parts, *gradients)


def _groups(saved: Results, count: int) -> Any:
    batch, heads, queries = saved.shift.shape
    lines = (x.reshape(batch, count, heads // count * queries) for x in (saved.shift, saved.rest))
    return Groups._make([*lines, saved.shift.new_empty((batch, count), dtype=torch.int32)])


def _zeroed_sums(q: Tensor, options: Any) -> tuple[Tensor | None, ...]:
    """Where `attention_dq` adds the gradient of a table, a table per query, or slopes."""
    slabs = 1
    if torch.are_deterministic_algorithms_enabled():
        slabs = max(1, q.shape[0] * -(-q.shape[2] // SLAB_QUERIES))
    return tuple(
        None if bias is None else q.new_zeros((*leading, *bias.shape), dtype=torch.float32)
        for bias, leading in (
            (options.table, [slabs]),
            (options.query_table, []),
            (options.slopes, [slabs]),
        )
    )


def _zeroed_captures(x: Inputs, wanted: frozenset[str]) -> dict[str, Tensor | None]:
    given = {f"captured.{name}": like for name, like in zip(Tensors._fields, x.captured or ())}
    if torch.are_deterministic_algorithms_enabled() and not wanted.isdisjoint(given):
        raise DerivativeError(
            "The gradient of a tensor that score_mod captures is added in no fixed order, but "
            "torch.use_deterministic_algorithms is on. Pass the tensor as the bias, or detach it."
        )
    return {
        name: like.new_zeros(like.shape, dtype=torch.float32) if name in wanted else None
        for name, like in given.items()
    }


def _reduced(partial: Tensor, bias: Tensor) -> Tensor:
    same = partial.numel() == bias.numel()
    return (partial.view(bias.shape) if same else partial.sum_to_size(bias.shape)).to(bias.dtype)


def _folded(x: Inputs, partial: Tensor) -> Tensor:
    if (buckets := x.buckets) is None:
        return _reduced(partial, x.bias)
    dbias = x.bias.new_empty(x.bias.shape)
    fold_buckets(partial[0] if partial.shape[0] == 1 else partial.sum(0), dbias, buckets.runs)
    return dbias


def _dense_gradient(bias: Tensor, shared: tuple[Any, ...], options: Any) -> Tensor:
    """A vector or a scalar has too few tiles to fill a device, so it gets a sum for each head."""
    shape, dtype = (1,) * (4 - bias.dim()) + bias.shape, bias.dtype
    by_query, by_key = (bool(own == size) for own, size in zip(shape[2:], options.dense.shape[2:]))
    if not (by_query and by_key):
        shape, dtype = options.dense.shape[:2] + shape[2:], torch.float32
    partial = bias.new_empty(shape, dtype=dtype)
    attention_dbias(by_query, by_key)(*shared, partial, options)
    return _reduced(partial, bias)
