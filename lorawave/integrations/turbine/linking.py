"""Joins kernels to the module that turbine imported.

Each kernel brings the module that `CompiledKernel.save` would compile. Its host function takes
tensors by value and returns those that it wrote, so a launch becomes a plain call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from lorawave.codegen.build import emit
from lorawave.codegen.mlir import toolchain
from lorawave.codegen.targets import Target
from lorawave.integrations.turbine.tracing import NAMESPACE, Callee


def link(module: ir.Operation, callees: Sequence[Callee], target: Target) -> None:
    with module.context, ir.Location.unknown():
        launches = _launches(module)
        for _, program, variants in callees:
            text = emit(program, variants, target).text
            _merge(ir.Module.parse(toolchain.clean(text, program.location)), module)
        symbols = ir.SymbolTable(module)
        for launch in launches:
            function = symbols[launch.operands[0].owner.attributes["value"].value]
            ir.SymbolTable.set_visibility(function, "private")
            with ir.InsertionPoint(launch), launch.location:
                _call(function, launch)
            launch.erase()


def _launches(module: ir.Operation) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "torch.operator" and f".{NAMESPACE}." in op.attributes["name"].value:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.walk(visit)
    return found


def _merge(source: ir.Module, module: ir.Operation) -> None:
    """The one name that kernels share is the device's, which they all describe alike."""
    symbols = ir.SymbolTable(module)
    for name in source.operation.attributes:
        module.attributes[name] = source.operation.attributes[name]
    for op in list(source.body.operations):
        if ir.SymbolTable.get_symbol_name(op).value not in symbols:
            module.regions[0].blocks[0].append(op)


def _call(function: ir.Operation, launch: ir.Operation) -> None:
    signature = function.attributes["function_type"].value
    call = ir.Operation.create(
        "util.call",
        signature.results,
        [_from_torch(x, kind) for x, kind in zip(list(launch.operands)[1:], signature.inputs)],
        {"callee": ir.FlatSymbolRefAttr.get(ir.SymbolTable.get_symbol_name(function).value)},
    )
    for old, new in zip(launch.results, call.results):
        shaped = _op("tensor.cast", new, _tensor_type(old, new.type))
        old.replace_all_uses_with(_op("torch_c.from_builtin_tensor", shaped, old.type))


def _from_torch(value: ir.Value, kind: Any) -> ir.Value:
    if isinstance(kind, ir.RankedTensorType):
        tensor = _op("torch_c.to_builtin_tensor", value, _tensor_type(value, kind))
        return _op("tensor.cast", tensor, kind)
    if isinstance(kind, ir.IntegerType):
        return _op("torch_c.to_i64", value, kind)
    return _op("arith.truncf", _op("torch_c.to_f64", value, ir.F64Type.get()), kind)


def _tensor_type(value: ir.Value, like: ir.RankedTensorType) -> ir.Type:
    """With the shape of a `!torch.vtensor<[2,?],f32>`, which the bindings give only as text."""
    sizes = str(value.type).partition("[")[2].partition("]")[0].split(",")
    return ir.Type.parse(f"tensor<{''.join(f'{n}x' for n in sizes if n)}{like.element_type}>")


def _op(name: str, operand: ir.Value, result: ir.Type) -> ir.Value:
    return ir.Operation.create(name, [result], [operand]).result
