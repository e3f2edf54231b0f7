"""Reads a layer's modules into the records of `ops.layer`.

It does so in every call that `layer_memo.py` does not spare, since FSDP, PEFT and `torch.func`
exchange parameters and settings between calls. It takes `_modules` and `_parameters` from
`__dict__`, because `nn.Module.__getattr__` costs a microsecond each time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorawave.integrations.families import ACTIVATIONS, Family, Half
from lorawave.integrations.report import SITE, Site
from lorawave.integrations.weights import kind_of, packed_linear, plain_linear, weight_obstacle
from lorawave.ops.layer import Dropout, Heads, Hidden, Linear, Norm, Output

_NO_DROPOUT, _NO_LINEAR, _NO_NORM = Dropout(), Linear(), Norm()


class Unfusable(Exception):
    """Its argument is the reason for the report."""


class Part(NamedTuple):
    """One half of a layer. Its dropouts have no seed yet, and its heads no rotation.

    A half with experts has only its `Norm` as `start`, and no `output`.
    """

    kind: str
    module: Any
    start: Any  # `Heads` or `Hidden`.
    output: Any


def located(layer: Any, family: Family) -> Iterator[tuple[Half, Any, Any]]:
    """Each half that the layer has, with the module that holds its parts, and its `module`."""
    for half in family.halves:
        owner = layer
        if half.owner is not None:
            if half.kind == "cross" and not layer.is_decoder:
                continue
            owner = [*layer._modules["layer"]._modules.values()][half.owner]
        yield half, owner, owner._modules[half.module]


def is_routed(module: Any) -> bool:
    return "experts" in module._modules


def inputs_of(half: Half, module: Any) -> tuple[str, ...]:
    return (half.plain,) if half.plain in module._modules else half.inputs  # type: ignore[return-value]


class Reading:
    """A layer as it is now. `at_rest` is between calls, when weights may be sharded.

    `dtype` is that in which its input arrives, which the products of packed weights follow.

    `parts`    its halves
    `modules`  those whose `forward` a whole layer does without, apart from the linears
    `linears`  those
    `sites`    of the LoRA layers whose adapters are at work
    `streams`  how many dropouts are on. Stream 0 is attention's, and 1 cross-attention's.
    `packed`   the codes of its packed weights, and what describes them
    """

    def __init__(
        self, layer: Any, family: Family, at_rest: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        self.family, self.at_rest, self.dtype = family, at_rest, dtype
        self.modules: list[Any] = []
        self.linears: list[Any] = []
        self.sites: list[Site] = []
        self.packed: list[Any] = []
        self.streams = 0
        try:
            self.parts = [self._part(layer, *found) for found in located(layer, family)]
        except (KeyError, AttributeError, IndexError) as error:
            raise Unfusable(f"it lacks a part that its family has ({error})") from None

    @property
    def drops(self) -> bool:
        module = self.parts[0].module
        return self.streams > 0 or bool(module.training and getattr(module, self.family.dropout))

    def _part(self, layer: Any, half: Half, owner: Any, module: Any) -> Part:
        if half.kind == "mlp" and is_routed(module):
            return Part(half.kind, module, self._norm(owner._modules, half.norm), None)
        self.modules += (module,) if owner is layer else (module, owner)
        outer, inner, family = owner._modules, module._modules, self.family
        norm, names = self._norm(outer, half.norm), inputs_of(half, module)
        linears = [self._linear(inner, name) for name in names]
        start: Heads | Hidden
        if half.kind == "mlp":
            if len(linears) == 1 and half.plain is None:
                linears = self._split(linears[0], [linears[0].shape[0] // 2] * 2)
            gate, up = linears if len(linears) == 2 else (_NO_LINEAR, linears[0])
            activation = self._activation(inner[half.activation])
            start = Hidden(activation, norm, gate, up, self._dropout(inner, half.inner_dropout))
        else:
            size = getattr(module, family.size)
            if len(linears) == 1:
                keys = module.num_key_value_heads * size
                linears = self._split(linears[0], [linears[0].shape[0] - 2 * keys, keys, keys])
            norms = [self._norm(inner, name) for name in half.head_norms or ()]
            start = Heads(size, norm, *linears, *norms)  # type: ignore[arg-type]
        output = Output(
            self._linear(inner, half.output),
            self._dropout(outer, half.dropout),
            1.0 if family.scale is None else float(getattr(layer, family.scale)),
            self._norm(outer, half.after),
        )
        return Part(half.kind, module, start, output)

    def _linear(self, held: dict[str, Any], name: str) -> Linear:
        self.linears.append(module := held[name])
        found: Linear | str | None
        if type(module) is nn.Linear:
            found = plain_linear(module, self.at_rest)
        elif (operands := getattr(type(module), "lorawave_operands", None)) is not None:
            found = operands(module, self.at_rest, self.dtype)
        elif (found := packed_linear(module, self.at_rest, self.dtype)) is None:
            found = f"{kind_of(module)} is neither nn.Linear nor a patched LoRA layer"
        if isinstance(found, str):
            raise Unfusable(found)
        if found.packing is not None:
            self.packed += found.weight, *found.packing
        if found.a is None:
            return found
        self.sites.append(module.__dict__[SITE])
        return found._replace(dropout=self._stream(p)) if (p := found.dropout.p) else found

    def _split(self, linear: Linear, sizes: list[int]) -> list[Linear]:
        """The pieces share A and its dropout."""
        if self.at_rest:
            return [linear] * len(sizes)
        packing, cut = linear.packing, dict[str, Any]()
        for name in ("bias", "b", "magnitude", *["weight"] * (packing is None)):
            if (x := getattr(linear, name)) is not None:
                cut[name] = x.split(sizes)
        if packing is not None:
            rows = [((size, packing.shape[1]), sum(sizes[:n])) for n, size in enumerate(sizes)]
            cut["packing"] = [packing._replace(shape=shape, first=first) for shape, first in rows]
        return [linear._replace(**dict(zip(cut, piece))) for piece in zip(*cut.values())]

    def _norm(self, held: dict[str, Any], name: str | None) -> Norm:
        if name is None:
            return _NO_NORM
        self.modules.append(module := held[name])
        if (weight := module._parameters.get("weight")) is None:
            weight = module.weight
        if reason := weight_obstacle([weight], self.at_rest):
            raise Unfusable(reason)
        return Norm(weight, None, getattr(module, self.family.eps), self.family.offset)

    def _dropout(self, held: dict[str, Any], name: str | None) -> Dropout:
        if name is None:
            return _NO_DROPOUT
        self.modules.append(module := held[name])
        if type(module) is nn.Identity:
            return _NO_DROPOUT
        return self._stream(module.p) if module.training and module.p else _NO_DROPOUT

    def _stream(self, p: float) -> Dropout:
        """Streams are numbered alike in all layers, which therefore share their plans."""
        self.streams += 1
        return Dropout(None, self.streams + 1, float(p))

    def _activation(self, module: Any) -> str:
        self.modules.append(module)
        if (name := ACTIVATIONS.get(type(module).__name__)) is None:
            raise Unfusable(f"its activation is a {type(module).__name__}")
        return "gelu_tanh" if type(module) is nn.GELU and module.approximate == "tanh" else name


def seeded(part: Part, seed: Tensor) -> Part:
    if part.output is None:
        return part
    kind, module, start, (linear, dropout, scale, after) = part
    if kind == "mlp":
        gate, up = _seeded(start.gate, seed), _seeded(start.up, seed)
        start = Hidden(start.activation, start.norm, gate, up, _dropout(start.dropout, seed))
    else:
        linears = [_seeded(each, seed) for each in (start.q, start.k, start.v)]
        start = Heads(start.size, start.norm, *linears, start.q_norm, start.k_norm)  # type: ignore[arg-type, call-arg]
    output = Output(_seeded(linear, seed), _dropout(dropout, seed), scale, after)
    return Part(kind, module, start, output)


def _seeded(linear: Linear, seed: Tensor) -> Linear:
    return linear._replace(dropout=_dropout(linear.dropout, seed)) if linear.dropout.p else linear


def _dropout(how: Dropout, seed: Tensor) -> Dropout:
    return Dropout(seed, how.stream, how.p) if how.p else how


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from leaves(part)
    else:
        yield value
