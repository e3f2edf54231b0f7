"""An operator's one definition, which gives its eager call, autograd, autocast, fake and export."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from lorawave.dispatch.plan import Plan, Results
from lorawave.dispatch.routes import Routine, autograd_function
from lorawave.dispatch.schema import TENSORS
from lorawave.dsl.errors import ResourceError
from lorawave.dsl.structure import Structure
from lorawave.runtime import private
from lorawave.runtime.signatures import picker

In = TypeVar("In", bound=tuple[Any, ...])
Out = TypeVar("Out", bound=tuple[Any, ...])

Body = Callable[[In], Out] | Callable[[In, frozenset[str]], Out]
Gradients = Mapping[str, Tensor | None]
Fits = Callable[[Any], bool]

_FLOATS = torch.float32, torch.float16, torch.bfloat16


def operator(name: str, **options: Any) -> Callable[[Body[In, Out]], Operator[In, Out]]:
    """Decorates a function from one named tuple to another, of tensors that it allocated.

    It may look at shapes, strides and dtypes, but not at values. Its annotations name both tuples,
    which may nest. A second parameter gets the names of the inputs that will want a gradient.
    """
    return lambda forward: Operator(name, forward, **options)


class Operator(Generic[In, Out]):
    """Call it with its inputs. The options name fields, as in `adapter.a` for a nested one.

    `outputs`   the results that are differentiable. The others serve the backward pass. One with
                an input's name is saved instead of that input, unless it is None.
    `unsaved`   the inputs and results that the backward pass does without, or a function that
                gives them from the inputs and the names of those that want a gradient.
    `adds`      for an input that is only added to an output, that output. They share a gradient.
    `autocast`  the inputs that torch's autocast would cast for a product.
    `check`     raises for wrong inputs, once for each signature.
    `replayed`  sees the inputs of each call from a traced graph, and raises if that is out of date.
    `refusal`   says in the caller's terms why a kernel does not fit, given the inputs and a test of
                whether others would.
    """

    def __init__(
        self,
        name: str,
        forward: Body[In, Out],
        outputs: Sequence[str] = (),
        unsaved: Sequence[str] | Callable[[In, frozenset[str]], Sequence[str]] = (),
        adds: Mapping[str, str] | None = None,
        autocast: Sequence[str] = (),
        check: Callable[[In], None] = lambda _: None,
        refusal: Callable[[In, Fits], str] | None = None,
        replayed: Callable[[In], None] | None = None,
    ) -> None:
        inputs, *wanted, results = typing.get_type_hints(forward).values()
        self.inputs = typing.cast(Structure, Structure.of(inputs, {}))
        self.results = typing.cast(Structure, Structure.of(results, {}))
        self.fields = list(self.results.leaves)
        self.forward: Any = forward
        self.takes_wanted, self.check, self.refusal = bool(wanted), check, refusal
        self.outputs, self.adds, self.replayed = outputs, dict(adds or {}), replayed
        self.unsaved = unsaved if callable(unsaved) else lambda *_: unsaved
        self.names = list(self.inputs.leaves)
        self.tensors = [key for key, kind in self.inputs.leaves.items() if kind in TENSORS]
        assert len(self.tensors) < 64, "Each has a bit in one integer."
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
        return self.results.build(self._results(inputs))

    def first(self, inputs: In) -> Any:
        """A call's first result. It saves building the records around the others."""
        return self._results(inputs)[0]

    def _results(self, inputs: In) -> Results:
        values, wanted = self._flat(inputs), 0
        if torch.is_grad_enabled():
            for bit, place in enumerate(self._tensor_places):
                if (x := values[place]) is not None and getattr(x, "requires_grad", False):
                    wanted += 1 << bit
        values.append(wanted)
        return self._forward(values, wanted != 0)

    def named(self, wanted: int) -> frozenset[str]:
        return frozenset(name for bit, name in enumerate(self.tensors) if wanted >> bit & 1)

    def checked(self, inputs: In) -> In:
        """The inputs as the body would get them."""
        self.check(inputs := self.inputs.build(self._flat(inputs)))
        return inputs

    def gradients(self, inputs: In, results: Out, grads: Out, wanted: Sequence[str]) -> Gradients:
        """The backward pass alone, for an autograd function that is made of several calls."""
        bits = sum(1 << self.tensors.index(name) for name in wanted)
        saved, given = map(self.results.flatten, (results, grads))
        values = [*self.inputs.flatten(inputs), *saved, *self._forward.outputs_of(given), bits]
        return dict(zip(self.tensors, self._forward.backward(values, False)))

    def _flat(self, inputs: In) -> list[Any]:
        values = self.inputs.flatten(inputs)
        if torch.compiler.is_compiling() or private.any_autocast():
            right = None
            for place in self._cast:
                if isinstance(x := values[place], Tensor) and x.dtype != right:
                    values[place] = x = _autocast(x)
                    right = x.dtype
        return values


