"""How a call reaches its plan.

Torch's dispatcher costs a Python operator more than its launches do, so plain eager code goes round
it. A mode, a tracer or a tensor subclass gets a custom operator, which ends in the same plan.
"""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lorawave import jit
from lorawave.dispatch.plan import Plan, Rehearsal, Results, settings
from lorawave.dispatch.schema import ARGUMENTS, Schema
from lorawave.dsl.errors import ArgumentError, DerivativeError
from lorawave.runtime import neuron, private
from lorawave.runtime.binding import unreadable
from lorawave.runtime.signatures import BySignature, addresses, picker

_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_ABSENT = torch.float64  # No kernel has it, so an empty result of this dtype can stand for None.
_taken = Counter[str]()  # Users' kernels may share a name with each other, or with the library.


class Routine(abc.ABC):
    """One direction of an operator: a function of flat arguments, with so many results."""

    def __init__(self, name: str, annotations: Sequence[Any], results: int) -> None:
        self.name, self._schema = name, Schema(annotations)
        self._tensors_of = picker([n for n, x in enumerate(self._schema.kinds) if x == "tensor"])
        self._others_of = picker([n for n, x in enumerate(self._schema.kinds) if x != "tensor"])
        self._plans: BySignature[Plan] = BySignature()
        _taken[name] += 1
        self._op = torch.library.custom_op(
            f"lorawave::{name}" + f"_{_taken[name]}" * (_taken[name] > 1),
            self._implementation,
            mutates_args=(),
            schema=f"({ARGUMENTS}) -> ({', '.join(['Tensor'] * results)})",
        )
        self._op.register_fake(self._fake)
        self._op.register_autograd(self._backward_of_op, setup_context=self._setup_of_op)
        self._op.register_vmap(self._one_by_one)
        self._node = _node(self)

    @abc.abstractmethod
    def body(self, values: Sequence[Any]) -> Results:
        """Allocates and launches."""

    def check(self, values: Sequence[Any]) -> None:  # noqa: B027
        """Sees each new signature first, whatever its arguments are."""

    def replayed(self, values: Sequence[Any]) -> None:  # noqa: B027
        """Sees each call that comes through torch's dispatcher."""

    def plan(self, values: Sequence[Any]) -> Plan:
        return Plan(self.body, values)

    def with_backward(self, values: Sequence[Any]) -> Results:
        """The body, and then that of any backward pass, on gradients that hold nothing."""
        return self.body(values)

    def save(self, ctx: Any, values: Sequence[Any], results: Results) -> None:  # noqa: B027
        """Keeps what `differentiate` needs."""

    def differentiate(self, ctx: Any, grads: Results) -> list[Tensor | None]:
        """A gradient for each argument."""
        raise DerivativeError(f"{self.name.removesuffix('_backward')} has no second derivative.")

    def __call__(self, values: Sequence[Any], recorded: bool) -> Results:
        """`recorded` says whether autograd has to see the call."""
        if torch.compiler.is_dynamo_compiling():
            return self._dispatched(values)
        if (intercept := jit.interceptor.get()) is not None:
            self.check(values)
            if isinstance(intercept, Rehearsal):
                with torch.no_grad():
                    return self.with_backward(values)
            return self._node.apply(*values, self.body) if recorded else self.body(values)
        if private.watched() or (plan := self.planned(values, True)) is None:
            return self._dispatched(values)
        return self.recorded(plan, values) if recorded else plan.run(values)

    def recorded(self, plan: Plan, values: Sequence[Any]) -> Results:
        return self._node.apply(*values, plan.run)

    def planned(self, values: Sequence[Any], plain_only: bool = False) -> Plan | None:
        given = self._tensors_of(values)
        if not _PLAIN.issuperset(types := tuple(map(type, given))) and plain_only:
            return None
        tensors = [x for x in given if x is not None]
        facts = types, settings(), tuple(self._others_of(values))
        if (plan := self._plans.get(facts, tensors, addresses(tensors))) is not None:
            return plan
        if plain_only and any(x.is_meta or _is_lazy(x) or unreadable(x) for x in tensors):
            return None

        def make() -> Plan:
            self.check(values)
            return self.plan(values)

        return self._plans.find(facts, tensors, make)

    def _dispatched(self, values: Sequence[Any]) -> Results:
        self.check(values)
        if torch.compiler.is_compiling():
            for x in values:
                if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
                    raise _no_tangent(self.name)
        elif any(map(_is_lazy, values)):
            return self._node.apply(*values, self.body)
        elif private.transformed():
            return _present(self._node.apply(*values, self._through_op))
        return _present(self._through_op(values))

    def _through_op(self, values: Sequence[Any]) -> Any:
        results = self._op(*self._schema.packed(values))
        return (results,) if isinstance(results, Tensor) else results

    def _implementation(self, *given: Any) -> Any:
        self.replayed(values := self._schema.unpacked(given))
        plan = None if jit.interceptor.get() else self.planned(values)
        return _padded(plan.run(values) if plan else self.body(values), values)

    def _fake(self, *given: Any) -> Any:
        """Whichever way the body branches on a size, its results have the same shapes."""
        values = self._schema.unpacked(given)
        with jit.intercepted(lambda *_: None), private.without_guards(values):
            return _padded(self.body(values), values)

    def _one_by_one(self, info: Any, dims: Any, tensors: Sequence[Tensor], *rest: Any) -> Any:
        if not info.batch_size:
            raise ArgumentError(f"{self.name} cannot be mapped over an empty dimension.")
        each = [
            self._op([x if d is None else x.select(d, n) for x, d in zip(tensors, dims[0])], *rest)
            for n in range(info.batch_size)
        ]
        if isinstance(each[0], Tensor):
            return torch.stack(each), 0
        return tuple(map(torch.stack, zip(*each))), (0,) * len(each[0])

    def _setup_of_op(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = self._schema.unpacked(inputs)
        ctx.present = [n for n, x in enumerate(values) if isinstance(x, Tensor)]
        ctx.others = [None if x else [] for x in inputs[1:]]  # An empty list counts as tensors.
        self.setup(ctx, values, [output] if isinstance(output, Tensor) else output)

    def _backward_of_op(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found = self.differentiate(ctx, _present(grads))
        return [found[n] for n in ctx.present], *ctx.others

    def setup(self, ctx: Any, values: Sequence[Any], results: Results) -> None:
        ctx.set_materialize_grads(False)
        self.save(ctx, values, _present(results))


def _node(routine: Routine) -> Any:
    """Autograd's node for a call. Its last argument is what to run."""

    def jvp(*_: Any) -> None:
        raise _no_tangent(routine.name)

    methods: dict[str, Callable[..., Any]] = {
        "forward": lambda *values: tuple(values[-1](values[:-1])),
        "setup_context": lambda ctx, values, results: routine.setup(ctx, values[:-1], results),
        "backward": lambda ctx, *grads: (*routine.differentiate(ctx, grads), None),
        "jvp": jvp,
    }
    return autograd_function(routine.name, methods)


def autograd_function(name: str, methods: Mapping[str, Callable[..., Any]]) -> Any:
    members = {key: staticmethod(x) for key, x in methods.items()} | {"generate_vmap_rule": True}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)


def _is_lazy(value: Any) -> bool:
    """torch-xla's tensors have no true strides for a plan, and no views inside a custom op."""
    return isinstance(value, Tensor) and value.device.type == neuron.LAZY


def _no_tangent(name: str) -> DerivativeError:
    return DerivativeError(
        f"{name} has no forward-mode derivative. Use reverse mode, as in torch.func.grad or vjp."
    )


def _padded(results: Results, values: Sequence[Any]) -> Any:
    first = next(x for x in values if isinstance(x, Tensor))
    found = tuple(first.new_empty(0, dtype=_ABSENT) if x is None else x for x in results)
    return found if len(found) > 1 else found[0]


def _present(results: Results) -> Results:
    return [None if x is None or x.dtype == _ABSENT else x for x in results]
