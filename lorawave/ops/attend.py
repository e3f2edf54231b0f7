"""`attention`: checks its arguments and flattens them for the operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lorawave.dsl import formula
from lorawave.dsl.errors import KernelError
from lorawave.dsl.types import DTYPE_NAMES
from lorawave.ops import attention_gradients, attention_op, dropout  # noqa: F401 (registers itself)
from lorawave.ops.arguments import (
    FLOATS,
    INTEGERS,
    check_shape,
    check_tensor,
    integer,
    invalid,
    number,
)
from lorawave.ops.bias import Alibi, Bias, RelativeBias, T5Bias, flatten

Window = tuple[int | None, int | None]
Segments = Tensor | tuple[Tensor, Tensor]

_MAX_HEAD = 1024
_UNBOUNDED = 1 << 60  # A side of a window, such as sys.maxsize, that no distance reaches.
_SCORE_MOD_DTYPES = (torch.float32, torch.int64, torch.int64, torch.int64, torch.int64)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Bias | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    query_offset: int | Tensor | None = None,
    key_mask: Tensor | None = None,
    segment_ids: Segments | None = None,
    scale: float | Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """`softmax(scale * q @ k.mT + bias) @ v`, and with `return_lse` each row's log-sum-exp.

    `q` is [B, H, Sq, D], `k` [B, Hkv, Sk, D] and `v` [B, Hkv, Sk, Dv]. Query i stands at position
    `i + query_offset`, and its distance from key j is that position less j. `causal` keeps
    distances from 0 up, and `window=(left, right)` those from -right to left. `key_mask`, [B, Sk],
    is true for real keys. `segment_ids`, [B, S] or a pair for queries and keys, must match.
    `score_mod(score, batch, head, query, key)` is an elementwise function in the kernel language,
    applied after the bias. It may index tensors, which get gradients.
    A row with no visible key gives 0, an lse of -inf and no gradient.
    `sinks`, [H], is one more logit in each row's softmax and lse, with no value.
    """
    given = checked(
        q,
        k,
        v,
        bias,
        causal=causal,
        window=window,
        query_offset=query_offset,
        key_mask=key_mask,
        segment_ids=segment_ids,
        scale=scale,
        score_mod=score_mod,
        dropout_p=dropout_p,
        seed=seed,
        return_lse=return_lse,
        sinks=sinks,
    )
    found = attention_op.attend(given)
    return (found.out, found.lse) if return_lse else found.out


def checked(
    q: Tensor, k: Tensor, v: Tensor, bias: Bias | None = None, *, scale: Any = None, **options: Any
) -> attention_op.Inputs:
    """`attention`'s arguments as the operator takes them."""
    _check_inputs(q, k, v)
    q, scale = _with_positive_scale(q, scale)
    shape = q.shape[0], q.shape[1], q.shape[2], k.shape[2]
    return prepared(shape, q.device, bias, scale=scale, **options)._replace(q=q, k=k, v=v)


def prepared(
    shape: tuple[int, int, int, int],
    device: torch.device,
    bias: Bias | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    query_offset: int | Tensor | None = None,
    key_mask: Tensor | None = None,
    segment_ids: Segments | None = None,
    scale: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> attention_op.Inputs:
    """The operator's inputs for scores of `shape`, [B, H, Sq, Sk], still without q, k and v."""
    batch, heads, queries, keys = shape
    if scale is not None and (scale := number("scale", scale)) < 0:
        raise invalid("scale", f"is {scale}, but only ops.attention takes a negative one")
    flat = flatten(bias, shape, device)
    left, right = window_sides(window, causal)
    offset = position_offset(query_offset, queries, keys, bias, (left, right))
    if isinstance(offset, Tensor):
        check_tensor("query_offset", offset, INTEGERS)
        check_shape("query_offset", offset)
    if key_mask is not None:
        check_tensor("key_mask", key_mask, [torch.bool], device)
        check_shape("key_mask", key_mask, B=batch, Sk=keys)
    segments = segment_pair(segment_ids)
    if segment_ids is not None:
        for ids, length in zip(segments, ({"Sq": queries}, {"Sk": keys})):
            check_tensor("segment_ids", ids, INTEGERS, device)
            check_shape("segment_ids", ids, B=batch, **length)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, device)
        check_shape("sinks", sinks, H=heads)
    text, captured = (None, []) if score_mod is None else recorded(score_mod)
    for tensor in captured:
        if len(captured) > len(attention_op.Tensors._fields) or tensor.dim() > 4:
            raise invalid("score_mod", "may capture up to 4 tensors, of up to 4 dimensions each")
        if tensor.dtype not in DTYPE_NAMES:
            raise invalid("score_mod", f"captures a tensor of dtype {tensor.dtype}")
        if tensor.device != device:
            raise invalid("score_mod", f"captures a tensor on {tensor.device}, not on {device}")
    p = dropout.probability("dropout_p", dropout_p)
    return attention_op.Inputs(
        None,
        None,
        None,
        flat.tensor,
        offset.to(device) if isinstance(offset, Tensor) else None,
        key_mask,
        *segments,
        dropout.seed_tensor(seed, device) if p > 0 else None,
        flat.kind,
        flat.distance,
        0 if isinstance(offset, Tensor) else offset,
        left,
        right,
        scale,
        text,
        p,
        passes_over(offset, queries, keys, (left, right), segments),
        bool(return_lse),
        sinks,
        attention_op.Tensors(*captured) if captured else None,
    )


