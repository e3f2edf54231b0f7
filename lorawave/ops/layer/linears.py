"""The launches of up to three linear layers on one input, forward and backward.

Activations are matrices here, with a row for each token.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lorawave.kernels import linear as kernels
from lorawave.kernels import together
from lorawave.kernels.linear import Epilogue
from lorawave.ops import sums
from lorawave.ops.arguments import empty_thin
from lorawave.ops.layer import adapters, dora, products
from lorawave.ops.layer.adapters import mask, scaled
from lorawave.ops.layer.gradients import Gradients
from lorawave.ops.layer.products import NO_EPILOGUE
from lorawave.ops.layer.records import Kept, Linear


def _dropping(linear: Linear) -> dora.Dropping:
    found = mask(linear.dropout)
    return None if found is None else (found, scaled(1.0, linear.dropout))


def empty_kept(x: Tensor, linear: Linear) -> Kept:
    if linear.a is None:
        return Kept()
    down, outputs = empty_thin(x, x.shape[0], rank=linear.a.shape[0]), linear.b.shape[0]
    if linear.magnitude is None:
        return Kept(down)
    gains = (x.new_empty(outputs, dtype=torch.float32) for _ in range(2))
    return Kept(down, x.new_empty((x.shape[0], outputs)), *gains)


def thin(x: Tensor, linears: Sequence[Linear]) -> list[Kept]:
    """What each layer keeps. It fills in the thin activations, and `product` the rest."""
    kept = [empty_kept(x, linear) for linear in linears]
    for group in adapters.by_launch(dict(enumerate(linears)), x.shape[0]):
        adapters.down(x, [(y, y.a, kept[y.owner].down, y.mask) for y in group])
    return kept


def product(x: Tensor, linear: Linear, kept: Kept, y: Tensor, then: Epilogue = NO_EPILOGUE) -> None:
    then = then._replace(bias=linear.bias)
    if linear.magnitude is not None:
        return dora.forward(x, linear, kept, y, then, _dropping(linear))
    up = kernels.Up(kept.down, linear.b, None, adapters.spans(linear, x.shape[0]))
    products.up(x, linear, y, then, [] if kept.down is None else [up])


def project(x: Tensor, linears: Sequence[Linear]) -> tuple[list[Any], list[Kept]]:
    """The results, with None for an absent layer, and what the layers keep."""
    kept = thin(x, linears)
    found = [None if y.weight is None else x.new_empty((x.shape[0], y.shape[0])) for y in linears]
    for linear, own, y in zip(linears, kept, found):
        if y is not None:
            product(x, linear, own, y)
    return found, kept


class Backward:
    """Of those layers whose result has a gradient. All but the first have as many features."""

    def __init__(
        self,
        book: Gradients,
        linears: Mapping[str, Linear],
        kept: Sequence[Kept],
        grads: Sequence[Any],
    ) -> None:
        self.book, self.linears, self.kept = book, linears, dict(zip(linears, kept))
        self.grads = {name: x for name, x in zip(linears, grads) if x is not None}
        self.ddowns: dict[str, Tensor] = {}
        self.gains: dict[str, dora.Gained] = {}

    @property
    def needs_input(self) -> bool:
        return any(self.book.wants(name, "a", "weight") for name in self.grads)

    def gained(self, name: str) -> dora.Gained:
        """The gradients behind DoRA's gain. A layer without one has only its result's."""
        linear, grad = self.linears[name], self.grads[name]
        if linear.magnitude is None:
            return dora.Gained(grad, None, None)
        if name not in self.gains:
            self.gains[name] = dora.backward(grad, linear, self.kept[name])
        return self.gains[name]

    def _frozen(self, name: str) -> Tensor:
        """The gradient of the product of the weight and the whole input."""
        total, added, _ = self.gained(name)
        return total if added is None else self.grads[name]

    def ddown(self, name: str) -> Tensor:
        """The thin activation's gradient. On a GPU, one launch gives those of all the layers."""
        if name in self.ddowns:
            return self.ddowns[name]
        group = self._one_launch([k for k in self.grads if k not in self.ddowns])
        grads = [self.gained(y.owner).total for y in group]
        if len(group) > 1 and products.share_launches(grads):
            self.ddowns |= {y.owner: torch.empty_like(self.kept[y.owner].down) for y in group}
            parts = [kernels.Down(y.b.T, self.ddowns[y.owner], y.scaling) for y in group]
            products.ddowns(grads, parts)
        else:
            found = self.ddowns[name] = torch.empty_like(self.kept[name].down)
            for group in self._adapters([name]):
                adapters.down(self.gained(name).total, [(y, y.b.T, found, None) for y in group])
        return self.ddowns[name]

    def _one_launch(self, names: Sequence[str]) -> list[adapters.Adapter]:
        """These layers' adapters, if each has at most a single one and they have one rank."""
        groups = self._adapters(names)
        return (
            groups[0]
            if len(groups) == 1 and not any(self.linears[k].several for k in names)
            else []
        )

    def _adapters(self, names: Iterable[str]) -> list[list[adapters.Adapter]]:
        tokens = next(iter(self.grads.values())).shape[0]
        return adapters.by_launch({name: self.linears[name] for name in names}, tokens)

    def to_input(self, dx: Tensor, passed: Tensor | None = None) -> Tensor:
        """Fills `dx` with the input's gradient, plus `passed`."""
        linears, dtype = self.linears, next(iter(self.grads.values())).dtype
        groups = [
            [kernels.Up(y.own(self.ddown(y.owner)), y.a.T, y.mask, y.spans) for y in group]
            for group in self._adapters(self.grads)
        ]
        seeding = next((x for x in groups if all(up.mask is None for up in x[1:])), [])
        for group in (x for x in groups if x is not seeding):
            spread = torch.empty_like(dx)
            kernels.lora_spread(spread, Epilogue(residual=passed), dtype, *group)
            passed = spread
        terms = []
        for name in self.grads:
            weight, added = products.dense(linears[name], dtype).T, self.gained(name).added
            terms.append(kernels.Term(self._frozen(name), weight))
            if added is not None and (dropping := _dropping(linears[name])):
                then, passed = Epilogue(None, *dropping, passed), torch.empty_like(dx)
                products.up(added, Linear(weight), passed, then)
        (grad, weight), *others = terms
        products.up(grad, Linear(weight), dx, Epilogue(residual=passed), seeding, others)
        return dx

    def to_parameters(self, x: Any) -> None:
        """`x` is the input, unless `needs_input` is false."""
        book = self.book
        mixed = any(y.several and y.several.spans is not None for y in self.linears.values())
        done = book.sums.keys() | self._both_matrices(x)
        for name, grad in self.grads.items():
            linear, down = self.linears[name], self.kept[name].down
            if book.wants(name, "b") and f"{name}.b" not in done:
                total = self.gained(name).total
                (db,) = sums.across(total, [(down, None)], [linear.b], False, mixed)
                book.found[f"{name}.b"] = db
            if book.wants(name, "magnitude"):
                book.found[f"{name}.magnitude"] = self.gained(name).magnitude
            if book.wants(name, "bias"):
                book.found[f"{name}.bias"] = sums.gradient_of_bias(linear.bias, grad)
            if book.wants(name, "weight"):
                found = book.found[f"{name}.weight"] = torch.empty_like(linear.weight)
                added, other = self.gained(name).added, None
                if added is not None and (dropping := _dropping(linear)):
                    other = kernels.Term(added.T, dora.parted(x, dropping).T)
                kernels.lora_up(self._frozen(name).T, x.T, found, NO_EPILOGUE, other=other)
        open_ = [k for k in self.grads if book.wants(k, "a") and f"{k}.a" not in done]
        pieces = dict[Any, Tensor]()
        for group in self._adapters(open_):
            across = [(y.own(self.ddown(y.owner)), y.mask) for y in group]
            totals = sums.across(x, across, [y.a for y in group], True, mixed)
            pieces |= {(y.owner, y.ranks.start): total for y, total in zip(group, totals)}
        for name in open_:
            own = [pieces[name, ranks.start] for ranks, _ in self.linears[name].dropouts()]
            book.found[f"{name}.a"] = torch.cat(own) if own[1:] else own[0]

    def _both_matrices(self, x: Any) -> set[str]:
        """Finds the gradients of every A and B at once, if it can, and gives their names."""
        group = self._one_launch([*self.grads])
        likes = {f"{y.owner}.{k}": like for y in group for k, like in (("a", y.a), ("b", y.b))}
        if not likes or not likes.keys() <= self.book.wanted - self.book.sums.keys():
            return set()
        found = {name: like.new_empty(like.shape) for name, like in likes.items()}
        inputs = [together.Input(self.ddown(y.owner), found[f"{y.owner}.a"], y.mask) for y in group]
        outputs = [
            together.Output(self.gained(k).total, self.kept[k].down, found[f"{k}.b"])
            for k in (y.owner for y in group)
        ]
        if not products.gradients(x, inputs, outputs):
            return set()
        self.book.found |= found
        return set(found)
