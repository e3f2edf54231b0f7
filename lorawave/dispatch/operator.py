"""An operator's one definition, which gives its eager call, autograd, autocast, fake and export."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from lorawave.dispatch.plan import Plan, Results
from lorawave.dispatch.routes import Routine
from lorawave.dsl.errors import ResourceError
from lorawave.dsl.structure import Structure
from lorawave.runtime import private
from lorawave.runtime.signatures import picker

In = TypeVar("In", bound=tuple[Any, ...])
Out = TypeVar("Out", bound=tuple[Any, ...])

Gradients = Mapping[str, Tensor | None]
Fits = Callable[[Any], bool]

_FLOATS = torch.float32, torch.float16, torch.bfloat16
_SCHEMA: dict[Any, str] = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    tuple[int, ...]: "SymInt[]",
}
_SCHEMA |= {kind | None: f"{name}?" for kind, name in _SCHEMA.items()}
_SCHEMA[Any] = "Tensor?"


def operator(name: str, **options: Any) -> Callable[[Callable[[In], Out]], Operator[In, Out]]:
    """Decorates a function from one named tuple to another, of tensors that it allocated.

    It may look at shapes, strides and dtypes, but not at values. Its annotations name both tuples.
    """
    return lambda forward: Operator(name, forward, **options)


class Operator(Generic[In, Out]):
    """Call it with its inputs. The options name fields, as in `adapter.a` for a nested one.

    `outputs`   the results that are differentiable. The others serve the backward pass. One with
                an input's name is saved instead of that input, unless it is None.
    `unsaved`   the inputs and results that the backward pass does without.
    `adds`      for an input that is only added to an output, that output. They share a gradient.
    `autocast`  the inputs that torch's autocast would cast for a product.
    `check`     raises for wrong inputs, once for each signature.
    `refusal`   says in the caller's terms why a kernel does not fit, given the inputs and a test of
                whether others would.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[[In], Out],
        outputs: Sequence[str] = (),
        unsaved: Sequence[str] = (),
        adds: Mapping[str, str] | None = None,
        autocast: Sequence[str] = (),
        check: Callable[[In], None] = lambda _: None,
        refusal: Callable[[In, Fits], str] | None = None,
    ) -> None:
        inputs, self.result_type = typing.get_type_hints(forward).values()
        self.inputs = typing.cast(Structure, Structure.of(inputs, {}))
        self.forward, self.check, self.refusal = forward, check, refusal
        self.outputs, self.unsaved, self.adds = outputs, unsaved, dict(adds or {})
        self.schema = {key: _SCHEMA[kind] for key, kind in self.inputs.leaves.items()}
        self.names = list(self.schema)
        self.tensors = [key for key, kind in self.schema.items() if "Tensor" in kind]
        self._tensor_places = [self.names.index(key) for key in self.tensors]
        self._cast = [self.names.index(key) for key in autocast]
        self._forward = _Forward(name, self)

    def backward(self, rule: Callable[[In, Out, Out, frozenset[str]], Gradients]) -> Any:
        """Decorates `rule(inputs, results, grads, wanted)`, which gives gradients by input's name.

        An output's gradient may be None, but not all. The rule is a body like the forward's.
        """
        self._forward.backward = _Backward(f"{self._forward.name}_backward", self, rule)
        return rule

    def __call__(self, inputs: In) -> Out:
        values, wanted = self._flat(inputs), 0
        if torch.is_grad_enabled():
            for bit, place in enumerate(self._tensor_places):
                if isinstance(x := values[place], Tensor) and x.requires_grad:
                    wanted += 1 << bit
        return self.result_type(*self._forward([*values, wanted], wanted != 0))

    def checked(self, inputs: In) -> In:
        """The inputs as the body would get them."""
        self.check(inputs := self.inputs.build(self._flat(inputs)))
        return inputs

    def gradients(self, inputs: In, results: Out, grads: Out, wanted: Sequence[str]) -> Gradients:
        """The backward pass alone, for an autograd function that is made of several calls."""
        bits = sum(1 << self.tensors.index(name) for name in wanted)
        values = [*self.inputs.flatten(inputs), *results, *grads, bits]
        return dict(zip(self.tensors, self._forward.backward(values, False)))

    def _flat(self, inputs: In) -> Sequence[Any]:
        values = self.inputs.flatten(inputs)
        if torch.compiler.is_compiling() or private.any_autocast():
            values = list(values)
            for place in self._cast:
                values[place] = _autocast(values[place])
        return values


def _autocast(x: Any) -> Any:
    if isinstance(x, Tensor) and x.dtype in _FLOATS:
        kind = x.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
    return x


