"""Interprets a kernel on small made-up arguments with two tile sizes, and compares the results.

It computes in float64 and never rounds to a narrower float, so a difference is the kernel's own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx

from lorawave.dsl import graph as g
from lorawave.dsl import ops
from lorawave.dsl.interpreter import Workgroup, interpret
from lorawave.dsl.types import f32, i1

_SIZE, _TILE = 7, 3
_LARGEST_SPIKE = 1 << 20


class _Unrounded(Workgroup):
    def compute(self, node: fx.Node) -> Any:
        if node.target is ops.cast and g.args(node)[1].is_floating_point:
            return self.values[g.args(node)[0]].double()
        if node.target is ops.bitcast:
            source = g.args(node)[0]
            found = self.values[source].to(ops.dtype(source)).view(ops.dtype(node))
        else:
            found = super().compute(node)
        return found.double() if isinstance(found, Tensor) and found.is_floating_point() else found


def differing(
    program: g.Program, axis: str, outputs: Sequence[str], slabs: Mapping[str, int]
) -> str | None:
    """One of `outputs` that the axis's tile size changes, after a sum over its dimension of slabs.

    A thread of its own is free of torch's modes, under which tensors might hold no values.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_differing, program, axis, outputs, slabs).result()


def _differing(
    program: g.Program, axis: str, outputs: Sequence[str], slabs: Mapping[str, int]
) -> str | None:
    asked = program.division.tile_sizes
    symbol = None if isinstance(asked[axis], int) else asked[axis]
    varied = [x for x in asked if x == axis or (symbol is not None and asked[x] == symbol)]
    tiles = {x: n if isinstance(n, int) else _SIZE for x, n in asked.items()}
    sizes = {x: _SIZE for memory in program.memories.values() for x in memory.axes}
    sizes |= dict.fromkeys(program.division.rules, _SIZE)
    sizes |= {x: min(tile, _SIZE) for x, tile in tiles.items() if x not in varied}
    held = {x: sizes[x] for x in program.held}
    for trial in range(4):
        results = []
        for tile in (_TILE, _SIZE + 1):
            arguments = _arguments(program, sizes, trial)
            tiled = dataclasses.replace(
                program, sizes=held, tiles=tiles | dict.fromkeys(varied, tile)
            )
            interpret(tiled, arguments, sizes, _Unrounded)
            results.append(arguments)
        for name in outputs:
            a, b = (x[name].double() for x in results)
            if _differ(*((a.sum(slabs[name]), b.sum(slabs[name])) if name in slabs else (a, b))):
                return name
    return None


def _arguments(program: g.Program, sizes: Mapping[str, int], trial: int) -> dict[str, Any]:
    """The trials have floats of both signs, positive ones, small ones, and a few large ones.

    Those pass the graph's constants, which may be thresholds. Integer arguments may be the bounds
    of loops, so they rise, are all large, fall, and are all zero.
    """
    generator, found = torch.Generator().manual_seed(trial), dict[str, Any]()
    constants = (abs(g.literal(x)) for x in g.walk(program.graph) if x.target is ops.constant)
    spike = 2 * max((x for x in constants if x < _LARGEST_SPIKE), default=0) + 2
    for name, memory in program.memories.items():
        shape, dtype = [sizes[x] for x in memory.axes], memory.dtype or f32
        x = torch.rand(shape, generator=generator, dtype=torch.float64)
        x = (6 * x - 3, 1 + 6 * x, x, torch.where(x > 0.85, spike * x, x - 0.5))[trial]
        if dtype == i1:
            found[name] = torch.rand(shape, generator=generator) < (0.5, 1, 0.8, 0.2)[trial]
        else:
            found[name] = x if dtype.is_floating_point else x.round().long().to(dtype)
    for n, (name, dtype) in enumerate(program.scalars.items()):
        whole = (1 + 5 * n, _SIZE, max(_SIZE - 6 * n, 1), 0)[trial]
        found[name] = (0.75, 1.5, 0.25, 2.0)[trial] if dtype.is_floating_point else whole
    return found


def _differ(a: Tensor, b: Tensor) -> bool:
    """NaN and infinities only show that the arguments make no sense to the kernel."""
    finite = a.isfinite() & b.isfinite()
    a, b = a[finite], b[finite]
    return bool(len(a)) and not torch.allclose(a, b, 1e-4, 1e-8 + 1e-10 * float(a.abs().max()))
