"""The launches of up to three linear layers on one input, forward and backward.

Activations are matrices here, with a row for each token.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.kernels import linear as kernels
from lorawave.kernels.dropout import Mask
from lorawave.kernels.linear import Epilogue
from lorawave.kernels.slabs import lora_thin_backward
from lorawave.ops import dropout, sums
from lorawave.ops.arguments import empty_thin
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.layer.records import Dropout, Linear

_NO_EPILOGUE = Epilogue()


def mask(how: Dropout) -> Mask | None:
    return None if how.seed is None else Mask(how.seed, how.stream, dropout.threshold(how.p))


def scaled(factor: float, how: Dropout) -> float:
    return factor if how.seed is None else factor * dropout.keep_scale(how.p)


def _by_rank(linears: Mapping[Any, Linear], keys: Iterable[Any]) -> list[list[Any]]:
    found = defaultdict(list)
    for key in keys:
        if linears[key].a is not None:
            found[int(linears[key].a.shape[0])].append(key)
    return list(found.values())


def empty_down(x: Tensor, linear: Linear) -> Any:
    return None if linear.a is None else empty_thin(x, x.shape[0], rank=linear.a.shape[0])


def thin(x: Tensor, linears: Sequence[Linear]) -> list[Any]:
    """Each layer's scaled thin activation, or None without an adapter."""
    downs = [empty_down(x, linear) for linear in linears]
    for group in _by_rank(dict(enumerate(linears)), range(len(linears))):
        parts = [(linears[n], downs[n]) for n in group]
        kernels.lora_down(
            x,
            *(
                kernels.Down(y.a, u, scaled(y.scaling, y.dropout), mask(y.dropout))
                for y, u in parts
            ),
        )
    return downs


def product(x: Tensor, linear: Linear, down: Any, y: Tensor, then: Epilogue = _NO_EPILOGUE) -> None:
    adapter = None if down is None else kernels.Up(down, linear.b)
    kernels.lora_up(x, linear.weight, y, then._replace(bias=linear.bias), adapter)


def project(x: Tensor, linears: Sequence[Linear]) -> tuple[list[Any], list[Any]]:
    """The results and the thin activations. An absent layer has None."""
    downs = thin(x, linears)
    found = [
        None if y.weight is None else x.new_empty((x.shape[0], y.weight.shape[0])) for y in linears
    ]
    for linear, down, y in zip(linears, downs, found):
        if y is not None:
            product(x, linear, down, y)
    return found, downs


class Backward:
    """Of those layers whose result has a gradient. All but the first have as many features."""

    def __init__(
        self,
        book: Gradients,
        linears: Mapping[str, Linear],
        downs: Sequence[Any],
        grads: Sequence[Any],
    ) -> None:
        self.book, self.linears, self.downs = book, linears, dict(zip(linears, downs))
        self.grads = {name: x for name, x in zip(linears, grads) if x is not None}
        self.ddowns: dict[str, Tensor] = {}

    @property
    def needs_input(self) -> bool:
        return any(self.book.wants(name, "a", "weight") for name in self.grads)

    def ddown(self, name: str) -> Tensor:
        """The thin activation's gradient. Its pass also gives B's, if that is one of the sums."""
        if name not in self.ddowns:
            linear, grad, down = self.linears[name], self.grads[name], self.downs[name]
            found = self.ddowns[name] = torch.empty_like(down)
            factor = scaled(linear.scaling, linear.dropout)
            if (db := self.book.sums.get(f"{name}.b")) is not None:
                lora_thin_backward(grad, linear.b, down, found, db, factor)
            else:
                kernels.lora_down(grad, kernels.Down(linear.b.T, found, factor))
        return self.ddowns[name]

    def to_input(self, dx: Tensor, passed: Tensor | None = None) -> Tensor:
        """Fills `dx` with the input's gradient, plus `passed`."""
        linears, terms = (
            self.linears,
            [(x, self.linears[k].weight.T) for k, x in self.grads.items()],
        )
        groups = [
            [kernels.Up(self.ddown(k), linears[k].a.T, mask(linears[k].dropout)) for k in group]
            for group in _by_rank(linears, self.grads)
        ]
        seeding = next((x for x in groups if all(up.mask is None for up in x[1:])), [])
        for group in (x for x in groups if x is not seeding):
            spread = torch.empty_like(dx)
            kernels.lora_spread(spread, Epilogue(residual=passed), terms[0][0].dtype, *group)
            passed = spread
        adapters, others = [*seeding, None, None, None][:3], [kernels.Term(*x) for x in terms[1:]]
        kernels.lora_up(*terms[0], dx, Epilogue(residual=passed), *adapters, *others)
        return dx

    def to_parameters(self, x: Any) -> None:
        """`x` is the input, unless `needs_input` is false."""
        book = self.book
        for name, grad in self.grads.items():
            linear = self.linears[name]
            if f"{name}.b" in book.sums:
                self.ddown(name)
            elif book.wants(name, "b"):
                (db,) = sums.across(grad, [(self.downs[name], None)], [linear.b], False)
                book.found[f"{name}.b"] = db
            if book.wants(name, "bias"):
                book.found[f"{name}.bias"] = sums.gradient_of_bias(linear.bias, grad)
            if book.wants(name, "weight"):
                found = book.found[f"{name}.weight"] = torch.empty_like(linear.weight)
                kernels.lora_up(grad.T, x.T, found, _NO_EPILOGUE)
        open_ = [k for k in self.grads if book.wants(k, "a") and f"{k}.a" not in book.sums]
        for group in _by_rank(self.linears, open_):
            across = [(self.ddown(k), mask(self.linears[k].dropout)) for k in group]
            totals = sums.across(x, across, [self.linears[k].a for k in group], True)
            book.found |= {f"{name}.a": total for name, total in zip(group, totals)}