def _check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_tensor("q", q, FLOATS)
    check_shape("q", q, B=None, H=None, Sq=None, D=None)
    check_tensor("k", k, FLOATS, q.device)
    check_shape("k", k, B=q.shape[0], Hkv=None, Sk=None, D=q.shape[3])
    check_tensor("v", v, FLOATS, q.device)
    check_shape("v", v, B=q.shape[0], Hkv=k.shape[1], Sk=k.shape[2], Dv=None)
    if k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
        raise invalid("k", f"has {k.shape[1]} heads, which must divide the {q.shape[1]} of 'q'")
    for name, tensor in (("q", q), ("v", v)):
        if not 0 < tensor.shape[3] <= _MAX_HEAD:
            raise invalid(name, f"has a head size of {tensor.shape[3]}. Use 1 to {_MAX_HEAD}")


def passes_over(offset: Any, queries: int, keys: int, sides: Window, segments: Any) -> bool:
    """Whether these may hide a key from all queries. In decoding, it stays as the cache grows."""
    (left, right), stored = sides, isinstance(offset, Tensor)
    if segments[0] is not None and (segments[0] is not segments[1] or stored or offset != 0):
        return True  # Otherwise each query sees its own key.
    if left is not None and (stored or queries == 1 or offset > left):
        return True
    return right is not None and bool(stored or offset + queries + right < keys)


def _with_positive_scale(q: Tensor, scale: Any) -> tuple[Tensor, float | None]:
    """The kernels take a number that is not negative. Anything else is folded into `q`."""
    if scale is None:
        return q, None
    if isinstance(scale, Tensor):
        check_tensor("scale", scale, FLOATS)
        check_shape("scale", scale)
        return q * scale, 1.0
    factor = number("scale", scale)
    return (-q, -factor) if factor < 0 else (q, factor)


def window_sides(window: Any, causal: bool) -> Window:
    """How far a query sees to the left and to the right. None is unbounded."""
    if window is not None and not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise invalid("window", f"must be a pair (left, right), not {window!r}")
    sides: list[int | None] = []
    for given in window or (None, None):
        side = -1 if given is None else integer("window", given)
        if side < -1:
            raise invalid("window", f"is {window}, but each side must be None, -1 or at least 0")
        sides.append(None if side == -1 or side >= _UNBOUNDED else side)
    return sides[0], 0 if causal else sides[1]


def position_offset(offset: Any, queries: int, keys: int, bias: Any, sides: Window) -> int | Tensor:
    if offset is not None:
        return offset if isinstance(offset, Tensor) else integer("query_offset", offset)
    windowed = sides[0] is not None or sides[1] is not None
    if (windowed or isinstance(bias, (RelativeBias, T5Bias, Alibi))) and queries != keys:
        raise invalid(
            "query_offset",
            f"is needed with {queries} queries and {keys} keys. Pass 0 to align the first query "
            f"with the first key (top-left), or Sk - Sq = {keys - queries} to align the last ones "
            "(bottom-right, as when decoding with a cache)",
        )
    return 0


def segment_pair(segment_ids: Any) -> tuple[Any, Any]:
    if not isinstance(segment_ids, (tuple, list)):
        return segment_ids, segment_ids
    if len(segment_ids) != 2:
        raise invalid("segment_ids", "must be a tensor, or a pair for the queries and the keys")
    return segment_ids[0], segment_ids[1]


def recorded(score_mod: Any) -> formula.Formula:
    """`score_mod` as text. Equal functions give equal text, and so share their kernels."""
    if not callable(score_mod):
        raise invalid("score_mod", f"must be a function, not {type(score_mod).__name__}")
    if torch.compiler.is_compiling():
        return formula.record(score_mod, _SCORE_MOD_DTYPES)
    try:
        return formula.record_checked(score_mod, _SCORE_MOD_DTYPES)
    except KernelError:
        raise
    except Exception as error:
        problem = (
            "must be a function of (score, batch, head, query, key) in the kernel language, as in "
            f"lw.tanh(score). It raised {type(error).__name__}: {error}"
        )
        raise invalid("score_mod", problem) from error
