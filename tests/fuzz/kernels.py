"""Random loops, conditionals and stores around the values, which makes whole kernels.

No result may depend on a tile size that is left to the target. A reduction over such an axis
therefore goes straight into a loop's carried value or into an `atomic_add`, and each effect of a
loop with a `where` is masked.
"""

import contextlib
import math
import random

import torch

from lorawave import f32, i1, i32, i64
from lorawave.dsl.ops import ELEMENTWISE

from .case import Case
from .signature import SMALL_AXES, spelled
from .values import EXACT, Value, Values, large, register


def _call(op):
    """On a value in [-4, 4], which is moved if it might leave the function's domain."""
    defined = op.meaning(torch.linspace(-4.5, 4.5, 19)).isfinite().all()
    return f"lw.{op.name}({{0}}{'' if defined else ' + 5'})"


SMOOTH = [_call(op) for op in ELEMENTWISE.values() if op.doc and op.makes_floats and op.arity == 1]


def generate(seed):
    kernel = Kernel(random.Random(seed))
    for _ in range(kernel.rng.choice([1, 1, 2, 3])):
        kernel.budget = max(kernel.budget, 3)
        kernel.statement()
    signature = kernel.signature
    source = "\n".join([*signature.header(), *kernel.lines]) + "\n"
    return Case(seed, source, signature.buffers, signature.scalars)


