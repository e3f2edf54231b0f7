"""Constants and elementwise ops, on scalars and vectors alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from iree.compiler import ir

from lorawave.dsl.ops import ELEMENTWISE
from lorawave.emulators.lanes import values
from lorawave.emulators.lanes.ops.translator import RULES, Translator, rule
from lorawave.emulators.lanes.source import Variable
from lorawave.emulators.lanes.values import F64, I1, I8, DType, Fault, Lanes, unsigned

Function = Callable[..., Lanes]


def _rounded(function: Function) -> Function:
    """`function` in float64, rounded to its operand's dtype."""
    return lambda *xs: function(*(x.astype(F64) for x in xs)).astype(xs[0].dtype)


def _in_torch(meaning: Callable[..., torch.Tensor]) -> Function:
    return _rounded(lambda *xs: meaning(*(torch.from_numpy(np.array(x)) for x in xs)).numpy()[()])


def _flushing(function: Function) -> Function:
    return lambda x: values.flush(_rounded(function)(values.flush(x)))


def _on_unsigned(function: Function) -> Function:
    def run(a: Lanes, b: Lanes) -> Lanes:
        dtype = unsigned(a.dtype)
        return function(a.view(dtype), b.view(dtype)).view(a.dtype)

    return run


def _ceiling_divide(a: Lanes, b: Lanes) -> Lanes:
    return a // b + (a % b != 0)


_OPERATORS = {
    "arith.addi": "+",
    "arith.subi": "-",
    "arith.muli": "*",
    "arith.andi": "&",
    "arith.ori": "|",
    "arith.xori": "^",
    "arith.shli": "<<",
    "arith.shrsi": ">>",
    "arith.floordivsi": "//",
    "arith.addf": "+",
    "arith.subf": "-",
    "arith.mulf": "*",
    "arith.divf": "/",
}
_ON_BITS = {"+": "^", "-": "^", "*": "&"}

_FUNCTIONS: dict[str, Function] = {
    "arith.select": values.select,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "arith.remsi": np.fmod,
    "arith.ceildivsi": _ceiling_divide,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.divui": _on_unsigned(np.floor_divide),
    "arith.remui": _on_unsigned(np.remainder),
    "arith.ceildivui": _on_unsigned(_ceiling_divide),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.shrui": _on_unsigned(np.right_shift),
    "arith.negf": np.negative,
    "arith.remf": np.fmod,
    "arith.minimumf": np.minimum,
    "arith.maximumf": np.maximum,
    "arith.minnumf": np.fmin,
    "arith.maxnumf": np.fmax,
    "math.fma": values.fma,
    "math.absf": np.abs,
    "math.absi": np.abs,
    "math.copysign": np.copysign,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.trunc": np.trunc,
    "math.roundeven": np.rint,
    "math.isnan": np.isnan,
    "math.sqrt": np.sqrt,
}
# Any other function that an op is spelled as.
_FUNCTIONS = {
    op.mlir[0]: _in_torch(op.meaning)
    for op in ELEMENTWISE.values()
    if op.mlir and op.mlir[0].startswith("math.")
} | _FUNCTIONS

# By name, less the "llvm." in front and the types behind.
_INTRINSICS: dict[str, Function] = {
    **{name[5:]: function for name, function in _FUNCTIONS.items() if name.startswith("math.")},
    "fabs": np.abs,
    "rint": np.rint,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "minnum": np.fmin,
    "maxnum": np.fmax,
    "amdgcn.exp2": _flushing(np.exp2),
    "amdgcn.log": _flushing(np.log2),
    "amdgcn.rcp": _flushing(np.reciprocal),
    "amdgcn.rsq": _flushing(values.rsqrt),
    "amdgcn.sqrt": _flushing(np.sqrt),
}

# In the order of MLIR's predicate numbers.
_INTEGER_PREDICATES = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")
_FIRST_UNSIGNED_PREDICATE = 6
_FLOAT_PREDICATES = (
    "({a} < {a})",
    "({a} == {b})",
    "({a} > {b})",
    "({a} >= {b})",
    "({a} < {b})",
    "({a} <= {b})",
    "({a} < {b}) | ({a} > {b})",
    "({a} == {a}) & ({b} == {b})",
    "~(({a} < {b}) | ({a} > {b}))",
    "~({a} <= {b})",
    "~({a} < {b})",
    "~({a} >= {b})",
    "~({a} > {b})",
    "({a} != {b})",
    "({a} != {a}) | ({b} != {b})",
    "~({a} < {a})",
)


def _literal(text: str, dtype: DType) -> Lanes:
    if text in ("true", "false"):
        return np.bool_(text == "true")
    if text.startswith("0x") or dtype.kind in "ib":
        return values.from_bits(int(text, 0), dtype)
    return dtype.type(float(text))


def _filled(out: Translator, op: ir.Operation, elements: Lanes) -> str:
    _, length = out.type_of(op.results[0].type)
    if length is None:
        return out.refer(elements)
    return out.call(np.full, f"(team.size, {length})", out.refer(elements))