class _Forward(Routine):
    """Takes the inputs, and then a bit for each tensor that will want a gradient."""

    backward: _Backward

    def __init__(self, name: str, operator: Operator[Any, Any]) -> None:
        self.operator, fields = operator, operator.result_type._fields
        super().__init__(name, operator.schema | {"wanted": "int"}, len(fields))
        self._inner = [n for n, key in enumerate(fields) if key not in operator.outputs]
        self._passed = {
            operator.names.index(key): fields.index(output) for key, output in operator.adds.items()
        }
        self._derived = ~sum(1 << operator.tensors.index(key) for key in operator.adds)
        everything, count = [*operator.names, *fields], len(operator.names)
        self._replaced = [
            (operator.names.index(key), count + n)
            for n, key in enumerate(fields)
            if key in operator.names
        ]
        tensors = [n for n, key in enumerate(everything) if key in (*operator.tensors, *fields)]
        self._saved = [
            n for n in tensors if everything[n] not in (*operator.unsaved, *operator.adds)
        ]
        self._tensors, self._saved_of = tensors, picker(self._saved)

    def body(self, values: Sequence[Any]) -> Results:
        return self.operator.forward(self.operator.inputs.build(values[:-1]))

    def check(self, values: Sequence[Any]) -> None:
        self.operator.check(self.operator.inputs.build(values[:-1]))

    def plan(self, values: Sequence[Any]) -> Plan:
        try:
            return self._fitting(values)
        except ResourceError as error:
            message = f"{self.name} does not fit this target. {error.message}"
            if (explain := self.operator.refusal) is not None:
                fits = functools.partial(self._fits, values[-1])
                message = explain(self.operator.inputs.build(values[:-1]), fits)
            raise ResourceError(
                message + " That includes the backward pass." * bool(values[-1])
            ) from None

    def _fitting(self, values: Sequence[Any]) -> Plan:
        """The backward pass is planned too: it compiles meanwhile, and is refused now if ever."""

        def look_ahead(results: Results) -> None:
            if (given := self._for_backward(values, results))[-1]:
                ahead = self.backward.planned(given)
                assert ahead is not None
                ahead.check()

        plan = Plan(self.body, values, look_ahead if values[-1] else None)
        plan.check()
        return plan

    def with_backward(self, values: Sequence[Any]) -> Results:
        results = self.body(values)
        if (given := self._for_backward(values, results))[-1]:
            self.backward.body(given)
        return results

    def _for_backward(self, values: Sequence[Any], results: Results) -> list[Any]:
        """The outputs stand in for their gradients."""
        grads = [None if n in self._inner else x for n, x in enumerate(results)]
        return self._joined(*self._split(values, results), grads)

    def _fits(self, wanted: int, inputs: Any) -> bool:
        try:
            self._fitting([*self.operator.inputs.flatten(inputs), wanted])
        except ResourceError:
            return False
        return True

    def _split(self, values: Sequence[Any], results: Results) -> tuple[Results, list[Any]]:
        """The tensors to save, and all else that the backward pass takes but the gradients."""
        rest = [*values[:-1], *results, values[-1] & self._derived]
        for old, new in self._replaced:
            if rest[new] is not None:
                rest[old] = None
        saved = self._saved_of(rest)
        for place in self._tensors:
            rest[place] = None
        return saved, rest

    def _joined(self, saved: Results, rest: Sequence[Any], grads: Results) -> list[Any]:
        values = [*rest[:-1], *grads, rest[-1]]
        for place, x in zip(self._saved, saved):
            values[place] = x
        return values

    def save(self, ctx: Any, values: Sequence[Any], results: Results) -> None:
        saved, ctx.rest = self._split(values, results)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*[x for n in self._inner if (x := results[n]) is not None])

    def differentiate(self, ctx: Any, grads: Results) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * (len(self.operator.names) + 1)
        grads = [None if n in self._inner else x for n, x in enumerate(grads)]
        if ctx.rest[-1] and any([x is not None for x in grads]):
            values = self._joined(ctx.saved_tensors, ctx.rest, grads)
            results = self.backward(values, torch.is_grad_enabled())
            for place, x in zip(self.operator._tensor_places, results):
                found[place] = x
        for place, output in self._passed.items():
            found[place] = grads[output]
        return found


class _Backward(Routine):
    """Takes the inputs, the results, their gradients and the bits. It gives one for each tensor."""

    def __init__(self, name: str, operator: Operator[Any, Any], rule: Any) -> None:
        self.operator, self.rule = operator, rule
        schema = {k: "Tensor?" if "Tensor" in x else x for k, x in operator.schema.items()}
        for part in ("result", "grad"):
            schema |= {f"{part}.{key}": "Tensor?" for key in operator.result_type._fields}
        super().__init__(name, schema | {"wanted": "int"}, len(operator.tensors))

    def body(self, values: Sequence[Any]) -> Results:
        operator = self.operator
        count, results = len(operator.names), len(operator.result_type._fields)
        wanted = frozenset(x for bit, x in enumerate(operator.tensors) if values[-1] >> bit & 1)
        found = self.rule(
            operator.inputs.build(values[:count]),
            operator.result_type(*values[count : count + results]),
            operator.result_type(*values[count + results : -1]),
            wanted,
        )
        return [found[name] if name in wanted else None for name in operator.tensors]
