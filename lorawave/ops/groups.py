"""How a quantiser's parameters lie over its weight. All layouts become groups along rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lorawave.kernels.tuning import groups_per_share, row_piece
from lorawave.ops.arguments import check_broadcasts, invalid


def _varies(parameter: Tensor, dim: int) -> bool:
    return parameter.dim() >= -dim and parameter.shape[dim] != 1


def _along_rows(weight: Tensor, shape: Sequence[int], parameter: Tensor) -> bool:
    return len(shape) in (2, 3) and shape[0] == weight.shape[0] and not _varies(parameter, -1)


def _along_columns(weight: Tensor, shape: Sequence[int], parameter: Tensor) -> bool:
    return len(shape) in (2, 3) and shape[-1] == weight.shape[1] and not _varies(parameter, -2)


def check_layout(weight: Tensor, shape: Sequence[int], name: str, parameter: Tensor) -> None:
    if any(n < 0 for n in shape) or math.prod(shape) != weight.numel():
        raise invalid("input_shape", f"is {list(shape)}, not a reshape of {list(weight.shape)}")
    check_broadcasts(name, parameter, shape)
    if not (
        parameter.numel() == 1
        or _along_rows(weight, shape, parameter)
        or _along_columns(weight, shape, parameter)
    ):
        raise invalid(
            name,
            f"has shape {list(parameter.shape)} for an input_shape of {list(shape)}. For a weight "
            "[N, K], use [N, 1] or [1, K] with [N, K], [N, K/g, 1] with [N, K/g, g], "
            "[N/g, 1, K] with [N/g, g, K], or one element",
        )


class Groups(NamedTuple):
    """The weight, or its transpose, has `rows` of `shares` x `walked` groups of `size` columns.

    `given` is the parameters' shape as (rows, groups), with 1 where they are shared.
    """

    transposed: bool
    given: tuple[int, int]
    rows: int
    shares: int
    walked: int
    size: int

    @classmethod
    def of(cls, weight: Tensor, shape: Sequence[int], parameter: Tensor) -> Groups:
        transposed = parameter.numel() != 1 and not _along_rows(weight, shape, parameter)
        rows, columns = weight.shape[::-1] if transposed else weight.shape
        own_rows = rows if _varies(parameter, -1 if transposed else -len(shape)) else 1
        groups = parameter.numel() // own_rows
        size = columns // groups if groups > 1 else row_piece(columns)
        walked = groups_per_share(columns // size)
        return cls(transposed, (own_rows, groups), rows, columns // size // walked, walked, size)

    def oriented(self, matrix: Tensor) -> Tensor:
        return matrix.T if self.transposed else matrix

    def split(self, matrix: Tensor) -> Tensor:
        """A view of a matrix that has the weight's columns."""
        return self.oriented(matrix).unflatten(1, (self.shares, self.walked, self.size))

    def spread(self, parameter: Tensor) -> Tensor:
        """One value for each row, share and group."""
        given = self.oriented(parameter.reshape(self.given[:: -1 if self.transposed else 1]))
        return given.expand(self.rows, self.shares * self.walked).unflatten(1, (-1, self.walked))

    def gathered(self, gradient: Tensor, parameter: Tensor) -> Tensor:
        """The gradient of `parameter`, from that of `spread(parameter)`."""
        given = self.oriented(gradient.flatten(1).sum_to_size(self.given))
        return given.contiguous().view(parameter.shape).to(parameter.dtype)
