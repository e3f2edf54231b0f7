"""Linear layers' adapters as the kernels take them: each with one mask, and three to a launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lorawave.kernels.dropout import Mask
from lorawave.kernels.linear import Down, Spans
from lorawave.kernels.mixed import mixed_down
from lorawave.ops import dropout
from lorawave.ops.layer import products
from lorawave.ops.layer.records import Dropout, Linear


class Adapter(NamedTuple):
    """Some `ranks` of the layer with the key `owner`. `scaling` includes dropout's factor."""

    owner: Any
    ranks: slice
    a: Tensor
    b: Tensor
    scaling: float
    mask: Mask | None
    spans: Spans | None

    def own(self, down: Tensor) -> Tensor:
        """Its columns of the layer's thin activation."""
        return down[:, self.ranks]


def mask(how: Dropout) -> Mask | None:
    return None if how.seed is None else Mask(how.seed, how.stream, dropout.threshold(how.p))


def scaled(factor: float, how: Dropout) -> float:
    return factor if how.seed is None else factor * dropout.keep_scale(how.p)


def spans(linear: Linear, tokens: int) -> Spans | None:
    if linear.several is None or (ranks := linear.several.spans) is None:
        return None
    return Spans(ranks[:, 0], ranks[:, 1], tokens // ranks.shape[0])


def by_launch(linears: Mapping[Any, Linear], tokens: int) -> list[list[Adapter]]:
    """Those that share a launch have one rank, and as much padding after it."""
    found = defaultdict(list)
    for key, linear in linears.items():
        for ranks, how in [] if linear.a is None else linear.dropouts():
            a, factor = linear.a[ranks], scaled(linear.scaling, how)
            padding = -linear.a.shape[0] % 8 if ranks.stop is None else 0
            found[int(a.shape[0]), int(padding)].append(
                Adapter(key, ranks, a, linear.b[:, ranks], factor, mask(how), spans(linear, tokens))
            )
    return [alike[n : n + 3] for alike in found.values() for n in range(0, len(alike), 3)]


def down(x: Any, parts: Sequence[tuple[Adapter, Tensor, Tensor, Mask | None]]) -> None:
    """Of each adapter: the matrix, the layer's thin activation, and x's mask."""
    shared = []
    for adapter, matrix, thin, how in parts:
        each = Down(matrix, adapter.own(thin), adapter.scaling, how)
        if adapter.spans is None:
            shared.append(each)
        else:
            mixed_down(x, each, adapter.spans)
    if shared:
        products.down(x, shared)