@rule("arith.constant", "llvm.mlir.constant")
def _constant(out: Translator, op: ir.Operation) -> str:
    dtype, text = out.result_dtype(op), str(op.attributes["value"]).split(" : ")[0]
    if text.startswith('dense<"0x'):
        return _filled(out, op, np.frombuffer(bytes.fromhex(text[9:-2]), dtype))
    if text.startswith("dense<"):
        literals = text[6:-1].strip("[]").split(", ")
        return _filled(out, op, np.array([_literal(x, dtype) for x in literals], dtype))
    return out.refer(_literal(text, dtype))


@rule("ub.poison", "llvm.mlir.poison", "llvm.mlir.undef")
def _poison(out: Translator, op: ir.Operation) -> str:
    return _filled(out, op, values.poison(out.result_dtype(op)))


@rule(*_OPERATORS)
def _operator(out: Translator, op: ir.Operation, a: Variable, b: Variable) -> str:
    symbol = _OPERATORS[op.name]
    return f"{a} {_ON_BITS.get(symbol, symbol) if a.dtype == I1 else symbol} {b}"


@rule(*_FUNCTIONS)
def _function(out: Translator, op: ir.Operation, *operands: Variable) -> str:
    name = op.name
    if operands[0].dtype == I1 and name in ("arith.minsi", "arith.maxsi"):  # true is -1
        name = "arith.maxsi" if name == "arith.minsi" else "arith.minsi"
    return out.call(_FUNCTIONS[name], *operands)


@rule("llvm.call_intrinsic")
def _intrinsic(out: Translator, op: ir.Operation, *operands: Variable) -> Any:
    name = op.attributes["intrin"].value
    if name in RULES and out.arch.startswith("gfx"):
        return RULES[name](out, op, *operands)
    stem = re.sub(r"^llvm\.|(\.(v\d+)?(b?f|i)\d+)+$", "", name)
    if stem not in _INTRINSICS or (stem.startswith("amdgcn.") and not out.arch.startswith("gfx")):
        raise Fault(f"the emulator does not know the intrinsic {name} on {out.arch}")
    return out.call(_INTRINSICS[stem], *operands)


def _number(out: Translator, x: Variable, signed: bool) -> str:
    """Code for the integer that the bits of `x` spell."""
    if not signed:
        return out.view(x, unsigned(x.dtype))
    return f"(-{out.astype(x, I8)})" if x.dtype == I1 else x.code


@rule("arith.cmpi")
def _compare_integers(out: Translator, op: ir.Operation, *operands: Variable) -> str:
    predicate = op.attributes["predicate"].value
    a, b = (_number(out, x, predicate < _FIRST_UNSIGNED_PREDICATE) for x in operands)
    return f"{a} {_INTEGER_PREDICATES[predicate]} {b}"


@rule("arith.cmpf")
def _compare_floats(out: Translator, op: ir.Operation, a: Variable, b: Variable) -> str:
    return _FLOAT_PREDICATES[op.attributes["predicate"].value].format(a=a, b=b)


_FROM_SIGNED = ("arith.extsi", "arith.trunci", "arith.index_cast", "arith.sitofp")
_FROM_UNSIGNED = ("arith.extui", "arith.index_castui", "arith.uitofp")


@rule(*_FROM_SIGNED, *_FROM_UNSIGNED, "llvm.inttoptr", "llvm.ptrtoint")
def _cast_integer(out: Translator, op: ir.Operation, x: Variable) -> str:
    dtype = out.result_dtype(op)
    if dtype == x.dtype:
        return x.code
    if dtype == I1:
        return f"({x} & 1) != 0"
    return out.astype(_number(out, x, op.name in _FROM_SIGNED), dtype)


@rule("arith.extf", "arith.truncf")
def _cast_float(out: Translator, op: ir.Operation, x: Variable) -> str:
    return out.astype(x, out.result_dtype(op))


@rule("arith.fptosi", "arith.fptoui")
def _float_to_integer(out: Translator, op: ir.Operation, x: Variable) -> str:
    dtype = out.result_dtype(op)
    if dtype == I1:
        return f"abs({x}) >= 1"
    through = dtype if op.name == "arith.fptosi" else unsigned(dtype)
    return out.view(out.call(values.to_integer, x, out.refer(through)), dtype)


def _high_product(a: Lanes, b: Lanes) -> Lanes:
    wide = np.dtype(f"{a.dtype.kind}8") if a.itemsize < 8 else object
    product = np.asarray(a).astype(wide) * np.asarray(b).astype(wide)
    return np.asarray(product >> 8 * a.itemsize, wide).astype(a.dtype)[()]


@rule("arith.mulsi_extended", "arith.mului_extended")
def _multiply_extended(
    out: Translator, op: ir.Operation, a: Variable, b: Variable
) -> Sequence[str]:
    high = _high_product if op.name == "arith.mulsi_extended" else _on_unsigned(_high_product)
    return f"{a} * {b}", out.call(high, a, b)


@rule("arith.addui_extended")
def _add_extended(out: Translator, op: ir.Operation, a: Variable, b: Variable) -> Sequence[str]:
    total = a._replace(code=out.let(f"{a} + {b}"))
    return total.code, f"{_number(out, total, False)} < {_number(out, a, False)}"
