"""The parts of a layer, as its operators take them. A part without a weight is absent."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.dispatch import Constant
from lorawave.ops import packed


class Dropout(NamedTuple):
    """Its mask is `dropout_mask(shape, p, seed + stream)`, so one seed serves many masks."""

    seed: Tensor | None = None
    stream: int = 0
    p: float = 0.0


STREAMS = 1024  # More than a layer has dropouts.


class Several(NamedTuple):
    """A `Linear`'s adapter as several, side by side along the rank.

    Either each has its own dropout, with the probability `ps[n]` and a stream that is `STREAMS * n`
    further on. Or each of x's sequences takes only the ranks from `spans[n, 0]` to `spans[n, 1]`.
    """

    ranks: tuple[int, ...] | None = None
    ps: tuple[float, ...] | None = None
    spans: Constant = None


class Linear(NamedTuple):
    """x weightᵀ + bias + scaling dropout(x) aᵀ bᵀ. The adapter is optional.

    A `magnitude` makes it DoRA. With a `packing`, `weight` holds that format's codes.
    """

    weight: Any = None
    bias: Any = None
    a: Any = None
    b: Any = None
    scaling: float = 1.0
    dropout: Dropout = Dropout()
    magnitude: Any = None
    packing: packed.Packing | None = None
    several: Several | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return packed.shape(self.weight, self.packing)

    @property
    def dtype(self) -> torch.dtype:
        return packed.dtype(self.weight, self.packing)

    def dropouts(self) -> list[tuple[slice, Dropout]]:
        """The ranks that have each dropout. The last take any padding too."""
        if self.several is None or self.several.ranks is None or self.several.ps is None:
            return [(slice(None), self.dropout)]
        (seed, stream, _), ends = self.dropout, [0, *accumulate(self.several.ranks[:-1]), None]
        return [
            (slice(*ends[n : n + 2]), Dropout(seed, stream + STREAMS * n, p) if p else Dropout())
            for n, p in enumerate(self.several.ps)
        ]


class Kept(NamedTuple):
    """What a linear layer saves for its backward pass: its scaled thin activation, and DoRA's."""

    down: Any = None
    total: Any = None  # The product before its gain.
    gain: Any = None
    inverse: Any = None  # Of the norm.


class Norm(NamedTuple):
    """x / rms(x) (weight + offset) + bias, for each run of as many features as `weight` has.

    If `centred`, the mean is subtracted first, which makes it LayerNorm.
    """

    weight: Any = None
    bias: Any = None
    eps: float = 0.0
    offset: float = 0.0
    centred: bool = False


class Heads(NamedTuple):
    """From [B, S, E] to attention's q, k and v, each [B, heads, S, size].

    `cos` and `sin` are [B or 1, S, rotated]. They turn feature d of q and k with feature
    d + rotated / 2, after `q_norm` and `k_norm`, and get no gradient.
    """

    size: int
    norm: Norm = Norm()
    q: Linear = Linear()
    k: Linear = Linear()
    v: Linear = Linear()
    q_norm: Norm = Norm()
    k_norm: Norm = Norm()
    cos: Tensor | None = None
    sin: Tensor | None = None


class Hidden(NamedTuple):
    """From x to dropout(activation(gate(z)) up(z)), where z = norm(x).

    Without a gate it is dropout(activation(up(z))).
    """

    activation: str  # silu, gelu, gelu_tanh or relu
    norm: Norm = Norm()
    gate: Linear = Linear()
    up: Linear = Linear()
    dropout: Dropout = Dropout()


class Output(NamedTuple):
    """From h to residual + norm(scale dropout(linear(h))), which ends either half of a layer."""

    linear: Linear
    dropout: Dropout = Dropout()
    scale: float = 1.0
    norm: Norm = Norm()
