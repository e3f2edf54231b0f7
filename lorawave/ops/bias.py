"""The position biases that attention computes inside its kernels, from a distance i - j."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.ops.arguments import (
    FLOATS,
    check_broadcasts,
    check_shape,
    check_tensor,
    integer,
    invalid,
)
from lorawave.runtime.private import unobserved


def _check_table(table: Any, ranks: tuple[int, ...], shapes: str) -> None:
    check_tensor("table", table, (*FLOATS, torch.float64))  # The reference takes float64.
    if table.dim() not in ranks:
        raise invalid("table", f"has shape {list(table.shape)}, but must be {shapes}")


@dataclass(init=False, eq=False)
class RelativeBias:
    """Entry t of `table`, which is [R], [H, R] or [B, H, Sq, R], serves distance min_distance + t.

    Distances outside the table take its nearest end, or with `outside="zero"` no bias.
    """

    table: Tensor
    min_distance: int
    outside: str

    def __init__(self, table: Tensor, min_distance: int = 0, outside: str = "clamp") -> None:
        _check_table(table, (1, 2, 4), "[R], [H, R] or [B, H, Sq, R]")
        if table.shape[-1] == 0:
            raise invalid("table", "has no entries")
        if outside not in ("clamp", "zero"):
            raise invalid("outside", f"must be 'clamp' or 'zero', not {outside!r}")
        self.table, self.outside = table, outside
        self.min_distance = integer("min_distance", min_distance)


@dataclass(init=False, eq=False)
class T5Bias:
    """T5's logarithmic buckets. `table` is [buckets, H], as transformers stores it."""

    table: Tensor
    max_distance: int
    bidirectional: bool

    def __init__(self, table: Tensor, max_distance: int = 128, bidirectional: bool = False) -> None:
        _check_table(table, (2,), "[buckets, H]")
        self.table, self.bidirectional = table, bidirectional
        self.max_distance = integer("max_distance", max_distance)
        exact = table.shape[0] // (4 if bidirectional else 2)
        if exact == 0:
            raise invalid("table", f"has {table.shape[0]} buckets, which is too few")
        if self.max_distance <= exact:
            problem = f"is {max_distance}, but must exceed the {exact} exact buckets"
            raise invalid("max_distance", problem)


@dataclass(init=False, eq=False)
class Alibi:
    """The bias `-slopes[h] * abs(distance)`. `slopes` is [H], and defaults to the paper's."""

    slopes: Tensor | None

    def __init__(self, slopes: Tensor | None = None) -> None:
        if slopes is not None:
            check_tensor("slopes", slopes, (*FLOATS, torch.float64))
            check_shape("slopes", slopes, H=None)
        self.slopes = slopes


Bias = Tensor | RelativeBias | T5Bias | Alibi


class Flat(NamedTuple):
    """A bias as a torch operator can take it. `distance` is its min_distance or max_distance."""

    tensor: Tensor | None
    kind: str
    distance: int = 0


def flatten(bias: Any, scores: tuple[int, int, int, int], device: torch.device) -> Flat:
    """Checks a bias against the scores' shape."""
    if bias is None:
        return Flat(None, "none")
    if isinstance(bias, Tensor):
        if bias.dtype == torch.bool:
            raise invalid("bias", "is boolean, but it is added. Use key_mask, or 0 and -inf")
        check_tensor("bias", bias, FLOATS, device)
        check_broadcasts("bias", bias, scores)
        return Flat(bias, "dense")
    if isinstance(bias, Alibi):
        slopes = _default_slopes(scores[1], device) if bias.slopes is None else bias.slopes
        check_tensor("bias.slopes", slopes, FLOATS, device)
        check_shape("bias.slopes", slopes, H=scores[1])
        return Flat(slopes, "alibi")
    if not isinstance(bias, (RelativeBias, T5Bias)):
        kinds = "a tensor, RelativeBias, T5Bias, Alibi or None"
        raise invalid("bias", f"must be {kinds}, not {type(bias).__name__}")
    table = bias.table
    check_tensor("bias.table", table, FLOATS, device)
    if isinstance(bias, T5Bias):
        check_shape("bias.table", table, buckets=None, H=scores[1])
        kind = "t5_bidirectional" if bias.bidirectional else "t5"
        return Flat(table, kind, bias.max_distance)
    leading = scores[:3] if table.dim() == 4 else scores[1:2]
    check_broadcasts("bias.table", table, (*leading, table.shape[-1]))
    return Flat(table, bias.outside, bias.min_distance)


def _default_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for the largest power of two, then the values between its terms."""
    n = 1
    while 2 * n <= heads:
        n *= 2
    series = torch.logspace(-8 / n, -8, n, base=2, dtype=torch.float32, device=device)
    return series if n == heads else torch.cat([series, series * 2 ** (4 / n)])[:heads]


class Buckets(NamedTuple):
    """T5's buckets as a clamped table of `entries`, which `runs` of (first entry, bucket) fill."""

    min_distance: int
    entries: int
    runs: tuple[tuple[int, int], ...]


@functools.lru_cache(maxsize=64)
def t5_buckets(count: int, max_distance: int, bidirectional: bool) -> Buckets:
    """The table is cut to the distances that differ, so that more tiles see one constant.

    Some distances lie exactly on an edge, so this repeats transformers' float32 arithmetic.
    """
    side = count // 2 if bidirectional else count
    exact = side // 2

    def edges() -> list[int]:
        far = torch.arange(exact, max_distance + 1, dtype=torch.float32, device="cpu")
        steps = torch.log(far / exact) / math.log(max_distance / exact) * (side - exact)
        return (exact + steps.long()).clamp(max=side - 1).tolist()

    past = [*range(exact), *unobserved(edges)]
    future = [side + bucket for bucket in past[:0:-1]] if bidirectional else []
    buckets = future + past
    changes = [n for n in range(1, len(buckets)) if buckets[n] != buckets[n - 1]]
    first = changes[0] - 1
    runs = tuple((n - first, buckets[n]) for n in [first, *changes])
    return Buckets(first - len(future), changes[-1] - first + 1, runs)
