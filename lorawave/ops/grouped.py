"""The launches that sort rows by expert and multiply them, forward and backward.

Rows are [blocks, rows of a block, features] here, as `kernels/routing.py` lays them out.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorawave.codegen.sizes import fitted
from lorawave.compiled import emulation
from lorawave.kernels import formats, routing, tuning
from lorawave.kernels import grouped as kernels
from lorawave.ops import packed
from lorawave.ops.arguments import empty_thin
from lorawave.ops.arguments import rows as as_rows


class Experts(NamedTuple):
    """One linear layer for each expert `e`: x weight[e]ᵀ + bias[e] + scaling x a[e]ᵀ b[e]ᵀ.

    `weight` is [E, N, K], `bias` [E, N], `a` [E, r, K] and `b` [E, N, r], with any strides.
    With a `packing`, `weight` holds that format's codes.
    """

    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scaling: float = 1.0
    packing: packed.Packing | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return packed.shape(self.weight, self.packing)

    @property
    def dtype(self) -> torch.dtype:
        return packed.dtype(self.weight, self.packing)


def _dense(layer: Experts) -> Tensor:
    """The weight. A packed one is written to a temporary, which lives until its product ends."""
    if layer.packing is None:
        return layer.weight
    weight = layer.weight.new_empty(layer.shape, dtype=layer.dtype)
    formats.unpack(packed.for_kernels(layer.weight, layer.packing.flat()), as_rows(weight))
    return weight


class Routes(NamedTuple):
    owners: Tensor
    filled: Tensor
    firsts: Tensor
    counts: Tensor
    places: Tensor
    slots: Tensor
    shares: Tensor

    @staticmethod
    def of(ids: Tensor, weights: Tensor, experts: int) -> Routes:
        """There are blocks enough for any routing: at worst, every expert's last has one row.

        None is longer than the tokens need, or than four times an expert's even share. Tables are
        whole vectors long, or a kernel would be compiled for either alignment.
        """
        usual = torch.sym_min((ids.numel() + experts - 1) // experts, (ids.shape[0] + 3) // 4)
        size = torch.sym_min(4 * torch.sym_max(usual, 1), tuning.BLOCK_ROWS[ids.is_cuda])
        started = torch.sym_min(ids.numel(), experts)
        blocks = (started + (ids.numel() - started) // size + 3) // 4 * 4
        shapes = [blocks], [blocks], [experts], [experts], ids.shape, [blocks, size]
        tables = [ids.new_empty(shape, dtype=torch.int32) for shape in shapes]
        made = Routes._make([*tables, ids.new_empty(shapes[-1], dtype=torch.float32)])
        found = routing.Sorted(*(x.view(-1) for x in (made.firsts, *made[4:])))
        routing.count_slots(ids := ids.reshape(-1), made.counts)
        routing.sort_slots(ids, weights.reshape(-1), made.counts, made.blocks, found, size)
        return made

    @property
    def blocks(self) -> routing.Blocks:
        return routing.Blocks(self.owners, self.filled)

    @property
    def runs(self) -> kernels.Runs:
        return kernels.Runs(self.firsts, self.counts)

    def gather(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        rows = x.new_empty((*self.slots.shape, x.shape[1]), dtype=dtype)
        routing.gather_rows(self.blocks, self.slots, x, rows, int(self.places.shape[1]))
        return rows

    def multiply(self, x: Tensor, weight: Tensor, *rest: Any) -> None:
        on_cpu = x.is_cpu and emulation.target is None
        if on_cpu and self.places.numel() <= tuning.SINGLE_ROWS * weight.shape[0]:
            kernel = kernels.row_product(fitted(tuning.ROW_STEP, max(int(x.shape[2]), 1)))
            kernel(self.blocks, x, weight, *rest, by_row=True)
        else:
            kernels.grouped_product(self.blocks, x, weight, *rest)

    def add(self, rows: Tensor, like: Tensor) -> Tensor:
        y, choices = like.new_empty(like.shape), int(self.places.shape[1])
        routing.add_rows(self.places, rows.flatten(0, 1), as_rows(y), choices)
        return y


class Kept(NamedTuple):
    """Of an adapter, for the backward pass: the thin activation, and B as the products take it."""

    down: Any = None
    b: Any = None


def _thin(routes: Routes, x: Tensor, a: Tensor, scaling: float) -> Tensor:
    down = empty_thin(x, *x.shape[:2], rank=a.shape[1])
    routes.multiply(x, a, down, scaling)
    return down


def _product(routes: Routes, x: Tensor, weight: Tensor, *terms: Any) -> Tensor:
    y = x.new_empty((*x.shape[:2], weight.shape[1]))
    routes.multiply(x, weight, y, None, *terms)
    return y


def _by_rank(b: Tensor, dtype: torch.dtype) -> Tensor:
    """Room for B with the features innermost, whose rows are aligned at any rank."""
    return b.new_empty(b.mT.shape, dtype=dtype).mT


def forward(routes: Routes, x: Tensor, layer: Experts, shares: Any) -> tuple[Tensor, Kept]:
    """Any `shares` scale the bias."""
    down = b = None
    if layer.a is not None and layer.b is not None:
        down = _thin(routes, x, layer.a, layer.scaling)
        kernels.rearrange(layer.b, b := _by_rank(layer.b, down.dtype))
    bias = None if layer.bias is None else kernels.Bias(layer.bias, shares)
    return _product(routes, x, _dense(layer), kernels.Up(down, b), bias), Kept(down, b)


class Backward:
    """Of one `forward`. `wanted` names fields of `layer`."""

    def __init__(
        self, routes: Routes, layer: Experts, kept: Kept, grad: Tensor, wanted: set[str]
    ) -> None:
        self.routes, self.layer, self.grad, self.wanted = routes, layer, grad, wanted
        self.down, self.b = kept
        self._ddown: Any = None
        self.needs_input = bool(wanted & {"a", "weight"})

    def ddown(self) -> Any:
        if self._ddown is None and self.b is not None:
            self._ddown = _thin(self.routes, self.grad, self.b.mT, self.layer.scaling)
        return self._ddown

    def to_input(self) -> Tensor:
        adapter = None if (a := self.layer.a) is None else kernels.Up(self.ddown(), a.mT)
        return _product(self.routes, self.grad, _dense(self.layer).mT, adapter)

    def to_parameters(self, x: Any, shares: Any) -> dict[str, Tensor]:
        """`x` is the input, unless `needs_input` is false."""
        runs, grad = self.routes.runs, self.grad.flatten(0, 1)
        found = {name: torch.empty_like(getattr(self.layer, name)) for name in sorted(self.wanted)}
        if "weight" in found:
            kernels.grouped_gradient(runs, grad, x.flatten(0, 1), found["weight"])
        if "bias" in found:
            factors = None if shares is None else shares.flatten()
            kernels.grouped_sums(runs, grad, factors, found["bias"])
        if "a" in found:
            kernels.grouped_gradient(
                runs, x.flatten(0, 1), self.ddown().flatten(0, 1), found["a"].mT
            )
        if "b" in found:
            db = _by_rank(found["b"], found["b"].dtype)
            kernels.grouped_gradient(runs, grad, self.down.flatten(0, 1), db)
            kernels.rearrange(db, found["b"])
        return found
