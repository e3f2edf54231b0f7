"""Random straight-line code: reads, index arithmetic, elementwise ops, reductions and products.

Every value is a whole number with a known bound, so sums are exact in f32 in any order, and each
rounding to 16 bits has one right answer. Results can then be compared for equality.
"""

import functools
from typing import NamedTuple

import torch

from lorawave import bf16, f16, f32, i1, i8, i16, i32, i64, u8

from .signature import SMALL_AXES, Signature, spelled

EXACT = 1 << 22


class Value(NamedTuple):
    name: str
    axes: frozenset
    dtype: torch.dtype
    bound: int

    def __format__(self, _):
        return self.name


def large(axes):
    return sorted(set(axes) - SMALL_AXES)


def promoted(*values):
    return functools.reduce(torch.promote_types, [value.dtype for value in values])


def register(axes, dtype, fill):
    return f"lw.Register[{', '.join([*sorted(axes), spelled(dtype)])}]({fill})"


class Values:
    def __init__(self, rng):
        self.rng, self.signature = rng, Signature(rng)
        self.sizes = self.signature.sizes
        self.lines, self.indent, self.count = [], 1, 0
        self.scope = []  # Values that may be used again.
        self.loops = ""  # The tiled axes that exist here.
        self.budget = rng.choice([4, 8, 14, 22])
        self.operand_dtype = rng.choice([f32, f16, bf16, bf16])

    def line(self, text):
        self.lines.append("    " * self.indent + text)

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def let(self, text, axes, dtype, bound):
        self.signature.used.update(axes)
        if dtype == u8 or (dtype in (i8, i16) and bound > torch.iinfo(dtype).max):
            bound = torch.iinfo(dtype).max + 1  # It may have wrapped.
        value = Value(self.fresh(), frozenset(axes), dtype, bound + bound // 100)
        self.line(f"{value} = {text}")
        return value

    def subset(self, axes, chance=0.6):
        return frozenset(axis for axis in sorted(axes) if self.rng.random() < chance)

    def dtype(self):
        return self.rng.choice([f32, f32, self.operand_dtype, f16, bf16, i32, i64, i16, i8, u8])

    def tamed(self, x, limit):
        """`x`, or if it may exceed `limit`, something small that still depends on all of it."""
        if x.bound <= limit:
            return x
        if x.dtype.is_floating_point and self.rng.random() < 0.3:
            return self.let(f"{x} % 7 - 3", x.axes, x.dtype, 3)
        return self.let(f"lw.cast({x}, lw.i32) % 7 - 3", x.axes, i32, 3)

    def cast(self, x, dtype, limit=EXACT):
        x = self.tamed(x, min(limit, 1 << 14 if dtype == f16 else EXACT))
        text = f"lw.cast({x}, {spelled(dtype)})"
        return x if x.dtype == dtype else self.let(text, x.axes, dtype, x.bound)

    def spread(self, x, axes):
        missing = ", ".join(sorted(axes - x.axes))
        text = f"lw.broadcast({x}, {missing})"
        return self.let(text, x.axes | axes, x.dtype, x.bound) if missing else x

    # Indices and conditions

    def offset(self):
        number = self.rng.choice([0, 1, -1, 5, -16, 32, self.rng.randint(-70, 70)])
        return self.signature.scalar(number) if self.rng.random() < 0.4 else str(number)

    def linear(self, axes):
        """Most often `i - j + offset`, which loop splitting and Toeplitz accesses look for."""
        rng, terms = self.rng, [self.offset()]
        for n, axis in enumerate(rng.sample(sorted(axes), len(axes))):
            sign = "+-"[n % 2] if rng.random() < 0.85 else rng.choice("+-")
            scale = "" if rng.random() < 0.85 else f"{rng.choice([2, 3])} * "
            terms.append(f"{sign} {scale}lw.self_index({axis})")
        text = " ".join(terms) if axes else f"lw.cast({terms[0]}, lw.i64)"
        return self.let(text, axes, i64, 70 + 3 * sum(self.sizes[axis] for axis in axes))

    def index(self, axes, size="40"):
        """An index into an axis of `size`, which it may miss on either side."""
        rng = self.rng
        if self.budget > 0 and rng.random() < 0.15:
            return self.cast(self.value(axes), rng.choice([i32, i64]), 500)
        known = [x for x in self.scope if x.axes == axes and x.dtype == i64 and x.bound < 5000]
        x = rng.choice(known) if known and rng.random() < 0.6 else self.linear(axes)
        self.scope.append(x)
        clamped = f"lw.clamp({x}, 0, {size} - 1)"
        forms = [f"{x} // {rng.choice([2, 3, -4, 16])}", f"{x} % {rng.choice([size, 8, -5])}"]
        forms += [f"abs({x})", f"lw.minimum(abs({x}), 20)", f"lw.cast({x}, lw.i8) + 0 * {x}"]
        text = rng.choice([None] * 4 + [clamped] * 4 + forms)
        return self.let(text, axes, i64, x.bound + 200) if text else x

    def band(self, axes):
        x, low, width = self.linear(axes), self.offset(), self.rng.choice([0, 7, 40, 100])
        self.scope.append(x)
        forms = [f"{x} >= 0", f"{x} >= 0", f"{x} < {low}", f"~({x} > {low})", f"{x} == {low}"]
        forms += [f"({x} >= 0) & ({x} <= {width})", f"abs({x}) <= {width}"]
        forms += [f"({x} < 0) | ({x} > {width})", f"{x} % 3 != 0", f"{x} // 16 <= 1"]
        return self.let(self.rng.choice(forms), axes, i1, 1)

    def condition(self, axes):
        rng = self.rng
        if rng.random() < 0.55:
            return self.band(axes)
        if rng.random() < 0.3:
            memory = self.signature.buffer(axes, i1, "input")
            return self.let(f"lw.read({memory.name})", axes, i1, 1)
        test = f"{rng.choice(['<', '<=', '>', '>=', '==', '!='])} {rng.randint(0, 2)}"
        return self.let(f"{self.value(axes)} {test}", axes, i1, 1)

    # Values. Each of these gives one with exactly the axes asked for.

    def makers(self, axes):
        """Pairs of a way to make a value and its weight."""
        return [
            (self.read, 1),
            (self.gather, 2),
            (self.index, 0.5),
            (self.reciprocal, 0.4),
            (self.unary, 2),
            (self.binary, 4),
            (self.select, 2),
            (self.reduce, 3 * (len(large(axes)) < 2)),
            (self.product, 3),
            (self.scan, 1.2),
            (self.by_tile, 0.8),
        ]

    def value(self, axes, dtype=None):
        """`dtype` is only a wish."""
        rng, known = self.rng, [x for x in self.scope if x.axes == axes]
        if known and rng.random() < 0.25:
            return rng.choice(known)
        self.budget -= 1
        if self.budget < 0 or (dtype and rng.random() < 0.45):
            made = self.read(axes, dtype)
        else:
            made = rng.choices(*zip(*self.makers(axes)))[0](axes)
        self.scope.append(made)
        return made

    def read(self, axes, dtype=None):
        inputs = [x for x in self.signature.buffers if x.role == "input" and set(x.axes) == axes]
        if inputs and self.rng.random() < (0.3 if len(self.signature.buffers) < 10 else 1):
            memory = self.rng.choice([x for x in inputs if x.dtype != i1] or inputs)
        else:
            memory = self.signature.buffer(axes, dtype or self.dtype(), "input")
        x = self.let(f"lw.read({memory.name})", axes, memory.dtype, 3)
        return self.cast(x, f32) if x.dtype == i1 else x

    def gather(self, axes):
        plain = self.subset(axes, 0.25)
        axis = self.signature.mapped_axis()
        memory = self.signature.buffer(plain | {axis}, self.dtype(), "input")
        index = self.index(axes - plain | self.subset(plain, 0.2), axis)
        return self.let(f"lw.read({memory.name}, {{{axis}: {index}}})", axes, memory.dtype, 3)

    def fixed(self, axes):
        return [axis for axis in sorted(axes) if self.signature.tiles.get(axis)]

    def by_tile(self, axes):
        """A tile's number, or what it picks from a table."""
        if not self.fixed(axes):
            return self.read(axes)
        axis = self.rng.choice(self.fixed(axes))
        x = self.let(f"lw.tile_index({axis})", (), i64, self.sizes[axis])
        if self.rng.random() < 0.7:
            plain, rows = self.subset(axes), self.signature.mapped_axis()
            memory = self.signature.buffer(plain | {rows}, self.dtype(), "input")
            x = self.let(f"lw.read({memory.name}, {{{rows}: {x}}})", plain, memory.dtype, 3)
        return self.spread(x, axes)

    def scan(self, axes):
        if not (choices := [*self.fixed(axes), *sorted(axes & {*self.signature.held})]):
            return self.read(axes)
        axis, x = self.rng.choice(choices), self.value(axes)
        count = max(self.sizes[axis], 1)
        x = self.tamed(x, max(3, (1 << 14 if x.dtype == f16 else EXACT) // count))
        text = f"lw.cumsum({x}, {axis}, reverse={self.rng.random() < 0.3})"
        return self.let(text, axes, x.dtype if x.dtype.is_floating_point else i64, x.bound * count)

    def reciprocal(self, axes):
        """Its padding is infinite."""
        memory = self.signature.buffer(axes, f32, "divisor")
        return self.let(f"lw.roundeven(4 / lw.read({memory.name}))", axes, f32, 4)

    def unary(self, axes):
        rng, x = self.rng, self.value(axes)
        if rng.random() < 0.3:
            return self.cast(x, self.dtype())
        x = self.tamed(x, 4000)
        forms = ["-{}", "abs({})", "{} + 1", "2 - {}", "{} * 3", "lw.clamp({}, 0, 2)", "{} // 2"]
        forms += ["{} % 3", "lw.maximum({}, 1)"]
        if x.dtype.is_floating_point:
            forms += ["lw.floor({} * 0.25)", "lw.roundeven({} * 0.5)", "{} * scale"]
            word, sign = f"lw.i{8 * x.dtype.itemsize}", -(1 << 8 * x.dtype.itemsize - 1)
            forms += [f"lw.bitcast(lw.bitcast({{}}, {word}) ^ {sign}, {spelled(x.dtype)})"]
        else:
            forms += ["{} >> 1", "{} << 1", "{} & 5", "~{}", "{} ^ 3", "{} // -3", "{} % -4"]
        form = rng.choice(forms)
        if "scale" in form:
            form = form.replace("scale", self.signature.scalar(rng.choice([2.0, -1.0])))
        return self.let(form.format(x), axes, x.dtype, 3 * x.bound + 5)

    def pair(self, axes, limit=EXACT // 2):
        values = [self.value(axes), self.value(self.subset(axes))]
        limit = min(limit, 1 << 14) if f16 in (x.dtype for x in values) else limit
        return self.rng.sample([self.tamed(x, limit) for x in values], 2)

    def binary(self, axes):
        forms = [
            "{} + {}",
            "{} + {}",
            "{} - {}",
            "{} * {}",
            "lw.maximum({}, {})",
            "lw.minimum({}, {})",
        ]
        form = self.rng.choice(forms)
        a, b = self.pair(axes, 150 if "*" in form else EXACT // 2)
        bound = a.bound * b.bound if "*" in form else a.bound + b.bound
        return self.let(form.format(a, b), axes, promoted(a, b), bound)

    def select(self, axes):
        test, (a, b) = self.condition(self.subset(axes, 0.8)), self.pair(axes)
        return self.let(f"lw.select({test}, {a}, {b})", axes, promoted(a, b), a.bound + b.bound)

    def reducible(self, axes):
        """Axes over which a reduction does not depend on the target's choice of tiles."""
        fixed = [axis for axis in self.loops if self.signature.tiles[axis]]
        return [axis for axis in [*self.signature.held, *fixed] if axis not in axes]

    def reduce(self, axes):
        if not self.reducible(axes):
            return self.read(axes)
        axis, kind = self.rng.choice(self.reducible(axes)), self.rng.choice(["sum", "max", "min"])
        if self.rng.random() < 0.15:
            text = f"lw.argmax({self.value(axes | {axis})}, {axis})"
            return self.let(text, axes, i64, self.sizes[axis])
        over = {axis} | self.subset({"S"} - axes, 0.2)
        count = max(self.sizes[axis], 1) * 4 if kind == "sum" else 1
        x = self.value(axes | over)
        x = self.tamed(x, max(3, (1 << 14 if x.dtype == f16 else EXACT) // count))
        dtype = x.dtype if kind != "sum" or x.dtype.is_floating_point else i64
        return self.let(f"lw.{kind}({x}, {', '.join(sorted(over))})", axes, dtype, x.bound * count)

    def operands(self, axes, over, row=None):
        """Two operands whose product has `axes`, and its bound. The first has `row`."""
        rng = self.rng
        dtype = self.operand_dtype if rng.random() < 0.85 else rng.choice([f32, f16, bf16])
        order = sorted(rng.sample(large(axes), len(large(axes))), key=lambda axis: axis != row)
        sides = [{over, *order[:1]}, {over, *order[1:]}]
        if len(order) == 1 and rng.random() < 0.3:
            sides[1].update(order)
        for axis in sorted(axes & SMALL_AXES):
            for side in rng.choice([sides, sides, sides[:1], sides[1:]]):
                side.add(axis)
        count = max(self.sizes[over], 1)
        a = self.cast(self.value(frozenset(sides[0]), dtype), dtype, 2000)
        b = self.value(frozenset(sides[1]), dtype)
        b = self.cast(b, dtype, max(3, EXACT // 2 // count // a.bound))
        return a, b, a.bound * b.bound * count

    def product(self, axes):
        choices = large(self.reducible(axes)) or self.reducible(axes)
        if not choices:
            return self.read(axes)
        *sides, bound = self.operands(axes, self.rng.choice(choices))
        a, b = self.rng.sample(sides, 2)
        start = register(axes, f32, self.rng.choice([0, 0, 1]))
        if self.rng.random() < 0.2:
            start = self.cast(self.value(axes), f32, 1000)
        return self.let(
            f"lw.mma({a}, {b}, {start})", axes, f32, bound + 1000 * isinstance(start, Value) + 1
        )
