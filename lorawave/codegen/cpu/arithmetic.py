"""The elementwise ops for which IREE's own expansion is slow or loses special values."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from lorawave.codegen.mlir.arithmetic import Arithmetic
from lorawave.codegen.mlir.ir import Ir, Value, element_type, quoted

_ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, and leaves that in the low bits.
_LN2_HIGH = 0.693359375  # Its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH

# Polynomials, highest power first: exp(r) for |r| <= ln(2) / 2, and atanh(s) / s in s^2.
_EXP = (0.00137511503, 0.00836898723, 0.0416695443, 0.166665179, 0.499999885, 1.0, 1.0)
_ATANH = (1 / 9, 1 / 7, 1 / 5, 1 / 3, 1.0)

# By machine: assembly that saves the floating-point mode at $0 and turns flushing off, assembly
# that restores it, and what they clobber. On x86, LLVM ignores a clobber of "cc" without a word.
_X86 = (
    "stmxcsr ($0); movl ($0), %eax; andl $$0x7FBF, %eax; movl %eax, 4($0); ldmxcsr 4($0)",
    "ldmxcsr ($0)",
    "~{eax},~{flags}",
)
_ARM = (
    "mrs x9, fpcr\nstr x9, [$0]\nand x9, x9, #0xFFFFFFFFFEFFFFFF\nmsr fpcr, x9",
    "ldr x9, [$0]\nmsr fpcr, x9",
    "~{x9}",
)
_MODES = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}


@contextlib.contextmanager
def keeping_denormals(ir: Ir, machine: str, slot: Value) -> Iterator[None]:
    """IREE's workers flush denormal numbers to zero, which torch does not. `slot` has 8 bytes."""

    def switch(step: int) -> None:
        if mode := _MODES.get(machine):
            constraints = quoted(f"r,{mode[2]},~{{memory}}")
            text = f"llvm.inline_asm has_side_effects {quoted(mode[step])}, {constraints} {slot}"
            ir.statement(f"{text} : (!llvm.ptr) -> ()")

    switch(0)
    yield
    switch(1)


class CpuArithmetic(Arithmetic):
    def fma(self, a: Value, b: Value | float, c: Value | float) -> Value:
        return self.ir.intrinsic("fma", a, self.ir.value(b, a.type), self.ir.value(c, a.type))

    def mul(self, a: Value, b: Value) -> Value:
        """IREE lets LLVM fuse a product into the sum after it. A fence forbids that."""
        if element_type(a.type) != "f32":
            return self.ir.mul(a, b)
        return self.ir.intrinsic("arithmetic.fence", self.ir.op("arith.mulf", a, b))

    def sqrt(self, x: Value) -> Value:
        return self.ir.intrinsic("sqrt", x)

    def rsqrt(self, x: Value) -> Value:
        return self.ir.op("arith.divf", 1.0, self.sqrt(x))

    def floor(self, x: Value) -> Value:
        return self.ir.intrinsic("floor", x)

    def roundeven(self, x: Value) -> Value:
        return self.ir.intrinsic("roundeven", x)

    def exp(self, x: Value) -> Value:
        rounded = self.fma(x, math.log2(math.e), _ROUNDER)
        whole = self.ir.op("arith.subf", rounded, _ROUNDER)
        rest = self.fma(whole, -_LN2_LOW, self.fma(whole, -_LN2_HIGH, x))
        return self._scaled(self._polynomial(_EXP, rest), rounded, x, -87.33654, 88.72283)

    def exp2(self, x: Value) -> Value:
        rounded = self.ir.op("arith.addf", x, _ROUNDER)
        rest = self.ir.op("arith.subf", x, self.ir.op("arith.subf", rounded, _ROUNDER))
        terms = [term * math.log(2) ** n for n, term in enumerate(reversed(_EXP))]
        return self._scaled(self._polynomial(terms[::-1], rest), rounded, x, -126.0, 127.99999)

    def log(self, x: Value) -> Value:
        exponent, rest = self._logarithm(x)
        return self.fma(exponent, _LN2_HIGH, self.fma(exponent, _LN2_LOW, rest))

    def log2(self, x: Value) -> Value:
        exponent, rest = self._logarithm(x)
        return self.fma(rest, math.log2(math.e), exponent)

    def _polynomial(self, terms: Sequence[float], x: Value) -> Value:
        total = self.ir.constant(terms[0], x.type)
        for term in terms[1:]:
            total = self.fma(total, x, term)
        return total

    def _scaled(self, fraction: Value, rounded: Value, x: Value, low: float, high: float) -> Value:
        """`fraction` times 2 to the integer in `rounded`. Results too small to be normal are 0."""
        ir = self.ir
        bits, power = (ir.convert("arith.bitcast", each, "i32") for each in (fraction, rounded))
        result = ir.convert("arith.bitcast", ir.add(bits, ir.op("arith.shli", power, 23)), "f32")
        result = ir.select(ir.compare("oge", x, low), result, 0.0)
        return ir.select(ir.compare("ole", x, high), result, ir.op("arith.addf", x, math.inf))

    def _logarithm(self, x: Value) -> tuple[Value, Value]:
        """`e` and `log(m)`, for x = m * 2^e with m near 1. The second holds any special value."""
        ir = self.ir
        tiny = ir.compare("olt", x, 2.0**-126)
        normal = ir.select(tiny, ir.op("arith.mulf", x, 2.0**23), x)
        bits = ir.convert("arith.bitcast", normal, "i32")
        power = ir.op("arith.shrsi", ir.add(bits, -0x3F3504F3), 23)  # The bits of sqrt(1/2).
        m = ir.convert("arith.bitcast", ir.sub(bits, ir.op("arith.shli", power, 23)), "f32")
        s = ir.op("arith.divf", ir.op("arith.subf", m, 1.0), ir.op("arith.addf", m, 1.0))
        series = self._polynomial([2 * term for term in _ATANH], ir.op("arith.mulf", s, s))
        rest = ir.select(ir.compare("olt", x, math.inf), ir.op("arith.mulf", s, series), x)
        rest = ir.select(ir.compare("olt", x, 0.0), math.nan, rest)
        rest = ir.select(ir.compare("oeq", x, 0.0), -math.inf, rest)
        return ir.convert("arith.sitofp", ir.select(tiny, ir.add(power, -23), power), "f32"), rest