def _autocast(x: Tensor) -> Tensor:
    if x.dtype in _FLOATS:
        kind = "cuda" if x.is_cuda else x.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return x if x.dtype == (dtype := torch.get_autocast_dtype(kind)) else x.to(dtype)
    return x


class _Forward(Routine):
    """Takes the inputs, and then a bit for each tensor that will want a gradient."""

    backward: _Backward

    def __init__(self, name: str, operator: Operator[Any, Any]) -> None:
        self.operator, fields = operator, operator.fields
        super().__init__(name, [*operator.inputs.leaves.values(), int], len(fields))
        self.outputs = [n for n, key in enumerate(fields) if key in operator.outputs]
        self.outputs_of = picker(self.outputs)
        self._passed = [
            (operator.names.index(key), self.outputs.index(fields.index(output)))
            for key, output in operator.adds.items()
        ]
        methods = {"forward": self._quick_forward, "backward": self._quick_backward}
        node: Any = super(torch.autograd.Function, autograd_function(name, methods))
        self._quick = node.apply  # Without its care for torch.func.

    def body(self, values: Sequence[Any]) -> Results:
        operator = self.operator
        wanted = [operator.named(values[-1])] * operator.takes_wanted
        return operator.results.flatten(
            operator.forward(operator.inputs.build(values[:-1]), *wanted)
        )

    def check(self, values: Sequence[Any]) -> None:
        self.operator.check(self.operator.inputs.build(values[:-1]))

    def replayed(self, values: Sequence[Any]) -> None:
        if self.operator.replayed:
            self.operator.replayed(self.operator.inputs.build(values[:-1]))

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

        def look_ahead(results: Results) -> _Handover:
            if (handover := _Handover(self.operator, values, results)).wanted:
                ahead = self.backward.planned(self._rehearsed(handover, values, results))
                assert ahead is not None
                ahead.check()
            return handover

        plan = Plan(self.body, values, look_ahead if values[-1] else None)
        plan.check()
        return plan

    def with_backward(self, values: Sequence[Any]) -> Results:
        results = self.body(values)
        if (handover := _Handover(self.operator, values, results)).wanted:
            self.backward.body(self._rehearsed(handover, values, results))
        return results

    def _rehearsed(self, handover: _Handover, values: Sequence[Any], results: Results) -> list[Any]:
        """The backward pass's arguments, with the outputs standing in for their gradients."""
        return handover.joined(handover.saved(values, results), self.outputs_of(results))

    def _fits(self, wanted: int, inputs: Any) -> bool:
        try:
            self._fitting([*self.operator.inputs.flatten(inputs), wanted])
        except ResourceError:
            return False
        return True

    def recorded(self, plan: Plan, values: Sequence[Any]) -> Results:
        """Autograd pays for each tensor, so it sees only those that have to do with gradients.

        A checkpoint ends its second run as soon as all is saved. So within a backward pass, a last
        launch that writes nothing to be saved comes after the saving, and perhaps never.
        """
        results: list[Any] = []
        spares = private.backward_pass() >= 0 and plan.latest and plan.latest <= plan.sequel.unsaved
        later: list[Any] | None = [] if spares else None
        outputs = self._quick((plan, values, results, later), *plan.sequel.sources_of(values))
        if later:
            with torch.no_grad():
                private.on_device(outputs[0].device, later[0])()
        for place, x in zip(self.outputs, outputs):
            results[place] = x
        return results

    def _quick_forward(self, ctx: Any, call: Any, *_: Tensor) -> tuple[Any, ...]:
        plan, values, results, later = call
        results += plan.run(values, later)
        ctx.handover = plan.sequel
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*plan.sequel.saved(values, results))
        return tuple(self.outputs_of(results))

    def _quick_backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *ctx.handover.sources_of(self._gradients(ctx, grads))

    def save(self, ctx: Any, values: Sequence[Any], results: Results) -> None:
        ctx.handover = _Handover(self.operator, values, results)
        ctx.save_for_backward(*ctx.handover.saved(values, results))
        inner = [x for n, x in enumerate(results) if n not in self.outputs and x is not None]
        ctx.mark_non_differentiable(*inner)

    def differentiate(self, ctx: Any, grads: Results) -> list[Tensor | None]:
        return self._gradients(ctx, self.outputs_of(grads))

    def _gradients(self, ctx: Any, grads: Results) -> list[Tensor | None]:
        """From the outputs' to the arguments'."""
        found: list[Tensor | None] = [None] * (len(self.operator.names) + 1)
        if ctx.handover.wanted and any([x is not None for x in grads]):
            values = ctx.handover.joined(ctx.saved_tensors, grads)
            results = self.backward(values, torch.is_grad_enabled())
            for place, x in zip(self.operator._tensor_places, results):
                found[place] = x
        for place, output in self._passed:
            found[place] = grads[output]
        return found


