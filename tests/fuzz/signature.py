"""A random kernel's axes, constraints and arguments."""

import torch

from lorawave.dsl.types import DTYPE_NAMES

from .case import Buffer

SMALL_AXES = frozenset("BS")  # A value has at most two of the other axes, so that tiles fit.


def spelled(dtype):
    return "lw.i1" if dtype == torch.bool else f"lw.{DTYPE_NAMES[dtype]}"


class Signature:
    """M, N and B may be workgroup axes. K and L are tiled. D, E and S are held."""

    def __init__(self, rng):
        self.rng, self.aligned = rng, rng.random() < 0.5
        self.workgroup = rng.choice(["M", "M", "M", "MN", "MN", "MB", "MB", "MNB", "NM", ""])
        self.tiled, self.held = "KL", "DES"
        self.tiles = {axis: self.tile(axis) for axis in self.workgroup + self.tiled}
        self.sizes = {axis: self.size(axis) for axis in [*self.tiles, *self.held]}
        self.buffers, self.scalars, self.used = [], {}, set(self.workgroup)

    def tile(self, axis):
        if axis == "B":
            return self.rng.choice([1, 1, 1, 2, 3])
        fixed = [16, 32, 64] if self.aligned else [1, 3, 7, 16, 24, 32, 33, 64]
        return self.rng.choice(fixed) if self.rng.random() < 0.4 else None

    def size(self, axis):
        rng = self.rng
        if axis in SMALL_AXES:
            return rng.randint(1, 4)
        if axis in self.held:
            return rng.choice([8, 16, 32, 40, 64] if self.aligned else [1, 3, 16, 17, 30, 40])
        if rng.random() < 0.06:
            return rng.choice([0, 1])
        if (self.tiles[axis] or 64) < 16:
            return rng.randint(2, 4 * self.tiles[axis] + 1)
        most = 3 * (self.tiles[axis] or 90) if axis in "MK" else 2 * (self.tiles[axis] or 70)
        return 8 * rng.randint(1, most // 8) if self.aligned else rng.randint(2, most)

    def mapped_axis(self):
        """A new axis, to be reached through mappings alone."""
        axis = f"R{len(self.buffers)}"
        self.sizes[axis] = self.rng.choice([0, 1, 5, 9, 16, 33, 33, 64, 64, 200, 200])
        return axis

    def scalar(self, value):
        name = f"s{len(self.scalars)}"
        self.scalars[name] = value
        return name

    def buffer(self, axes, dtype, role):
        rng, axes = self.rng, self.rng.sample(sorted(axes), len(axes))
        if rng.random() < 0.8:
            axes.sort(key=lambda axis: axis not in SMALL_AXES)
        shape, strides = [self.sizes[axis] for axis in axes], [0] * len(axes)
        odd = rng.random() < (0.1 if self.aligned else 0.5)
        order = list(reversed(range(len(axes))))
        if rng.random() < 0.2:
            rng.shuffle(order)
        step = rng.choice([1, 1, 2, 3]) if odd else 1
        for dim in order:
            if not (odd and role == "input" and rng.random() < 0.15):  # Otherwise it is broadcast.
                strides[dim] = step
                step *= max(shape[dim], 1) + rng.choice([0, 1, 5] if odd else [0, 0, 16])
        offset = rng.randint(0, 7) if odd else 16
        name = f"{'x' if role in ('input', 'divisor') else 'out'}{len(self.buffers)}"
        self.buffers.append(Buffer(name, tuple(axes), dtype, role, (*shape,), (*strides,), offset))
        return self.buffers[-1]

    def header(self):
        """The source up to the kernel's body. Call it last: it gives every axis a size."""
        rng, named = self.rng, {axis for x in self.buffers for axis in x.axes}
        axes, sources = sorted(self.used | named), sorted(named & {*self.tiles, *self.held})

        def size(axis):
            if not sources or rng.random() < 0.3:
                return str(self.sizes[axis])
            other = rng.choice(sources)
            return f"{other} // 2 + {self.sizes[axis] - self.sizes[other] // 2}"

        sizes = ", ".join(f"{axis}: {size(axis)}" for axis in axes if axis not in named)
        unnamed = [f"{a} = {size(a)}" for a in axes if a.startswith("R") and rng.random() < 0.3]
        constraints = [
            f"    lw.{'Tiling' if axis in self.tiled else 'Workgroup'}Constraint({axis}, {tile}),"
            for axis, tile in self.tiles.items()
            if axis in axes
        ]
        return [
            "import math",
            "import lorawave as lw",
            *([f'{", ".join(axes)} = lw.symbols("{" ".join(axes)}")'] if axes else []),
            *unnamed,
            "@lw.kernel([",
            *constraints,
            f"], sizes={{{sizes}}}, exact={self.rng.random() < 0.15})",
            "def generated(",
            *(
                f"    {x.name}: lw.Memory[{', '.join([*x.axes, spelled(x.dtype)])}],"
                for x in self.buffers
            ),
            *(f"    {name}: {type(value).__name__}," for name, value in self.scalars.items()),
            "):",
        ]