class Kernel(Values):
    def __init__(self, rng):
        super().__init__(rng)
        self.masks = []  # The `where` of each loop that is open.
        self.required = frozenset()  # Axes that a store must have here.

    def makers(self, axes):
        loops, room = bool(self.free_loops()), len(large(axes)) < 2
        return [
            *super().makers(axes),
            (self.accumulate, 5 * loops),
            (self.gather_places, loops * room),
        ]

    def free_loops(self):
        return [axis for axis in self.signature.tiled if axis not in self.loops]

    @contextlib.contextmanager
    def body(self, loop="", mask=None, required=()):
        before = self.indent, self.scope, self.loops, self.masks, self.required
        self.indent, self.scope, self.loops = self.indent + 1, [*self.scope], self.loops + loop
        self.masks = self.masks + [mask] * bool(mask)
        self.required = self.required | {*loop, *required, *(mask.axes if mask else ())}
        yield
        self.indent, self.scope, self.loops, self.masks, self.required = before

    def loop_options(self, axis, row):
        """The keyword arguments of a loop over `axis`, and its mask over `row` and `axis`."""
        rng, options, mask = self.rng, "", None
        self.signature.used.add(axis)
        if rng.random() < 0.2:
            options += f", start={self.offset()}"
        if rng.random() < 0.2:
            options += f", stop={axis} - {self.signature.scalar(rng.randint(-9, 30))}"
        if rng.random() < 0.45:
            mask = self.band(frozenset({axis, row} - {None}))
            index = self.scope.pop()  # It exists only inside the loop.
            return f"{options}, where={mask}", mask, [index]
        return options, None, []

    def accumulate(self, axes):
        """A loop that carries one or two values. Gives the first, plus the second."""
        rng = self.rng
        axis, row = rng.choice(self.free_loops()), rng.choice(large(axes) or [None])
        options, mask, indices = self.loop_options(axis, row)
        shapes = [axes] + [frozenset({row} - {None})] * (rng.random() < 0.3)
        first = self.cast(self.value(axes), f32, 1000) if rng.random() < 0.15 else None
        name, names, header = self.fresh(), [self.fresh() for _ in shapes], len(self.lines)
        with self.body(axis, mask):
            self.scope += indices
            updates = [self.update(*each, axis, row, mask) for each in zip(names, shapes)]
            if self.budget > 0 and rng.random() < 0.3:
                self.statement()
            self.line(f"return {', '.join(x.name for x in updates)}")
        inits = [register(x.axes, x.dtype, rng.choice([0, 0, 2])) for x in updates]
        if first and updates[0].dtype == f32:
            inits[0] = first.name
        self.lines[header:header] = [
            "    " * self.indent + f"@lw.iterate({axis}, [{', '.join(inits)}]{options})",
            "    " * self.indent + f"def {name}({', '.join(names)}):",
        ]
        bound = sum(x.bound for x in updates) + 1010
        if len(updates) == 1:
            return Value(name, axes, updates[0].dtype, bound)
        return self.let(f"lw.cast({name}[0], lw.f32) + {name}[1]", axes, f32, bound)

    def gather_places(self, axes):
        """A loop that carries a tile along its own axis, which is reduced afterwards."""
        rng, axis, name = self.rng, self.rng.choice(self.free_loops()), self.fresh()
        options, mask, indices = self.loop_options(axis, rng.choice(large(axes) or [None]))
        kind, dtype = rng.choice(["sum", "sum", "max", "min"]), rng.choice([f32, f32, i64])
        count, start = max(self.sizes[axis], 1), 0 if kind == "sum" else rng.choice([-9, 0, 9])
        self.line(f"@lw.iterate({axis}, [{register(axes | {axis}, dtype, start)}]{options})")
        self.line(f"def {name}({name}):")
        with self.body(axis, mask):
            self.scope += indices
            x = self.cast(self.value(axes | {axis}), dtype, EXACT // 2 // count)
            term = f"lw.select({mask}, {x}, {start})" if mask else x.name
            update = f"{name} + {term}" if kind == "sum" else f"lw.{kind}imum({name}, {term})"
            self.line(f"return {update}")
        return self.let(f"lw.{kind}({name}, {axis})", axes, dtype, x.bound * count + 9)

    def update(self, carried, axes, axis, row, mask):
        """The next value of `carried`. Its bound holds after the last step."""
        rng, count = self.rng, max(self.sizes[axis], 1)
        if len(large(axes)) == 2 or rng.random() < 0.3:
            a, b, bound = self.operands(axes, axis, row)
            if mask:
                a = self.let(f"lw.select({mask}, {a}, 0)", a.axes, a.dtype, a.bound)
            a, b = rng.sample([a, b], 2)
            return self.let(f"lw.mma({a}, {b}, {carried})", axes, f32, bound)
        kind, dtype = rng.choice(["sum", "sum", "max", "min"]), rng.choice([f32, f32, i64])
        x = self.cast(self.value(axes | {axis}), dtype, EXACT // 2 // count)
        far = "math.inf" if dtype == f32 else "2**40"
        fill = {"sum": "0", "max": f"-{far}", "min": far}[kind]
        part = f"lw.{kind}({f'lw.select({mask}, {x}, {fill})' if mask else x.name}, {axis})"
        text = f"{carried} + {part}" if kind == "sum" else f"lw.{kind}imum({carried}, {part})"
        return self.let(text, axes, dtype, x.bound * (count if kind == "sum" else 1))

    # Statements

    def statement(self):
        room = len(large(self.required))
        if room > 2:
            return
        kinds = [
            (self.write, 5 * (not self.masks)),
            (self.write_inexact, 1 * (not self.masks)),
            (self.atomic, 2),
            (self.atomic_product, 1),
            (self.loop, 2 * (room < 2 and bool(self.free_loops()))),
            (self.conditional, 1 * (self.indent < 3)),
        ]
        self.rng.choices(*zip(*kinds))[0]()

    def store_axes(self):
        rng, signature, axes = self.rng, self.signature, set(self.required)
        wanted = rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2])
        for axis in [*large(signature.workgroup), *rng.sample("DE", 2)]:
            if len(large(axes)) < wanted and rng.random() < 0.85:
                axes.add(axis)
        axes |= self.subset(SMALL_AXES & {*signature.workgroup}, 0.9) | self.subset("S", 0.08)
        return frozenset(axes)

    def stored(self, axes):
        return self.value(axes if self.rng.random() < 0.92 else self.subset(axes))

    def mask(self, axes):
        """Now and then, a store's keyword."""
        return (
            f", mask={self.condition(self.subset(axes, 0.7))}" if self.rng.random() < 0.25 else ""
        )

    def write(self):
        rng, axes = self.rng, self.store_axes()
        dtype = rng.choice([f32, f32, f32, self.dtype(), self.dtype(), i1])
        x, mask = self.stored(axes), self.mask(axes)
        if axes and rng.random() < 0.2:
            moved, axis = rng.choice(sorted(axes)), self.signature.mapped_axis()
            memory = self.signature.buffer(axes - {moved} | {axis}, dtype, "output")
            index = f"{self.offset()} + {rng.choice([1, 1, -1, 2])} * lw.self_index({moved})"
            self.signature.used.add(moved)
            self.line(f"lw.write({x}, {memory.name}, {{{axis}: {index}}}{mask})")
            return
        memory = self.signature.buffer(axes, dtype, "output")
        self.line(f"lw.write({x}, {memory.name}{mask})")
        if dtype == f32 and not mask and axes >= {*self.signature.workgroup} and rng.random() < 0.3:
            # No other workgroup writes these elements, so they can be read back.
            held = sorted(axes & {*self.signature.held})
            flips = ", ".join(f"{a}: {a} - 1 - lw.self_index({a})" for a in held)
            back = self.let(f"lw.read({memory.name}, {{{flips}}}) + 1", axes, f32, x.bound + 1)
            self.line(f"lw.write({back}, {self.signature.buffer(axes, f32, 'output').name})")

    def write_inexact(self):
        rng, axes = self.rng, self.store_axes()
        x = self.cast(self.product(axes) if rng.random() < 0.5 else self.value(axes), f32)
        scale = rng.choice([4 / x.bound, f"abs({self.signature.scalar(-4 / x.bound)})"])
        y = self.let(f"{x} * {scale}", axes, f32, 4)
        forms = [*SMOOTH, "{0} / (9 + {0})"]
        for axis in sorted(axes & {*self.signature.held}):
            weight = f"lw.exp({{0}} - lw.max({{0}}, {axis}))"
            forms += [f"{weight} / lw.sum({weight}, {axis})"] * 8
        memory = self.signature.buffer(axes, f32, "inexact")
        self.line(f"lw.write({rng.choice(forms).format(y)}, {memory.name})")

    def masked(self, x):
        for mask in self.masks:
            x = self.let(f"lw.select({mask}, {x}, 0)", x.axes | mask.axes, x.dtype, x.bound)
        return x

    def atomic(self):
        rng, axes = self.rng, self.store_axes()
        dtype, count = rng.choice([f32, f32, i32, i64]), math.prod(self.sizes[a] for a in axes)
        x = self.masked(self.cast(self.stored(axes), dtype, max(3, EXACT // max(count, 1))))
        x, mask = self.spread(x, self.required), self.mask(axes)
        if rng.random() < 0.35:
            memory = self.signature.buffer(self.subset(axes, 0.5), dtype, "sum")
            self.line(f"lw.atomic_add({x}, {memory.name}{mask})")
            return
        plain, axis = self.subset(axes, 0.15), self.signature.mapped_axis()
        memory = self.signature.buffer(plain | {axis}, dtype, "sum")
        index = self.index(self.subset(axes - plain, 0.9), axis)
        self.line(f"lw.atomic_add({x}, {memory.name}, {{{axis}: {index}}}{mask})")

    def atomic_product(self):
        """Sums over an axis that workgroups or steps divide, as a weight's gradient does."""
        divided = large({*self.signature.workgroup, *self.required})
        if not divided:
            return self.atomic()
        over = self.rng.choice(large(self.required) or divided)
        row = next((axis for axis in large(self.required) if axis != over), "E")
        axes = frozenset({row, "D" if row != "D" and over != "D" else "S"}) - {over}
        a, b, _ = self.operands(axes, over, row)
        memory = self.signature.buffer(axes, f32, "sum")
        total = f"lw.mma({self.masked(a)}, {b}, {register(axes, f32, 0)})"
        return self.line(f"lw.atomic_add({total}, {memory.name})")

    def loop(self):
        axis = self.rng.choice(self.free_loops())
        row = (large(self.required) or large(self.signature.workgroup) or [None])[0]
        options, mask, indices = self.loop_options(axis, row)
        self.line(f"@lw.iterate({axis}{options})")
        self.line("def _():")
        with self.body(axis, mask):
            self.scope += indices
            self.statement()

    def conditional(self):
        """Its condition is the same everywhere, or differs between tiles of a fixed size."""
        rng, tiles = self.rng, self.signature.tiles
        fixed = [axis for axis in large({*self.signature.workgroup, *self.loops}) if tiles[axis]]
        fixed = [axis for axis in fixed if len(large(self.required | {axis})) <= 2]
        axes = frozenset(rng.sample(fixed, min(len(fixed), rng.randint(0, 1))))
        x = self.cast(self.value(axes), i32)
        test = f"lw.cast(lw.sum({x}), {spelled(i32)}) % 4 != 1"
        self.line(f"@lw.conditional({test})")
        self.line("def _():")
        with self.body(required=axes):
            self.statement()
