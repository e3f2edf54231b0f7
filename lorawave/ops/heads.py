"""Lets the kernels for matrices read an activation that lies head by head, as [B, H, S, D]."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from torch import Tensor

from lorawave import jit


class Matrix:
    """Stands for [tokens, features] or its transpose. `blocks` has two dimensions for each."""

    def __init__(self, blocks: Tensor, outer: str = "BH") -> None:
        self.blocks, self.outer = blocks, outer
        self.dtype, self.new_empty = blocks.dtype, blocks.new_empty
        self.shape = blocks.shape[0] * blocks.shape[1], blocks.shape[2] * blocks.shape[3]

    @property
    def T(self) -> Matrix:
        return Matrix(self.blocks.permute(2, 3, 0, 1), self.outer[::-1])


def matrix(heads: Tensor) -> Any:
    return Matrix(heads.transpose(1, 2))


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """Inside it, a kernel takes a `Matrix`. Its axes are split wherever the strides require it."""
    before = jit.interceptor.get()

    def launch(kernel: jit.Kernel, values: Sequence[Any]) -> None:
        with jit.intercepted(before):
            _launch(kernel, dict(zip(kernel._definition.kinds, values)))

    with jit.intercepted(launch):
        yield


def _launch(kernel: jit.Kernel, values: dict[str, Any]) -> None:
    kinds: dict[str, Any] = kernel._definition.kinds
    drops = any(x is not None for name, x in values.items() if name.endswith("seed"))
    blocks: dict[str, tuple[int, int]] = {}
    for name, x in values.items():
        for dim, axis in enumerate(kinds[name].axes if isinstance(x, Matrix) else ()):
            (count, size), steps = x.blocks.shape[2 * dim :][:2], x.blocks.stride()[2 * dim :]
            if axis not in blocks and count > 1 and size > 1 and steps[0] != size * steps[1]:
                # A known head size lets dropout share its random words, but makes a variant.
                known = int(size) if drops and x.outer[dim] == "H" else None
                blocks[axis], kernel = (count, size), _split(kernel, axis, x.outer[dim], known)
    kernel(*(_viewed(x, getattr(kinds[name], "axes", ()), blocks) for name, x in values.items()))


@functools.cache
def _split(kernel: jit.Kernel, axis: str, outer: str, size: int | None) -> jit.Kernel:
    outer = "G" if outer in kernel._definition.division.tile_sizes else outer  # The keys' heads.
    return kernel.split(sympy.Symbol(axis), sympy.Symbol(outer), size)


def _viewed(x: Any, axes: Sequence[str], blocks: dict[str, tuple[int, int]]) -> Any:
    whole = isinstance(x, Tensor)
    x = x.blocks if isinstance(x, Matrix) else x
    for dim, axis in reversed(list(enumerate(axes if x is not None else ()))):
        if whole and axis in blocks:
            x = x.unflatten(dim, blocks[axis])
        elif not whole and axis not in blocks:
            x = x.flatten(2 * dim, 2 * dim + 1)
    return x