class _Handover:
    """What the backward pass takes from forward calls of one signature. It holds no tensor."""

    def __init__(
        self, operator: Operator[Any, Any], values: Sequence[Any], results: Results
    ) -> None:
        fields, count = operator.fields, len(operator.names)
        wanted = operator.named(values[-1])
        self.wanted = values[-1] & ~sum(1 << operator.tensors.index(key) for key in operator.adds)
        self.sources_of = picker([n for n, key in enumerate(operator.names) if key in wanted])
        given = [*values[:-1], *results]
        left = {*operator.unsaved(operator.inputs.build(values[:-1]), wanted), *operator.adds}
        replaced = {key for key, x in zip(fields, results) if x is not None}
        self._places = [
            n
            for n, (key, x) in enumerate(zip([*operator.names, *fields], given))
            if isinstance(x, Tensor) and key not in left and (n >= count or key not in replaced)
        ]
        self.unsaved = set(range(len(fields))) - {n - count for n in self._places}  # Of results.
        self._saved_of = picker(self._places)
        self._rest = [None if isinstance(x, Tensor) else x for x in given]

    def saved(self, values: Sequence[Any], results: Results) -> Results:
        return self._saved_of([*values[:-1], *results])

    def joined(self, saved: Results, grads: Results) -> list[Any]:
        values = [*self._rest, *grads, self.wanted]
        for place, x in zip(self._places, saved):
            values[place] = x
        return values


class _Backward(Routine):
    """Takes the inputs, the results, the outputs' gradients and the bits.

    It gives a gradient for each tensor.
    """

    def __init__(self, name: str, operator: Operator[Any, Any], rule: Any) -> None:
        self.operator, self.rule, fields = operator, rule, operator.fields
        self._outputs = [key for key in fields if key in operator.outputs]
        tensors = [Any] * (len(fields) + len(self._outputs))
        super().__init__(
            name, [*operator.inputs.leaves.values(), *tensors, int], len(operator.tensors)
        )

    def body(self, values: Sequence[Any]) -> Results:
        operator, wanted = self.operator, self.operator.named(values[-1])
        count, fields = len(operator.names), operator.fields
        grads = dict(zip(self._outputs, values[count + len(fields) :]))
        found = self.rule(
            operator.inputs.build(values[:count]),
            operator.results.build(values[count : count + len(fields)]),
            operator.results.build([*map(grads.get, fields)]),
            wanted,
        )
        return [found[name] if name in wanted else None for name in operator.tensors]
